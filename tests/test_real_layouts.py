"""Layouts that published packs have, beyond the usual ones. Values are worked out here."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from fnx import FnxError, ops
from fnx.ple import pack
from fnx.ple.formats import codecs
from fnx.weights import Checkpoint, read, read_table, save
from tests import stored_packs as packs
from tests.quantised_packs import CONFIG, FP8, affine
from tests.stored_packs import ATTENTION, LAYER, TABLE, assert_same, values
from tests.support import assert_same_bits, both_dtypes
from tests.tables import BF16, FP4_VALUES, packed_codes

EXPERTS = f"{LAYER}mlp.experts."


def words(codes, bits):
  return packed_codes(codes.reshape(-1, codes.shape[-1]), bits).reshape(*codes.shape[:-1], -1)


def integers(generator, shape, bits=4, has_zero_points=False, in_bytes=False):
  codes = generator.integers(2**bits, size=shape)
  scales = generator.uniform(0.01, 0.1, (shape[0], shape[1] // 32)).astype(BF16)
  parts = {"weight_packed": words(codes, bits).view("i4"), "weight_scale": scales}
  zeros = np.full(scales.shape, 2 ** (bits - 1))
  if has_zero_points:
    zeros = generator.integers(2**bits, size=scales.shape)
    parts["weight_zero_point"] = words(zeros.T, bits).view("i4").T
  if in_bytes:
    parts["weight_zero_point"] = (zeros - 2 ** (bits - 1)).astype("i1")
  decoded = (codes - zeros.repeat(32, 1)) * scales.astype(float).repeat(32, 1)
  return parts | {"weight_shape": np.array(shape)}, decoded


def small_floats(generator, shape, mode):
  """Under MLX's names."""
  group = 16 if mode == "nvfp4" else 32
  per_group = (*shape[:-1], shape[-1] // group)
  if mode == "mxfp8":
    levels = generator.normal(size=shape).astype(FP8)
    packed = levels.view("u4")
  else:
    codes = generator.integers(16, size=shape)
    levels = FP4_VALUES[codes]
    packed = words(codes, 4)
  if mode == "nvfp4":
    factors = generator.uniform(1, 4, per_group).astype(FP8)
    scales = factors.view("u1")
  else:
    scales = generator.integers(118, 126, per_group, "u1")
    factors = 2.0 ** (scales.astype(int) - 127)
  decoded = levels.astype(float) * factors.astype(float).repeat(group, -1)
  return {"weight": packed, "scales": scales}, decoded


def compressed_floats(generator, shape, mode):
  mlx, decoded = small_floats(generator, shape, mode)
  if mode == "mxfp8":
    return {"weight": mlx["weight"].view(FP8), "weight_scale": mlx["scales"]}, decoded
  parts = {"weight_packed": mlx["weight"].view("u1"), "weight_scale": mlx["scales"]}
  if mode == "mxfp4":
    return parts, decoded
  overall = {"weight_global_scale": np.full(1, 64, "f4"), "input_global_scale": np.ones(1, "f4")}
  return parts | overall | {"weight_scale": mlx["scales"].view(FP8)}, decoded / 64


def write_quantised(folder, encode, **options):
  """Layer 0's experts and one dense matrix. Returns the values that the folder stands for."""
  generator = np.random.default_rng(0)
  expected = packs.published_tensors()
  stored = {name: x for name, x in expected.items() if not name.startswith(EXPERTS)}

  def add(module, shape):
    parts, decoded = encode(generator, shape, **options)
    stored.pop(f"{module}.weight", None)
    stored.update({f"{module}.{part}": x for part, x in parts.items()})
    return decoded.astype("f4")

  def stack(part, *shape):
    return np.array([add(f"{EXPERTS}{i}.{part}_proj", shape) for i in range(CONFIG.num_experts)])

  halves = stack("gate", 32, 160), stack("up", 32, 160)
  expected[f"{EXPERTS}gate_up_proj"] = np.concatenate(halves, 1)
  expected[f"{EXPERTS}down_proj"] = stack("down", 160, 32)
  expected[f"{ATTENTION}o_proj.weight"] = add(f"{ATTENTION}o_proj", (160, 192))
  packs.write_folder(folder, stored)
  return expected


@pytest.mark.parametrize(
  ("encode", "options"),
  [
    (integers, {}),
    (integers, {"bits": 8}),
    (integers, {"has_zero_points": True}),
    (integers, {"has_zero_points": True, "bits": 3}),
    *((compressed_floats, {"mode": mode}) for mode in ("nvfp4", "mxfp4", "mxfp8")),
    *((small_floats, {"mode": mode}) for mode in ("nvfp4", "mxfp4", "mxfp8")),
  ],
)
def test_quantised_modules_load_without_loss(encode, options, tmp_path):
  expected = write_quantised(tmp_path, encode, **options)
  checkpoint = Checkpoint(tmp_path)
  assert_same(values(checkpoint), expected)
  experts = checkpoint.matrices()["layers_0", "mlp", "experts", "gate_up_proj"]
  assert bool(experts.extents) == (options.get("bits") != 3)  # can be read in place


@both_dtypes
@pytest.mark.parametrize("options", [{}, {"bits": 8}, {"bits": 2}, {"in_bytes": True}])
def test_experts_with_zero_points_are_read_in_place(options, dtype, tmp_path, caplog):
  expected = write_quantised(tmp_path, integers, has_zero_points=True, **options)
  both = [read(tmp_path, dtype=dtype, weights=choice) for choice in ("mapped", "resident")]
  assert not caplog.text
  generator = np.random.default_rng(0)
  for name in ("gate_up_proj", "down_proj"):
    stacks = [weights.params["layers_0"]["mlp"]["experts"][name] for weights in both]
    x = generator.normal(size=(40, stacks[0].shape[2])).astype(np.float32)
    experts = generator.choice(3, len(x), p=[0.85, 0.05, 0.1])
    mapped, resident = (ops.expert_matmul(x, experts, stack) for stack in stacks)
    assert_same_bits(mapped, resident)
    exact = np.einsum("NI,NOI->NO", x, expected[EXPERTS + name][experts])
    assert (mapped - exact).std() < 8e-3 * exact.std()


def table_values(source, **options):
  (rows,) = read_table(source, **options).stored
  return rows.decoded(0, len(rows))


def without_table():
  tensors = packs.published_tensors(head=False)
  shards = [tensors.pop(name) for name in list(tensors) if ".shard_" in name]
  return tensors, np.concatenate(shards)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4", "floats"])
def test_a_tables_extra_scale_is_applied_and_survives_a_save_and_a_packing(mode, tmp_path):
  tensors, table = without_table()
  generator = np.random.default_rng(0)
  parts = {"weight": table}
  if mode == "affine":
    parts, table = affine(generator, table.shape)
  elif mode != "floats":
    parts, table = small_floats(generator, table.shape, mode)
  tensors |= {f"{TABLE}shards.0.{part}": x for part, x in parts.items()}
  model = packs.write_folder(
    tmp_path / "m", tensors | {f"{TABLE}weight_scale": np.full(1, 0.5, BF16)}
  )
  expected = table.astype("f4") / 2
  np.testing.assert_array_equal(table_values(model), expected)
  save(read(model), tmp_path / "saved")
  np.testing.assert_array_equal(table_values(tmp_path / "saved"), expected)
  pack(read_table(model), tmp_path / "rows")
  np.testing.assert_array_equal(table_values(model, table_file=tmp_path / "rows"), expected)


def test_an_unscaled_affine_table_is_described_as_in_older_packed_tables():
  fields = {"width": 32, "bits": 4, "group": 32, "dtype": "bfloat16", "rounded": False}
  assert codecs.to_json(codecs.Affine(**fields)) == {"kind": "affine", **fields}


@pytest.mark.parametrize(
  ("file", "settings"),
  [("ngram_table.bin", {}), ("own/rows.bin", {"ngram_table": {"file": "own/rows.bin"}})],
)
def test_a_table_in_a_file_of_its_own(file, settings, tmp_path):
  tensors, table = without_table()
  parts, table = affine(np.random.default_rng(0), table.shape)
  (packs.write_folder(tmp_path, tensors, **settings) / "own").mkdir()
  with pytest.raises(FnxError, match="is missing"):
    Checkpoint(tmp_path)
  save_file(parts, tmp_path / file)
  shards = [x for name, x in read(tmp_path).tensors().items() if ".shard_" in name]
  assert len(shards) == CONFIG.split_ngram_parts
  np.testing.assert_array_equal(np.concatenate(shards), table.astype("f4"))


def test_scales_for_the_kv_cache_are_ignored(tmp_path, caplog):
  names = ("k_scale", "v_proj.v_scale", "attn.kv_scale", "k_proj.output_scale", "v_zero_point")
  stems = (ATTENTION, "mtp.layers.0.self_attn.")
  extra = {stem + name: np.ones(1, "f4") for stem in stems for name in names}
  packs.write_folder(tmp_path, packs.published_tensors() | extra)
  assert_same(values(tmp_path), packs.published_tensors())
  assert not caplog.text


@pytest.mark.parametrize(
  ("parts", "settings", "name"),
  [
    (
      {"qweight": "i4", "qzeros": "i4", "scales": "f2"},
      {"quant_method": "gptq"},
      "the GPTQ format",
    ),
    ({"qweight": "i4", "qzeros": "i4", "scales": "f2"}, {"quant_method": "awq"}, "the AWQ format"),
    ({"qweight": "i4"}, {}, "GPTQ or AWQ"),
    ({"weight": "u1", "weight.absmax": "f4"}, {}, "bitsandbytes"),
    ({"weight": "i1", "SCB": "f4"}, {}, "bitsandbytes"),
    ({"trellis": "i2", "suh": "f2"}, {}, "EXL3"),
    ({"q_weight": "i4", "q_invperm": "i2"}, {}, "EXL2"),
    ({"weight": "i1", "weight_scale": "f4"}, {}, "INT8"),
    ({"weight_packed": "i4", "weight_g_idx": "i4"}, {}, "activation-ordered"),
    ({"weight": "u4", "scales": "u1"}, {}, "no mxfp4 or mxfp8 or nvfp4 code"),
    ({"signs": "u1"}, {"quant_method": "brand-new"}, "format, brand-new"),
    ({"weight": "f4"}, {"transform_config": {"config_groups": 1}}, "transform_config"),
  ],
)
def test_a_format_that_is_not_read_is_refused_by_its_name(parts, settings, name, tmp_path):
  tensors = packs.published_tensors(head=False)
  del tensors[f"{ATTENTION}o_proj.weight"]
  tensors |= {f"{ATTENTION}o_proj.{part}": np.ones((4, 4), kind) for part, kind in parts.items()}
  with pytest.raises(FnxError, match=name):
    Checkpoint(packs.write_folder(tmp_path, tensors, quantization_config=settings))


def test_a_decoded_copy_may_keep_its_sources_config(tmp_path):
  packs.write_folder(
    tmp_path, packs.published_tensors(), quantization_config={"quant_method": "awq"}
  )
  assert_same(values(tmp_path), packs.published_tensors())


@pytest.mark.parametrize(("number", "name"), [(41, "Q1_0"), (200, "type-200"), (15, "Q8_K")])
def test_an_unknown_gguf_type_is_refused_with_its_tensor(number, name, tmp_path):
  model = packs.write_gguf_file(tmp_path / "m.gguf", packs.gguf_tensors())
  packs.retype(model, "blk.0.ffn_down_exps.weight", number)
  with pytest.raises(FnxError, match=f"blk.0.ffn_down_exps.weight is in the GGUF {name} format"):
    Checkpoint(model)


@pytest.mark.parametrize("quantised", [(), ("_exps", "attn_q.", "attn_k.", "attn_v.", "attn_qkv")])
def test_fused_gguf_tensors_load_as_their_parts_do(quantised, tmp_path):
  keys = {"qwen4exp.block_count": 3, "qwen4exp.nextn_predict_layers": 1}
  tensors = packs.gguf_tensors() | packs.gguf_head()
  expected = values(packs.write_gguf_file(tmp_path / "apart.gguf", tensors, keys, quantised))
  for block in ("blk.0", "blk.1", "blk.2"):
    halves = [tensors.pop(f"{block}.ffn_{part}_exps.weight") for part in ("gate", "up")]
    tensors[f"{block}.ffn_gate_up_exps.weight"] = np.concatenate(halves, 1)
  for block in ("blk.1", "blk.2"):
    thirds = [tensors.pop(f"{block}.attn_{part}.weight") for part in "qkv"]
    tensors[f"{block}.attn_qkv.weight"] = np.concatenate(thirds)
  fused = Checkpoint(packs.write_gguf_file(tmp_path / "fused.gguf", tensors, keys, quantised))
  assert_same(values(fused), expected)
  assert fused.matrices()["mtp", "layers_0", "mlp", "experts", "gate_up_proj"].extents
  packs.write_gguf_file(tmp_path / "both.gguf", tensors | {"blk.1.attn_k.weight": thirds[1]}, keys)
  with pytest.raises(FnxError, match="stored twice"):
    Checkpoint(tmp_path / "both.gguf")


@pytest.mark.parametrize("file", ["a.safetensors", "z.safetensors"])
def test_of_two_tensors_for_one_parameter_the_order_decides_nothing(file, tmp_path):
  tensors = packs.published_tensors()
  stale = -tensors["lm_head.weight"]
  packs.write_folder(tmp_path / "aliased", {"language_model.lm_head.weight": stale}, file)
  with pytest.raises(FnxError, match="stand for one parameter, but differ"):
    Checkpoint(packs.write_folder(tmp_path / "aliased", tensors))
  packs.write_folder(tmp_path / "aliased", {"language_model.lm_head.weight": -stale}, file)
  assert_same(values(tmp_path / "aliased"), tensors)

  rest = {name: x for name, x in tensors.items() if "embed_tokens" not in name}
  other = {name: x for name, x in tensors.items() if name not in rest} | {"lm_head.weight": stale}
  indexed = packs.write_index(tmp_path / "indexed", {file: other, "model.safetensors": rest})
  assert_same(values(indexed), tensors)
  (indexed / "model.safetensors.index.json").unlink()
  with pytest.raises(FnxError, match="stored twice"):
    Checkpoint(indexed)


def test_a_header_that_lists_a_tensor_twice_is_refused(tmp_path):
  file = packs.write_folder(tmp_path, packs.published_tensors()) / "model.safetensors"
  file.write_bytes(file.read_bytes().replace(b"1.self_attn.k_proj", b"1.self_attn.v_proj"))
  with pytest.raises(FnxError, match="lists a tensor twice"):
    Checkpoint(tmp_path)


def test_a_stored_lm_head_wins_over_the_tying_flag(tmp_path):
  tensors = packs.published_tensors()
  assert_same(values(packs.write_folder(tmp_path, tensors, tie_word_embeddings=True)), tensors)
  save(read(tmp_path), tmp_path / "saved")
  assert not json.loads((tmp_path / "saved/config.json").read_text())["tie_word_embeddings"]
  del tensors["lm_head.weight"]
  assert_same(values(packs.write_folder(tmp_path, tensors, tie_word_embeddings=True)), tensors)

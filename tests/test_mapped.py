"""Experts that are read in place from a checkpoint's files."""

import dataclasses
import gc
import json
import os
import shutil
import subprocess
import sys
import weakref

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnx
from fnx import FnxError, ops
from fnx.cli import main
from fnx.engine import plan
from fnx.model import FlashNext, forward, initial_state
from fnx.ops.mapped import files_of
from fnx.ple import HostGather
from fnx.reference import ReferenceDecoder
from fnx.storage.extents import spans
from fnx.storage.files import CAN_ADVISE, OpenFile
from fnx.storage.lazy import FileTensor
from fnx.weights import Checkpoint, random_weights, read, residence, save, write_gguf
from fnx.weights.digests import weights_digest
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tree import nbytes
from tests import gguf_packs
from tests.quantised_packs import CONFIG, write_pack
from tests.support import BACKENDS_HERE, KERNELS_HERE, assert_same_bits, both_dtypes, some_tokens

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="mapping is for the CPU")
needs_kernels = pytest.mark.skipif(not KERNELS_HERE, reason="needs the kernels")
EMULATOR_HERE = [name for name in BACKENDS_HERE if name == "cuda-emulated"]
IN_PLACE = ("gguf", "fp8", "nvfp4", "mlx", "bf16", "f16", "f32")
CONVERTED = ("transposed", "orbax")


def write(layout, folder):
  if layout == "gguf":
    gguf_packs.write(folder / "m.gguf")
  elif layout in ("fp8", "nvfp4", "mlx"):
    write_pack(folder, layout)
  else:
    weights = random_weights(CONFIG, dtype="float32" if layout[0] == "f" else "bfloat16")
    save(weights, folder, layout="orbax" if layout == "orbax" else "safetensors")
    change = {
      "f16": lambda x: (x * 1.01).astype(np.float16),
      "f32": lambda x: x * 1.01,
      "transposed": lambda x: x.swapaxes(1, 2).copy(),
    }
    for path in folder.glob("*.safetensors") if layout in change else ():
      stored = load_file(path)
      save_file({n: change[layout](x) if ".experts." in n else x for n, x in stored.items()}, path)
  return folder


def stacks(weights):
  return weights.params["layers_1"]["mlp"]["experts"]


@pytest.fixture(scope="module")
def gguf_model(tmp_path_factory):
  return write("gguf", tmp_path_factory.mktemp("gguf"))


@both_dtypes
@pytest.mark.parametrize("layout", [*IN_PLACE, *CONVERTED])
def test_mapping_changes_no_bit_of_a_product_or_a_value(layout, dtype, tmp_path, caplog):
  checkpoint = Checkpoint(write(layout, tmp_path), dtype=dtype)
  resident, mapped = (checkpoint.load(weights=choice) for choice in ("resident", "mapped"))
  assert ("converted at each use" in caplog.text) == (layout in CONVERTED)
  assert nbytes(stacks(mapped)) == 0 and nbytes(mapped.params) == checkpoint.sizes("mapped")[0]
  assert weights_digest(mapped) == weights_digest(resident)
  generator = np.random.default_rng(0)
  for name, stack in stacks(mapped).items():
    x = generator.normal(size=(7, 1, stack.shape[2])).astype(np.float32)
    experts = generator.integers(len(stack), size=(7, 2))
    # XLA is slow to compile, so it runs once.
    for backend in (*BACKENDS_HERE[name == "down_proj" : 2], *EMULATOR_HERE):
      both = (stack, stacks(resident)[name])
      assert_same_bits(*(ops.expert_matmul(x, experts, one, backend=backend) for one in both))
    assert_same_bits(np.asarray(stack), np.asarray(stacks(resident)[name]))


def test_mlx_experts_of_one_width_are_read_in_place(tmp_path, caplog):
  fnx.weights.convert(Checkpoint(write("bf16", tmp_path / "a")), tmp_path / "b", bits=4)
  stored = load_file(path := next((tmp_path / "b").glob("*.safetensors")))
  for name in [name for name in stored if "gate_up_proj" in name]:
    for part, half in zip(("gate", "up"), np.split(stored.pop(name), 2, 1), strict=True):
      stored[name.replace("experts.gate_up", f"switch_mlp.{part}")] = half.copy()
  save_file(stored, path)
  mapped, resident = (read(tmp_path / "b", weights=w) for w in ("mapped", "resident"))
  x, experts = np.ones((4, CONFIG.hidden_size), np.float32), np.arange(4)
  both = (stacks(weights)["gate_up_proj"] for weights in (mapped, resident))
  assert_same_bits(*(ops.expert_matmul(x, experts, stack) for stack in both))
  assert "converted" not in caplog.text


def test_gate_and_up_keep_their_own_types_and_sizes(tmp_path, caplog):
  gguf_packs.write(tmp_path / "m.gguf", {"ffn_up_exps": "Q6_K"} | gguf_packs.TYPES)
  mapped, resident = (
    stacks(read(tmp_path, weights=w))["gate_up_proj"] for w in ("mapped", "resident")
  )
  assert nbytes(resident) == 4 * 32 * (144 + 210) and "converted" not in caplog.text
  x, experts = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32), np.arange(4)
  found = ops.expert_matmul(x, experts, mapped)
  assert_same_bits(found, ops.expert_matmul(x, experts, resident))
  np.testing.assert_allclose(found, np.einsum("NI,NOI->NO", x, np.asarray(resident)), atol=0.05)
  np.testing.assert_allclose(np.asarray(mapped[2]), np.asarray(resident)[2], atol=1e-7)


def test_a_mapped_model_gives_the_same_logits_and_tokens_and_counts_its_reads(gguf_model):
  mapped, resident = (fnx.load(gguf_model, weights=choice) for choice in ("mapped", "resident"))
  prompt = some_tokens(16)
  assert_same_bits(mapped.score(prompt), resident.score(prompt))
  drafted = mapped.generate(prompt, 12, temperature=2.0, stop_tokens=[])
  serial = resident.generate(prompt, 12, 0, temperature=2.0, stop_tokens=[])
  assert drafted.tokens == serial.tokens and drafted.drafted and serial.expert_bytes == 0
  # Sixteen tokens choose all four experts of both layers, and each is read once.
  trunk = [resident.weights.params[f"layers_{i}"]["mlp"]["experts"] for i in range(2)]
  assert mapped.generate(prompt, 1, stop_tokens=[]).expert_bytes == nbytes(trunk)
  assert drafted.expert_bytes > nbytes(trunk)


@needs_kernels
def test_a_copy_of_the_file_runs_in_the_same_program_and_is_what_is_read(gguf_model, tmp_path):
  prompt = some_tokens(16)
  expected = fnx.load(gguf_model, weights="mapped").score(prompt)
  copy = fnx.load(shutil.copytree(gguf_model, tmp_path / "copy"), weights="mapped")
  assert_same_bits(copy.score(prompt), expected)
  assert copy.compilations == 0 and files_of(copy.weights.params)[0].reads.expert_bytes > 0


def test_float32_keeps_bfloat16_matrices_narrow_and_the_reference_reads_in_place(tmp_path):
  checkpoint, prompt = Checkpoint(write("nvfp4", tmp_path), dtype="float32"), some_tokens(8)
  mapped, resident = (fnx.load(checkpoint, weights=choice) for choice in ("mapped", "resident"))
  head = [engine.weights.params["lm_head"]["weight"] for engine in (mapped, resident)]
  assert 2 * nbytes(head[0]) == nbytes(head[1]) and mapped.weights.dtype == np.float32
  assert_same_bits(logits := mapped.score(prompt), resident.score(prompt))
  x = np.random.default_rng(0).normal(size=(3, CONFIG.hidden_size)).astype(np.float32)
  assert_same_bits(*(ops.matmul(x, matrix, backend="xla") for matrix in head))
  expected = ReferenceDecoder(CONFIG, mapped.weights.tensors()).score(prompt)
  np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_the_reference_command_takes_the_stored_values_and_rounds_none(tmp_path):
  model, tokens, out = (tmp_path / name for name in ("m.gguf", "tokens.npy", "out.npy"))
  write_gguf(random_weights(CONFIG), model)
  reader = gguf.GGUFReader(model, "r+")
  for tensor in (x for x in reader.tensors if "norm" in x.name):
    tensor.data[...] *= np.float32(1.001)  # no bfloat16 holds these
  reader.data.flush()
  np.save(tokens, some_tokens(3))
  main(["score", f"--model={model}", f"--tokens={tokens}", f"--out={out}", "--reference"])
  stored = read(model, dtype="float32")
  expected = ReferenceDecoder(stored.config, stored.tensors()).score(some_tokens(3))
  np.testing.assert_allclose(np.load(out), expected, atol=1e-6)


@pytest.mark.parametrize("layout", ["safetensors", "orbax"])
def test_mapped_weights_save_as_resident_ones_do(layout, gguf_model, tmp_path):
  for choice in ("mapped", "resident"):
    save(read(gguf_model, weights=choice), tmp_path / choice, layout=layout)
  saved = [weights_digest(read(tmp_path / choice)) for choice in ("mapped", "resident")]
  assert saved[0] == saved[1]
  assert (saved[0] == weights_digest(read(gguf_model))) == (layout == "orbax")


@needs_kernels
@pytest.mark.skipif(not CAN_ADVISE, reason="cannot drop a file's pages")
def test_cold_experts_give_the_same_bits(tmp_path):
  write("gguf", tmp_path)
  resident, mapped = (stacks(read(tmp_path, weights=w)) for w in ("resident", "mapped"))
  for file in mapped["down_proj"].files.files:
    os.fsync(file.descriptor)  # or its pages would stay
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
  x, experts = np.ones((4, 256), np.float32), np.arange(4)

  def product(own):
    return ops.expert_matmul(x, experts, own["gate_up_proj"], next_stack=own["down_proj"])

  assert_same_bits(product(mapped), product(resident))


@pytest.mark.parametrize("backend", BACKENDS_HERE[:2])
@pytest.mark.parametrize("lost", [1, 20_000], ids=["within a page", "whole pages"])
def test_a_file_that_shrinks_gives_nan_and_a_reason(lost, backend, tmp_path):
  stack = stacks(read(write("gguf", tmp_path), weights="mapped"))["down_proj"]
  x, last = np.ones((1, stack.shape[2]), np.float32), np.array([len(stack) - 1])
  assert np.isfinite(ops.expert_matmul(x, last, stack, backend=backend)).all()
  file, start, size = spans(stack.stored.experts[-1][0])[0]
  os.truncate(file.path, start + size - lost)
  assert np.isnan(ops.expert_matmul(x, last, stack, backend=backend)).all()
  assert "was cut from" in str(stack.files.error())
  with pytest.raises(FnxError, match="cut"):
    stack[-1]


def test_a_request_names_the_file_that_changed(tmp_path):
  engine = fnx.load(write("gguf", tmp_path), weights="mapped")
  engine.use_table(random_weights(engine.config).table)  # which does not lie in that file
  os.truncate(tmp_path / "m.gguf", 9000)
  with pytest.raises(FnxError, match=r"experts could not be read: .*m\.gguf was cut from"):
    engine.score(some_tokens(4))


@needs_kernels
def test_a_bus_error_elsewhere_still_ends_the_process(gguf_model, tmp_path):
  script = f"""
import mmap, fnx
weights = fnx.weights.read({str(gguf_model)!r}, weights="mapped")
fnx.ops.mapped.files_of(weights.params)[0].mapping
with open({str(tmp_path / "other")!r}, "w+b") as file:
  file.truncate(2**16)
  view = mmap.mmap(file.fileno(), 0)
  file.truncate(0)
  view[9000]
"""
  assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode in (-7, -10)


def test_the_files_close_with_the_weights(gguf_model):
  weights = read(gguf_model, weights="mapped")
  stack = stacks(weights)["down_proj"]
  ops.expert_matmul(np.ones((1, stack.shape[2]), np.float32), np.zeros(1, int), stack).tolist()
  files = weakref.ref(files_of(weights.params)[0])
  del weights, stack
  gc.collect()
  assert files() is None or not KERNELS_HERE


def test_auto_maps_only_what_does_not_fit(gguf_model, capsys):
  checkpoint = Checkpoint(gguf_model)
  resident = plan(checkpoint, 1)
  tight = plan(checkpoint, 1, device_bytes=resident.total - 1)
  assert resident.mapped == 0 and tight.fits and tight.weights + tight.mapped == resident.weights
  assert not plan(checkpoint, 1, device_bytes=resident.total - 1, weights="resident").fits
  for size, is_mapped in ((resident.total, False), (resident.total - 1, True)):
    assert bool(files_of(fnx.load(checkpoint, device_bytes=size).weights.params)) == is_mapped
  main(["plan", f"--model={gguf_model}", "--context=1", "--weights=mapped", "--json"])
  assert json.loads(capsys.readouterr().out)["mapped"] == tight.mapped


def test_a_plan_for_score_counts_its_logits():
  config = dataclasses.replace(fnx.weights.PRESETS["slice"], vocab_size=248_320)
  planned = plan(config, 2**15, score=True, device_bytes=24 * 2**30)
  assert planned.output == 2**15 * 248_320 * 4 and not planned.fits


def test_what_cannot_be_mapped_is_refused(gguf_model):
  with pytest.raises(FnxError, match="weights must be 'auto' or"):
    fnx.load(gguf_model, weights="disk")
  with pytest.raises(FnxError, match="need one device, and no mesh"):
    plan(Checkpoint(gguf_model), 1, mesh=2, weights="mapped")
  weights = read(gguf_model, weights="mapped")
  model, tokens = FlashNext(weights.config, weights.dtype, exact=False), np.zeros((1, 1), np.int32)
  with pytest.raises(FnxError, match="needs resident experts"):
    jax.eval_shape(
      lambda: forward(
        model, weights.params, initial_state(model, 1, 4), tokens, HostGather(weights.table)
      )
    )


@pytest.mark.parametrize("backend", BACKENDS_HERE[:2])
def test_an_expert_past_four_gibibytes_comes_back_right(backend, tmp_path):
  values, start = np.arange(2 * 3 * 16, dtype=np.float32).reshape(2, 3, 16), 2**32 + 12
  with (tmp_path / "sparse").open("wb") as file:
    file.seek(start)
    file.write(values.tobytes())
  matrix = Matrix.of(FileTensor(OpenFile(tmp_path / "sparse"), start, (6, 16), np.float32), 6, 16)
  piece = residence.Piece(("experts", "down_proj"), matrix, values.shape)
  stack = residence.map_experts([piece], values.dtype)[piece]
  found = ops.expert_matmul(np.ones((1, 16), np.float32), np.array([1]), stack, backend=backend)
  np.testing.assert_array_equal(found[0], values[1].sum(1))

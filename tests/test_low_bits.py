"""A model in the smallest GGUF types, as GSQ-RCO's and Unsloth's files mix them."""

import json

import jax
import numpy as np
import pytest

import fnx
from fnx import FnxError, ops
from fnx.cli import main
from fnx.kernels.formats.gguf_types import TYPES
from fnx.ops.composites import Adapted
from fnx.storage import gguf_files
from fnx.weights import Checkpoint, read, save
from fnx.weights.digests import weights_digest
from fnx.weights.tree import nbytes
from tests import gguf_packs
from tests.gguf_packs import LOW_BIT_TYPES
from tests.support import assert_same_bits, some_tokens

NEW_TYPES = ["Q2_0", "MXFP4", *(name for name, type_ in TYPES.items() if type_.book)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
  gguf_packs.write(path := tmp_path_factory.mktemp("low") / "m.gguf", LOW_BIT_TYPES)
  return path


@pytest.fixture(scope="module")
def in_f32(tmp_path_factory):
  gguf_packs.write(path := tmp_path_factory.mktemp("f32") / "m.gguf", LOW_BIT_TYPES, as_f32=True)
  return path


def test_each_tensor_keeps_its_files_values_and_bytes(model, in_f32, caplog):
  held, exact = read(model, draft_head=False), read(in_f32, draft_head=False).tensors()
  coded = []
  for name, tensor in held.tensors().items():
    if ops.is_encoded(tensor):
      assert_same_bits(np.asarray(tensor), exact[name])
      coded.append(tensor)
  stored = gguf_files.open_file(model).tensors.values()
  assert nbytes(coded) == sum(x.rows.nbytes for x in stored if x.kind in TYPES)
  assert set(NEW_TYPES) <= {x.kind for x in stored} and not caplog.text


def test_float32_logits_are_those_of_the_same_weights_in_f32(model, in_f32):
  found, expected = (fnx.load(x, dtype="float32").score(some_tokens(24)) for x in (model, in_f32))
  np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
  assert expected.std() > 0.1


def test_mapped_drafts_give_serials_tokens_with_no_warning(model, caplog):
  mapped, resident = (fnx.load(model, weights=choice) for choice in ("mapped", "resident"))
  settings = {"max_tokens": 12, "temperature": 2.0, "stop_tokens": [], "logprobs": 0}
  drafted = mapped.generate(some_tokens(16), **settings)
  serial = resident.generate(some_tokens(16), depth=0, **settings)
  assert (drafted.tokens, drafted.logprobs) == (serial.tokens, serial.logprobs)
  assert drafted.drafted and drafted.expert_bytes and not caplog.text


@pytest.mark.parametrize("name", NEW_TYPES)
def test_mapped_experts_take_an_adapter_and_pass_gradients_back(name, tmp_path):
  gguf_packs.write(tmp_path / "m.gguf", {"ffn_(gate|up)_exps": name})
  generator = np.random.default_rng(0)
  x, down, up, given = (
    generator.normal(size=shape).astype(np.float32) / 4
    for shape in ((9, 256), (4, 3, 256), (4, 64, 3), (9, 64))
  )
  experts = generator.integers(4, size=9)
  found = []
  for choice in ("mapped", "resident"):
    params = read(tmp_path / "m.gguf", weights=choice, draft_head=False).params
    stack = Adapted(params["layers_0"]["mlp"]["experts"]["gate_up_proj"], down, up)
    out, back = jax.vjp(lambda x, stack=stack: ops.expert_matmul(x, experts, stack), x)
    found.append((out, *back(given)))
  values = np.asarray(stack)[experts]
  expected = np.einsum("NI,NOI->NO", x, values), np.einsum("NO,NOI->NI", given, values)
  for mapped, resident, right in zip(*found, expected, strict=True):
    assert_same_bits(mapped, resident)
    assert (mapped - right).std() < 8e-3 * right.std()


@pytest.mark.parametrize("up", ["IQ2_S", "BF16"])
def test_orbax_keeps_every_part_as_it_is_held(up, tmp_path):
  gguf_packs.write(tmp_path / "m.gguf", {"ffn_up_exps": up} | LOW_BIT_TYPES)
  save(weights := read(tmp_path / "m.gguf"), tmp_path / "saved", layout="orbax")
  again = read(tmp_path / "saved")
  assert (weights_digest(again), nbytes(again.params)) == (
    weights_digest(weights),
    nbytes(weights.params),
  )
  assert json.loads((tmp_path / "saved/fnx_format.json").read_text())["version"] == 4


def test_a_second_shard_may_be_a_link_and_a_head_may_be_named(tmp_path, capsys, caplog):
  for size in ("IQ3_XXS", "Q2_0"):
    (tmp_path / size).mkdir()
    gguf_packs.write(tmp_path / size / f"M-{size}.gguf", LOW_BIT_TYPES, table_apart=True)
    head = next(tmp_path.glob(f"{size}/mtp-*")).rename(tmp_path / "head.gguf")
  first, second = sorted(tmp_path.glob("Q2_0/*"))
  shared = max(tmp_path.glob("IQ3_XXS/*"))
  second.unlink()
  second.symlink_to(shared)
  np.save(tmp_path / "ids.npy", some_tokens(4))

  def run(*arguments):
    main([*arguments, "--json"])
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err

  facts = [run("inspect", f"--model={name}")[0] for name in (first, second, first.parent)]
  assert facts[0] | {"path": 0} == facts[1] | {"path": 0} == facts[2] | {"path": 0}
  assert {"Q2_0", "IQ3_S"} < {x["format"] for x in facts[0]["in_memory"]}
  assert run("plan", f"--model={first}", "--context=64")[0]["weights"] == facts[0]["memory_bytes"]
  generate = "generate", f"--model={first}", f"--tokens={tmp_path}/ids.npy", "--max_tokens=6"
  serial, summary = run(*generate)
  assert "--draft_head" in summary and not caplog.text
  drafted, _ = run(*generate, f"--draft_head={head}")
  assert drafted["tokens"] == serial["tokens"] and drafted["drafted"] and not serial["drafted"]
  shared.unlink()
  with pytest.raises(
    FnxError, match=r"00002-of-00002\.gguf is a link to .*IQ3_XXS.*, which is gone"
  ):
    Checkpoint(first)

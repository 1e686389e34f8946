"""Rule 4. The hashes here and in bits.json hold for every processor, compiler and JAX."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.diagnostics import bits, check_bits, read_trace
from fnx.ops import arithmetic, probes
from fnx.ple import HostGather
from fnx.prefixes import files as prefixes
from fnx.prefixes.prefix import Prefix
from fnx.train import token_logprobs
from fnx.weights.digests import weights_digest
from fnx.weights.formats.gguf import layout
from tests.pictures import noise
from tests.support import CPU_KERNELS_HERE, FIXTURES, KERNELS_HERE, some_tokens, tiny_engine
from tests.test_adapters import random_adapter

pytestmark = pytest.mark.skipif(not CPU_KERNELS_HERE, reason="needs the CPU's kernels")
SLOW = pytest.mark.slow
# The ops' own hashes cover the other instruction sets.
OTHERS = [name for name in ("cpu-portable", "cuda-emulated") if name in KERNELS_HERE]
everywhere = pytest.mark.parametrize(
  "backend", ["cpu", *(pytest.param(name, marks=SLOW) for name in OTHERS)]
)


@everywhere
def test_this_machine_gives_the_bundled_hashes(backend):
  assert [(x.rule, x.passed) for x in check_bits(backend)] == [(4, True)] * 2


def test_the_cpu_gives_the_hashes_that_a_card_is_held_to():
  assert dict(probes.hashes(fnx.ops.find_backend("cpu"))) == arithmetic.bundled().calls


@everywhere
def test_an_image_gives_the_same_logits_everywhere(backend):
  engine = fnx.load(FIXTURES / "transformers_images", backend=backend)
  logits = engine.score([3, 208, 210, 207, 4], images=[noise(40, 56)])
  assert arithmetic.digest(logits) == "9091ea1074ef0734"


@everywhere
def test_an_adapter_on_low_bits_gives_the_same_log_probabilities_everywhere_under_grad(backend):
  engine = fnx.load(FIXTURES / "gguf_low_bits/m.gguf", backend=backend)
  weights, tokens = engine.weights, some_tokens(15)[None] % 60

  def total(adapter, params):
    each = token_logprobs(engine.model, adapter.apply(params), tokens, HostGather(weights.table))
    return each.sum(), each

  adapter = random_adapter(engine.config, ["out_proj", "experts.down_proj", "embed_tokens"])
  found = jax.jit(lambda *arrays: jax.grad(total, has_aux=True)(*arrays)[1])(
    adapter, weights.params
  )
  assert arithmetic.digest(found) == "5d4cbfa93bca346a"


def test_no_float_arithmetic_of_the_stock_model_runs_in_xla(monkeypatch):
  weights = tiny_engine("bfloat16").weights
  engine = fnx.Engine(
    weights, backend="cpu", parts=fnx.Parts(acceptance=fnx.speculative.RejectionSampling())
  )
  engine.use_params(random_adapter(weights.config).apply(weights.params))
  assert bits.in_xla(engine) == []
  real = fnx.ops.gated_mean
  monkeypatch.setattr(fnx.ops, "gated_mean", lambda *args, **how: 2 * real(*args, **how))
  assert "the model runs in XLA, because of mul outside any op" in bits.in_xla(engine)


def test_a_wrong_hash_fails_the_check_and_rewriting_it_makes_a_new_version(tmp_path, monkeypatch):
  right = arithmetic.bundled()
  wrong = right._replace(model=right.model | {"sampled tokens": "0"})
  monkeypatch.setattr(bits, "model_hashes", lambda _: right.model)
  monkeypatch.setattr(probes, "hashes", lambda _: right.calls.items())
  monkeypatch.setattr(arithmetic, "FILE", tmp_path / "bits.json")
  for stored, step in ((right, 0), (wrong, 1)):
    monkeypatch.setattr(arithmetic, "bundled", lambda stored=stored: stored)
    bits.rewrite()
    assert json.loads(arithmetic.FILE.read_text()) == right._asdict() | {
      "version": right.version + step
    }
  _, outcome = check_bits("cpu")
  assert (outcome.passed, outcome.detail) == (False, "1 of 4 differ, first sampled tokens")


def test_the_changelog_describes_this_version():
  changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
  assert f"### Arithmetic {arithmetic.bundled().version}\n" in changelog


def test_score_prints_the_digest_of_the_logits_and_a_trace_names_its_arithmetic(tmp_path, capsys):
  np.save(tmp_path / "ids.npy", [3, 1, 4])
  flags = f"--model={FIXTURES}/transformers", f"--tokens={tmp_path}/ids.npy", "--backend=cpu"
  main(["score", *flags, "--digest"])
  main(["score", *flags, "--digest", f"--out={tmp_path}/logits.npy"])
  printed = capsys.readouterr()
  assert printed.out == f"{arithmetic.digest(np.load(tmp_path / 'logits.npy'))}\n" * 2
  version = arithmetic.bundled().version
  assert f"on {fnx.ops.resolve_backend('cpu')}, with arithmetic {version}" in printed.err
  main(["trace", *flags, f"--out={tmp_path}/trace.safetensors"])
  trace = read_trace(tmp_path / "trace.safetensors")
  assert (trace.backend, trace.arithmetic) == (fnx.ops.resolve_backend("cpu"), version)
  assert read_trace(FIXTURES / "trace_v1.safetensors").arithmetic is None


def test_prefixes_that_were_saved_with_numpys_logarithms_of_a_ggufs_rates_open(
  tmp_path, monkeypatch
):
  def off_by_one(negated, log=np.log):
    return np.nextafter(log(-negated), np.float32(9))

  def load():
    return fnx.load(FIXTURES / "gguf/m.gguf", dtype="float32", prefix_budget=2**20)

  monkeypatch.setattr(layout, "earlier_log_rates", off_by_one)  # as on some processor
  with monkeypatch.context() as earlier:
    earlier.setattr(layout, "_log_rates", off_by_one)
    engine = load()
  engine.prefixes.add(Prefix(np.int32([3, 1, 4]), "none", {"logits": np.zeros(3)}))
  engine.save_prefixes(tmp_path)
  assert weights_digest(load().weights) != weights_digest(engine.weights)
  (entry,) = prefixes.read(tmp_path, load().weights, lambda _: "today's")
  assert (entry.tokens.tolist(), entry.arrays) == ([3, 1, 4], {})

"""Parts and drafters with parameters, and parts that know where they are."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import fnx
from fnx.cli import main
from fnx.diagnostics import check_contract, record_trace
from fnx.model import DeltaRule, Read
from fnx.ple import HostGather
from fnx.speculative import Proposal
from fnx.train import token_logprobs
from fnx.weights import save
from tests.support import (
  FIXTURES,
  TINY,
  assert_same_bits,
  counting_compiles,
  some_tokens,
  tiny_engine,
  tiny_weights,
)
from tests.test_images import BOTH, PROMPT, seeing_engine

TOKENS = some_tokens(30)
SAMPLED = {"max_tokens": 12, "temperature": 2.0, "stop_tokens": [], "logprobs": 0}
DIRECTION = np.linspace(-1, 1, TINY.hidden_size, dtype=np.float32)


class Steer(struct.PyTreeNode):
  direction: jax.Array

  def __call__(self, streams, site):
    return jnp.where(site.is_reply, streams + self.direction[None], streams)


class Primed(struct.PyTreeNode):
  """The stock recurrence, from a state that is learnt, and with a gain."""

  first: jax.Array
  gain: jax.Array

  def start(self, site):
    return DeltaRule().start(site) + self.first

  def write(self, state, token):
    return DeltaRule().write(state, token._replace(beta=token.beta * self.gain))

  def read(self, state, token):
    return DeltaRule().read(state, token)


class Follower(struct.PyTreeNode):
  table: jax.Array

  def start(self, batch, capacity):
    return jnp.zeros(batch)

  def observe(self, params, memory, *_):
    return memory

  def propose(self, params, memory, request):
    drafts = [request.token]
    for _ in range(request.depth):
      drafts.append(self.table[drafts[-1]])
    return Proposal(jnp.stack(drafts[1:], 1), jnp.ones((len(memory), request.depth))), memory


def learnable(scale=1.0):
  return fnx.Parts(
    taps={"layers.0": Steer(scale * DIRECTION)},
    mixers={0: Primed(jnp.float32(0.1 * scale), jnp.float32(0.9))},
  )


def engine_with(parts, **options):
  return fnx.Engine(tiny_weights(), parts=parts, **options)


def seen(engine):
  reply = engine.generate(TOKENS, **SAMPLED)
  return reply.tokens, reply.logprobs, engine.logprobs([TOKENS], reply_start=9)


def test_the_contract_holds_with_parameters_and_a_steered_reply():
  assert [x for x in check_contract(tiny_weights(), parts=learnable()) if not x.passed] == []


def test_new_parameters_compile_nothing_and_give_a_new_engines_bits():
  engine = engine_with(learnable(), prefix_budget=2**22)
  before, other = seen(engine), learnable(3.0)
  with counting_compiles() as compiled:
    waits = engine.compilations
    engine.use_parts(other)
    after = seen(engine)
  assert (compiled, engine.compilations) == ([], waits)
  assert before != after == seen(engine_with(learnable(3.0)))
  engine.use_parts(fnx.Parts())
  assert seen(engine) == seen(tiny_engine())


def test_a_request_under_way_keeps_its_parameters():
  engine = engine_with(learnable())
  batch = engine.batch(1)
  begun, waiting = (batch.submit(TOKENS, **SAMPLED) for _ in range(2))
  batch.step()
  engine.use_parts(learnable(3.0))
  assert begun.result().logprobs == seen(engine_with(learnable()))[1]
  assert waiting.result().logprobs == seen(engine)[1]


def test_parameters_get_gradients_under_the_bits_of_decoding():
  engine = engine_with(learnable())
  reply = engine.generate(TOKENS, **SAMPLED)
  tokens = np.array([[*TOKENS, *reply.tokens]])
  model, gather = engine.model, HostGather(engine.weights.table)

  def total(parts, params):
    found = token_logprobs(model.clone(parts=parts), params, tokens, gather, reply_start=30)
    return found.sum(), found[0]

  step = fnx.jit(jax.grad(total, has_aux=True))
  gradients, found = step(learnable(), engine.weights.params)
  assert found[29:].tolist() == reply.logprobs
  for name, gradient in gradients.params.items():
    nudge = 4e-3 * gradient / np.linalg.norm(gradient)
    moved = learnable().given({"parts": {name: learnable().params[name] + nudge}})
    gain = float((step(moved, engine.weights.params)[1] - found).sum())
    assert gain == pytest.approx(float((nudge * gradient).sum()), rel=0.1), name


def test_only_the_reply_is_steered():
  engine = engine_with(fnx.Parts(taps={"layers.0": Steer(DIRECTION)}))
  stock = tiny_engine().score(TOKENS)
  assert_same_bits(engine.score(TOKENS), stock)
  differs = (engine.score(TOKENS, reply_start=20) != stock).any(1)
  assert differs.tolist() == [False] * 20 + [True] * 10


@pytest.mark.parametrize("change", ["in place", "rebound", "a number"])
def test_an_engine_follows_what_a_part_closes_over(change):
  held = {"vector": DIRECTION.copy(), "gain": 1.0}
  parts = fnx.Parts(taps={"layers.0": lambda x: x + held["gain"] * held["vector"][None]})
  engine = engine_with(parts)
  before = engine.logprobs([TOKENS])
  batch = engine.batch(1, drafter=None)
  if change == "in place":
    held["vector"] *= 0
  else:
    held |= {"vector": 0 * DIRECTION} if change == "rebound" else {"gain": 0.0}
  with pytest.raises(fnx.FnxError, match="leave what it closes over alone"):
    batch.submit(TOKENS, 1).result()
  assert before != engine.logprobs([TOKENS]) == tiny_engine().logprobs([TOKENS])


def test_a_part_that_differs_whenever_it_is_traced_is_refused():
  generator = np.random.default_rng(0)
  engine = engine_with(fnx.Parts(taps={"layers.0": lambda x: x + generator.normal()}))
  with pytest.raises(fnx.FnxError, match="from a seed"):
    engine.score(TOKENS)


def test_an_engine_follows_what_a_rule_closes_over():
  is_lax = np.zeros((), bool)
  engine = engine_with(fnx.Parts(acceptance=lambda x: jnp.where(is_lax.item(), x.drafts, x.draws)))
  strict = engine.generate(TOKENS, **SAMPLED)
  is_lax[()] = True
  lax = engine.generate(TOKENS, **SAMPLED)
  assert strict.accepted < strict.drafted and lax.accepted == lax.drafted


def test_a_drafters_parameters_are_data_as_an_argument_and_as_a_part():
  settings = {"max_tokens": 4, "depth": 2, "stop_tokens": []}
  serial = tiny_engine().generate(TOKENS, **settings | {"depth": 0}).tokens
  blank = jnp.zeros(TINY.vocab_size, jnp.int32)
  knowing = Follower(blank.at[np.array(serial[:2])].set(np.array(serial[1:3])))
  engine = engine_with(fnx.Parts(drafter=Follower(blank)))
  assert engine.generate(TOKENS, **settings).accepted == 0
  with counting_compiles() as compiled:
    given = engine.generate(TOKENS, drafter=knowing, **settings)
    engine.use_parts(fnx.Parts(drafter=knowing))
    as_a_part = engine.generate(TOKENS, **settings)
  assert compiled == []
  assert (given.tokens, given.accepted) == (as_a_part.tokens, as_a_part.accepted) == (serial, 2)


def test_parameters_are_saved_and_reach_the_command_line(tmp_path):
  save(tiny_weights(), tmp_path / "model")
  np.save(tmp_path / "tokens.npy", TOKENS)
  (tmp_path / "idea.py").write_text(f"from {__name__} import learnable\nparts = learnable()")
  learnable(3.0).save(tmp_path / "own.safetensors")
  names = {"model": "model", "tokens": "tokens.npy", "out": "out.npy", "idea": "idea.py"}
  names["idea_params"] = "own.safetensors"
  main(["score", *(f"--{flag}={tmp_path / name}" for flag, name in names.items())])
  assert_same_bits(np.load(tmp_path / "out.npy"), engine_with(learnable(3.0)).score(TOKENS))


def test_version_1_of_the_parameters_opens():
  loaded = learnable().load(FIXTURES / "parts_v1.safetensors").params
  assert list(loaded) == ["mixers.0.first", "mixers.0.gain", "taps.layers.0.direction"]
  for name, expected in learnable(3.0).params.items():
    assert_same_bits(loaded[name], expected)


def test_nothing_is_dropped_or_overwritten(tmp_path):
  path = tmp_path / "own.safetensors"
  learnable().save(path)
  narrow = fnx.Parts(taps={"layers.0": Steer(DIRECTION[:3])}, mixers=learnable().mixers)
  (tmp_path / "notes").write_text("mine")
  (tmp_path / "spoilt").write_bytes(path.read_bytes()[:-1] + b"\x01")
  for call, cause in (
    (lambda: engine_with(learnable()).save(tmp_path / "model"), "cannot hold this engine's parts"),
    (lambda: fnx.Parts(taps={"layers.0": abs}).save(path), "no parameters"),
    (lambda: learnable().save(tmp_path / "notes"), "exists, and is not"),
    (lambda: fnx.Parts(mixers=learnable().mixers).load(path), "holds taps.layers.0.direction"),
    (
      lambda: fnx.Parts(drafter=Follower(DIRECTION)).load(path),
      "lacks the parameter drafter.table",
    ),
    (lambda: narrow.load(path), r"float32 \[26\] in .* float32 \[3\]"),
    (lambda: learnable().load(tmp_path / "spoilt"), "damaged"),
  ):
    with pytest.raises(fnx.FnxError, match=cause):
      call()
  assert (tmp_path / "notes").read_text() == "mine"


class Records:
  def __init__(self):
    self.rows = collections.defaultdict(list)

  def __call__(self, name, positions, values, request_id):
    self.rows[request_id, name] += zip(positions.tolist(), values, strict=True)

  def assert_like(self, request_id, trace):
    for published, expected in trace.items():
      name = published.removeprefix("model.language_model.")
      positions, rows = zip(*self.rows[request_id, name], strict=True)
      if name.endswith("indexer.scores"):
        rows = [np.pad(x, (0, expected.shape[1] - len(x)), constant_values=-1) for x in rows]
      found = np.sort(rows) if name.endswith("gate.experts") else np.array(rows)
      assert_same_bits(found.reshape(expected.shape).astype(expected.dtype), expected, name)
      if "visual" not in name and name != "image_indices":
        assert positions == tuple(range(len(expected))), name


def reading_all(weights, trace):
  records = Records()
  return records, fnx.Engine(weights, parts=fnx.Parts(taps=dict.fromkeys(trace, Read(records))))


@pytest.mark.parametrize("rollback", ["trail", "replay"])
def test_a_read_gets_each_name_of_a_trace_once_for_each_kept_token_of_each_request(rollback):
  records, engine = reading_all(tiny_weights(), record_trace(tiny_engine(), TOKENS))
  batch = engine.batch(2, rollback=rollback, chunk=16)
  tickets = {length: batch.submit(TOKENS[:length], **SAMPLED) for length in (30, 21)}
  assert [ticket.request_id for ticket in tickets.values()] == [0, 1]
  for length, ticket in tickets.items():
    reply = ticket.result()
    assert 0 < reply.accepted < reply.drafted
    assert reply.logprobs == tiny_engine().generate(TOKENS[:length], **SAMPLED).logprobs
    fed = np.array([*TOKENS[:length], *reply.tokens[:-1]])
    records.assert_like(reply.request_id, record_trace(tiny_engine(), fed))


def test_a_read_reaches_the_tower_and_scoring():
  trace = record_trace(seeing_engine(), PROMPT, images=BOTH)
  trace = {x: y for x, y in trace.items() if "visual" in x or x.endswith(("_ids", "_indices"))}
  records, engine = reading_all(seeing_engine().weights, trace)
  scores = engine.logprobs([[1, 2], [*PROMPT, 3]], images=[None, BOTH])
  records.assert_like(scores[1].request_id, trace)


def test_a_read_that_raises_ends_only_its_own_request():
  def fussy(name, positions, values, request_id):
    assert request_id

  batch = engine_with(fnx.Parts(taps={"tokens": Read(fussy)})).batch(2)
  first, second = (batch.submit(TOKENS, **SAMPLED) for _ in range(2))
  assert second.result().tokens == tiny_engine().generate(TOKENS, **SAMPLED).tokens
  with pytest.raises(AssertionError):
    first.result()


@pytest.mark.parametrize(
  "taps",
  [
    {"layers.1.ple.ple_embedding.row_ids": Read(print)},
    {"layers.0.ple.ple_embedding.row_ids": abs},
    {"layers.1.self_attn.indexer.blocks": abs},
  ],
)
def test_a_name_that_a_tap_cannot_reach_is_refused(taps):
  with pytest.raises(fnx.FnxError, match=next(iter(taps))):
    engine_with(fnx.Parts(taps=taps)).score(TOKENS)


def test_a_trace_keeps_only_the_names_that_are_asked_for():
  some = functools.partial(record_trace, tiny_engine(), TOKENS)
  whole, trace = some(), some(names=["layers.*.mlp.gate", "mtp.lm_head"])
  gates = {f"model.language_model.layers.{i}.mlp.gate" for i in range(2)}
  assert trace.keys() == {"tokens", "mtp.lm_head", *gates}
  for name in trace:
    assert_same_bits(trace[name], whole[name])
  with pytest.raises(fnx.FnxError, match=r"no activation is named layers\.9"):
    some(names="layers.9")

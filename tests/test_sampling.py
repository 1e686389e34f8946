import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError, ops
from fnx.engine import Settings
from fnx.reference import reference_draw
from fnx.speculative import Sampler, sampling_noise
from tests.support import KERNELS_HERE, XLA, assert_same_bits
from tests.test_ops import normal
from tests.twin import ops as twin

VOCAB = 101
SETTINGS = st.fixed_dictionaries(
  {
    "temperature": st.sampled_from([0.0, 0.3, 1.0, 5.0]),
    "top_k": st.sampled_from([0, 1, 5, 64, 65, 500]),
    "top_p": st.sampled_from([1.0, 0.0, 0.5, 0.93]),
    "min_p": st.sampled_from([0.0, 0.2, 1.0]),
    "presence_penalty": st.sampled_from([0.0, 1.5, -1.0]),
  }
)
default_and_xla = pytest.mark.parametrize("backend", ["auto", XLA])


@functools.partial(jax.jit, static_argnames="backend")
def sample(logits, positions, sampler, drafts=None, backend="auto"):
  drafts = np.zeros((*positions.shape, 0), int) if drafts is None else drafts
  given = sampler.draws(logits, positions, drafts)
  return ops.draw(given, with_probabilities=True, backend=backend)


def draws(chances, count=4000, backend="auto", **settings):
  logits = np.broadcast_to(np.log(chances, dtype=np.float32), (1, count, len(chances)))
  drawn = sample(
    logits, np.arange(count)[None], Sampler.of(len(chances), **settings), backend=backend
  )
  return np.asarray(drawn.tokens)[0]


def stacked(rows):
  return jax.tree.map(lambda *each: np.concatenate(each), *rows)


@default_and_xla
@given(SETTINGS, st.integers(0, 2**64 - 1))
def test_draws_equal_the_reference_sampler(backend, settings, seed):
  generator, sampling = np.random.default_rng(seed), Sampler.of(VOCAB, **settings, seed=seed)
  logits = generator.normal(0, 2, (1, 12, VOCAB)).astype(np.float32)
  seen = generator.integers(VOCAB, size=(1, 12, 15))
  drawn = sample(logits, np.arange(12)[None] + 7, sampling, drafts=seen, backend=backend)
  for t, token in enumerate(np.asarray(drawn.tokens[0])):
    noise = twin.noise(seed, t + 7, VOCAB)
    assert token == reference_draw(logits[0, t], noise, seen=seen[0, t], **settings)


@pytest.mark.skipif(not KERNELS_HERE, reason="needs kernels")
@pytest.mark.parametrize("size", [67, 9001])
def test_every_kernel_draws_the_twins_tokens_with_the_same_bits(size):
  settings = [  # temperature, top-k, top-p, min-p
    *((0, 0, 1, 0), (1, 0, 1, 0), (2, 20, 0.8, 0), (3, 1, 1, 0), (3, 1500, 0.99, 0)),
    *((2, 0, 0.5, 0), (2, 0, 0, 0), (2, 0, 1, 0.3), (0.05, 0, 0.999, 0)),
  ]
  names = "temperature", "top_k", "top_p", "min_p"
  names += "repetition_penalty", "frequency_penalty", "presence_penalty"
  penalties = [(1.3, 0.7, 0.4) if row % 2 else (1, 0, 0) for row in range(len(settings))]
  sampler = stacked(
    Sampler.of(
      size,
      range(30),
      logit_bias={3: 0.3},
      seed=2**40 + row,
      **dict(zip(names, (*each, *penalties[row]), strict=True)),
    )
    for row, each in enumerate(settings)
  )
  sampler.counts[:, 20:60:3] = 2
  logits = 2 * normal(len(settings), 5, size)
  logits[:, 1] = np.round(logits[:, 1])  # ties, some of them between -0 and 0
  logits[:, 2, ::2] = -1e30
  logits[:, 3] += 20 * (np.arange(size) % 1024 < 19)  # the best crowd into a few threads
  logits[:, 4] = 1
  positions = np.tile(np.arange(5), (len(settings), 1))
  drafts = np.stack([logits.argmax(2), positions - 1], 2)
  first, *others = (sample(logits, positions, sampler, drafts, x) for x in KERNELS_HERE)
  for other in others:
    jax.tree.map(assert_same_bits, other, first)
  for (row, t), token in np.ndenumerate(first.tokens):
    counts = sampler.counts[row] + (drafts[row, t, :, None] == np.arange(size)).sum(0)
    given = sampler.bias[row], sampler.in_prompt[row], counts, *penalties[row]
    assert token == twin.draw(twin.steered(logits[row, t], *given), t, 2**40 + row, *settings[row])
  in_xla = sample(logits[:, :4], positions[:, :4], sampler, drafts[:, :4], "xla")
  np.testing.assert_allclose(first.confidences[:, :4], in_xla.confidences, 1e-4)
  np.testing.assert_allclose(first.probabilities[:, :4], in_xla.probabilities, 1e-3, 1e-5)


@pytest.mark.parametrize("backend", KERNELS_HERE)
def test_logits_that_are_not_finite_still_give_an_id(backend):
  logits = np.float32([[[1, np.nan, 2], [np.inf, 1, np.inf], [-np.inf, 1, -np.inf]]])
  for settings in (
    {},
    {"temperature": 1, "top_k": 2, "top_p": 0.4},
    {"temperature": 1, "top_p": 0},
  ):
    drawn = sample(logits, np.zeros((1, 3), int), Sampler.of(3, **settings), backend=backend)
    assert drawn.tokens.tolist() == [[0, 0, 1]]


def test_draws_follow_the_target_over_positions_and_over_seeds():
  chances = [0.1, 0.6, 0.3]
  np.testing.assert_allclose(np.bincount(draws(chances, temperature=1)) / 4000, chances, atol=0.03)
  seeds = stacked(Sampler.of(3, temperature=1, seed=i) for i in range(4000))
  logits = np.broadcast_to(np.log(chances, dtype=np.float32), (4000, 1, 3))
  tokens = sample(logits, np.zeros((4000, 1), int), seeds).tokens
  np.testing.assert_allclose(np.bincount(tokens[:, 0]) / 4000, chances, atol=0.03)


@default_and_xla
@pytest.mark.parametrize(
  ("settings", "allowed"),
  [
    ({"temperature": 0}, {1}),
    ({"temperature": 1, "top_k": 2}, {1, 2}),
    ({"temperature": 1, "top_p": 0.5}, {1, 2}),
    ({"temperature": 1, "min_p": 0.5}, {1, 2, 3}),
    ({"temperature": 1e-30}, {1, 2, 3}),
  ],
)
def test_ties_go_to_the_lower_id(settings, allowed, backend):
  assert set(draws([0.1, 0.3, 0.3, 0.3], backend=backend, **settings)) == allowed


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_a_confident_draft_is_accepted_more_often(temperature):
  target, error = np.random.default_rng(0).normal(0, 2, (2, 1, 4000, 4)).astype(np.float32)
  rest = np.arange(4000)[None], Sampler.of(target.shape[2], temperature=temperature)
  drafts, confidence, _ = sample(target + error / 2, *rest)
  accepted, sure = np.asarray(drafts == sample(target, *rest).tokens), np.asarray(confidence > 0.8)
  assert accepted[sure].mean() > 0.9 > 0.7 > accepted[~sure].mean()


def test_noise_depends_on_seed_position_and_id_alone():
  def noise(seed, position, size=50):
    return np.asarray(sampling_noise(seed, position, size))

  np.testing.assert_array_equal(noise(1, 9, size=77)[:50], noise(1, 9))
  for other in (noise(2, 9), noise(1 + 2**32, 9), noise(1, 10)):
    assert (other != noise(1, 9)).all()
  if ops.resolve_backend() != "xla":
    assert_same_bits(noise(1 + 2**32, 9), twin.noise(1 + 2**32, 9, 50))


@pytest.mark.parametrize(
  "setting",
  [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 1.5}, {"top_p": 2}, {"seed": -1}],
)
def test_a_setting_out_of_range_is_refused_by_name(setting):
  with pytest.raises(FnxError, match=next(iter(setting))):
    Settings(**setting)

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError
from fnx.reference import reference_draw
from fnx.speculative import Sampling, sample, sampling_noise
from fnx.speculative.sampling import sample_with_confidence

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


def draws(chances, count=4000, **settings):
  logits = np.broadcast_to(np.log(chances, dtype=np.float32), (1, count, len(chances)))
  seen = np.zeros(logits.shape, bool)
  return np.asarray(sample(logits, np.arange(count)[None], seen, Sampling.of(**settings)))[0]


@given(SETTINGS, st.integers(0, 2**64 - 1))
def test_draws_equal_the_reference_sampler(settings, seed):
  generator, sampling = np.random.default_rng(seed), Sampling.of(**settings, seed=seed)
  logits = generator.normal(0, 2, (1, 12, VOCAB)).astype(np.float32)
  seen = generator.random(logits.shape) < 0.3
  for t, token in enumerate(sample(logits, np.arange(12)[None] + 7, seen, sampling)[0]):
    noise = np.asarray(sampling_noise(sampling.seed[0], t + 7, VOCAB))
    assert token == reference_draw(logits[0, t], noise, seen=np.flatnonzero(seen[0, t]), **settings)


def test_draws_follow_the_target_over_positions_and_over_seeds():
  chances = [0.1, 0.6, 0.3]
  np.testing.assert_allclose(np.bincount(draws(chances, temperature=1)) / 4000, chances, atol=0.03)
  seeds = jax.tree.map(
    lambda *rows: np.concatenate(rows), *(Sampling.of(temperature=1, seed=i) for i in range(4000))
  )
  logits = np.broadcast_to(np.log(chances, dtype=np.float32), (4000, 1, 3))
  tokens = sample(logits, np.zeros((4000, 1), int), np.zeros(logits.shape, bool), seeds)
  np.testing.assert_allclose(np.bincount(tokens[:, 0]) / 4000, chances, atol=0.03)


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
def test_ties_go_to_the_lower_id(settings, allowed):
  assert set(draws([0.1, 0.3, 0.3, 0.3], **settings)) == allowed


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_a_confident_draft_is_accepted_more_often(temperature):
  target, error = np.random.default_rng(0).normal(0, 2, (2, 1, 4000, 4)).astype(np.float32)
  rest = np.arange(4000)[None], np.zeros(target.shape, bool), Sampling.of(temperature=temperature)
  drafts, confidence = sample_with_confidence(target + error / 2, *rest)
  accepted, sure = np.asarray(drafts == sample(target, *rest)), np.asarray(confidence > 0.8)
  assert accepted[sure].mean() > 0.9 > 0.7 > accepted[~sure].mean()


def test_noise_depends_on_seed_position_and_id_alone():
  def noise(seed, position, size=50):
    return np.asarray(sampling_noise(Sampling.of(seed=seed).seed[0], position, size))

  np.testing.assert_array_equal(noise(1, 9, size=77)[:50], noise(1, 9))
  for other in (noise(2, 9), noise(1 + 2**32, 9), noise(1, 10)):
    assert (other != noise(1, 9)).all()


@pytest.mark.parametrize(
  "setting",
  [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 1.5}, {"top_p": 2}, {"seed": -1}],
)
def test_a_setting_out_of_range_is_refused_by_name(setting):
  with pytest.raises(FnxError, match=next(iter(setting))):
    Sampling.of(**setting)

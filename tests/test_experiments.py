import itertools

import jax
import numpy as np
import pytest

from experiments import gpu_plan, ple_structure
from experiments.support import offline_cards
from experiments.support.cache_policies import POLICIES
from experiments.support.scripted import sliding_router
from fnx import ops
from fnx.diagnostics import harness
from fnx.model import Site
from fnx.weights import PRESETS


def test_four_simulated_tokens_touch_as_many_experts_as_real_ones():
  def route(logits, position):
    return sliding_router(logits, Site(PRESETS["slice"], 0, position))[1]

  logits = np.random.default_rng(0).standard_normal((100, 64), np.float32)
  experts = np.asarray(jax.vmap(route)(logits, np.arange(100)))
  assert {len(np.unique(experts[i : i + 4])) for i in range(97)} == {26, 27}


def test_arms_alternate_and_share_the_number_of_each_pass():
  calls = []
  arms = {name: lambda number, name=name: calls.append(f"{name}{number}") or {} for name in "AB"}
  harness.alternate(arms, 2, "")
  assert calls == ["A0", "B0", "B1", "A1", "A2", "B2", "B3", "A3"]


@pytest.mark.parametrize(
  ("seconds", "floor", "verdict"),
  [
    ((0.9, 0.94), 0, "faster"),
    ((1.06, 2), 0, "slower"),
    ((0.5, 0.96), 0, "same"),
    ((0.5, 2), 0, "same"),
    ((0.9, 0.9), 0.2, "same"),
  ],
)
def test_a_difference_counts_only_if_both_pairs_show_it(seconds, floor, verdict):
  trial, base = (harness.Trial([{"seconds": s} for s in pair]) for pair in (seconds, (1, 1)))
  assert trial.against(base, floor=floor) == verdict


def test_the_structure_probe_finds_what_was_planted_and_nothing_in_noise():
  tables = ple_structure.planted(2048, 32), np.random.default_rng(0).normal(size=(2048, 32))
  planted, noise = (ple_structure.probe(*ple_structure.quantised(table)) for table in tables)
  assert (planted["svd_rank"], planted["dct_terms"], noise["duplicates"]) == (2, 3, 0)
  assert min(noise["svd_rank"], noise["dct_terms"]) > 23 and 3.7 < noise["code_bits"] < 4
  assert planted["duplicates"] >= 0.25 and planted["neighbour_cos"] > 0.9
  assert abs(noise["neighbour_cos"]) < 0.02 and planted["pq_loss"] < noise["pq_loss"] / 4
  assert min(planted["zstd"], planted["xz"]) > 2 > 1.2 > max(noise["zstd"], noise["xz"])


def test_the_gpu_plan_multiplies_loops_out_and_refuses_one_that_waits_for_the_host():
  def work(fn):
    return offline_cards.count_work(jax.jit(fn).lower(np.ones((2, 3, 9), "f4")).compile().as_text())

  def repeated(times):
    return work(lambda x: jax.lax.fori_loop(0, times, lambda _, x: jax.numpy.sin(x), x))

  assert work(jax.numpy.sin) == {"launches": 1, "host_syncs": 0}
  assert repeated(200)["launches"] - repeated(100)["launches"] >= 100
  assert not repeated(100)["host_syncs"]
  looped = work(lambda x: ops.tokenwise(jax.numpy.tanh, x))
  assert (looped["waiting_loops"], looped["host_syncs"]) == (1, 2)

  sound = {"waiting_loops": 0, "host_syncs": 1, "fits": True, "xla_kernels": []}
  sound |= {"program": "decode", "weights": "mlx", "cards": 1}
  assert not gpu_plan.faults([sound], [])
  assert "waits for the host" in gpu_plan.faults([sound | looped], [])[0]
  said = (
    "Compiling entry function '_ZN3fnx4cuda3runINS0_4DrawEEEvT_j' for 'sm_90'\n"
    "  8 bytes stack frame, 4 bytes spill stores, 12 bytes spill loads\nUsed 64 registers"
  )
  assert gpu_plan.faults([], offline_cards.resources(said)) == ["Draw spills registers"]


def test_the_gpu_plan_finds_every_kind_of_instruction_whose_bits_are_a_cards_own():
  exact = "fma.rn.f32", "div.rn.f32", "mul.rn.f64", "mad.lo.s32", "mma.sync.m16n8k16.s32.s8.s8.s32"
  own = ["add.f32", "div.full.f32", "ex2.approx.f32", "mma.sync.f32.bf16", "mul.rn.ftz.f32"]
  ptx = "".join(f"\t@!%p1 {name} \t%f1, %f2;\n" for name in (*exact, *own))
  assert offline_cards.inexact_instructions(ptx) == own


def fewest_misses(steps, slots, held=frozenset()):
  """By trying every choice of what to keep."""
  if not steps:
    return 0
  at_hand = held | set(steps[0])
  choices = itertools.combinations(at_hand, min(slots, len(at_hand)))
  return len(at_hand - held) + min(fewest_misses(steps[1:], slots, frozenset(x)) for x in choices)


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_the_optimum_is_the_best_that_any_cache_can_do(slots):
  for steps in np.random.default_rng(slots).integers(5, size=(10, 6, 2)).tolist():
    misses = {name: sum(policy(steps, slots)) for name, policy in POLICIES.items()}
    assert misses["optimum"] == min(misses.values()) == fewest_misses(steps, slots)


def test_each_policy_drops_what_its_name_says():
  steps = [[item] for item in (1, 1, 1, 2, 3, 2, 4, 2, 1)]
  misses = ["".join(map(str, policy(steps, 2))) for policy in POLICIES.values()]
  assert misses == ["100110101", "100110111", "100111100", "100110100"]

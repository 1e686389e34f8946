import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnx import ops
from fnx.ops.backend import plain as plain_forms
from tests.support import assert_same_bits, both_dtypes, every_backend, every_form


def normal(*shape, seed=0, dtype="float32"):
  return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(jnp.dtype(dtype))


@every_backend
@both_dtypes
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 77), (3, 1), (37, 1152), (515, 1031)])
def test_a_row_of_a_matmul_has_the_same_bits_wherever_it_sits(backend, dtype, outputs, inputs):
  x, weight = normal(199, inputs), normal(outputs, inputs, seed=1, dtype=dtype)
  matmul = functools.partial(ops.matmul, weight=weight, backend=backend)
  whole, rounded = np.asarray(matmul(x)), x.astype(weight.dtype).astype(np.float64)
  np.testing.assert_allclose(whole, rounded @ weight.astype(np.float64).T, atol=1e-3)
  for rows in (1, 7):
    for start in range(5):
      assert_same_bits(matmul(x[start : start + rows]), whole[start : start + rows])


@every_backend
@both_dtypes
def test_a_routed_row_has_the_same_bits_whatever_shares_its_expert(backend, dtype):
  x, stack = normal(61, 48), normal(6, 19, 48, dtype=dtype)
  experts = np.random.default_rng(0).integers(6, size=61)
  routed = functools.partial(ops.expert_matmul, stack=stack, backend=backend)
  whole = np.asarray(routed(x, experts))
  for i in range(61):
    assert_same_bits(routed(x[i : i + 1], experts[i : i + 1]), whole[i : i + 1])


@every_form
def test_only_routed_experts_are_computed(form):
  x, stack, experts = normal(23, 9), normal(5, 7, 9), np.array([0, 3, 3] * 8)[:23]
  stack[[1, 2, 4]] = np.nan
  expected = np.einsum("NI,NOI->NO", x, stack[experts])
  np.testing.assert_allclose(ops.expert_matmul(x, experts, stack, **form), expected, atol=1e-5)


@every_backend
def test_tokenwise_gives_the_same_bits_at_any_batch_and_length(backend):
  def mixed(x):
    return jax.nn.softmax(x * x[0] + x[1] * x)

  x = normal(3, 30, 5, 333)
  mapped = jax.jit(functools.partial(ops.tokenwise, mixed, backend=backend))
  assert ("custom_call" in mapped.lower(x).as_text()) == (backend != "xla")
  assert_same_bits(mapped(x[2:, 17:18]), np.asarray(mapped(x))[2:, 17:18])


@every_form
def test_the_delta_rule_follows_its_recurrence(form):
  memory, values = normal(1, 2, 5, 70), normal(1, 41, 2, 70)
  queries, keys = normal(2, 1, 41, 2, 5) / 3
  log_decays, betas = -np.abs(normal(1, 41, 2)), 1 / (1 + np.exp(normal(1, 41, 2, seed=1)))
  outputs, deltas = ops.delta_rule(memory, queries, keys, values, log_decays, betas, **form)
  advanced = ops.advance_memory(
    memory, keys, deltas, log_decays, np.array([41]), backend=form.get("backend", "xla")
  )
  for head, matrix in enumerate(memory[0].astype(np.float64)):
    for t in range(41):
      at = (0, t, head)
      matrix *= np.exp(log_decays[at])
      matrix += np.outer(keys[at], betas[at] * (values[at] - keys[at] @ matrix))
      np.testing.assert_allclose(np.asarray(outputs)[at], queries[at] @ matrix, atol=1e-5)
    np.testing.assert_allclose(advanced[0, head], matrix, atol=1e-5)


@every_backend
@pytest.mark.parametrize(("length", "width"), [(6, 40), (6, 128), (9, 128)])
def test_the_delta_rule_has_the_same_bits_however_its_tokens_are_cut(backend, length, width):
  memory, values = normal(2, 5, 9, width), normal(2, length, 5, width)
  queries, keys = normal(2, 2, length, 5, 9) / 3
  log_decays, betas = np.abs(normal(2, 2, length, 5))
  tokens = queries, keys, values, -log_decays, betas
  outputs, deltas = ops.delta_rule(memory, *tokens, backend=backend)
  stops = np.array([length, length - 1])
  whole = ops.advance_memory(memory, keys, deltas, tokens[3], stops, backend=backend)
  for t in range(length):
    one = [x[:, t : t + 1] for x in tokens]
    output, delta = ops.delta_rule(memory, *one, backend=backend)
    memory = ops.advance_memory(memory, one[1], delta, one[3], stops - t, backend=backend)
    assert_same_bits(output, np.asarray(outputs)[:, t : t + 1])
  assert_same_bits(memory, whole)

  keys[0, 3] = np.nan  # as that of a draft which is left out
  blanked = np.asarray(ops.delta_rule(normal(2, 5, 9, width), *tokens, backend=backend))
  assert np.isnan(blanked[:, 0, 3:]).all()
  assert_same_bits(blanked[:, 0, :3], np.asarray([outputs, deltas])[:, 0, :3])
  assert_same_bits(blanked[:, 1], np.asarray([outputs, deltas])[:, 1])


@every_form
def test_block_ids_are_wider_than_16_bits(form):
  pooled = np.ones((1, 65_537, 2), np.float32)
  pooled[0, -2:] = 2
  query, position = np.ones((1, 1, 1, 2), np.float32), np.array([[65_537 * 4 - 1]])
  chosen = ops.select_blocks(query, pooled, position, block=4, budget=2, **form)
  assert chosen.tolist() == [[[65_535, 65_536]]]


@every_form
def test_tied_blocks_go_to_the_earlier_and_unfinished_ones_are_never_chosen(form):
  pooled = np.array([-1, -0.0, 0, -2, 5, 9, np.nan], np.float32).reshape(1, 7, 1)
  queries, positions = np.ones((1, 2, 1, 1), np.float32), np.array([[22, 23]])
  chosen = ops.select_blocks(queries, pooled, positions, block=4, budget=3, **form)
  assert chosen.tolist() == [[[0, 1, 4], [0, 4, 5]]]


@every_form
def test_attention_over_several_pages_reads_only_the_selected_keys_at_any_capacity(form):
  queries, (keys, values) = normal(1, 1, 14, 6), normal(2, 1, 900, 2, 6)
  blocks = np.arange(1, 200, 2)[None, None]
  visible = [*(4 * blocks.reshape(-1, 1) + np.arange(4)).ravel(), 800, 801]
  hidden = np.setdiff1d(np.arange(900), visible)
  keys[:, hidden] = values[:, hidden] = np.nan

  def attend(capacity):
    caches = keys[:, :capacity], values[:, :capacity]
    return np.asarray(
      ops.sparse_attention(queries, *caches, blocks, np.array([[801]]), block=4, **form)
    )

  if isinstance(form["backend"], str):
    assert_same_bits(attend(802), attend(900))
  for head, output in enumerate(attend(900)[0, 0]):
    weights = np.exp(keys[0, visible, head // 7] @ queries[0, 0, head] / np.sqrt(6))
    np.testing.assert_allclose(
      output, weights @ values[0, visible, head // 7] / weights.sum(), atol=1e-5
    )


@every_backend
@pytest.mark.parametrize("budget", [3, 300])
def test_a_scan_in_several_merges_finds_the_best_blocks_and_the_earliest_of_ties(budget, backend):
  generator = np.random.default_rng(0)
  pooled = generator.integers(-40, 40, (2, 20_000, 1)).astype(np.float32)
  positions = np.array([[3, 4 * budget + 3, 32_766, 32_771, 79_999], [79_990] * 5])
  chosen = ops.select_blocks(
    np.ones((2, 5, 1, 1), "f4"), pooled, positions, block=4, budget=budget, backend=backend
  )
  for (row, token), position in np.ndenumerate(positions):
    scores = np.maximum(pooled[row, : (position + 1) // 4, 0], 0)
    best = np.sort(np.argsort(-scores, kind="stable")[:budget])
    assert np.asarray(chosen)[row, token, : len(best)].tolist() == best.tolist()


@every_form
def test_nothing_allocates_queries_by_context(form):
  def attend(queries, cache, pooled, positions):
    blocks = ops.select_blocks(queries, pooled, positions, block=4, budget=16, **form)
    return ops.sparse_attention(queries, cache, cache, blocks, positions, block=4, **form)

  def scratch(capacity):
    shapes = [(1, 256, 4, 8), (1, capacity, 2, 8), (1, capacity // 4, 8)]
    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    program = jax.jit(attend).lower(*arrays, np.zeros((1, 256), np.int32)).compile()
    return program.memory_analysis().temp_size_in_bytes

  assert scratch(2**20) == scratch(2**16)


@every_backend
def test_norms_and_gated_means_are_right_and_have_the_same_bits_for_a_lone_token(backend):
  x, offsets = normal(2, 9, 3, 45), normal(3, 45)
  gates = normal(2, 9, 3, 45, seed=1) * np.geomspace(0.01, 300, 45, dtype=np.float32)
  norm = jax.jit(lambda x: ops.rms_norm(x, offsets, 1e-6, backend=backend))
  mean = jax.jit(functools.partial(ops.gated_mean, backend=backend))
  rms = np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6)
  np.testing.assert_allclose(norm(x), x / rms * (1 + offsets), rtol=1e-6)
  sigmoids = (1 + np.tanh(gates.astype(float) / 2)) / 2
  np.testing.assert_allclose(mean(gates, x), (sigmoids * x).mean(2), atol=5e-7)
  assert_same_bits(norm(x[1:, 4:5]), np.asarray(norm(x))[1:, 4:5])
  assert_same_bits(mean(gates[1:, 4:5], x[1:, 4:5]), np.asarray(mean(gates, x))[1:, 4:5])
  assert np.isnan(mean(gates * np.nan, x)).all()


@every_backend
def test_many_routed_rows_have_the_bits_of_a_few(backend):
  x, stack = normal(130, 1, 70), normal(300, 150, 70, dtype="bfloat16")
  experts = np.random.default_rng(0).choice([0, 7, 299], (130, 3), p=[0.8, 0.01, 0.19])
  whole = np.asarray(ops.expert_matmul(x, experts, stack, backend=backend))
  assert_same_bits(ops.expert_matmul(x[-9:], experts[-9:], stack, backend=backend), whole[-9:])
  rounded = x.astype(stack.dtype).astype(float)
  expected = np.einsum("NI,NKOI->NKO", rounded[:, 0], stack[experts].astype(float))
  np.testing.assert_allclose(whole, expected, atol=1e-4)


@every_backend
def test_attention_gives_a_token_the_same_bits_alone_and_among_many(backend):
  queries, (keys, values) = normal(1, 70, 10, 264), normal(2, 1, 300, 2, 264)
  blocks, positions = np.tile(np.arange(10, 46), (1, 70, 1)), 230 + np.arange(70)[None]
  attend = functools.partial(ops.sparse_attention, block=4, backend=backend)
  whole = np.asarray(attend(queries, keys, values, blocks, positions))
  alone = attend(queries[:, -2:-1], keys, values, blocks[:, -2:-1], positions[:, -2:-1])
  assert_same_bits(alone, whole[:, -2:-1])
  plain = attend(queries, keys, values, blocks, positions, backend=plain_forms())
  np.testing.assert_allclose(whole, plain, atol=1e-5)


@every_form
@both_dtypes
def test_the_convolution_follows_its_window(form, dtype):
  x, window, taps = normal(2, 5, 70), normal(2, 6, 70), normal(70, 4, dtype=dtype)
  outputs, trail = ops.causal_conv(x, window, taps, 2, **form)
  assert_same_bits(trail, np.concatenate([window, x], axis=1))
  sums = sum(taps[:, i].astype(float) * np.asarray(trail)[:, 2 * i :][:, :5] for i in range(4))
  np.testing.assert_allclose(outputs, sums / (1 + np.exp(-sums)), atol=1e-5)


@every_form
@both_dtypes
def test_a_cache_takes_rounded_values_and_drops_those_past_its_end(form, dtype):
  cache, values = np.zeros((2, 4, 3, 5), ops.cache_dtype(dtype)), normal(2, 2, 3, 5)
  written = ops.read_cache(
    ops.write_cache(jnp.array(cache), np.array([[0, 1], [3, 4]]), values, **form)
  )
  expected, rounded = np.zeros(cache.shape, np.float32), values.astype(jnp.dtype(dtype))
  expected[0, :2], expected[1, 3] = rounded[0], rounded[1, 0]
  assert_same_bits(written, expected)


@every_form
@both_dtypes
def test_a_biased_product_is_right_and_a_row_has_the_same_bits_among_fewer(form, dtype):
  x, weight, bias = normal(71, 419), normal(83, 419, dtype=dtype), normal(83)
  found = ops.biased_product(x, weight, bias, **form)
  expected = x.astype(weight.dtype).astype(np.float64) @ weight.astype(np.float64).T + bias
  np.testing.assert_allclose(found, expected, atol=1e-4)
  if isinstance(form["backend"], str):
    assert_same_bits(found[30:37], ops.biased_product(x[30:37], weight, bias, **form))


@every_form
@pytest.mark.parametrize(("may_round", "tolerance"), [(False, 2e-5), (True, 0.02)])
def test_dense_attention_reads_only_the_real_keys(form, may_round, tolerance):
  queries, keys, values = normal(3, 600, 2, 36, dtype="bfloat16").astype(np.float32) * 2
  count = 531
  scores = np.einsum("QHD,KHD->HQK", queries, keys[:count], dtype=np.float64) / np.sqrt(36)
  weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
  expected = np.einsum("HQK,KHD->QHD", weights, values[:count])
  keys[count:] = values[count:] = np.nan
  attend = functools.partial(ops.dense_attention, may_round=may_round, **form)
  found = attend(queries, keys, values, np.int32(count))
  np.testing.assert_allclose(found, expected, atol=tolerance)
  if isinstance(form["backend"], str):
    assert_same_bits(found[:count], attend(queries[:count], keys[:count], values[:count], count))


@every_form
def test_dense_attention_allocates_no_square_of_scores(form):
  x = jax.ShapeDtypeStruct((65_536, 1, 8), np.float32)
  compiled = ops.dense_attention.lower(x, x, x, np.int32(9), **form).compile()
  assert compiled.memory_analysis().temp_size_in_bytes < 65_536**2 / 16

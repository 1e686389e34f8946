"""What training minimises: next-token loss, and a term each for head, indexer and router."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from fnx import ops
from fnx.config import Config
from fnx.model import FlashNext, Gather, State, initial_draft_state, initial_state, taps
from fnx.model.functions import run_trunk
from fnx.model.step import Step
from fnx.train.logprobs import chosen_logprobs, facts_from_the_start, in_pieces, read_out

# The head learns to read its own streams from the second step on; deeper steps work alike.
_DRAFT_STEPS = 2
SHARES = {"next_token": 1.0, "draft": 0.5, "indexer": 0.1, "balance": 0.01}

Trainable = dict[str, Any]  # "params", and "tables" with one array per PLE layer


def losses(
  model: FlashNext, trainable: Trainable, windows: jax.Array, row_ids: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
  """The total and its terms, for windows [B, T + 1] and row ids [B, T, PLE layers, heads]."""
  config = model.config
  params = trainable["params"]
  tokens = windows[:, :-1]
  batch, width = tokens.shape
  notes: list[tuple[tuple[str, ...], Any]] = []

  def run(method: Callable[..., Any], state: State, step: Step, *args: Any, **how: Any) -> Any:
    outputs, sown = taps.apply(model, params, method, state, step, *args, **how)
    notes.extend((path, found[0]) for path, found in sown.items())
    return outputs

  state = initial_state(model, batch, width)
  step = Step.of(config, state, tokens, gather_from(trainable["tables"], row_ids))
  # A model that is trained from scratch is small, and would lose a quarter of its speed.
  rematerialise = model.exact
  _, trail = run(run_trunk, state, step, rematerialise)  # the terms take the logits in pieces
  streams = trail.streams[-1]
  terms = {"next_token": -chosen_logprobs(model, params, trail, windows).mean()}
  facts = facts_from_the_start(tokens, trail)

  def draft_loss(hidden: jax.Array, streams: jax.Array, facts: Any) -> jax.Array:
    """A draft is kept if it equals the trunk's draw, so the head imitates the trunk."""
    target = lax.stop_gradient(jax.nn.softmax(read_out(model, params, streams, facts)))
    logits = model.ops.matmul(hidden, model.bind({"params": params}).lm_head.matrix)
    return optax.softmax_cross_entropy(logits, target)

  drafts = []
  for ahead in range(1, _DRAFT_STEPS * config.mtp_num_hidden_layers + 1):
    state = initial_draft_state(model, batch, width)
    step = Step.of(config.of_the_draft_head, state, jnp.roll(tokens, -ahead, axis=1))
    hidden, trail = run(FlashNext.draft, state, step, trail.streams[-1], of_head=True)
    later = jax.tree.map(lambda x, ahead=ahead: x[:, ahead:], (streams, facts))
    drafts.append(in_pieces(draft_loss, config.vocab_size, hidden[:, :-ahead], *later).mean())

  attention = [found for path, found in notes if path[-2:] == ("self_attn", "queries_and_keys")]
  indexers = [found for path, found in notes if path[-2:] == ("indexer", "queries_and_keys")]
  terms["draft"] = _mean(drafts)
  terms["indexer"] = _mean(
    [_indexer_loss(config, *one, *other) for one, other in zip(attention, indexers, strict=True)]
  )
  terms["balance"] = _mean([_balance(*found) for path, found in notes if path[-1] == "routing"])
  return jnp.stack([SHARES[name] * term for name, term in terms.items()]).sum(), terms


def gather_from(tables: list[jax.Array], row_ids: jax.Array) -> Gather:
  """A gather with gradients, from arrays of rows."""
  batch, width = row_ids.shape[:2]

  def gather(*_: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows = [table[row_ids[:, :, i]] for i, table in enumerate(tables)]
    return jnp.stack(rows, axis=2).reshape(batch, width, len(rows), -1), jnp.ones(batch, bool)

  return gather


def _indexer_loss(
  config: Config, queries: jax.Array, keys: jax.Array, index_queries: jax.Array, pooled: jax.Array
) -> jax.Array:
  """KL divergence from the attention that each finished block would get, were all selected."""
  block = config.indexer_compress_ratio
  batch, width, _, head_dim = queries.shape
  blocks = width // block
  # Tokens before the first block's end have nothing to choose from.
  finished = jnp.arange(blocks) < (jnp.arange(block, width + 1) // block)[:, None]
  grouped = queries[:, block - 1 :].reshape(batch, len(finished), keys.shape[2], -1, head_dim)
  scores = jnp.einsum("BTGHD,BCGD->BGHTC", grouped * head_dim**-0.5, keys[:, : blocks * block])
  weights = jax.nn.softmax(jnp.where(jnp.repeat(finished, block, axis=1), scores, -jnp.inf))
  wanted = lax.stop_gradient(weights.mean((1, 2)).reshape(batch, -1, blocks, block).sum(-1))

  predicted = ops.block_scores(index_queries[:, block - 1 :], pooled[:, :blocks])
  log_predicted = jax.nn.log_softmax(jnp.where(finished, predicted, -1e9))
  return (jax.scipy.special.xlogy(wanted, wanted) - wanted * log_predicted).sum(-1).mean()


def _balance(logits: jax.Array, experts: jax.Array) -> jax.Array:
  """One when tokens spread evenly over the experts, and more when a few take them all."""
  count = logits.shape[-1]
  load = jnp.bincount(experts.ravel(), length=count) / experts.size
  return count * (load * jax.nn.softmax(logits).mean((0, 1))).sum()


def _mean(terms: list[jax.Array]) -> jax.Array:
  return jnp.stack(terms).mean() if terms else jnp.zeros(())

"""Faults of the kinds that engines for this model, or its close kin, have shipped."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from experiments.support.faulty_engine import Fault
from fnx.model import FlashNext, State
from fnx.model.state import AttentionState, RecurrentState
from fnx.ple import Table


def _with_mixers(
  kind: Any, field: str, change: Callable[[Any, Any], Any], state: State, other: State
) -> State:
  """Sets that field of each mixer of that kind, from its value in the two states."""
  layers = []
  for layer, theirs in zip(state.layers, other.layers, strict=True):
    mixer = layer.mixer
    if isinstance(mixer, kind):
      mixer = mixer.replace(**{field: change(getattr(mixer, field), getattr(theirs.mixer, field))})
    layers.append(layer.replace(mixer=mixer))
  return state.replace(layers=tuple(layers))


def _takes(kind: Any, field: str) -> Callable[[State, State], State]:
  return lambda state, other: _with_mixers(kind, field, lambda _, theirs: theirs, state, other)


def _changed(kind: Any, field: str, change: Callable[[Any], Any], state: State) -> State:
  return _with_mixers(kind, field, lambda own, _: change(own), state, state)


def _takes_history(state: State, other: State) -> State:
  return state.replace(history=other.history)


def _takes_ple_window(state: State, other: State) -> State:
  pairs = zip(state.layers, other.layers, strict=True)
  return state.replace(layers=tuple(own.replace(ple_window=x.ple_window) for own, x in pairs))


def _restarts_recurrence(state: State, is_verify: bool) -> State:
  return _changed(RecurrentState, "memory", jnp.zeros_like, state) if is_verify else state


def _rounds_recurrence(state: State, _: bool) -> State:
  return _changed(RecurrentState, "memory", lambda x: x.astype(jnp.bfloat16).astype(x.dtype), state)


def _drops_open_block(state: State, _: bool) -> State:
  return _changed(AttentionState, "window", jnp.zeros_like, state)


def _placeholders(table: Table, history: np.ndarray, ids: np.ndarray, is_verify: bool) -> Any:
  known = np.where(np.arange(len(ids)) > 0, 0, ids) if is_verify else ids
  return table.gather(np.concatenate([history, known]))


def _ignores_end_of_text(table: Table, history: np.ndarray, ids: np.ndarray, _: bool) -> Any:
  tokens = np.concatenate([history, ids])
  config = dataclasses.replace(table.config, eos_token_id=table.config.eos_token_id + 1)
  hashes = [dataclasses.replace(hash_, config=config) for hash_ in table.hashes]
  rows = [table.values(x.row_ids(tokens).ravel(), layer=i) for i, x in enumerate(hashes)]
  return np.stack([each.reshape(len(ids), -1) for each in rows], axis=1)


def _swaps_token_and_head(table: Table, history: np.ndarray, ids: np.ndarray, _: bool) -> Any:
  rows = table.gather(np.concatenate([history, ids]))
  by_head = rows.reshape(*rows.shape[:2], table.config.ngram_heads, -1)
  return by_head.swapaxes(0, 2).reshape(rows.shape)


def _unloaded(table: Table, history: np.ndarray, ids: np.ndarray, _: bool) -> Any:
  return 0 * table.gather(np.concatenate([history, ids]))


def _configured(change: Callable[[Any], dict[str, Any]]) -> Callable[[FlashNext], FlashNext]:
  return lambda model: model.clone(config=dataclasses.replace(model.config, **change(model.config)))


def _other_rope_base(config: Any) -> dict[str, Any]:
  return {"rope_parameters": dataclasses.replace(config.rope_parameters, rope_theta=10_000)}


FAULTS = {
  "rollback forgets the n-gram history": Fault(rolled_back=_takes_history),
  "rollback forgets DeltaNet's convolution": Fault(rolled_back=_takes(RecurrentState, "window")),
  "rollback forgets the PLE convolution": Fault(rolled_back=_takes_ple_window),
  "rejected drafts stay in the recurrence": Fault(rolled_back=_takes(RecurrentState, "memory")),
  "rejected drafts stay in the index keys": Fault(rolled_back=_takes(AttentionState, "window")),
  "drafts are accepted leniently": Fault(slack=1.5),
  "a rewind blanks the n-gram history": Fault(restored=lambda x: x.replace(history=0 * x.history)),
  "batch rows share one history": Fault(batched=_takes_history),
  "a reused slot keeps its recurrence": Fault(started=_takes(RecurrentState, "memory")),
  "a short call restarts the recurrence": Fault(before_step=_restarts_recurrence),
  "the recurrence is stored in bfloat16": Fault(before_step=_rounds_recurrence),
  "a chunk must start on a block border": Fault(before_step=_drops_open_block),
  "the hash reads placeholder tokens": Fault(rows=_placeholders),
  "the hash reaches past an end of text": Fault(rows=_ignores_end_of_text),
  "the reader swaps token and head": Fault(rows=_swaps_token_and_head),
  "the table stays unloaded": Fault(rows=_unloaded),
  # Each of these is a program to compile.
  "attention stays dense": Fault(_configured(lambda x: {"indexer_budget": 4 * x.indexer_budget})),
  "experts' shares are not renormalised": Fault(_configured(lambda _: {"norm_topk_prob": False})),
  "RoPE has the usual base": Fault(_configured(_other_rope_base)),
}

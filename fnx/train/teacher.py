"""The compiled steps of training only the table's rows that some texts read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import tqdm

from fnx.model import FlashNext, Params, Trail, forward, initial_state
from fnx.ple import Table
from fnx.ple.hashing import with_blank_history
from fnx.programs.program import jit
from fnx.train.corpus import held_out_windows
from fnx.train.lessons import Lessons
from fnx.train.logprobs import chosen_logprobs, facts_from_the_start, in_pieces, read_out
from fnx.train.recipe import Recipe
from fnx.weights import Weights

_UNTAUGHT = -1
_RARE = 1e-5  # reads for each token of other text, at which a row moves half as fast
_LEAD = 8  # tokens
_WINDOWS_AT_ONCE = 1024


class Text(NamedTuple):
  tokens: Any  # [B, T + 1]
  rows: Any  # [B, T, PLE layers, heads, width], as they are stored
  places: Any  # [B, T, PLE layers, heads], of those rows among the taught ones


class Teacher:
  """It minimises the lessons' loss, plus `kl` times KL(stored || taught) on other text."""

  stride = 1

  def __init__(
    self, weights: Weights, lessons: Lessons, other: np.ndarray, recipe: Recipe, kl: float
  ) -> None:
    self._model = FlashNext(weights.config, weights.dtype)
    self._params = weights.params
    self._table = table = weights.table
    self._lessons = lessons
    self._recipe = recipe
    self._kl = kl
    texts = zip(lessons.tokens, lessons.lengths, strict=True)
    read = np.concatenate([table.row_ids(tokens[:length]) for tokens, length in texts])
    self._ids = [np.unique(read[:, layer]) for layer in range(len(table.hashes))]
    stored = [table.values(ids, layer=layer) for layer, ids in enumerate(self._ids)]
    self.tuned: Any = jnp.asarray(np.concatenate(stored))
    self._batch = min(recipe.batch, len(lessons.tokens))
    self._windows = held_out_windows(other, recipe.window)
    self._hits, reads = self._survey()
    self._optimiser = self._new_optimiser(reads / len(other))
    self._compiled_step = jit(self._step)
    self._compiled_marks = jit(self._marks)
    self._compiled_divergence = jit(self._divergence)

  def begin(self) -> None:
    self._moments = self._optimiser.init(self.tuned)

  def saved(self) -> dict[str, Any]:
    return {f"a{i}": x for i, x in enumerate(jax.tree.leaves((self.tuned, self._moments)))}

  def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
    moments = jax.eval_shape(self._optimiser.init, self.tuned)
    current, structure = jax.tree.flatten((self.tuned, moments))
    leaves = [jnp.asarray(arrays[f"a{i}"]) for i in range(len(current))]
    self.tuned, self._moments = jax.tree.unflatten(structure, leaves)

  def other_batch(self, step: int) -> np.ndarray:
    """Only windows that read a taught row can change, so it favours those."""
    chances = self._hits / self._hits.sum() if self._hits.any() else None
    generator = np.random.default_rng((self._recipe.seed, step))
    return self._windows[generator.choice(len(self._hits), self._batch, p=chances)]

  def advance(self, step: int, batches: np.ndarray) -> dict[str, float]:
    """`batches` are of the other text."""
    count = len(self._lessons.tokens)
    size = self._batch
    turns = (divmod(turn, count) for turn in range(step * size, (step + 1) * size))
    seed = self._recipe.seed
    chosen = [np.random.default_rng((seed, epoch)).permutation(count)[i] for epoch, i in turns]
    tokens, is_taught = _half_led_in(self._lessons.some(chosen), batches[0], step)
    inputs = self._params, self._text(tokens), is_taught, self._text(batches[0])
    self.tuned, self._moments, terms = self._compiled_step(self.tuned, self._moments, *inputs)
    return {name: float(term) for name, term in terms.items()}

  def marks(self) -> dict[str, float]:
    """The lessons' loss, and the share of them that greedy decoding gives exactly."""
    count = len(self._lessons.tokens)
    size = self._batch
    groups = map(self._lessons.some, np.arange(count + -count % size).reshape(-1, size) % count)
    found = [self._compiled_marks(self.tuned, self._params, self._text(x), y) for x, y in groups]
    losses, are_exact = (np.concatenate(each)[:count] for each in zip(*found, strict=True))
    loss = losses.sum() / self._lessons.is_taught.sum()
    return {"next_token": float(loss), "exact": float(are_exact.mean())}

  def evaluate(self, windows: np.ndarray) -> dict[str, float]:
    return {"kl": float(self._compiled_divergence(self.tuned, self._params, self._text(windows)))}

  def finish(self) -> Table:
    """Rows are rounded to bfloat16, which halves their file and lets them be merged exactly."""
    self.tuned = self.tuned.astype(jnp.bfloat16).astype(jnp.float32)
    table = self._table
    by_layer = np.split(np.asarray(self.tuned), np.cumsum([len(ids) for ids in self._ids])[:-1])
    for layer, (ids, rows) in enumerate(zip(self._ids, by_layer, strict=True)):
      table = table.with_rows(ids, rows, layer=layer)
    return table

  def _places(self, windows: np.ndarray) -> np.ndarray:
    """As in a `Text`."""
    started = with_blank_history(self._table.config, windows[:, :-1])
    places = []
    first = 0
    for hash_, taught in zip(self._table.hashes, self._ids, strict=True):
      ids = hash_.row_ids(started)
      nearest = taught.searchsorted(ids).clip(max=len(taught) - 1)
      places.append(np.where(taught[nearest] == ids, first + nearest, _UNTAUGHT))
      first += len(taught)
    return np.stack(places, axis=2).astype(np.int32)

  def _survey(self) -> tuple[np.ndarray, np.ndarray]:
    """How often the other text reads a taught row: in each window, and for each row."""
    hits = []
    reads = np.zeros(len(self.tuned), np.int64)
    starts = range(0, len(self._windows), _WINDOWS_AT_ONCE)
    for start in tqdm(starts, "searching the other text", delay=2, leave=False):
      places = self._places(self._windows[start : start + _WINDOWS_AT_ONCE])
      hits.append((places != _UNTAUGHT).sum((1, 2, 3)))
      reads += np.bincount(places[places != _UNTAUGHT], minlength=len(reads))
    return np.concatenate(hits), reads

  def _new_optimiser(self, frequencies: np.ndarray) -> optax.GradientTransformation:
    """The rate is a share of the rows' own size, so one default serves any table.

    Adam would move all rows alike. Slowing those that other text reads halves the harm to it.
    """
    size = float(np.sqrt(np.square(np.asarray(self.tuned, np.float64)).mean())) or 1.0
    rate = optax.cosine_decay_schedule(self._recipe.learning_rate * size, self._recipe.steps, 0.03)
    shares = np.float32((_RARE + frequencies.min()) / (_RARE + frequencies[:, None]))
    slowing = optax.stateless(lambda updates, _: updates * shares)
    return optax.chain(optax.adam(rate, b2=0.98), slowing)

  def _text(self, windows: np.ndarray) -> Text:
    started = with_blank_history(self._table.config, windows[:, :-1])
    places = self._places(windows)
    rows = np.stack(list(map(self._table.gather, started))).reshape(*places.shape, -1)
    return Text(windows, rows, places)

  def _taught(self, tuned: Any, params: Params, text: Text) -> tuple[Params, jax.Array]:
    """The parameters and the text's rows, as training has changed them."""
    return params, jnp.where(text.places[..., None] == _UNTAUGHT, text.rows, tuned[text.places])

  def _run(self, params: Params, rows: jax.Array, text: Text) -> Trail:
    fed = text.tokens[:, :-1]
    gathered = rows.reshape(*rows.shape[:3], -1), jnp.ones(len(fed), bool)
    state = initial_state(self._model, *fed.shape)
    return forward(self._model, params, state, fed, lambda *_: gathered, rematerialise=True)[1]

  def _marks(self, tuned: Any, params: Params, text: Text, is_taught: jax.Array) -> Any:
    """For each lesson: its summed loss, and whether each of its tokens is the likeliest."""
    params, rows = self._taught(tuned, params, text)
    trail = self._run(params, rows, text)

    def likeliest(streams: jax.Array, facts: Any) -> jax.Array:
      return read_out(self._model, params, streams, facts).argmax(-1)

    facts = facts_from_the_start(text.tokens[:, :-1], trail)
    best = in_pieces(likeliest, self._model.config.vocab_size, trail.streams[-1], facts)
    logprobs = chosen_logprobs(self._model, params, trail, text.tokens)
    is_right = (best == text.tokens[:, 1:]) | ~is_taught
    return -jnp.where(is_taught, logprobs, 0).sum(1), is_right.all(1)

  def _divergence(self, tuned: Any, params: Params, text: Text) -> jax.Array:
    changed, rows = self._taught(tuned, params, text)
    before = self._run(params, text.rows, text)
    after = self._run(changed, rows, text)

    def of_piece(before: jax.Array, after: jax.Array, facts: Any) -> jax.Array:
      wanted = lax.stop_gradient(jax.nn.log_softmax(read_out(self._model, params, before, facts)))
      found = jax.nn.log_softmax(read_out(self._model, changed, after, facts))
      return optax.losses.kl_divergence_with_log_targets(found, wanted)

    facts = facts_from_the_start(text.tokens[:, :-1], before)
    streams = before.streams[-1], after.streams[-1]
    return in_pieces(of_piece, self._model.config.vocab_size, *streams, facts).mean()

  def _step(
    self, tuned: Any, moments: Any, params: Params, text: Text, is_taught: jax.Array, other: Text
  ) -> Any:
    def total(tuned: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
      loss = self._marks(tuned, params, text, is_taught)[0].sum() / is_taught.sum()
      divergence = self._divergence(tuned, params, other)
      return loss + self._kl * divergence, {"next_token": loss, "kl": divergence}

    gradients, terms = jax.grad(total, has_aux=True)(tuned)
    updates, moments = self._optimiser.update(gradients, moments, tuned)
    return optax.apply_updates(tuned, updates), moments, terms


def _half_led_in(lessons: Lessons, other: np.ndarray, step: int) -> Lessons:
  """Every second one follows some other text, or it would be learnt only for a text's start."""
  leads = other[:, :_LEAD]
  tokens, is_taught = (np.pad(x, [(0, 0), (0, leads.shape[1])]) for x in lessons)
  led = slice(step % 2, None, 2)
  tokens[led] = np.concatenate([leads, lessons.tokens], axis=1)[led]
  is_taught[led] = np.roll(is_taught[led], leads.shape[1], axis=1)
  return Lessons(tokens, is_taught)

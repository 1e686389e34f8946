"""The compiled steps of training only the table's rows that some texts read.

Lessons and other text have one shape, so the model is compiled just twice, once with gradients.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import tqdm

from fnx.model import FlashNext, Params, forward, initial_state
from fnx.ple import Table
from fnx.ple.hashing import with_blank_history
from fnx.programs.program import jit
from fnx.train.corpus import held_out_windows
from fnx.train.lessons import LEAD, Lessons
from fnx.train.logprobs import in_pieces, read_out
from fnx.train.loop import from_numbered, numbered
from fnx.train.recipe import Recipe
from fnx.train.taught_rows import UNTAUGHT, TaughtRows
from fnx.weights import Weights

_RARE = 1e-5  # reads for each token of other text, at which a row moves half as fast
_EVALUATED_WINDOWS = 128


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
    self._table = weights.table
    self._recipe = recipe
    self._kl = kl
    self._batch = min(recipe.batch, len(lessons.tokens))
    self._width = lessons.width_for(recipe.window)
    self._lessons = lessons.padded(self._width)
    self._rows = TaughtRows(weights.table, lessons)
    self._untaught = self.tuned = self._untrained()
    self._windows = held_out_windows(other, self._width)
    self._hits, reads = self._rows.survey(self._windows)
    self._optimiser = self._new_optimiser(reads / len(other))
    self._compiled_step = jit(self._step)
    self._compiled_streams = jit(self._streams)
    self._compiled_marks = jit(self._marks)
    self._compiled_divergence = jit(self._divergence)

  def begin(self) -> None:
    self._moments = self._optimiser.init(self.tuned)

  def saved(self) -> dict[str, Any]:
    return numbered((self.tuned, self._moments))

  def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
    moments = jax.eval_shape(self._optimiser.init, self.tuned)
    self.tuned, self._moments = from_numbered((self.tuned, moments), arrays)

  def other_batch(self, step: int) -> np.ndarray:
    """Only windows that read a taught row can change, so it favours those."""
    chances = self._hits / self._hits.sum() if self._hits.any() else None
    generator = np.random.default_rng((self._recipe.seed, step))
    return self._windows[generator.choice(len(self._hits), self._batch, p=chances)]

  def advance(self, step: int, batches: np.ndarray) -> dict[str, float]:
    """`batches` are of the other text."""
    (other,) = batches
    count = len(self._lessons.tokens)
    turns = (divmod(turn, count) for turn in range(step * self._batch, (step + 1) * self._batch))
    seed = self._recipe.seed
    chosen = [np.random.default_rng((seed, epoch)).permutation(count)[i] for epoch, i in turns]
    tokens, is_taught = self._lessons.some(chosen).half_led_in(other[:, :LEAD], step)
    stored = self._run(self._untaught, other)
    inputs = self._params, self._text(np.concatenate([tokens, other])), is_taught, stored
    self.tuned, self._moments, terms = self._compiled_step(self.tuned, self._moments, *inputs)
    return {name: float(term) for name, term in terms.items()}

  def marks(self) -> dict[str, float]:
    """The lessons' loss, and the share of them that greedy decoding gives exactly."""
    count = len(self._lessons.tokens)
    found = [
      self._compiled_marks(self._params, self._run(self.tuned, some.tokens), *some)
      for some in map(self._lessons.some, self._in_batches(np.arange(count)))
    ]
    losses, are_exact = (np.concatenate(each)[:count] for each in zip(*found, strict=True))
    loss = losses.sum() / self._lessons.is_taught.sum()
    return {"next_token": float(loss), "exact": float(are_exact.mean())}

  def divergence(self, tokens: np.ndarray) -> float:
    """The mean KL over windows that are spread through the tokens."""
    windows = held_out_windows(tokens, self._width)
    windows = windows[:: -(-len(windows) // _EVALUATED_WINDOWS)]
    (touched,) = np.nonzero(self._rows.survey(windows)[0])  # the others cannot change
    found = []
    for chosen in tqdm(self._in_batches(touched), "evaluating", delay=2, leave=False):
      streams = (self._run(tuned, windows[chosen]) for tuned in (self._untaught, self.tuned))
      found += self._compiled_divergence(self._params, *streams).tolist()
    return sum(found[: len(touched)]) / len(windows)

  def finish(self) -> Table:
    """Rows are rounded to bfloat16, which halves their file and lets them be merged exactly."""
    self.tuned = self.tuned.astype(jnp.bfloat16).astype(jnp.float32)
    return self._rows.laid_over(np.asarray(self.tuned))

  def _untrained(self) -> Any:
    return jnp.asarray(self._rows.stored)

  def _taught(self, tuned: Any, params: Params, text: Text) -> tuple[Params, jax.Array]:
    """The parameters and the text's rows, as training has changed them."""
    return params, jnp.where(text.places[..., None] == UNTAUGHT, text.rows, tuned[text.places])

  def _new_optimiser(self, frequencies: np.ndarray) -> optax.GradientTransformation:
    """The rate is a share of the rows' own size, so one default serves any table.

    Adam would move all rows alike. Slowing those that other text reads halves the harm to it.
    """
    size = float(np.sqrt(np.square(self._rows.stored, dtype=np.float64).mean())) or 1.0
    rate = optax.cosine_decay_schedule(self._recipe.learning_rate * size, self._recipe.steps, 0.03)
    shares = np.float32((_RARE + frequencies.min()) / (_RARE + frequencies[:, None]))
    slowing = optax.stateless(lambda updates, _: updates * shares)
    return optax.chain(optax.adam(rate, b2=0.98), slowing)

  def _in_batches(self, numbers: np.ndarray) -> np.ndarray:
    """The last is filled up with the first ones."""
    return np.resize(numbers, (-(-len(numbers) // self._batch), self._batch))

  def _text(self, windows: np.ndarray) -> Text:
    started = with_blank_history(self._table.config, windows[:, :-1])
    places = self._rows.places(windows)
    rows = np.stack(list(map(self._table.gather, started))).reshape(*places.shape, -1)
    return Text(windows, rows, places)

  def _run(self, tuned: Any, windows: np.ndarray) -> jax.Array:
    return self._compiled_streams(tuned, self._params, self._text(windows))

  def _streams(self, tuned: Any, params: Params, text: Text) -> jax.Array:
    """The last layer's."""
    params, rows = self._taught(tuned, params, text)
    fed = text.tokens[:, :-1]
    gathered = rows.reshape(*rows.shape[:3], -1), jnp.ones(len(fed), bool)
    state = initial_state(self._model, *fed.shape)
    _, trail = forward(self._model, params, state, fed, lambda *_: gathered, rematerialise=True)
    return trail.streams[-1]

  def _marks(self, params: Params, streams: jax.Array, tokens: Any, is_taught: Any) -> Any:
    """For each lesson: its summed loss, and whether each of its tokens is the likeliest."""
    model = self._model

    def logprob(streams: jax.Array, following: jax.Array) -> jax.Array:
      logits = read_out(model, params, streams)
      return model.ops.log_probabilities(logits, following[..., None])[..., 0]

    def is_likeliest(streams: jax.Array, following: jax.Array) -> jax.Array:
      return read_out(model, params, streams).argmax(-1) == following

    logprobs, are_likeliest = (
      in_pieces(each, model.config.vocab_size, streams, tokens[:, 1:])
      for each in (logprob, is_likeliest)
    )
    return -jnp.where(is_taught, logprobs, 0).sum(1), (are_likeliest | ~is_taught).all(1)

  def _divergence(self, params: Params, stored: jax.Array, taught: jax.Array) -> Any:
    """Each window's mean, from the streams of both models."""

    def of_piece(stored: jax.Array, taught: jax.Array) -> jax.Array:
      wanted = lax.stop_gradient(jax.nn.log_softmax(read_out(self._model, params, stored)))
      found = jax.nn.log_softmax(read_out(self._model, params, taught))
      return optax.losses.kl_divergence_with_log_targets(found, wanted)

    return in_pieces(of_piece, self._model.config.vocab_size, stored, taught).mean(1)

  def _step(
    self, tuned: Any, moments: Any, params: Params, text: Text, is_taught: Any, stored: jax.Array
  ) -> Any:
    """The `text` is of the lessons, and then of the windows that gave the `stored` streams."""

    def total(tuned: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
      lessons, other = jnp.split(self._streams(tuned, params, text), 2)
      losses, _ = self._marks(params, lessons, text.tokens[: len(lessons)], is_taught)
      loss = losses.sum() / is_taught.sum()
      divergence = self._divergence(params, stored, other).mean()
      return loss + self._kl * divergence, {"next_token": loss, "kl": divergence}

    gradients, terms = jax.grad(total, has_aux=True)(tuned)
    updates, moments = self._optimiser.update(gradients, moments, tuned)
    return optax.apply_updates(tuned, updates), moments, terms

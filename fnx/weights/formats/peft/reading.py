"""From an adapter's tensors to factors for this model's matrices."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fnx.config import Config
from fnx.errors import FnxError
from fnx.storage import tensor_files
from fnx.storage.lazy import Tensor
from fnx.storage.remote import Location
from fnx.weights import hub
from fnx.weights.formats.matrices import FLOATS, Matrix, flat_shape, take
from fnx.weights.formats.peft import experts, settings
from fnx.weights.formats.peft.experts import STACKS, Pair
from fnx.weights.formats.peft.names import TENSORS, WRAPPER, modules
from fnx.weights.tree import TOWER, TreePath, param_shapes

_TRUNK = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")
_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.lora_(embedding_)?([AB])(?:\.weight)?")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.((?:gate|up|gate_up|down)_proj)")
_OF_THE_TOWER = "visual."


@dataclasses.dataclass
class Changes:
  pairs: dict[str, Pair]  # by the names that `modules` gives
  replaced: dict[TreePath, Matrix]  # parameters that it has whole
  of_the_tower: dict[str, Pair | Tensor]  # by published name


class _Stored(NamedTuple):
  """One module's lora_A and lora_B."""

  as_matched: str  # its name in the class that the adapter was made for, which patterns match
  a: np.ndarray
  b: np.ndarray

  @property
  def name(self) -> str:
    return _TRUNK.sub("", self.as_matched)


def read(folder: Location, config: Config) -> Changes:
  chosen = settings.read(folder)
  if not (folder / TENSORS).is_file():
    raise FnxError(f"{folder / TENSORS} is missing; fnx reads no pickled adapter")
  stored, whole = _open(folder / TENSORS)
  tower: dict[str, Pair | Tensor] = {}
  for name in [name for name in whole if name.startswith(_OF_THE_TOWER)]:
    tower[TOWER + name.removeprefix(_OF_THE_TOWER)] = whole.pop(name)
  for each in (each for each in stored if each.name.startswith(_OF_THE_TOWER)):
    down, up = (x.reshape(len(x), -1) for x in (each.a, each.b))  # a convolution's have more axes
    name = f"{TOWER}{each.name.removeprefix(_OF_THE_TOWER)}.weight"
    tower[name] = Pair(down, up, chosen.scale(each.as_matched, len(down)))
  of_text = [each for each in stored if not each.name.startswith(_OF_THE_TOWER)]
  if not of_text:
    raise FnxError(f"{folder / TENSORS} holds no LoRA factors for the text model")
  pairs: dict[str, Pair] = {}
  for name, pair in _Fitter(config, chosen).pairs(of_text):
    if pairs.setdefault(name, pair) is not pair:
      raise FnxError(f"the adapter has two pairs of factors for {name}")
  return Changes(pairs, _replaced(whole, config), tower)


def _open(file: Location) -> tuple[list[_Stored], dict[str, Tensor]]:
  opened = tensor_files.open_file(file)
  hub.download([opened.file])
  by_stem: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
  whole: dict[str, Tensor] = {}
  for key, tensor in opened.tensors.items():
    if tensor.dtype.name not in FLOATS:
      raise FnxError(f"the adapter's tensor {key} is {tensor.dtype.name}, not a float")
    name = key.removeprefix(WRAPPER)
    if match := _FACTOR.fullmatch(name):
      by_stem[name[: match.start(3)]][match[3]] = tensor
    else:
      whole[_TRUNK.sub("", name).replace(".base_layer", "")] = tensor
  return [_loaded(stem, factors) for stem, factors in by_stem.items()], whole


def _loaded(stem: str, factors: Mapping[str, Tensor]) -> _Stored:
  """`stem` is the pair's name, up to its A or B."""
  match = _FACTOR.fullmatch(f"{stem}A")
  assert match
  if len(factors) < 2 or any(tensor.ndim < 2 or not tensor.size for tensor in factors.values()):
    raise FnxError(f"the adapter's {match[1]} must have two matrices, lora_A and lora_B")
  a, b = (np.asarray(factors[letter], np.float32) for letter in "AB")
  if not (np.isfinite(a).all() and np.isfinite(b).all()):
    raise FnxError(f"the adapter's {match[1]} holds NaN or infinity")
  # An embedding's are stored for the transposed matrix.
  return _Stored(match[1], b.T, a.T) if match[2] else _Stored(match[1], a, b)


class _Fitter:
  def __init__(self, config: Config, chosen: settings.Settings) -> None:
    self._shapes = {name: param_shapes(config)[path] for name, path in modules(config).items()}
    self._settings = chosen

  def pairs(self, stored: list[_Stored]) -> Iterator[tuple[str, Pair]]:
    apart: dict[str, dict[tuple[int, str], Pair]] = collections.defaultdict(dict)
    readings = []
    for each in stored:
      if match := _ONE_EXPERT.fullmatch(each.name):
        stack = f"{match[1]}.{STACKS[match[3] == STACKS[1]]}"
        apart[stack][int(match[2]), match[3]] = self._scaled(Pair(each.a, each.b), each.as_matched)
      elif each.name.endswith(".experts"):
        readings.append(self._readings_of_a_stack(each))
      else:
        yield each.name, self._plain(each)
    for name, pairs in apart.items():
      yield name, experts.stacked(name, pairs, self._shape_of(name))
    # A square stack fits either way round, so it goes by the others, or by PEFT's version.
    shown = [next(iter(each)) for each in readings if len(each) == 1]
    is_transposed = shown[0] if shown else self._settings.transposes_experts
    for choices in readings:
      yield choices.get(is_transposed) or choices[not is_transposed]

  def _plain(self, stored: _Stored) -> Pair:
    if not (pair := Pair(stored.a, stored.b)).fits(self._shape_of(stored.name)):
      raise _misfit(stored)
    is_parameter = stored.name.endswith("mlp.gate") and self._settings.target_parameters
    return self._scaled(pair, stored.as_matched + ".weight" * bool(is_parameter))

  def _readings_of_a_stack(self, stored: _Stored) -> dict[bool, tuple[str, Pair]]:
    """By whether they take it as transposed. Only its shape says which of the two it is."""
    readings = {}
    for stack in STACKS:
      shape = self._shape_of(name := f"{stored.name}.{stack}")
      is_grouped = self._settings.groups_by_expert(stack)
      if upright := experts.unflattened(stored.a, stored.b, shape[0], is_grouped):
        for is_transposed, pair in ((False, upright), (True, upright.transposed())):
          if pair.fits(shape):
            readings[is_transposed] = name, self._scaled(pair, f"{stored.as_matched}.{stack}")
    if not readings:
      raise _misfit(stored)
    return readings

  def _scaled(self, pair: Pair, as_matched: str) -> Pair:
    scale = self._settings.scale(as_matched, pair.up.shape[-1])
    return Pair(np.ascontiguousarray(pair.down), np.ascontiguousarray(pair.up), scale)

  def _shape_of(self, name: str) -> tuple[int, ...]:
    if name not in self._shapes:
      why = ", whose embedding is tied" if name in ("embed_tokens", "lm_head") else ""
      raise FnxError(f"the adapter changes {name}, which has no place in this model{why}")
    return self._shapes[name]


def _misfit(stored: _Stored) -> FnxError:
  return FnxError(
    f"the adapter's {stored.name} has factors {list(stored.b.shape)} and {list(stored.a.shape)},"
    " which do not fit this model"
  )


def _replaced(tensors: dict[str, Tensor], config: Config) -> dict[TreePath, Matrix]:
  matrices = {}
  for path, shape in param_shapes(config).items():
    if (name := re.sub(r"\blayers_", "layers.", ".".join(path))) in tensors:
      matrices[path] = Matrix.of(take(tensors, name, shape), *flat_shape(shape))
  if tensors:
    raise FnxError(f"the adapter's tensor {min(tensors)} has no place in this model")
  return matrices

"""Formats that other tools write and fnx cannot read. Each is refused by its name."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from fnx.errors import FnxError
from fnx.validation.json_files import parse_object

# By the last part of a tensor's name.
_SIGNS = {
  "qweight": "GPTQ or AWQ",
  "absmax": "bitsandbytes",
  "SCB": "bitsandbytes",
  "q_weight": "EXL2",
  "trellis": "EXL3",
  "W_q": "HQQ",
  "codebooks": "AQLM",
  "bitmask": "compressed-tensors sparse",
  "meta": "compressed-tensors 2:4 sparse",
  "_weight_qdata": "torchao",
  "_data": "Quanto",
  "gate_up_proj_blocks": "transformers MXFP4",
  "pre_quant_scale": "ModelOpt AWQ",
}
# By a config's `quant_method`.
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "auto-round": "AutoRound (GPTQ or AWQ)"}
# What configs call the formats that fnx reads. An error in one of these is damage.
_READ = re.compile(
  r"(fbgemm_)?fp8|(modelopt\w* )?(FP8|NVFP4|MIXED_PRECISION)|modelopt|affine|mxfp4|mxfp8|nvfp4"
  r"|compressed-tensors( (dense|mixed-precision|(float|mxfp8|(nvfp4-|mxfp4-)?pack)-quantized))?"
)


def refuse(tensor: str, format_: str) -> NoReturn:
  raise FnxError(f"tensor {tensor} is in the {format_} format, which fnx cannot read")


def check(names: Iterable[str], published: Mapping[str, Any]) -> None:
  """`published` is the parsed config, which tells apart formats whose tensors look alike."""
  settings = _settings(published)
  if signs := [name for name in names if name.rpartition(".")[2] in _SIGNS]:
    format_ = _SIGNS[min(signs).rpartition(".")[2]]
    refuse(min(signs), _METHODS.get(str(settings.get("quant_method")).lower(), format_))
  if settings.get("transform_config"):
    raise FnxError("fnx cannot read compressed-tensors weights that a transform_config has rotated")


@contextlib.contextmanager
def naming_the_format(files: Mapping[str, bytes]) -> Iterator[None]:
  """Adds the config's name for its format to an error about a tensor.

  The name alone is no reason to refuse: a decoded copy often keeps its source's config.
  """
  try:
    yield
  except FnxError as error:
    settings = quantisation_in(files)
    keys = ("quant_method", "quant_algo", "format", "mode")
    name = " ".join(str(settings[key]) for key in keys if settings.get(key))
    if not name or _READ.fullmatch(name) or "fnx cannot read" in str(error):
      raise
    raise FnxError(f"fnx cannot read this checkpoint's format, {name}: {error}") from error


def quantisation_in(files: Mapping[str, bytes]) -> Mapping[str, Any]:
  return _settings(parse_object(files.get("config.json", b"{}"), "config.json"))


def _settings(published: Mapping[str, Any]) -> Mapping[str, Any]:
  levels = published, published.get("text_config") or {}
  found = (level.get(key) for level in levels for key in ("quantization_config", "quantization"))
  return next((each for each in found if each and isinstance(each, dict)), {})

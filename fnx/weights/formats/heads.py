"""Checking a draft head against its trunk. Drafts only save time, so a bad head is left out."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from fnx.config import Config
from fnx.errors import FnxError
from fnx.storage.files import OpenFile
from fnx.weights.formats import assembly, head_norms
from fnx.weights.formats.contents import Head, HeadPlace
from fnx.weights.formats.matrices import Matrix
from fnx.weights.tree import TreePath

_ROUTER = "mtp.layers.0.mlp.gate.weight"


@dataclasses.dataclass(frozen=True)
class CheckedHead:
  config: Config  # the trunk's, with or without a head
  matrices: dict[TreePath, Matrix] = dataclasses.field(default_factory=dict)
  folded: frozenset[TreePath] = frozenset()  # the norms that hold 1 + w
  opened: list[OpenFile] = dataclasses.field(default_factory=list)


def check(
  place: HeadPlace | None, config: Config, norms: str | None, quantised: Mapping[str, Any]
) -> CheckedHead:
  """`norms` says how the head's are stored, or is None to have them judged."""
  if place:
    try:
      return _checked(place.open(), config, norms, quantised)
    except (FnxError, OSError) as error:
      if place.is_named:
        raise FnxError(f"the draft head {place.name} cannot be used: {error}") from error
      logging.getLogger("fnx").warning("The draft head in %s is left out: %s", place.name, error)
  return CheckedHead(dataclasses.replace(config, mtp_num_hidden_layers=0, mtp_num_experts=None))


def _checked(
  head: Head, config: Config, norms: str | None, quantised: Mapping[str, Any]
) -> CheckedHead:
  router = head.tensors.get(_ROUTER)
  experts = router.rows if isinstance(router, Matrix) else (*getattr(router, "shape", ()), None)[0]
  own_experts = None if experts == config.num_experts else experts
  config = dataclasses.replace(config, mtp_num_hidden_layers=1, mtp_num_experts=own_experts)
  matrices = assembly.assemble(config, head.tensors, quantised, of_head=True)
  folded = head_norms.folded(matrices, norms, head.usual_norms)
  return CheckedHead(config, matrices, folded, head.opened)

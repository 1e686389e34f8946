"""The tensor types of the GGUF files that people download, from public inventories of them."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping

Types = str | Mapping[str, int]  # one type, or several with the number of tensors that has each


@dataclasses.dataclass(frozen=True, eq=False)
class Download:
  quant: str  # as in its file's name
  types: Mapping[str, Types]  # by a pattern of tensors' names. The first that matches counts.
  table_apart: bool = False  # in a second shard, after one with all else

  def types_of(self, names: list[str]) -> list[str]:
    """Of one projection in each layer, several types take turns until their counts are used up."""
    turns: dict[tuple[str, str], Iterator[str]] = {}
    found = []
    for name in names:
      pattern = next(pattern for pattern in self.types if re.search(pattern, name))
      projection = re.sub(r"\d+", "", name)
      found.append(next(turns.setdefault((pattern, projection), _in_turn(self.types[pattern]))))
    return found


def _in_turn(types: Types) -> Iterator[str]:
  counts = {types: 1} if isinstance(types, str) else types
  rounds = itertools.zip_longest(*([name] * count for name, count in counts.items()))
  return itertools.cycle(name for each in rounds for name in each if name)


_GATE_AND_UP = "ffn_(gate|up)_exps"
_DOWN = "ffn_down_exps"
_TABLE = {"per_layer_token_embd": "IQ4_NL"}
# Those of UD-Q4_K_XL in most of its layers. The other matrices are Q8_0.
UD_TYPES = {
  _GATE_AND_UP: "Q4_K",
  _DOWN: "Q5_1",
  **_TABLE,
  "ssm_(alpha|beta)|inject": "F32",
  "indexer": "BF16",
}
_UNSLOTH = {
  r"norm|ffn_gate_inp|conv1d|ssm_a$|ssm_dt": "F32",
  **{pattern: type_ for pattern, type_ in UD_TYPES.items() if "_exps" not in pattern},
}
_GSQ = {
  **_TABLE,
  r"norm|ssm_conv1d|ssm_a$|ssm_dt": "F32",
  "ple_conv1d": "F16",
  "hc_|ffn_gate_inp|ssm_(alpha|beta)|indexer|ple_": "BF16",
  r"^output\.": "Q5_K",
}

DOWNLOADS = {
  "gsq-q2_0": Download(
    "GSQ-RCO-Q2_0",
    {
      **_GSQ,
      "_exps": "Q2_0",
      "token_embd": "Q3_K",
      "ffn_down_shexp": {"Q4_0": 16, "Q2_0": 16, "IQ4_NL": 7, "Q5_0": 7, "Q8_0": 2},
      # Only the totals of these are known, so each projection gets a share of them.
      "": {"Q3_K": 13, "IQ4_XS": 8, "Q2_0": 6, "Q4_K": 5, "Q5_K": 2, "Q6_K": 2},
    },
    table_apart=True,
  ),
  "gsq-iq3_xxs": Download(
    "GSQ-RCO-IQ3_XXS",
    {
      **_GSQ,
      _GATE_AND_UP: {"IQ3_S": 13, "IQ2_XS": 10, "IQ2_S": 10, "IQ2_XXS": 9, "IQ3_XXS": 6},
      _DOWN: {"Q2_0": 30, "IQ4_NL": 18},
      "token_embd": "IQ3_S",
      "attn_qkv": {"Q6_K": 14, "IQ4_XS": 11, "Q4_K": 8, "Q5_K": 3},
      "attn_gate": {"IQ4_XS": 11, "IQ3_S": 10, "Q4_K": 7, "Q6_K": 5, "Q5_K": 3},
      "ssm_out": {"Q6_K": 19, "IQ4_XS": 6, "Q4_K": 4, "Q5_K": 4, "IQ3_S": 3},
      "ffn_down_shexp": {"IQ4_NL": 40, "Q2_0": 8},
      # Only the types of these are known, and that they differ among projections of one input.
      "attn_k|ffn_up_shexp": dict.fromkeys(("IQ3_S", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"), 1),
      "": dict.fromkeys(("Q6_K", "IQ4_XS", "IQ3_S", "Q4_K", "Q5_K"), 1),
    },
    table_apart=True,
  ),
  # Of these two only the experts' types are known. The rest are those that give the files' sizes.
  "ud-iq1_s": Download(
    "UD-IQ1_S",
    {
      **_UNSLOTH,
      _GATE_AND_UP: {"IQ1_S": 34, "IQ2_XXS": 14},
      _DOWN: "IQ4_NL",
      "hc_|ffn_down": "Q8_0",
      "": "Q5_K",
    },
  ),
  "ud-iq4_xs": Download(
    "UD-IQ4_XS",
    {
      **_UNSLOTH,
      r"blk\.2\.ffn_(gate|up)_exps": "IQ4_XS",
      _GATE_AND_UP: "IQ3_S",
      r"blk\.(2|4|30|46|47)\.ffn_down_exps": "Q8_0",
      _DOWN: "IQ4_NL",
      "": "Q8_0",
    },
  ),
  "ud-q4_k_xl": Download(
    "UD-Q4_K_XL",
    {
      r"blk\.2\.ffn_(gate|up)_exps": "Q5_K",
      r"blk\.(2|4|30|46|47)\.ffn_down_exps": "Q8_0",
      **_UNSLOTH,
      **UD_TYPES,
      "": "Q8_0",
    },
  ),
}
HEAD = Download("shared-Q8_0", {**_UNSLOTH, "": "Q8_0"})  # Unsloth's, which serves them all

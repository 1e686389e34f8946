"""Checks llama.cpp by its top 20 log-probabilities, before and past the selection budget.

python examples/check_llama_cpp.py   # needs the `peers` extra
"""

import inspect
import tempfile
from pathlib import Path

import llama_cpp as llama
import numpy as np

import fnx
from fnx.diagnostics import Sample, check_logprobs
from fnx.weights import write_gguf


def top_logprobs(path: Path, tokens: list[int], vocabulary: int) -> list[dict[int, float]]:
  """llama.cpp's, after each token."""
  model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
  settings = llama.llama_context_default_params()
  settings.n_ctx = len(tokens)
  settings.type_k = settings.type_v = llama.GGML_TYPE_F32
  settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
  context = llama.llama_init_from_model(model, settings)
  rows = []
  for token in tokens:
    fed = (llama.llama_token * 1)(token)
    if llama.llama_decode(context, llama.llama_batch_get_one(fed, 1)):
      raise SystemExit("llama.cpp could not decode")
    logits = np.ctypeslib.as_array(llama.llama_get_logits(context), [vocabulary]).astype(float)
    logprobs = logits - np.logaddexp.reduce(logits)
    rows.append({int(best): logprobs[best] for best in np.argsort(-logprobs)[:20]})
  llama.llama_free(context)
  llama.llama_model_free(model)
  return rows


def main() -> None:
  bundled = fnx.load()
  budget = bundled.config.indexer_budget
  tokens = bundled.encode(inspect.getsource(tempfile))[: 4 * budget].tolist()
  with tempfile.TemporaryDirectory() as folder:
    # From a narrower file, llama.cpp rounds its activations, and that noise hides small faults.
    path = Path(folder, "F32.gguf")
    write_gguf(bundled.weights, path, types={"*": "F32"})
    rows = top_logprobs(path, tokens[:-1], bundled.config.vocab_size)
    samples = [
      Sample(tokens[: budget + 1], rows[:budget], probe="while attention is dense"),
      Sample(tokens, rows[budget:], probe="once blocks are selected"),
    ]
    print(*check_logprobs(fnx.load(path, dtype="float32"), samples, precision="float32"), sep="\n")


if __name__ == "__main__":
  main()

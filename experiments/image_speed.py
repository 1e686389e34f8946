"""How long does an image take through the vision tower, beside transformers?

The tower has its published size and random weights. Scratch is the memory beyond the weights, and
times are medians over passes. PyTorch is slow in bfloat16 on a processor without instructions for
it. It needs Linux.
"""

import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import fnx
from experiments import full_size
from experiments.support import models, report
from experiments.support.runners import timed
from fnx.diagnostics import harness
from fnx.system import machine
from fnx.weights import PRESETS, StoredTower, VisionConfig, random_weights

_SIDE = flags.DEFINE_integer("side", None, "Of the square image, in pixels; else 1,024.", 1)
_DTYPES = ("float32", "bfloat16")
_CHOSEN = flags.DEFINE_multi_enum("dtype", None, _DTYPES, "Those to time; else both.")
_REPEATS = flags.DEFINE_integer("repeats", None, "Each is two passes over the engines; else 2.", 1)
_GIB = 2**30

Embed = Callable[[np.ndarray], np.ndarray]  # from pixels to vectors [tokens, D]
_embed: list[Embed] = []  # in each engine's process


def in_fnx(path: Path, dtype: str) -> Embed:
  engine = fnx.load(path, dtype=dtype, draft_head=False)
  encoder = engine.validator

  def embed(picture: np.ndarray) -> np.ndarray:
    prompt = encoder.encode([encoder.marks.image_token_id], images=[picture])
    taken = engine.image_feed(prompt).take(0, len(prompt), len(prompt))
    assert taken is not None
    return taken.vectors[0]

  return embed


def in_transformers(path: Path, dtype: str) -> Embed:
  import torch
  from transformers import Qwen4ExpForConditionalGeneration
  from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

  torch.set_num_threads(machine.cores())
  processor: Any = Qwen2VLImageProcessorPil.from_pretrained(path)
  model = Qwen4ExpForConditionalGeneration.from_pretrained(path, dtype=getattr(torch, dtype)).eval()

  def embed(picture: np.ndarray) -> np.ndarray:
    inputs = processor(images=[picture], return_tensors="pt")
    with torch.inference_mode():
      features = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    return features.pooler_output[0].float().numpy()

  return embed


def start(
  make: Callable[[Path, str], Embed], path: Path, dtype: str, picture: np.ndarray
) -> tuple[np.ndarray, int]:
  """The picture's vectors, and the bytes beyond the weights that the first of its size takes."""
  _embed.append(embed := make(path, dtype))
  embed(picture[:32, :32])  # loads the tower
  held = report.private_memory()
  with full_size.watched_memory() as peak:
    vectors = embed(picture)
  return vectors, max(peak() - held, 0)


def measure(picture: np.ndarray) -> dict[str, float]:
  return {"seconds": timed(lambda: _embed[0](picture))}


def side_by_side(path: Path, dtype: str, picture: np.ndarray, repeats: int) -> list[dict[str, Any]]:
  engines = {"fnx": in_fnx}
  if all(map(importlib.util.find_spec, ("torch", "transformers"))):
    engines["transformers"] = in_transformers
  vectors, scratch = {}, {}
  with contextlib.ExitStack() as stack:

    def arm(name: str) -> harness.Arm:
      context = multiprocessing.get_context("spawn")
      pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context))
      vectors[name], scratch[name] = pool.submit(
        start, engines[name], path, dtype, picture
      ).result()
      return lambda _: pool.submit(measure, picture).result()

    trials = harness.alternate({name: arm(name) for name in engines}, repeats, dtype)
  ours = vectors["fnx"]
  return [
    {
      "dtype": dtype,
      "engine": name,
      "tokens": len(vectors[name]),
      "seconds": trial.median("seconds"),
      "fnx_speed": harness.ratios(trials["fnx"], trial, "seconds")["seconds_speed"],
      "scratch_gib": scratch[name] / _GIB,
      "relative_difference": f"{np.linalg.norm(vectors[name] - ours) / np.linalg.norm(ours):.0e}",
      "passes": trial.values("seconds"),
    }
    for name, trial in trials.items()
  ]


def write_random_model(folder: Path, tower: VisionConfig) -> None:
  config = dataclasses.replace(PRESETS["tiny"], hidden_size=tower.out_hidden_size)
  fnx.Engine(random_weights(config, vision=tower)).save(folder)


@contextlib.contextmanager
def _model() -> Iterator[Path]:
  if report.MODEL.value:
    StoredTower(checkpoint := report.checkpoint())  # refuses a model that has none
    yield models.on_disk(checkpoint)
    return
  tower = VisionConfig()
  if report.QUICK.value:
    tower = VisionConfig(
      depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=128
    )
  with tempfile.TemporaryDirectory(dir=report.OUT.value) as folder:
    harness.alone(write_random_model, Path(folder), tower)
    yield Path(folder)


def main() -> None:
  quick = report.QUICK.value
  side = _SIDE.value or (256 if quick else 1024)
  repeats = _REPEATS.value or (1 if quick else 2)
  picture = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
  with _model() as path:
    dtypes = _CHOSEN.value or _DTYPES[: 1 if quick else None]
    rows = [row for dtype in dtypes for row in side_by_side(path, dtype, picture, repeats)]
  report.publish({"image": rows})


if __name__ == "__main__":
  report.run(main)

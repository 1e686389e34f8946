"""Mutates the files that fnx parses, under a cap on time and memory.

`python -m tests.fuzz ROUNDS [SEED]` prints each file that raised something other than `FnxError`.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import json
import logging
import random
import resource
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
from tqdm import tqdm

import fnx
from fnx.diagnostics import baselines, compare_traces, read_samples, read_trace
from fnx.diagnostics.verdicts import check_samples
from fnx.engine import Settings, Validator, plan
from fnx.memory import Trace
from fnx.ple import pack
from fnx.prefixes import files as prefixes
from fnx.storage.paths import read_npy
from fnx.train import run_folder
from fnx.weights import Adapter, Checkpoint, StoredTower, read, read_table, save
from tests import mmproj
from tests.pictures import noise, saved
from tests.support import FIXTURES

SECONDS, SPARE_BYTES = 30, 2**30  # for one file, and beyond what the process holds at the start
VALUES = [
  *(None, True, "false", "", "x" * 9999, "\0", "..", [], [[]], [None], {}, {"a": 1}),
  *(0, -1, 1, 3, 255, 1024, 2**16, 2**20, 2**31 - 1, 2**34, 2**63, 10**400),
  *(0.5, 1e-300, 1e300, float("nan"), float("inf")),
]
WORDS = [0, 1, 2, 9, 255, 2**16, 2**21, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


def mutated_value(value, generator):
  """One node of a JSON value is replaced, removed, or if it holds JSON itself, mutated."""
  if isinstance(value, str) and value[:1] in ("{", "[") and generator.random() < 0.9:
    with contextlib.suppress(ValueError):
      return json.dumps(mutated_value(json.loads(value), generator))
  if not (isinstance(value, dict | list) and value) or generator.random() < 0.03:
    return generator.choice(VALUES)
  keys = list(value) if isinstance(value, dict) else list(range(len(value)))
  # By size, or a config's many fields would share one chance among them.
  (key,) = generator.choices(keys, [min(len(str(value[key])), 2000) + 20 for key in keys])
  copy = value.copy()
  if generator.random() < 0.07:
    del copy[key]
  else:
    copy[key] = mutated_value(value[key], generator)
  return copy


def mutated_bytes(data, generator, header):
  at = generator.randrange(min(header, len(data)))
  kind = generator.random()
  if kind < 0.1:
    return data[:at]
  size = generator.choice([1, 4, 8])
  word = generator.choice(WORDS) if kind < 0.7 else generator.getrandbits(64)
  return data[:at] + word.to_bytes(8, "little")[:size] + data[at + size :]


def mutated(path, data, generator):
  if path.suffix == ".gguf":
    return mutated_bytes(data, generator, generator.choice([3000, 9000]))
  if path.suffix in (".png", ".jpg"):
    return mutated_bytes(data, generator, len(data))
  if path.suffix == ".npy":
    at = generator.randrange(10, 70)
    return (
      data[:at] + generator.choice([b"9" * 13, b"(", b"-", b"O", b"'", b"\xff"]) + data[at + 1 :]
    )
  is_tensors = path.suffix == ".safetensors"
  end = 8 + int.from_bytes(data[:8], "little") if is_tensors else len(data)
  if generator.random() < 0.1:
    return mutated_bytes(data, generator, end)
  text = json.dumps(mutated_value(json.loads(data[8 * is_tensors : end]), generator)).encode()
  return len(text).to_bytes(8, "little") * is_tensors + text + data[end:]


def open_model(folder):
  checkpoint = Checkpoint(folder)
  plan(checkpoint, 1)
  checkpoint.load().table.gather(np.zeros(checkpoint.config.ngram_size, int))


def open_settings(folder):
  validator = Validator(Checkpoint(folder))
  validator.encode("a", chat=True)
  validator.completed(Settings())


def open_tower(folder):
  validator = Validator(Checkpoint(folder))
  validator.encode([210], images=[noise(9, 9)])
  validator.tower.load()


def open_prefixes(weights, folder):
  prefixes.read(folder, weights, lambda _: "xla")


def open_config(path):
  config = fnx.Config.from_dict(fnx.validation.json_files.parse_object(path.read_bytes(), path))
  plan(config, 1)


def targets(root):
  """Each file, with a function that reads it as a user's command would."""
  shutil.copytree(FIXTURES, root, dirs_exist_ok=True)
  base = read(root / "transformers")
  seeing = read(root / "transformers_images")
  mmproj.write(root / "eyes.gguf", seeing, "F16")
  (root / "photo.png").write_bytes(saved(noise(9, 9)))
  (root / "photo.jpg").write_bytes(saved(noise(9, 9), "JPEG"))
  stop = {"eos_token": {"content": "<|endoftext|>"}, "pad_token": "a"}
  files = fnx.weights.Checkpoint().files | {
    "generation_config.json": {"do_sample": True, "top_k": 5, "top_p": 0.5, "eos_token_id": [1]},
    "tokenizer_config.json": stop | {"chat_template": [{"name": "default", "template": "\x01"}]},
    "special_tokens_map.json": stop,
  }
  files = {name: x if isinstance(x, bytes) else json.dumps(x).encode() for name, x in files.items()}
  files.pop("chat_template.jinja", None)
  save(dataclasses.replace(read(), files=files), root / "chat")
  pack(base.table, root / "rows.safetensors", pad=True)
  np.save(root / "tokens.npy", np.arange(20))
  config = base.config.to_dict()
  config["text_config"]["rope_parameters"] |= {"rope_type": "yarn", "factor": 2, "attn_factor": 2}
  (root / "config.json").write_text(json.dumps(config))
  rows = {"logprobs": [-1, -2], "top_logprobs": [{"3": -1}, [[4, -2]]], "greedy": True}
  (root / "logprobs.jsonl").write_text(json.dumps({"prompt": [1], "tokens": [2, 3], **rows}))
  Adapter.new(base.config, ["q_proj", "experts.down_proj", "embed_tokens"]).save(root / "lora")
  run = json.loads((root / "training_v2/run.json").read_text())

  def in_folder(function, folder, *names):
    return {root / folder / name: functools.partial(function, root / folder) for name in names}

  def open_run(folder):
    with run_folder.opened(folder, run["settings"]):
      run_folder.resume(folder, lambda *_: None)

  def open_lora(folder):
    Checkpoint(root / "transformers", adapter=folder).load()

  def open_baseline(folder):
    list(baselines.Baseline(folder).steps())

  def open_rows(path):
    read_table(root / "transformers", table_file=path).gather(np.zeros(9, int))

  def open_mmproj(path):
    StoredTower(Checkpoint(root / "transformers", mmproj=path)).load()

  alone = {
    "eyes.gguf": open_mmproj,
    "photo.png": StoredTower(seeing).processor.resized,
    "photo.jpg": StoredTower(seeing).processor.resized,
    "config.json": open_config,
    "gguf/m.gguf": open_model,
    "rows.safetensors": open_rows,
    "tokens.npy": lambda path: np.array(read_npy(path)),
    "trace_v1.safetensors": lambda path: compare_traces(read_trace(path), read_trace(path)),
    "memory_trace_v1.json": Trace.load,
    "logprobs.jsonl": lambda path: check_samples(base.config, read_samples(path)),
  }
  chat = "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"
  return {
    **{root / name: functools.partial(function, root / name) for name, function in alone.items()},
    **in_folder(open_model, "transformers", "config.json", "model.safetensors"),
    **in_folder(open_model, "orbax_v3", "fnx_format.json", "model.safetensors.index.json"),
    **in_folder(open_model, "orbax_v1", "params/_METADATA"),
    **in_folder(open_model, "tuned_v1", "fnx_tuned.json"),
    **in_folder(open_settings, "chat", *chat),
    **in_folder(functools.partial(open_prefixes, base), "prefixes_v2", "prefixes.json"),
    **in_folder(functools.partial(open_prefixes, seeing), "prefixes_v3", "prefixes.json"),
    **in_folder(open_tower, "transformers_images", "config.json", "preprocessor_config.json"),
    **in_folder(open_lora, "lora", "adapter_config.json", "adapter_model.safetensors"),
    **in_folder(open_baseline, "baseline_v1", "baseline.json"),
    **in_folder(open_run, "training_v2", "run.json", "checkpoints/2/manifest.json"),
  }


def cap_memory():
  """On what is written to. Address space would count the stacks and arenas of threads too."""
  with contextlib.suppress(OSError):
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + SPARE_BYTES, resource.RLIM_INFINITY))


def main(rounds, seed=0):
  logging.disable()
  warnings.simplefilter("ignore")
  faults = 0
  with tempfile.TemporaryDirectory() as folder:
    readers = targets(Path(folder))
    for reader in readers.values():
      reader()  # unharmed, each file must open
    cap_memory()
    for number in tqdm(range(seed, seed + rounds), "fuzzing", delay=5, disable=None):
      for path, reader in readers.items():
        name, whole = path.relative_to(folder), path.read_bytes()
        path.write_bytes(mutated(path, whole, random.Random(f"{name} {number}")))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
          with contextlib.suppress(fnx.FnxError):
            reader()
        except Exception as error:
          faults += 1
          frames = [x for x in traceback.extract_tb(error.__traceback__) if "/fnx/" in x.filename]
          print(f"{name}, seed {number}: {error!r:.150} in {frames[-1].name}", flush=True)
        path.write_bytes(whole)
  print(f"{faults} faults in {rounds * len(readers)} files")
  return bool(faults)


if __name__ == "__main__":
  sys.exit(main(*map(int, sys.argv[1:])))

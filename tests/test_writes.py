"""Saves that race, are killed or find no room, and outputs that would replace an input."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fnx
from fnx.cli import main
from fnx.diagnostics import write_trace
from fnx.ple import pack
from fnx.prefixes.prefix import Prefix
from fnx.storage import staging, tensor_files
from fnx.weights import Checkpoint, convert, random_weights, read, save, write_gguf
from tests.support import FIXTURES, TINY, tiny_weights

SAVER = """
import sys
from pathlib import Path
from fnx.storage import staging
print(flush=True)
input()
for _ in range(40):
  with staging.replacing(Path(sys.argv[1]), lambda name: name.startswith("part"), 0) as staged:
    for i in range(int(sys.argv[2])):
      (staged / f"part{i}").write_text(sys.argv[2])
"""


def bits(weights):
  return {name: np.asarray(tensor).tobytes() for name, tensor in weights.tensors().items()}


def contents(folder):
  return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_racing_processes_leave_one_whole_save_and_a_reader_sees_no_mixture(tmp_path):
  folder = tmp_path / "out"
  pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
  savers = [subprocess.Popen([sys.executable, "-c", SAVER, folder, n], **pipes) for n in "357"]
  for saver in savers:
    saver.stdout.readline()
  for saver in savers:
    saver.stdin.write(b"\n")
    saver.stdin.close()

  def look():
    return staging.read_whole(folder, "part0", lambda: [x.read_text() for x in folder.glob("p*")])

  whole = [[], *([count] * int(count) for count in "357")]
  while any(saver.poll() is None for saver in savers):
    assert look() in whole
  assert [saver.returncode for saver in savers] == [0, 0, 0]
  assert look() in whole[1:] and len(os.listdir(folder)) == len(look())


def test_two_saves_of_checkpoints_take_turns(tmp_path):
  models = [random_weights(TINY, seed=seed) for seed in range(2)]
  threads = [
    threading.Thread(target=save, args=(model, tmp_path / "out"), kwargs={"layout": layout})
    for model, layout in zip(models, ("safetensors", "orbax"), strict=True)
  ]
  for thread in threads:
    thread.start()
  for thread in threads:
    thread.join()
  assert bits(read(tmp_path / "out")) in map(bits, models)


def test_a_save_killed_at_any_rename_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
  """A kill runs no clean-up, so each moment's files are copied aside and then opened."""
  old, new, rename = tiny_weights("bfloat16"), random_weights(TINY, seed=1), Path.rename
  save(old, tmp_path / "out", layout="orbax")
  (tmp_path / "out/NOTES.md").write_text("mine")
  moments = []

  def snapshot_and_rename(path, target):
    moments.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(moments))))
    return rename(path, target)

  with monkeypatch.context() as patch:
    patch.setattr(Path, "rename", snapshot_and_rename)
    save(new, tmp_path / "out")
  assert len(moments) > 8
  for i, folder in enumerate(moments):
    assert bits(read(folder)) == bits(new if i else old)
    save(new, folder)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "out"))
    assert (folder / "NOTES.md").read_text() == "mine"


def test_a_folder_that_an_earlier_release_left_aside_opens_and_is_put_back(tmp_path):
  save(tiny_weights(), tmp_path / ".out.previous")
  (tmp_path / ".out.previous/NOTES.md").write_text("mine")
  save(read(tmp_path / "out"), tmp_path / "out")
  assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out/NOTES.md").read_text() == "mine"


def test_the_working_directory_and_a_mount_point_are_filled_in_place(tmp_path, monkeypatch):
  (tmp_path / "lost+found").mkdir()
  monkeypatch.chdir(tmp_path)
  inode = tmp_path.stat().st_ino
  main(["convert", f"--model={FIXTURES}/orbax_v1", "--out=."])
  save(read("."), ".")
  assert tmp_path.stat().st_ino == inode and Path("config.json").exists()


def with_a_prefix():
  engine = fnx.Engine(tiny_weights(), prefix_budget=2**30)
  noise = np.random.default_rng(0).random(10**4)
  engine.prefixes.add(Prefix(np.arange(4, dtype=np.int32), "none", {"x": noise}))
  return engine


WRITERS = {
  "safetensors": lambda out: save(tiny_weights(), out),
  "orbax": lambda out: save(tiny_weights(), out, layout="orbax"),
  "converted": lambda out: convert(Checkpoint(FIXTURES / "orbax_v1"), out, layout="orbax"),
  "gguf": lambda out: write_gguf(tiny_weights(), out),
  "prefixes": lambda out: with_a_prefix().save_prefixes(out),
  "table": lambda out: pack(tiny_weights().table, out),
  "trace": lambda out: write_trace(out, {"tokens": np.arange(9999)}),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_disk_that_is_too_small_is_refused_with_sizes(writer, tmp_path, monkeypatch):
  monkeypatch.setattr(staging, "_free_bytes", lambda _: 1200)
  with pytest.raises(fnx.FnxError, match=r"needs [1-9][\d.]* [kM]B, and its disk has 1.2 kB free"):
    WRITERS[writer](tmp_path / "out")
  assert not os.listdir(tmp_path)


@contextlib.contextmanager
def files_of_at_most(nbytes):
  limits = resource.getrlimit(resource.RLIMIT_FSIZE)
  handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
  resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
  try:
    yield
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_disk_that_fills_meanwhile_is_reported_and_leaves_nothing(writer, tmp_path):
  with pytest.raises(fnx.FnxError, match=r"could not write .* it needs"), files_of_at_most(7000):
    WRITERS[writer](tmp_path / "out")
  assert not os.listdir(tmp_path)


def test_no_write_of_a_failed_save_arrives_after_the_clean_up(tmp_path):
  weights = tiny_weights()
  with files_of_at_most(7000):
    for attempt in range(20):
      with pytest.raises(fnx.FnxError, match="could not write"):
        save(weights, tmp_path / str(attempt), layout="orbax")
  assert not os.listdir(tmp_path)


FILLING = """
import resource, sys
from fnx.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))
main(sys.argv[1:])
"""


@pytest.mark.parametrize(
  ("command", "named"),
  [
    (f"convert --model={FIXTURES}/orbax_v1 --layout=orbax --out=out", "out: File too large"),
    (f"train --data={__file__} --out=out", "a temporary file in"),
    ("train --help", "the standard output"),
  ],
  ids=["Orbax", "a corpus", "standard output"],
)
def test_a_full_disk_gives_one_line_that_names_the_place(command, named, tmp_path):
  with (tmp_path / "printed").open("w") as printed:
    arguments = [sys.executable, "-c", FILLING, *command.split()]
    done = subprocess.run(
      arguments, stdout=printed, stderr=subprocess.PIPE, cwd=tmp_path, text=True
    )
  (line,) = done.stderr.splitlines()
  assert done.returncode == 1 and line.startswith("fnx: could not write") and named in line


def test_a_file_that_is_a_mount_point_is_named_as_one(tmp_path, monkeypatch):
  def busy(*_):
    raise OSError(errno.EBUSY, "Device or resource busy")

  monkeypatch.setattr(Path, "replace", busy)
  with pytest.raises(fnx.FnxError, match="is a mount point"):
    WRITERS["trace"](tmp_path / "out")


@pytest.mark.parametrize("command", ["score", "trace"])
@pytest.mark.parametrize(
  ("model", "out"),
  [
    ("orbax_v2", "orbax_v2/model-00001-of-00001.safetensors"),
    ("orbax_v2", "orbax_v2/config.json"),
    ("orbax_v2", "orbax_v2/params/_METADATA"),
    ("orbax_v2", "link"),
    ("tuned_v1", f"orbax_v2/{tensor_files.INDEX}"),
    ("gguf", "gguf/m.gguf"),
  ],
)
def test_no_output_replaces_a_file_of_the_model(command, model, out, tmp_path, monkeypatch, capsys):
  for name in ("orbax_v2", "tuned_v1", "gguf"):
    shutil.copytree(FIXTURES / name, tmp_path / name)
  monkeypatch.chdir(tmp_path)
  Path("link").symlink_to("orbax_v2/config.json")
  np.save("tokens.npy", np.arange(4))
  before = contents(tmp_path)
  with pytest.raises(SystemExit):
    main([command, f"--model={model}", "--tokens=tokens.npy", f"--out={out}"])
  assert "would overwrite" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize(
  "arguments",
  [
    "score --prompt=a --table=~/in.npy --out=in.npy",
    "score --prompt=a --hotness=in.npy --out=~/in.npy",
    "trace --prompt=a --draft_head=in.npy --out=in.npy",
    "table hotness --data=in.npy --out=in.npy",
    "table hotness --data=. --out=in.npy",
    "diff in.png in.png --plot=~/in.png",
  ],
)
def test_no_output_replaces_another_input(arguments, tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("HOME", str(tmp_path))
  for name in ("in.npy", "in.png"):
    Path(name).write_text("mine")
  with pytest.raises(SystemExit):
    main(arguments.split())
  assert "would overwrite" in capsys.readouterr().err
  assert set(contents(tmp_path).values()) == {b"mine"}


def test_converting_a_tuned_model_does_not_replace_its_base(tmp_path):
  for name in ("orbax_v2", "tuned_v1"):
    shutil.copytree(FIXTURES / name, tmp_path / name)
  with pytest.raises(fnx.FnxError, match="is the source"):
    convert(Checkpoint(tmp_path / "tuned_v1"), tmp_path / "orbax_v2")


def test_a_trace_beside_the_weights_is_not_taken_for_them(tmp_path):
  folder = shutil.copytree(FIXTURES / "transformers", tmp_path / "model")
  write_trace(folder / "trace.safetensors", {"tokens": np.arange(4)})
  assert bits(read(folder)) == bits(read(FIXTURES / "transformers"))

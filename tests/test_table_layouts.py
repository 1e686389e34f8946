"""Every layout, read in place and packed, under every switch."""

import dataclasses
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from fnx import FnxError
from fnx.ple import Counters, TableOptions, ngram_hashes, pack
from fnx.ple.formats import packing, provenance, stored
from fnx.storage import files, staging
from fnx.weights import random_weights, read, read_table, save
from tests.support import FIXTURES, SHARED, assert_same_bits, needs_shared, some_tokens, tiny
from tests.tables import (
  CONFIG,
  LAYOUTS,
  MODULE,
  ROWS,
  assert_balanced,
  expected_rows,
  write_table,
)

TOKENS = some_tokens(120)


@pytest.fixture
def model(tmp_path):
  write_table(tmp_path / "model", "affine4")
  return tmp_path / "model"


def flip_a_bit(path, at=-700):
  """In a row that the sampled digest does not cover, and with the file's time set back."""
  status, data = path.stat(), bytearray(path.read_bytes())
  data[at] ^= 1
  path.write_bytes(data)
  os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_switch_gives_the_same_bits(layout, tmp_path, monkeypatch):
  monkeypatch.setattr(stored, "_PIECE_BYTES", 9000)
  values = write_table(tmp_path / "model", layout)
  source = read_table(tmp_path / "model")
  pack(source, tmp_path / "rows")
  pack(source, tmp_path / "padded", pad=True)
  np.save(tmp_path / "hot.npy", np.arange(0, ROWS, 3))
  switches = {
    "cache_bytes": (0, 5000, 2**20),
    "hotness": (False, tmp_path / "hot.npy"),
    "prewarm": (False, True),
    "workers": (0, 3),
    "read_ahead": (False, True),
  }
  for file in (None, tmp_path / "rows", tmp_path / "padded"):
    opened = read_table(tmp_path / "model", table_file=file)
    assert_same_bits(np.concatenate([shard[:] for shard in opened.shards[0]]).astype("f4"), values)
    settings = list(itertools.product(*switches.values()))
    for chosen in settings if layout in LAYOUTS[:3] else settings[::7]:
      with opened.with_options(**dict(zip(switches, chosen, strict=True))) as table:
        counters = Counters()
        for tokens in (TOKENS[:40], TOKENS[20:60], TOKENS[:3]):
          assert_same_bits(table.gather(tokens, counters), expected_rows(values, tokens))
        assert_balanced(counters)


@pytest.mark.parametrize("layout", ["fp8", "regions", "nvfp4", "affine3"])
def test_a_saved_checkpoint_keeps_its_quantised_table(layout, tmp_path):
  values = write_table(tmp_path / "table", layout)
  weights = dataclasses.replace(random_weights(CONFIG), table=read_table(tmp_path / "table"))
  save(weights, tmp_path / "saved")
  saved = read(tmp_path / "saved")
  assert saved.table.stored[0].codec == weights.table.stored[0].codec
  assert_same_bits(saved.table.gather(TOKENS), expected_rows(values, TOKENS))
  assert_same_bits(saved.tensors()[f"{MODULE}.shard_0.weight"][5], values[5])


def test_an_fp8_table_without_its_scale_is_refused(tmp_path):
  write_table(tmp_path, "fp8")
  path = tmp_path / "part2.safetensors"
  path.write_bytes(path.read_bytes().replace(b"weight_scale", b"weight_xxxxx"))
  with pytest.raises(FnxError, match=f"{MODULE}.weight_scale is missing"):
    read_table(tmp_path)


def test_a_cold_row_touches_three_pages_in_regions_and_one_when_padded(tmp_path):
  write_table(tmp_path / "model", "regions")
  pack(read_table(tmp_path / "model"), tmp_path / "padded", pad=True)

  def pages(file):
    table, counters = read_table(tmp_path / "model", table_file=file), Counters()
    for row in range(ROWS):
      table.records([row], counters)
    return counters.ngram_pages

  assert pages(None) >= 3 * ROWS and pages(tmp_path / "padded") == ROWS


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_quantising_errs_by_about_half_a_step(bits, tmp_path):
  values = write_table(tmp_path / "model", "bf16")
  pack(read_table(tmp_path / "model"), tmp_path / "rows", bits=bits)
  table = read_table(tmp_path / "model", table_file=tmp_path / "rows")
  assert load_file(tmp_path / "rows")["records.0"].shape == (ROWS, 4 * bits + 4)
  ranges = np.ptp(values, axis=1, keepdims=True)
  error = np.abs(table.shards[0][0][:] - values)
  assert (error <= ranges * (0.5 / (2**bits - 1) + 2**-8)).all() and error.any()


def test_two_ple_layers_are_packed_and_seeded_together(tmp_path):
  weights = random_weights(tiny(ple_layer_ids=(1, 2)))
  save(weights, tmp_path)
  pack(weights.table, tmp_path / "rows.safetensors", pad=True)
  np.save(tmp_path / "ngram-hotness.npy", np.arange(sum(map(len, weights.table.stored))))
  table, counters = read(tmp_path, table_file=tmp_path / "rows.safetensors").table, Counters()
  assert_same_bits(table.gather(TOKENS, counters), weights.table.gather(TOKENS))
  assert counters.ngram_cache_hits and not counters.ngram_disk_reads


def test_the_first_packed_format_still_opens():
  source = read_table(FIXTURES / "transformers")
  packed = read_table(FIXTURES / "transformers", table_file=FIXTURES / "rows_v1.safetensors")
  assert_same_bits(packed.gather(TOKENS % 50), source.gather(TOKENS % 50))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_pack_survives_a_copy_of_its_source_but_not_a_change(is_large, model, monkeypatch):
  monkeypatch.setattr(provenance, "_ALWAYS_READ_BYTES", 0 if is_large else 2**30)
  reads, real, rows = [], provenance.full_digest, model.parent / "rows"
  monkeypatch.setattr(provenance, "full_digest", lambda x: reads.append(x) or real(x))
  before = {path: path.read_bytes() for path in model.iterdir()}
  pack(read_table(model), rows)
  assert before == {path: path.read_bytes() for path in model.iterdir()}
  copy = shutil.copytree(model, model.parent / "copy", copy_function=shutil.copy)
  for folder in (model, copy, copy):
    read_table(folder, table_file=rows)
  assert len(reads) == (1 if is_large else 3)
  flip_a_bit(model / "part1.safetensors")
  write_table(copy, "affine4", seed=1)
  for folder in (model, copy):
    with pytest.raises(FnxError, match="is stale"):
      read_table(folder, table_file=rows)


@pytest.mark.parametrize(
  ("damage", "cause"),
  [
    (lambda data: data[:-1], "is cut off"),
    (lambda data: data.replace(b'"version": "1"', b'"version": "2"'), "format version 2"),
    (lambda data: data.replace(b"sha256", b"sha257"), "is damaged"),
    (lambda data: data.replace(b"fnx_ngram", b"xxx_ngram"), "not a packed table"),
  ],
)
def test_a_damaged_pack_is_refused(damage, cause, model):
  rows = model.parent / "rows"
  pack(read_table(model), rows)
  rows.write_bytes(damage(rows.read_bytes()))
  with pytest.raises(FnxError, match=cause):
    read_table(model, table_file=rows)


def test_packing_never_replaces_its_source(model):
  with pytest.raises(FnxError, match="holds the table that is to be packed"):
    pack(read_table(model), model / "part0.safetensors")


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("fault", ["No space left", "reads back wrong"])
def test_a_pack_that_fails_leaves_the_old_file_and_no_other(fault, nameless, model, monkeypatch):
  def write(file, data, real=packing._write_to_disk):
    real(file, data ^ 1)
    if fault == "No space left":
      raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

  if not nameless:
    monkeypatch.setattr(staging, "_nameless_file", lambda _: None)
  pack(read_table(model), rows := model.parent / "rows")
  old = rows.read_bytes()
  monkeypatch.setattr(packing, "_write_to_disk", write)
  with pytest.raises(FnxError, match=fault):
    pack(read_table(model), rows, pad=True)
  assert rows.read_bytes() == old and set(model.parent.iterdir()) == {model, rows}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_a_killed_pack_leaves_nothing(model, request):
  script = (
    "import os, sys; from fnx.cli import main\n"
    "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    "main(['table', 'pack', '--model', sys.argv[1], '--out', sys.argv[1] + '.rows'])"
  )
  done = subprocess.run([sys.executable, "-c", script, model], cwd=request.config.rootpath)
  assert (done.returncode, list(model.parent.iterdir())) == (-signal.SIGKILL, [model])


def test_an_os_without_advice_reads_and_packs_the_same(model, monkeypatch):
  expected = read_table(model).gather(TOKENS)
  monkeypatch.setattr(files, "CAN_ADVISE", False)
  for name in ("posix_fadvise", "O_TMPFILE"):
    monkeypatch.delattr(os, name, raising=False)
  pack(read_table(model), model.parent / "rows")
  assert_same_bits(read_table(model, table_file=model.parent / "rows").gather(TOKENS), expected)


@pytest.mark.parametrize("prewarm", [False, True])
def test_rows_past_four_gibibytes_come_from_the_file(prewarm, tmp_path, monkeypatch):
  config = tiny(ngram_vocab_size_base=100_000_000)
  (hash_,) = ngram_hashes(config)
  (rows, width), tokens = hash_.table_shape, np.array([1, 2, 3])
  entry = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, rows * width * 4]}
  header, ids = json.dumps({f"{MODULE}.weight": entry}).encode(), hash_.row_ids(tokens)[0]
  (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
  with (tmp_path / "sparse.safetensors").open("wb") as file:
    start = file.write(len(header).to_bytes(8, "little") + header)
    file.truncate(start + rows * width * 4)
    for head, row in enumerate(ids):
      file.seek(start + row * width * 4)
      file.write(np.full(width, head + 1, np.float32).tobytes())
  assert ids[-1] * width * 4 > 2**32
  monkeypatch.setattr("fnx.ple.formats.stored.StoredRows.page_in", lambda *_: None)
  monkeypatch.setattr(os, "sysconf", lambda _: 2**20)
  table = read_table(tmp_path, table_options=TableOptions(prewarm=prewarm))
  assert table.gather(tokens).ravel().tolist() == np.repeat(range(1, 7), width).tolist()


@needs_shared
def test_the_row_file_of_mtplx_has_the_bytes_of_its_regions_and_of_our_pack(tmp_path):
  folder, theirs = SHARED / "packs/mtplx", SHARED / "packs/mtplx-rows.safetensors"
  regions, rows = read_table(folder), read_table(folder, table_file=theirs)
  assert_same_bits(rows.shards[0][0][:], regions.shards[0][0][:])
  pack(regions, tmp_path / "ours")
  assert_same_bits(load_file(tmp_path / "ours")["records.0"], load_file(theirs)["ngram.records"])
  flip_a_bit(edited := shutil.copyfile(theirs, tmp_path / "edited"))
  with pytest.raises(FnxError, match="is stale"):
    read_table(folder, table_file=edited)


@needs_shared
@pytest.mark.parametrize("name", ["mlx4", "mtplx"])
def test_other_tools_quantised_tables_decode_to_near_their_source(name):
  source, table = (read_table(SHARED / "packs" / pack).shards[0] for pack in ("bf16", name))
  source, table = (np.concatenate([s[:] for s in t]).astype(np.float32) for t in (source, table))
  assert 0 < np.abs(table - source).max() < np.ptp(source, axis=1).max() / 15

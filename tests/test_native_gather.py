"""The gather in C++ against the plain one in Python."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnx import FnxError
from fnx.ple import Counters, Table, TableOptions, pack
from fnx.ple.formats.codecs import Affine, Floats, GgufBlocks, Nvfp4, SmallFloats
from fnx.ple.formats.stored import Overlay, StoredRows, Strip
from fnx.ple.native.encodings import encoding_of
from fnx.ple.native.gather import is_available
from fnx.weights import read_table
from tests.support import assert_same_bits, some_tokens
from tests.tables import CONFIG, LAYOUTS, ROWS, WIDTH, expected_rows, write_table

pytestmark = pytest.mark.skipif(not is_available(), reason="needs a C++ compiler")
TOKENS = some_tokens(120)
EVERY_ROW = np.arange(ROWS)
CODECS = [
  *(Floats(WIDTH, dtype, 0.3) for dtype in ("float32", "float16", "bfloat16", "float8_e4m3fn")),
  *(Affine(WIDTH, 4, 16, dtype, scale=1.7) for dtype in ("float32", "float16")),
  Affine(WIDTH, 3, 32, rounded=True),
  Nvfp4(WIDTH, 0.013),
  *(SmallFloats(WIDTH, mode, 0.7) for mode in ("mxfp4", "mxfp8", "nvfp4")),
  *(GgufBlocks(WIDTH, name) for name in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")),
  GgufBlocks(WIDTH, "MXFP4"),
]


def both(table, **options):
  return [table.with_options(native=native, **options) for native in (True, False)]


def outcome(table, method, given):
  counters = Counters()
  try:
    return getattr(table, method)(given, counters).tobytes(), counters
  except FnxError as error:
    return str(error), counters


def evict(table):
  for file in table.stored[0].files:
    os.fsync(file.descriptor)
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("layout", [*LAYOUTS, "records", "padded"])
def test_bytes_counters_and_errors_are_equal_over_any_sequence_of_calls(layout, tmp_path):
  write_table(tmp_path, layout if layout in LAYOUTS else "affine4")
  source = read_table(tmp_path)
  if layout not in LAYOUTS:
    pack(source, tmp_path / "packed", pad=layout == "padded")
    source = read_table(tmp_path, table_file=tmp_path / "packed")
  ids = st.lists(st.integers(-1, ROWS) | st.integers(0, 9), max_size=30)
  tokens = st.lists(
    st.sampled_from([1, 2, CONFIG.eos_token_id]) | st.integers(-1, CONFIG.vocab_size),
    min_size=2,
    max_size=12,
  )
  calls = st.one_of(
    st.tuples(st.sampled_from(["records", "values"]), ids),
    st.tuples(st.just("gather"), tokens | st.just(TOKENS)),
  )

  @given(st.lists(calls, max_size=6), st.sampled_from([0, 3000, 2**20]), st.booleans())
  def check(sequence, cache_bytes, prewarm):
    native, python = both(source, cache_bytes=cache_bytes, prewarm=prewarm)
    with native, python:
      for method, values in sequence:
        given = np.array(values, np.int64)
        (found, counted), expected = outcome(native, method, given), outcome(python, method, given)
        if counted.ngram_cache_hits:  # the plain one has no cache
          assert counted.ngram_pages <= expected[1].ngram_pages
          counted.ngram_pages = expected[1].ngram_pages
          counted.ngram_disk_reads += counted.ngram_cache_hits
          counted.ngram_cache_hits = 0
        assert (found, counted) == expected

  check()


@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_every_codec_decodes_random_bytes_and_tuned_rows_alike(codec):
  generator = np.random.default_rng(0)
  records = generator.integers(256, size=(ROWS, codec.record_bytes), dtype=np.uint8)
  overlay = Overlay(np.array([0, 77, ROWS - 1]), generator.standard_normal((3, WIDTH), np.float32))
  stored = StoredRows(codec, [[Strip.of(records)]]).overlaid(overlay)
  assert encoding_of(codec)
  with np.errstate(all="ignore"):
    native, python = (table.values(EVERY_ROW) for table in both(Table(CONFIG, [stored])))
  np.testing.assert_array_equal(np.isnan(native), np.isnan(python))
  assert_same_bits(np.nan_to_num(native), np.nan_to_num(python))


@pytest.mark.parametrize("prewarm", [False, True])
@pytest.mark.parametrize("change", ["emptied", "one byte shorter", "rewritten"])
def test_a_file_that_changes_under_a_warm_table_gives_the_same_error(change, prewarm, tmp_path):
  write_table(tmp_path, "bf16")
  os.utime(path := tmp_path / "part2.safetensors", (0, 0))
  tables = both(read_table(tmp_path), cache_bytes=0, workers=0, prewarm=prewarm)
  for table in tables * 3:  # from now on the native one reads through its mapping
    table.records(EVERY_ROW)
  size = path.stat().st_size
  if change == "rewritten":
    path.write_bytes(bytes(size))
  else:
    os.truncate(path, 0 if change == "emptied" else size - 1)
  native, python = (outcome(table, "records", EVERY_ROW) for table in tables)
  assert native == python and path.name in native[0] and native[1] == Counters()


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux")
def test_pages_that_the_os_holds_cost_no_read_calls(tmp_path):
  def read_calls():
    with open("/proc/thread-self/io") as file:
      return int(file.read().split("syscr:")[1].split()[0])

  write_table(tmp_path, "bf16")
  table = read_table(tmp_path, table_options=TableOptions(cache_bytes=0, workers=0))
  counts = []
  for _ in range(2):
    before = read_calls()
    table.records(EVERY_ROW)
    counts.append(read_calls() - before)
  assert counts[0] >= ROWS and counts[1] < 9


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_a_begun_gather_leaves_cold_rows_until_later_and_counts_them_once(tmp_path):
  values = write_table(tmp_path, "affine4")
  native, python = both(read_table(tmp_path))
  counters = Counters()
  evict(native)
  begun = native._begin(TOKENS, counters)
  if not callable(begun):
    pytest.skip("this file system keeps its pages in memory")
  assert counters == Counters()
  assert_same_bits(begun(), expected_rows(values, TOKENS))
  assert counters == outcome(python, "gather", TOKENS)[1]
  assert_same_bits(native._begin(TOKENS, counters), expected_rows(values, TOKENS))


@pytest.mark.parametrize("method", ["gather", "values", "records"])
@pytest.mark.parametrize("way", ["subclass", "instance", "class"])
def test_a_replaced_stage_is_not_skipped(method, way, tmp_path, monkeypatch):
  def zeros(self, *arguments, **keywords):
    return np.zeros_like(original(self, *arguments, **keywords))

  original = getattr(Table, method)
  write_table(tmp_path, "bf16")
  kind = type("Own", (Table,), {method: zeros} if way == "subclass" else {})
  table = kind(CONFIG, read_table(tmp_path).stored)
  if way == "instance":
    setattr(table, method, zeros.__get__(table))
  elif way == "class":
    monkeypatch.setattr(Table, method, zeros)
  assert not table.gather(TOKENS).any()
  assert not table._begin(TOKENS, Counters()).any()


def test_a_codec_of_ones_own_decodes_in_python():
  class Doubled(Floats):
    def decode(self, records):
      return 2 * super().decode(records)

  ones = np.ones((ROWS, WIDTH), np.float32)
  stored = StoredRows(Doubled(WIDTH, "float32"), [[Strip.of(ones)]])
  assert (Table(CONFIG, [stored]).gather(TOKENS) == 2).all()

"""Has a table any structure that a smaller file, or a function, could exploit?

It probes up to 65,536 rows as 4-bit codes, beside simulated noise and a table with planted
structure. For the real table, MTPLX's tracker has a published probe (its issue 449): 3.84 bits,
1.04x compression, and rank 128 of 160.
"""

import lzma
import math
import warnings
from typing import Any

import numpy as np
import scipy.cluster.vq
import scipy.fft
import zstandard
from absl import flags
from tqdm import tqdm

import fnx
from experiments.support import report
from fnx.ple import Affine, Table, TableOptions
from fnx.weights import read_table

_TABLE = flags.DEFINE_string("table", None, "A packed copy of its table, to probe instead.")
_RUN = 64  # consecutive rows, so that neighbours can be compared
_ENERGY = 0.82  # the share for which MTPLX reported a rank


def sample(table: Table, rows: int) -> tuple[np.ndarray, Affine]:
  """Records from all over the first PLE layer. Floats are probed as 4-bit codes."""
  if not table.stored:
    raise fnx.FnxError(f"{report.MODEL.value} has no n-gram table, which this experiment needs")
  codec = table.stored[0].codec
  size = int(table.hashes[0].sizes.sum())
  runs = np.linspace(0, size // _RUN - 1, min(rows, size) // _RUN, dtype=int)
  if len(runs) < 2:
    raise fnx.FnxError(f"a table of {size} rows is too small to probe")
  records = table.records(np.add.outer(runs * _RUN, np.arange(_RUN)).ravel())
  return (records, codec) if isinstance(codec, Affine) else quantised(codec.decode(records))


def quantised(values: np.ndarray) -> tuple[np.ndarray, Affine]:
  values = np.pad(values, [(0, 0), (0, -values.shape[1] % 8)], "wrap")  # whole 32-bit words
  codec = Affine(values.shape[1], 4, math.gcd(values.shape[1], 32))
  return codec.encode(values), codec


def planted(rows: int, width: int) -> np.ndarray:
  """Two slow cosines along each row, weights that drift down the table, and 25% duplicates."""
  generator = np.random.default_rng(0)
  weights = generator.standard_normal((rows // 16 + 1, 2)).repeat(16, 0)[:rows]
  weights += 0.1 * generator.standard_normal(weights.shape)
  values = scipy.fft.idct(np.pad(weights, [(0, 0), (1, width - 3)]), norm="ortho")
  values[3::4] = values[2::4][: len(values[3::4])]
  return values


def probe(records: np.ndarray, codec: Affine) -> dict[str, Any]:
  codes, scales, biases = codec.fields(records)
  values = codec.decode(records).astype(np.float64)
  unit = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-30)
  svd = _shares(np.linalg.svd(values - values.mean(0), compute_uv=False) ** 2)
  dct = _shares((scipy.fft.dct(values, norm="ortho") ** 2).sum(0))
  by_part = b"".join(part.tobytes() for part in codec.split(records).values())
  return {
    "code_bits": _entropy(codes),
    "of": codec.bits,
    "scale_bits": _entropy(scales.astype(np.float32)),
    "bias_bits": _entropy(biases.astype(np.float32)),
    "zstd": len(by_part) / len(zstandard.compress(by_part, 19)),
    "xz": len(by_part) / len(lzma.compress(by_part)),
    "duplicates": 1 - len(np.unique(records, axis=0)) / len(records),
    "neighbour_cos": float((unit[1:] * unit[:-1]).sum(1).mean()),
    "svd_rank": int(np.searchsorted(svd, _ENERGY)) + 1,
    "dct_terms": int(np.searchsorted(dct, _ENERGY)) + 1,
    "width": codec.width,
    "pq_loss": _product_quantisation_loss(values),
    "svd_energy": svd.tolist(),
    "dct_energy": dct.tolist(),
  }


def _shares(energies: np.ndarray) -> np.ndarray:
  return np.cumsum(energies) / max(energies.sum(), 1e-300)


def _entropy(symbols: np.ndarray) -> float:
  chances = np.unique(symbols, return_counts=True)[1] / symbols.size
  return float(-(chances * np.log2(chances)).sum())


def _product_quantisation_loss(values: np.ndarray) -> float:
  """The share of the variance lost with 256 centroids per 4 values, on rows not fitted."""
  generator = np.random.default_rng(0)
  error = 0.0
  fitted, judged = np.array_split(generator.permutation(values)[:16_384], 2)
  for start in range(0, values.shape[1], 4):
    part = slice(start, start + 4)
    with warnings.catch_warnings(action="ignore"):  # duplicates leave clusters empty
      count = min(256, len(fitted))
      centroids, _ = scipy.cluster.vq.kmeans2(
        fitted[:, part], count, minit="points", seed=generator
      )
    error += (scipy.cluster.vq.vq(judged[:, part], centroids)[1] ** 2).mean()
  return float(error / max(judged.var(0).sum(), 1e-300))


def main() -> None:
  options = TableOptions(cache_bytes=0, hotness=False)
  with read_table(report.MODEL.value, table_file=_TABLE.value, table_options=options) as table:
    records, codec = sample(table, 4096 if report.QUICK.value else 65_536)
  shape = len(records), codec.width
  subjects = {
    "this table": (records, codec),
    "simulated noise": quantised(np.random.default_rng(0).standard_normal(shape)),
    "planted structure": quantised(planted(*shape)),
  }
  results = [
    {"table": name, **probe(*subject)}
    for name, subject in tqdm(subjects.items(), "probing", leave=False)
  ]
  report.publish({"tables": results}, rows_sampled=len(records), energy_for_rank=_ENERGY)
  titles = {"svd": "Singular value decomposition", "dct": "Cosine transform of each row"}
  with report.plot("ple_structure", 2, sharex=True, sharey=True) as panels:
    for axes, (kind, title) in zip(panels, titles.items(), strict=True):
      for row, style in zip(results, ("-", "--", "-"), strict=True):
        axes.plot(100 * np.array([0, *row[f"{kind}_energy"]]), style, label=row["table"])
      axes.set(xlabel="components kept", title=title)
      axes.locator_params(axis="x", integer=True)
    panels[0].set_ylabel("energy kept, %")
    report.legend(panels[0])


if __name__ == "__main__":
  report.run(main)

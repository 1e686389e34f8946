// What the products with quantised matrices share. A lane is a row of the matrix.

constexpr Index kTokensPerTask = 96;  // whose inputs stay in the second cache
// With which unpacking straight into registers is fastest.
constexpr Index kFewTokens = kSumsPairs && kLanes == 8 ? 8 : 6;
constexpr Index kStreamedBytes = 512;  // that are asked for ahead of each of a few tokens' rows
constexpr int kTilesTogether = kLanes == 16 ? 2 : 4;  // whose outputs fill whole cache lines

// A token's prepared inputs begin with their unit, by which its sums are multiplied.
constexpr Index kUnitBytes = 64;

template <class Item>
const Item* after_unit(const Task& task, Index token) {
  return reinterpret_cast<const Item*>(task.inputs[token] + kUnitBytes);
}

using Sums = Vec[kTokensPerTask];
using SumTiles = std::function<void(const Tile*, Index count, Sums*)>;

// Calls sum_tiles for all of a task's rows, and writes out each token's sums times its unit. The
// memory is fastest when it is read in several long streams, so for a few tokens a tile's rows lie
// far apart.
[[gnu::noinline]] inline void for_each_tile(const Form& form, const Task& task,
                                            const SumTiles& sum_tiles) {
  static thread_local TileScratch for_tiles[kTilesTogether];
  TileScratch* const scratch = for_tiles;
  Sums sums[kTilesTogether];
  float units[kTokensPerTask];
  for (Index t = 0; t < task.tokens; ++t) units[t] = *task.input<float>(t);
  const auto output = [&](Index tile, Index t) { return sums[tile][t] * units[t]; };
  const Index streams = task.tokens <= kFewTokens ? (task.stop - task.first) / kLanes : 0;
  for (Index i = 0; i < streams; ++i) {
    const Tile tile =
        tile_at(form, task.part, task.first + i, streams, task.stop - 1, kStreamedBytes, *scratch);
    sum_tiles(&tile, 1, sums);
    for (Index t = 0; t < task.tokens; ++t) {
      float* const out = task.outputs(t) + tile.first;
      const Vec outputs = output(0, t);
      for (int lane = 0; lane < kLanes; ++lane) out[lane * streams] = outputs[lane];
    }
  }
  constexpr Index kRows = kTilesTogether * kLanes;
  std::vector<Tile> tiles;
  for (Index first = task.first + streams * kLanes; first < task.stop; first += kRows) {
    tiles.clear();
    for (Index row = first; row < std::min(first + kRows, task.stop); row += kLanes)
      tiles.push_back(tile_at(form, task.part, row, 1, task.stop - 1, kRows * form.row_bytes,
                              scratch[tiles.size()]));
    sum_tiles(tiles.data(), tiles.size(), sums);
    for (Index t = 0; t < task.tokens; ++t) {
      for (size_t i = 0; i < tiles.size(); ++i)
        store_some(task.outputs(t) + tiles[i].first, task.stop - tiles[i].first, output(i, t));
    }
  }
}

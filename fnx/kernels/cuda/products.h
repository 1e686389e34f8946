// What dense and routed products share: which block has which rows and outputs.
#pragma once

#include "decoding.h"

namespace fnx::cuda {

// Consecutive rows, or consecutive places of `order`, that go through one matrix of a stack.
struct Tile {
  int matrix, first, count;
};

// One block's share.
struct Work {
  const Form& form;
  MatrixRows part;
  Tile tile;
  int first_output, outputs, steps;

  // Past the block's last output, that one is repeated.
  FNX_DEVICE Index weight_row(int output) const {
    return tile.matrix * form.outputs + first_output + min(output, outputs - 1);
  }

  // Starts the reads of some outputs' steps, which the block will need next. More would only crowd
  // the cache.
  FNX_DEVICE void read_ahead(int first, int count, int first_step, int step_count) const {
    constexpr int kLine = 128;  // bytes
    const int row_bytes = form.row_bytes, start = first_step * (row_bytes / steps);
    const int lines = pieces(min(step_count * pieces(row_bytes, steps), row_bytes - start), kLine);
    for (int i = thread(); first_step < steps && i < min(count, outputs - first) * lines;
         i += kThreads)
      prefetch(part.data + weight_row(first + i / lines) * row_bytes + start + i % lines * kLine);
  }
};

// Output row i is row i / uses of x. With `ids` it goes through matrix ids[i] of a stack, and
// `Group` may have sorted the rows into `tiles`. For experts from the host, `places` and `slots`
// are what `LookUp` found, and the stack is the spare.
struct Routing {
  const int32_t *ids, *order, *places;
  const Tile* tiles;
  const MatrixRows* slots;
  int rows, uses, tile_count, tile_rows, tile_outputs;
  FNX_FIELDS(ids, order, places, tiles, slots, rows, uses, tile_count, tile_rows, tile_outputs)
};

struct Products : Kernel {
  Routing routing;
  Matrix matrix;
  float* out;  // [rows, outputs]

  FNX_DEVICE Work work(Block block) const {
    const Routing& r = routing;
    const Form& form = matrix.form;
    const int number = block.number % r.tile_count;
    Tile tile = {0, number * r.tile_rows, min(r.tile_rows, r.rows - number * r.tile_rows)};
    if (r.ids) tile = r.tiles ? r.tiles[number] : Tile{r.ids[number], number, 1};
    if (tile.matrix < 0 || tile.matrix >= form.count) tile.count = 0;  // another device's expert
    MatrixRows part = matrix.part();
    if (r.places && tile.count) {
      const int place = r.places[tile.matrix];
      tile.matrix = place < 0 ? ~place : place;
      if (place >= 0) part = *r.slots;
    }
    assume_global(part.data);
    const int first_output = block.number / r.tile_count * r.tile_outputs;
    const int outputs = min(r.tile_outputs, int(form.outputs) - first_output);
    return {form, part, tile, first_output, outputs, pieces(form.inputs, kStep)};
  }

  FNX_DEVICE void prepare(Block block) const {
    constexpr int kBytes = 32 * 1024;  // for all waiting blocks, a fraction of the L2 cache
    if (routing.ids) return;
    const Work own = work(block);
    own.read_ahead(0, pieces(kBytes, own.form.row_bytes), 0, own.steps);
  }

  FNX_DEVICE int output_row(const Work& work, int place) const {
    return routing.order ? routing.order[work.tile.first + place] : work.tile.first + place;
  }

  // Past the tile's last row, that one is repeated.
  FNX_DEVICE Index input_row(const Work& work, int place) const {
    return output_row(work, min(place, work.tile.count - 1)) / routing.uses;
  }

  FNX_DEVICE void put(const Work& work, int place, int output, float sum) const {
    if (place >= work.tile.count || output >= work.outputs) return;
    out[output_row(work, place) * work.form.outputs + work.first_output + output] = sum;
  }
};

// One block sorts rows by expert, into a wide kernel's tiles. The order among an expert's rows is
// left to chance, since no row's sum depends on it.
struct Group : Kernel {
  const int32_t* ids;
  int32_t* order;
  Tile* tiles;
  int rows, experts, tile_count, tile_rows;
  FNX_FIELDS(ids, order, tiles, rows, experts, tile_count, tile_rows)

  struct Shared {
    uint64_t each[kWarps];
  };
  size_t shared_bytes() const { return sizeof(Shared) + experts * sizeof(unsigned); }

  FNX_DEVICE void operator()(Block block) const {
    Shared& shared = block.as<Shared>();
    unsigned* next = reinterpret_cast<unsigned*>(&shared + 1);  // first a count, then a place
    for (int i = thread(); i < experts; i += kThreads) next[i] = 0;
    __syncthreads();
    for (int i = thread(); i < rows; i += kThreads)
      if (ids[i] >= 0 && ids[i] < experts) atomicAdd(next + ids[i], 1u);
    __syncthreads();
    uint64_t placed = 0;  // tiles in the high word, and rows in the low one
    for (int first = 0; first < experts; first += kThreads) {
      const int expert = first + thread(), count = expert < experts ? next[expert] : 0;
      const Sums sums = running_sum(uint64_t(pieces(count, tile_rows)) << 32 | count, shared.each);
      const int tile = (placed + sums.before) >> 32, place = uint32_t(placed + sums.before);
      for (int i = 0; i < count; i += tile_rows)
        tiles[tile + i / tile_rows] = {expert, place + i, min(tile_rows, count - i)};
      if (expert < experts) next[expert] = place;
      placed += sums.total;
    }
    for (int i = int(placed >> 32) + thread(); i < tile_count; i += kThreads) tiles[i] = {};
    __syncthreads();
    for (int i = thread(); i < rows; i += kThreads)
      if (ids[i] >= 0 && ids[i] < experts) order[atomicAdd(next + ids[i], 1u)] = i;
  }
};

}  // namespace fnx::cuda

// Dense and routed products.
//
// In bfloat16 a row's columns are cut into `splits` times 8 segments, by the matrix's shape alone.
// A segment is summed by the tensor cores, 16 columns at a time. Each split adds its 8 segments in
// order, and then the splits are added in order. The narrow and the wide kernel both do just that.
#pragma once

#include "decoding.h"

namespace fnx::cuda {

namespace wmma = nvcuda::wmma;

constexpr int kSide = 16;           // of the tensor cores' tile
constexpr int kChunk = 2 * kStep;   // columns that are in shared memory at a time
constexpr int kPitch = kChunk + 8;  // keeps the rows of a tile in different banks
constexpr int kSegments = kWarps;
constexpr int kMostTargets = 4;

using Weights = wmma::fragment<wmma::matrix_a, kSide, kSide, kSide, __nv_bfloat16, wmma::row_major>;
using Inputs = wmma::fragment<wmma::matrix_b, kSide, kSide, kSide, __nv_bfloat16, wmma::col_major>;
using Outputs = wmma::fragment<wmma::accumulator, kSide, kSide, kSide, float>;

// 16 rows of a chunk in bfloat16. Afterwards it holds a tile of sums, [row of x, output].
union alignas(32) Staged {
  uint16_t values[kSide * kPitch];
  float sums[kSide * kSide];

  FNX_DEVICE const __nv_bfloat16* from(int column) const {
    return reinterpret_cast<const __nv_bfloat16*>(values + column);
  }
};

// A matrix that meets the inputs. Its blocks end at `end`, where the next target's begin.
struct Target {
  Matrix matrix;
  float *out, *partials;  // [rows, outputs], and the same for each split
  int splits, end;
};

// Consecutive rows, or consecutive places of `order`, that go through one matrix of a stack.
struct Tile {
  int matrix, first, count;
};

// One block's share.
struct Work {
  const Target& target;
  Tile tile;
  int split, first_output, outputs, chunks;

  FNX_DEVICE int segment_start(int segment) const {
    return chunks * (split * kSegments + segment) / (target.splits * kSegments);
  }

  // Past the last output, that one is repeated.
  FNX_DEVICE Index weight_row(int output) const {
    return Index(tile.matrix) * outputs + min(first_output + output, outputs - 1);
  }
};

// Output row i is row i / uses of x. Without `ids` it goes through each target. With them it goes
// through matrix ids[i] of the one target, and `Group` may have sorted the rows into `tiles`.
struct Products : Kernel {
  const float* x;
  const int32_t *ids, *order;
  const Tile* tiles;
  int rows, uses, tile_count;
  Target targets[kMostTargets];

  FNX_DEVICE Work work(int tile_rows, int tile_outputs) const {
    int which = 0;
    while (int(blockIdx.x) >= targets[which].end) ++which;
    const Target& target = targets[which];
    const Form& form = target.matrix.form;
    const int own = blockIdx.x - (which ? targets[which - 1].end : 0);
    const int number = own / target.splits % tile_count;
    Tile tile = {0, number * tile_rows, min(tile_rows, rows - number * tile_rows)};
    if (ids) tile = tiles ? tiles[number] : Tile{ids[number], number, 1};
    if (tile.matrix < 0 || tile.matrix >= form.count) tile.count = 0;  // another device's expert
    const int first_output = own / target.splits / tile_count * tile_outputs;
    return {target,
            tile,
            own % target.splits,
            first_output,
            int(form.outputs),
            pieces(form.inputs, kChunk)};
  }

  FNX_DEVICE Index output_row(const Work& work, int place) const {
    return order ? order[work.tile.first + place] : work.tile.first + place;
  }

  FNX_DEVICE void load_inputs(const Work& work, int place, int column, float* out) const {
    const int row = int(output_row(work, place)) / uses;
    Floats{x, Float::kF32}.load_8(row, work.target.matrix.form.inputs, column, out);
  }

  static FNX_DEVICE void stage_8(const float* values, uint16_t* staged) {
    at<uint4>(staged) = {to_bfloat16s(values[0], values[1]), to_bfloat16s(values[2], values[3]),
                         to_bfloat16s(values[4], values[5]), to_bfloat16s(values[6], values[7])};
  }

  // Rows past the tile's count are left as they are: they reach only sums that nobody reads.
  FNX_DEVICE void stage_inputs(const Work& work, int chunk, int first, int stride,
                               Staged* staged) const {
    for (int i = first; i < work.tile.count * (kChunk / 8); i += stride) {
      const int place = i / (kChunk / 8), column = i % (kChunk / 8) * 8;
      float values[8];
      load_inputs(work, place, chunk * kChunk + column, values);
      stage_8(values, staged[place / kSide].values + place % kSide * kPitch + column);
    }
  }

  // A warp's 16 outputs, two lanes to each.
  static FNX_DEVICE void stage_weights(const Work& work, int first, int chunk, Staged& staged) {
    const int output = lane() / 2, half = lane() % 2;
    float values[kStep];
    decode(work.target.matrix, work.weight_row(first + output), 2 * chunk + half, values);
#pragma unroll
    for (int i = 0; i < kStep; i += 8)
      stage_8(values + i, staged.values + output * kPitch + half * kStep + i);
  }

  // The loop reads a chunk only when it needs it, so this starts the reads of a whole range.
  static FNX_DEVICE void prefetch_weights(const Work& work, int first, int begin, int end) {
    const Matrix& matrix = work.target.matrix;
    const int bytes = matrix.form.row_bytes, per_chunk = bytes / work.chunks;
    const uint8_t* row = matrix.data + work.weight_row(first + lane() / 2) * bytes;
    for (int i = begin * per_chunk + lane() % 2 * 64; i < end * per_chunk; i += 128)
      prefetch(row + i);
  }

  static FNX_DEVICE void multiply(const Staged& weights, const Staged& inputs, Outputs& sums) {
#pragma unroll
    for (int column = 0; column < kChunk; column += kSide) {
      Weights a;
      Inputs b;
      wmma::load_matrix_sync(a, weights.from(column), kPitch);
      wmma::load_matrix_sync(b, inputs.from(column), kPitch);
      wmma::mma_sync(sums, a, b, sums);
    }
  }

  FNX_DEVICE void put(const Work& work, int place, int output, float sum) const {
    const Target& target = work.target;
    if (place >= work.tile.count || work.first_output + output >= work.outputs) return;
    float* out =
        target.splits > 1 ? target.partials + Index(work.split) * rows * work.outputs : target.out;
    out[output_row(work, place) * work.outputs + work.first_output + output] = sum;
  }

  // Where a warp has one output, and each lane a share of its sum for some places from `first` on.
  template <int Count>
  FNX_DEVICE void put_sums(const Work& work, int first, const float (&shares)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (first + i >= work.tile.count) continue;
      const float sum = over_lanes(shares[i], Sum{});
      if (!lane()) put(work, first + i, warp(), sum);
    }
  }

  FNX_DEVICE void add_splits(Block block, const Work& work, int tile_outputs) const {
    const Target& target = work.target;
    if (target.splits == 1 || !block.is_last(blockIdx.x - work.split, target.splits)) return;
    for (int i = thread(); i < work.tile.count * tile_outputs; i += kThreads) {
      const int output = work.first_output + i % tile_outputs;
      if (output >= work.outputs) continue;
      const Index place = output_row(work, i / tile_outputs) * work.outputs + output;
      float sum = 0;
      for (int split = 0; split < target.splits; ++split)
        sum += __ldcg(target.partials + Index(split) * rows * work.outputs + place);
      target.out[place] = sum;
    }
  }
};

// For a few rows: 16 of them by 16 outputs, and a warp for each segment.
struct NarrowProducts : Products {
  static constexpr int kResident = 3;

  struct Shared {
    Staged weights[kWarps], inputs[kWarps];
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    const Work own = work(kSide, kSide);
    if (!own.tile.count) return;
    Shared& shared = block.as<Shared>();
    Staged &weights = shared.weights[warp()], &inputs = shared.inputs[warp()];
    const int begin = own.segment_start(warp()), end = own.segment_start(warp() + 1);
    prefetch_weights(own, 0, begin, end);
    Outputs sums;
    wmma::fill_fragment(sums, 0.f);
    for (int chunk = begin; chunk < end; ++chunk) {
      stage_inputs(own, chunk, lane(), kLanes, &inputs);
      stage_weights(own, 0, chunk, weights);
      __syncwarp();
      multiply(weights, inputs, sums);
      __syncwarp();
    }
    wmma::store_matrix_sync(weights.sums, sums, kSide, wmma::mem_col_major);
    __syncthreads();
    float total = 0;
    for (const Staged& segment : shared.weights) total += segment.sums[thread()];
    put(own, thread() / kSide, thread() % kSide, total);
    add_splits(block, own, kSide);
  }
};

// For many rows: 64 of them by 128 outputs, and a warp for each 16 outputs.
struct WideProducts : Products {
  static constexpr int kTiles = 4;
  static constexpr int kResident = 1;

  struct Shared {
    Staged weights[kWarps], inputs[kTiles];
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    const Work own = work(kTiles * kSide, kWarps * kSide);
    if (!own.tile.count) return;
    Shared& shared = block.as<Shared>();
    Staged& weights = shared.weights[warp()];
    const int first = warp() * kSide;
    const int used = own.first_output + first < own.outputs ? pieces(own.tile.count, kSide) : 0;
    Outputs totals[kTiles];
#pragma unroll
    for (Outputs& total : totals) wmma::fill_fragment(total, 0.f);
#pragma unroll 1
    for (int segment = 0; segment < kSegments; ++segment) {
      const int begin = own.segment_start(segment), end = own.segment_start(segment + 1);
      prefetch_weights(own, first, begin, end);
      Outputs sums[kTiles];
#pragma unroll
      for (Outputs& sum : sums) wmma::fill_fragment(sum, 0.f);
      for (int chunk = begin; chunk < end; ++chunk) {
        stage_inputs(own, chunk, thread(), kThreads, shared.inputs);
        if (used) stage_weights(own, first, chunk, weights);
        __syncthreads();
#pragma unroll
        for (int t = 0; t < kTiles; ++t)
          if (t < used) multiply(weights, shared.inputs[t], sums[t]);
        __syncthreads();
      }
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
#pragma unroll
        for (int i = 0; i < Outputs::num_elements; ++i) totals[t].x[i] += sums[t].x[i];
      }
    }
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      if (t >= used) continue;
      wmma::store_matrix_sync(weights.sums, totals[t], kSide, wmma::mem_col_major);
      __syncwarp();
      for (int i = lane(); i < kSide * kSide; i += kLanes)
        put(own, t * kSide + i / kSide, first + i % kSide, weights.sums[i]);
      __syncwarp();
    }
    add_splits(block, own, kWarps * kSide);
  }
};

// Tensor cores would round float32 inputs to 10 bits. So here a warp has one output of 8 rows, and
// a lane every 32nd step.
struct Float32Products : Products {
  static constexpr int kRows = 8;

  FNX_DEVICE void operator()(Block) const {
    const Work own = work(kRows, kWarps);
    if (!own.tile.count || own.first_output + warp() >= own.outputs) return;
    const Matrix& matrix = own.target.matrix;
    float sums[kRows] = {};
    for (int step = lane(); step * kStep < matrix.form.inputs; step += kLanes) {
      float weights[kStep];
      decode(matrix, own.weight_row(warp()), step, weights);
#pragma unroll
      for (int place = 0; place < kRows; ++place) {
        if (place >= own.tile.count) continue;
#pragma unroll
        for (int column = 0; column < kStep; column += 8) {
          float inputs[8];
          load_inputs(own, place, step * kStep + column, inputs);
#pragma unroll
          for (int i = 0; i < 8; ++i)
            sums[place] = fmaf(weights[column + i], inputs[i], sums[place]);
        }
      }
    }
    put_sums(own, 0, sums);
  }
};

// One block sorts rows by expert, into the wide kernel's tiles. The order among an expert's rows
// is left to chance, since no row's sum depends on it.
struct Group : Kernel {
  const int32_t* ids;
  int32_t* order;
  Tile* tiles;
  int rows, experts, tile_count;

  struct Shared {
    uint64_t each[kWarps];
  };
  size_t shared_bytes() const { return sizeof(Shared) + experts * sizeof(unsigned); }

  FNX_DEVICE void operator()(Block block) const {
    constexpr int kRows = WideProducts::kTiles * kSide;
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
      const Sums sums = running_sum(uint64_t(pieces(count, kRows)) << 32 | count, shared.each);
      const int tile = (placed + sums.before) >> 32, place = uint32_t(placed + sums.before);
      for (int i = 0; i < count; i += kRows)
        tiles[tile + i / kRows] = {expert, place + i, min(kRows, count - i)};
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

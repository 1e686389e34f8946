// Products in floats, as `spec::interleaved_sum`: each of 16 neighbouring lanes has one chain.
#pragma once

#include "../spec/sums.h"
#include "products.h"

namespace fnx::cuda {

// A thread has its chain for `Rows` by `Outputs` sums. The block's half warps lie in `RowGroups`
// along the rows, and it keeps `Steps` of each row and output in shared memory at a time.
template <int Rows, int Outputs, int RowGroups, int Steps>
struct FloatProducts : Products {
  const float* x;
  FNX_FIELDS(routing, matrix, out, x)

  static constexpr int kOutputGroups = kThreads / spec::kChains / RowGroups;
  static constexpr int kOutputs = Outputs * kOutputGroups, kSums = Rows * Outputs;
  // These keep neighbouring steps, and neighbouring lines, in different banks.
  static constexpr int kStepPitch = kStep + 4, kPitch = Steps * kStepPitch | spec::kChains;

  struct Shared {
    float lines[kOutputs + Rows * RowGroups][kPitch];  // the weights, and then the inputs
  };
  size_t shared_bytes() const { return sizeof(Shared); }

  FNX_DEVICE void operator()(Block block) const {
    const Work own = work(block);
    if (!own.tile.count) return;
    Shared& shared = block.as<Shared>();
    const int chain = thread() % spec::kChains, group = thread() / spec::kChains;
    const int first_output = group % kOutputGroups, first_row = group / kOutputGroups;
    float chains[kSums] = {};
    for (int first = 0; first < own.steps; first += Steps) {
      const int steps = min(Steps, own.steps - first);
      own.read_ahead(0, kOutputs, first + Steps, Steps);
      __syncthreads();
      stage(own, first, steps, shared);
      __syncthreads();
#pragma unroll 2
      for (int half = 0; half < 2 * steps; ++half) {
        const int column = half / 2 * kStepPitch + half % 2 * spec::kChains + chain;
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
          if (Outputs == 1 && r >= own.tile.count) continue;
          const float input = shared.lines[kOutputs + first_row + r * RowGroups][column];
#pragma unroll
          for (int o = 0; o < Outputs; ++o) {
            const float weight = shared.lines[first_output + o * kOutputGroups][column];
            chains[r * Outputs + o] = spec::fused(weight, input, chains[r * Outputs + o]);
          }
        }
      }
    }
    const int first_sum = fold<spec::kChains / 2, kSums>(chains);
#pragma unroll
    for (int i = 0; i < pieces(kSums, spec::kChains); ++i) {
      const int r = (first_sum + i) / Outputs, o = (first_sum + i) % Outputs;
      if (chain % pieces(spec::kChains, kSums)) continue;  // a neighbour has the same sum
      put(own, first_row + r * RowGroups, first_output + o * kOutputGroups, chains[i] + 0.f);
    }
  }

  // As `spec::folded`. Two lanes that meet each keep half of their sums, which saves most shuffles.
  // Returns the number of the sum that this lane is left with in its first place.
  template <int Apart, int Count>
  static FNX_DEVICE int fold(float (&chains)[kSums]) {
    constexpr int kHalf = Count / 2, kKept = Count - kHalf;
    const bool is_upper = lane() & Apart;
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const float low = chains[i], high = chains[i + kHalf];
      chains[i] =
          (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, Apart);
    }
    if constexpr (Apart > 1) return is_upper * kHalf + fold<Apart / 2, kKept>(chains);
    return is_upper * kHalf;
  }

  // Lines past the last row or output are left as they are: they reach only sums that nobody reads.
  FNX_DEVICE void stage(const Work& own, int first, int steps, Shared& shared) const {
    const Form& form = own.form;
#pragma unroll 1
    for (int i = thread(); i < (kOutputs + own.tile.count) * steps; i += kThreads) {
      const int line = i / steps, step = i % steps;
      if (line >= own.outputs && line < kOutputs) continue;
      float values[kStep];
      if (line < kOutputs)
        decode(own.form, own.part, own.weight_row(line), first + step, values);
      else
        load_step({x, Float::kF32}, form, input_row(own, line - kOutputs), first + step, values);
#pragma unroll
      for (int k = 0; k < kStep; k += 4) {
        const float4 four = {values[k], values[k + 1], values[k + 2], values[k + 3]};
        at<float4>(shared.lines[line] + step * kStepPitch + k) = four;
      }
    }
  }
};

// 4 rows by 16 outputs.
struct NarrowFloatProducts : FloatProducts<4, 1, 1, 16> {};

// 32 rows by 32 outputs.
struct WideFloatProducts : FloatProducts<8, 8, 4, 4> {
  static constexpr int kResident = 1;
};

}  // namespace fnx::cuda

// The vision tower's bfloat16 products on AMX, Intel's matrix unit. It does not add as IEEE 754
// says, so these have bits of their own, and run only if asked for by name. All else is AVX-512's.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "../spec/sums.h"
#include "intrinsics.h"
#include "kernels.h"
#include "scratch.h"

namespace fnx {

extern const Kernels avx512vnni;

namespace {

#include "vectors.h"

// Everything here comes in squares of 32 x 32, which are two tiles of inputs or four of sums.
constexpr Index kSide = 32;

Index squares_for(Index count) { return (count + kSide - 1) / kSide; }

// A left operand has a row in each vector. In a right one, vector 16 h + k has values 2k and
// 2k + 1 of the columns from 16 h on.
struct Square {
  Words vectors[kSide];

  void set_column(Index column, Words pairs) {
    for (Index k = 0; k < kLanes; ++k)
      vectors[column / kLanes * kLanes + k][column % kLanes] = pairs[k];
  }
};

struct Sums {
  Vec halves[kSide][2];  // by row
};

// A thread may use the tiles while one of these lives.
struct Tiles {
  Tiles() {
    alignas(64) static constexpr struct {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    _tile_loadconfig(&kShapes);
  }
  ~Tiles() { _tile_release(); }

  // The sum of left[i] times right[i].
  void multiply(const Square* left, const Square* right, Index count, Sums& out) const {
    asm volatile("" ::: "memory");  // GCC does not know that a tile's load reads memory
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (Index i = 0; i < count; ++i) {
      _tile_loadd(4, left[i].vectors, 64);
      _tile_loadd(6, right[i].vectors, 64);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, right[i].vectors + kLanes, 64);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, left[i].vectors + kLanes, 64);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &out.halves[0][0], 128);
    _tile_stored(1, &out.halves[0][1], 128);
    _tile_stored(2, &out.halves[kLanes][0], 128);
    _tile_stored(3, &out.halves[kLanes][1], 128);
  }
};

// Up to 32 floats in bfloat16, and then zeros.
Words rounded(const float* x, Index count) {
  const Vec high = count > kLanes ? load_some(x + kLanes, count - kLanes) : Vec{};
  return Words(_mm512_cvtne2ps_pbh(high, load_some(x, count)));
}

// Up to 32 rows, as a left operand's squares.
void round_rows(const float* x, Index rows, Index width, Square* out) {
  for (Index row = 0; row < kSide; ++row) {
    for (Index k = 0; k < width; k += kSide)
      out[k / kSide].vectors[row] = row < rows ? rounded(x + row * width + k, width - k) : Words{};
  }
}

void transpose_outputs(const BiasedProduct& a, Index first, Square* out) {
  for (Index k = 0; k < a.inputs; k += kSide) {
    const __mmask32 is_real = ~0u >> std::max<Index>(k + kSide - a.inputs, 0);
    for (Index column = 0; column < kSide; ++column) {
      const Index output = std::min(first + column, a.outputs - 1);
      const Bf16* values = static_cast<const Bf16*>(a.weights) + output * a.inputs + k;
      out[k / kSide].set_column(column, Words(_mm512_maskz_loadu_epi16(is_real, values)));
    }
  }
}

void map_rows(const BiasedProduct& a, const Square* matrix, Index first_row, Index rows) {
  const Index depth = squares_for(a.inputs);
  static thread_local Scratch scratch;
  Square* const x = scratch.of<Square>(squares_for(rows) * depth);
  for (Index row = 0; row < rows; row += kSide)
    round_rows(a.x + (first_row + row) * a.inputs, rows - row, a.inputs, x + row / kSide * depth);
  const Tiles tiles;
  for (Index output = 0; output < a.outputs; output += kSide, matrix += depth) {
    for (Index row = 0; row < rows; row += kSide) {
      const Index count = std::min(kSide, rows - row);
      float* const out = a.out + (first_row + row) * a.outputs;
      // These lines lie far apart, so the processor would not fetch them by itself.
      for (Index i = 0; i < 2 * count; ++i)
        __builtin_prefetch(out + i / 2 * a.outputs + output + i % 2 * kLanes, 1, 2);
      Sums sums;
      tiles.multiply(x + row / kSide * depth, matrix, depth, sums);
      for (Index at = output; at < std::min(output + kSide, a.outputs); at += kLanes) {
        const Vec bias = load_some(a.bias + at, a.outputs - at);
        for (Index i = 0; i < count; ++i)
          store_some(out + i * a.outputs + at, a.outputs - at, sums.halves[i][at != output] + bias);
      }
    }
  }
}

void biased_product(const BiasedProduct& a) {
  if (a.type != Float::kBF16) return avx512vnni.biased_product(a);
  const Index depth = squares_for(a.inputs), strips = squares_for(a.outputs);
  const std::unique_ptr<Square[]> matrix(new Square[strips * depth]);
  parallel(strips, a.outputs * a.inputs,
           [&](Index strip) { transpose_outputs(a, strip * kSide, &matrix[strip * depth]); });
  const Index most = round_up(rows_per_task(a.rows, 2 * a.inputs), kSide);
  parallel((a.rows + most - 1) / most, a.rows * a.outputs * a.inputs, [&](Index task) {
    map_rows(a, matrix.get(), task * most, std::min(most, a.rows - task * most));
  });
}

constexpr Index kPageSquares = 8, kPageKeys = kPageSquares * kSide;

// One head's keys and transposed values, a page after another, as left operands.
struct Pages {
  Index depth;  // of a head, in squares
  Square* squares;

  Square* keys(Index page, Index group) const {
    return squares + (2 * page * kPageSquares + group) * depth;
  }
  Square* values(Index page, Index channels) const {
    return keys(page, kPageSquares) + channels * kPageSquares;
  }

  void fill(const DenseAttention& a, Index head, Index page) const {
    for (Index group = 0; group < kPageSquares; ++group) {
      const Index first = page * kPageKeys + group * kSide;
      if (first >= a.count) return;
      const Index count = std::min(kSide, a.count - first);
      const Index at = (head * a.patches + first) * a.width;
      round_rows(a.keys + at, count, a.width, keys(page, group));
      for (Index k = 0; k < depth * kSide; ++k) {
        float channel[kSide] = {};
        for (Index i = 0; i < count && k < a.width; ++i)
          channel[i] = a.values[at + i * a.width + k];
        values(page, k / kSide)[group].vectors[k % kSide] = rounded(channel, kSide);
      }
    }
  }
};

// 2^x within 1e-4 of itself, which is enough for what is then rounded to bfloat16.
Vec rough_power_of_two(Vec x) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec series = splat(0.0770670f);
  for (float term : {0.2276450f, 0.6951168f, 1.f}) series = fused(series, fraction, splat(term));
  return _mm512_scalef_ps(series, x);
}

// Each lane gets both of its values in bfloat16.
Words paired(Vec first, Vec second) {
  return (Words(first) + 0x8000) >> 16 | ((Words(second) + 0x8000) & 0xffff0000);
}

// The softmax so far of 32 queries, each of which has a lane. Its totals and masses are relative to
// its peaks.
struct RunningSoftmax {
  Index depth;
  float scale;  // from a score to a power of two
  Square* queries;
  Sums* totals;
  Vec peaks[2] = {splat(-INFINITY), splat(-INFINITY)}, masses[2] = {};

  void attend(const Tiles& tiles, const Pages& pages, Index page, Index count) {
    const Index groups = squares_for(count);
    Sums scores[kPageSquares];
    Square weights[kPageSquares];
    for (Index group = 0; group < groups; ++group)
      tiles.multiply(pages.keys(page, group), queries, depth, scores[group]);
    const Vec fades[] = {weigh(scores, count, 0, weights), weigh(scores, count, 1, weights)};
    for (Index channels = 0; channels < depth; ++channels) {
      Sums mixed;
      tiles.multiply(pages.values(page, channels), weights, groups, mixed);
      for (Index i = 0; i < 2 * kSide; ++i) {
        Vec& total = totals[channels].halves[i / 2][i % 2];
        total = fused(total, fades[i % 2], mixed.halves[i / 2][i % 2]);
      }
    }
  }

  // Returns the factor by which the earlier pages fade.
  Vec weigh(const Sums* scores, Index count, int half, Square* weights) {
    const auto score = [&](size_t key) { return scores[key / kSide].halves[key % kSide][half]; };
    Vec highest[] = {peaks[half], peaks[half]};
    for (Index key = 0; key < count; key += 2) {
      highest[0] = _mm512_max_ps(highest[0], score(key));
      highest[1] = _mm512_max_ps(highest[1], score(std::min(key + 1, count - 1)));
    }
    const Vec peak = _mm512_max_ps(highest[0], highest[1]), shift = peak * -scale;
    const auto weight = [&](Index key) {
      return key < count ? rough_power_of_two(fused(score(key), splat(scale), shift)) : Vec{};
    };
    Vec mass = {};
    for (size_t key = 0; key < size_t(round_up(count, kSide)); key += 2) {
      const Vec first = weight(key), second = weight(key + 1);
      mass += first + second;
      weights[key / kSide].vectors[half * kLanes + key % kSide / 2] = paired(first, second);
    }
    const Vec fade = spec::exponential((peaks[half] - peak) * (scale * float(M_LN2)));
    peaks[half] = peak;
    masses[half] = fused(masses[half], fade, mass);
    return fade;
  }
};

void attend_densely(const DenseAttention& a, const Pages& pages, Index head, Index first) {
  const Index count = std::min(kSide, a.patches - first), depth = pages.depth;
  static thread_local Scratch for_queries, for_totals;
  RunningSoftmax softmax = {depth, float(M_LOG2E / std::sqrt(a.width)),
                            for_queries.of<Square>(depth), for_totals.of<Sums>(depth)};
  std::fill_n(softmax.totals, depth, Sums{});
  for (Index i = 0; i < kSide; ++i) {
    const float* query = a.queries + (head * a.patches + first + std::min(i, count - 1)) * a.width;
    for (Index k = 0; k < a.width; k += kSide)
      softmax.queries[k / kSide].set_column(i, rounded(query + k, a.width - k));
  }
  const Tiles tiles;
  for (Index key = 0; key < a.count; key += kPageKeys)
    softmax.attend(tiles, pages, key / kPageKeys, std::min(kPageKeys, a.count - key));
  for (Index at = 0; at < count; at += kLanes) {
    const Vec share = 1 / softmax.masses[at / kLanes];
    float* out = a.out + ((first + at) * a.heads + head) * a.width;
    for (Index k = 0; k < a.width; ++k) {
      const Vec channel = softmax.totals[k / kSide].halves[k % kSide][at / kLanes] * share;
      for (Index i = 0; i < std::min<Index>(kLanes, count - at); ++i)
        out[i * a.heads * a.width + k] = channel[i];
    }
  }
}

void dense_attention(const DenseAttention& a) {
  if (!a.may_round) return avx512vnni.dense_attention(a);
  const Index depth = squares_for(a.width), count = (a.count + kPageKeys - 1) / kPageKeys;
  const std::unique_ptr<Square[]> squares(new Square[2 * count * kPageSquares * depth]);
  const Pages pages = {depth, squares.get()};
  for (Index head = 0; head < a.heads; ++head) {
    parallel(count, 16 * a.count * a.width, [&](Index page) { pages.fill(a, head, page); });
    parallel(squares_for(a.patches), a.patches * a.count * a.width,
             [&](Index group) { attend_densely(a, pages, head, group * kSide); });
  }
}

}  // namespace

// A function, since a global's initialiser would run on processors that lack these instructions.
Kernels amx_kernels() {
  Kernels kernels = avx512vnni;
  kernels.biased_product = biased_product;
  kernels.dense_attention = dense_attention;
  return kernels;
}

}  // namespace fnx

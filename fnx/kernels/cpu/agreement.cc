// The check at start-up. No one machine runs every instruction set, so each must match the portable
// kernels before it is used: integer products bit for bit, and the rest to within rounding.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "../host/rows.h"
#include "kernels.h"

namespace fnx {
namespace {

using Floats = std::vector<float>;

// Odd, so that every kernel meets the ends of its tiles.
constexpr Index kRows = 19, kTokens = 5, kWidth = 37;

Floats random_floats(Index count, uint32_t seed) {
  std::minstd_rand generator(seed);
  Floats values(count);
  for (float& value : values) value = (int(generator() % 2001) - 1000) / 1024.f;
  return values;
}

// As a float of any type, a run of these is finite, and near 1 unless it is an FP8.
std::vector<uint8_t> random_factors(Index count) {
  std::minstd_rand generator(1);
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = 0x3c + generator() % 4;
  return bytes;
}

constexpr Index kInputs = 512;

struct Sample {
  Form form;
  std::vector<uint8_t> data;
};

Form form_of(Encoding encoding, Index inputs, Index row_bytes, Float type) {
  return {1, kRows, inputs,           row_bytes, encoding, type, 1, 0, 1, Levels::kUnsigned,
          1, 1,     Offsets::kBiases, 1};
}

std::vector<uint8_t> random_bytes(Index count, std::minstd_rand& generator) {
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = generator() >> 8;
  return bytes;
}

// Any bytes, but for those whose scale would drown the others' values or is not finite.
Sample of_blocks(Encoding encoding, Index values, Index size) {
  std::minstd_rand generator(2);
  Sample sample = {form_of(encoding, kInputs, kInputs / values * size, Float::kF16), {}};
  Floats decoded(values);
  while (Index(sample.data.size()) < kRows * sample.form.row_bytes) {
    const auto block = random_bytes(size, generator);
    decode_row(form_of(encoding, values, size, Float::kF16), {block.data(), {}, {}, {}, 1}, 0,
               decoded.data());
    if (std::all_of(decoded.begin(), decoded.end(), [](float x) { return std::abs(x) < 1024; }))
      sample.data.insert(sample.data.end(), block.begin(), block.end());
  }
  return sample;
}

Sample of_codes(Index bits, Index group, Levels levels, Float type,
                Offsets offsets = Offsets::kBiases) {
  std::minstd_rand generator(2);
  Form form = form_of(Encoding::kPacked, kInputs, kInputs * bits / 8, type);
  form.bits = bits;
  form.group = group;
  form.levels = levels;
  form.offsets = offsets;
  auto data = random_bytes(kRows * form.row_bytes, generator);
  for (uint8_t& byte : data)
    byte = levels == Levels::kFP8 && (byte & 0x7f) == 0x7f ? 0 : byte;  // NaN
  return {form, data};
}

std::vector<Sample> samples() {
#define FNX_SAMPLE(Type) of_blocks(Encoding::k##Type, listed::Type::kValues, listed::Type::kBytes),
  std::vector<Sample> all = {FNX_BLOCK_TYPES(FNX_SAMPLE)};
  for (Index bits : {2, 3, 4, 5, 6, 8})
    all.push_back(of_codes(bits, 64, Levels::kUnsigned, Float::kBF16));
  for (Offsets zeros : {Offsets::kZeroBytes, Offsets::kZeroWords})
    all.push_back(of_codes(4, 32, Levels::kUnsigned, Float::kBF16, zeros));
  all.push_back(of_codes(4, 128, Levels::kCentred, Float::kF32));
  all.push_back(of_codes(4, 32, Levels::kIQ4, Float::kF16));
  all.push_back(of_codes(4, 16, Levels::kFP4, Float::kFP8));
  all.push_back(of_codes(4, 32, Levels::kFP4, Float::kE8M0));
  all.push_back(of_codes(8, 128, Levels::kFP8, Float::kBF16));
  for (Float type : {Float::kF32, Float::kBF16, Float::kF16}) {
    const Index row_bytes = kInputs * (type == Float::kF32 ? 4 : 2);
    all.push_back(
        {form_of(Encoding::kPlain, kInputs, row_bytes, type), random_factors(kRows * row_bytes)});
  }
  return all;
}

// Of several tokens, and then of one alone.
Floats product(const Kernels& kernels, const Sample& sample) {
  const Form& form = sample.form;
  static const auto factors = random_factors(kRows * kInputs);
  const uint8_t* biases = form.levels == Levels::kUnsigned ? factors.data() + 4 : nullptr;
  Resident source(form, {sample.data.data(), factors.data(), biases, nullptr, 0.75f});
  Floats x = random_floats(kTokens * form.inputs, 3), out((kTokens + 1) * kRows);
  std::fill_n(x.begin(), form.inputs, -1.f);  // the largest sums, which must not overflow
  kernels.matmul({form, source, kTokens, 1, x.data(), nullptr, out.data()});
  kernels.matmul(
      {form, source, 1, 1, x.data() + form.inputs, nullptr, out.data() + kTokens * kRows});
  return out;
}

Floats delta_rule(const Kernels& kernels) {
  const Floats x = random_floats(kWidth * kWidth + 9, 4);
  Floats small = x, out(2 * kTokens * kWidth + kWidth * kWidth);
  for (float& value : small) value /= 4;
  const Delta delta = {1, kTokens, 1, kWidth, kWidth, x.data(), small.data(), small.data() + 1};
  float *deltas = out.data() + kTokens * kWidth, *advanced = deltas + kTokens * kWidth;
  kernels.delta_rule(delta, x.data() + 2, x.data() + 3, x.data() + 4, out.data(), deltas);
  const int32_t start = 1, stop = 4;
  kernels.advance_memory(delta, deltas, &start, &stop, advanced);
  return out;
}

Floats attention(const Kernels& kernels) {
  constexpr Index kHeads = 7, kCapacity = 64, kBlock = 4, kBudget = 7;
  const Floats x = random_floats(kCapacity * kWidth + 9, 5);
  const int32_t position = 58;
  int32_t blocks[kBudget];
  kernels.select_blocks({1, 1, kHeads, kWidth, kCapacity / kBlock, kBlock, kBudget, x.data() + 1,
                         Float::kF32, x.data(), &position, blocks});
  Floats out(kHeads * kWidth);
  kernels.attention({1, 1, kHeads, 1, kWidth, kCapacity, kBlock, kBudget, x.data() + 2, Float::kF32,
                     x.data(), x.data() + 3, blocks, &position, out.data()});
  return out;
}

Floats affine(const Kernels& kernels, Float type) {
  constexpr Index kPatches = 35, kOutputs = 67;
  const Floats x = random_floats(kPatches * kWidth, 9);
  const auto weights = random_factors(4 * kOutputs * kWidth);
  Floats out(kPatches * kOutputs);
  kernels.affine(
      {kPatches, kWidth, kOutputs, x.data(), type, weights.data(), x.data(), out.data()});
  return out;
}

Floats dense_attention(const Kernels& kernels, bool may_round) {
  constexpr Index kPatches = 271;
  const Floats x = random_floats(kPatches * kWidth + 9, 8);
  Floats out(kPatches * kWidth);
  kernels.dense_attention({1, kPatches, kWidth, kPatches - 2, x.data(), x.data() + 1, x.data() + 2,
                           out.data(), may_round});
  return out;
}

Floats streams(const Kernels& kernels) {
  const Floats x = random_floats(kTokens * kWidth + 9, 6);
  Floats out((kTokens + 1) * kWidth);
  kernels.rms_norm({1, kTokens, kWidth, x.data(), out.data()}, x.data() + 1, 1e-6f);
  kernels.gated_mean({1, kTokens, kWidth, x.data(), out.data() + kTokens * kWidth}, x.data() + 2);
  return out;
}

Floats convolution(const Kernels& kernels) {
  const Floats x = random_floats(kTokens * kWidth + 9, 10);
  Floats out(kTokens * kWidth);
  kernels.causal_conv({1, kTokens, kWidth, 3, 2, x.data(), x.data() + 1, x.data() + 2, out.data()});
  return out;
}

Floats tokenwise(const Kernels& kernels, Op op) {
  Floats x = random_floats(kWidth + 9, 7), out(kWidth);
  for (float& value : x) value += op == Op::kSqrt || op == Op::kRsqrt ? 2 : 0;
  const Instruction step = {
      op, 1, kWidth, 3, {2, 0, 0, 1}, {{1, 0, 0, 1}, {1, 1, 0, 0}, {1, 2, 0, 1}}};
  kernels.tokenwise({1, 0, 1, &step, {{}, {x.data(), 0}, {out.data(), 0}}});
  return out;
}

bool are_close(const Floats& found, const Floats& expected, float tolerance = 2e-5f) {
  float peak = 0;
  for (float value : expected) peak = std::max(peak, std::abs(value));
  const auto is_close = [&](float a, float b) { return std::abs(a - b) <= tolerance * peak; };
  return std::equal(found.begin(), found.end(), expected.begin(), is_close);
}

}  // namespace

const char* first_disagreement(const Kernels& kernels) {
  const Kernels& portable = *find_kernels("portable");
  static const std::vector<Sample> all = samples();
  for (Sample sample : all) {
    const Form& form = sample.form;
    const bool is_integer = form.encoding != Encoding::kPlain && form.levels != Levels::kFP8;
    if (is_integer && product(kernels, sample) != product(portable, sample))
      return "integer products";
    for (Index rounds_inputs = 0; rounds_inputs <= !is_integer; ++rounds_inputs) {
      sample.form.rounds_inputs = rounds_inputs;
      if (!are_close(product(kernels, sample), product(portable, sample))) return "float products";
    }
  }
  if (!are_close(delta_rule(kernels), delta_rule(portable))) return "the delta rule";
  if (!are_close(attention(kernels), attention(portable))) return "attention";
  for (Float type : {Float::kF32, Float::kBF16}) {
    if (!are_close(affine(kernels, type), affine(portable, type))) return "affine maps";
  }
  const Floats attended = dense_attention(portable, false);
  if (!are_close(dense_attention(kernels, false), attended)) return "dense attention";
  if (!are_close(dense_attention(kernels, true), attended, 1e-2f)) return "rounded attention";
  if (!are_close(streams(kernels), streams(portable))) return "norms and means";
  if (!are_close(convolution(kernels), convolution(portable))) return "the convolution";
  for (int op = 0; op <= int(Op::kTopK); ++op) {
    if (!are_close(tokenwise(kernels, Op(op)), tokenwise(portable, Op(op))))
      return "tokenwise arithmetic";
  }
  return nullptr;
}

}  // namespace fnx

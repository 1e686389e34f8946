// Runs each op and format on fixed inputs, and hashes the results. `fnx/bundled/bits.json` has what
// they must be, so changing an input here changes that file.
#include <cinttypes>
#include <cstdio>
#include <random>

#include "../host/rows.h"
#include "../host/subnormals.h"
#include "kernels.h"

namespace fnx {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

// Odd, so that every kernel meets the ends of its tiles, and long enough to pass the ends of runs.
constexpr Index kRows = 35, kTokens = 9, kWidth = 71, kInputs = 768;

// From -size to size, with all of a float's digits.
Floats random_floats(Index count, uint32_t seed, float size = 1) {
  std::minstd_rand generator(seed);
  Floats values(count);
  for (float& value : values) value = float(int32_t(generator() << 1)) * 0x1p-31f * size;
  return values;
}

Bytes random_bytes(Index count, std::minstd_rand& generator) {
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = generator() >> 8;
  return bytes;
}

// As a float of any type, a run of these is finite.
Bytes random_factors(Index count) {
  std::minstd_rand generator(1);
  Bytes bytes = random_bytes(count, generator);
  for (uint8_t& byte : bytes) byte = 0x3c + byte % 4;
  return bytes;
}

struct Sample {
  std::string name;
  Form form;
  Bytes data;
};

Form form_of(Encoding encoding, Index inputs, Index row_bytes, Float type) {
  return {1, kRows, inputs,           row_bytes, encoding, type, 1, 0, 1, Levels::kUnsigned,
          1, 1,     Offsets::kBiases, 1};
}

// Any bytes, but for those whose scale would drown the others' values or is not finite.
Sample of_blocks(const char* name, Encoding encoding, Index values, Index size) {
  std::minstd_rand generator(2);
  Sample sample = {name, form_of(encoding, kInputs, kInputs / values * size, Float::kF16), {}};
  const Form one = form_of(encoding, values, size, Float::kF16);
  Floats decoded(values);
  while (Index(sample.data.size()) < kRows * sample.form.row_bytes) {
    const Bytes block = random_bytes(size, generator);
    decode_row(one, {block.data(), {}, {}, {}, 1}, 0, decoded.data());
    if (std::all_of(decoded.begin(), decoded.end(), [](float x) { return std::abs(x) < 1024; }))
      sample.data.insert(sample.data.end(), block.begin(), block.end());
  }
  return sample;
}

Sample of_codes(std::string name, Index bits, Index group, Levels levels, Float type,
                Offsets offsets = Offsets::kBiases) {
  std::minstd_rand generator(2);
  Form form = form_of(Encoding::kPacked, kInputs, kInputs * bits / 8, type);
  form.bits = bits;
  form.group = group;
  form.levels = levels;
  form.offsets = offsets;
  Bytes data = random_bytes(kRows * form.row_bytes, generator);
  for (uint8_t& byte : data)
    byte = levels == Levels::kFP8 && (byte & 0x7f) == 0x7f ? 0 : byte;  // NaN
  return {name, form, data};
}

Sample of_floats(const char* name, Float type, Index inputs) {
  const Index row_bytes = inputs * (type == Float::kF32 ? 4 : 2);
  return {name, form_of(Encoding::kPlain, inputs, row_bytes, type),
          random_factors(kRows * row_bytes)};
}

std::vector<Sample> samples() {
#define FNX_SAMPLE(Type) \
  of_blocks(#Type, Encoding::k##Type, listed::Type::kValues, listed::Type::kBytes),
  std::vector<Sample> all = {
      FNX_BLOCK_TYPES(FNX_SAMPLE)  //
      of_codes("4 bits with zero bytes", 4, 32, Levels::kUnsigned, Float::kBF16,
               Offsets::kZeroBytes),
      of_codes("4 bits with zero words", 4, 32, Levels::kUnsigned, Float::kBF16,
               Offsets::kZeroWords),
      of_codes("4 bits in groups of 24", 4, 24, Levels::kUnsigned, Float::kBF16),
      of_codes("4 centred bits", 4, 128, Levels::kCentred, Float::kF32),
      of_codes("8 centred bits", 8, 16, Levels::kCentred, Float::kF32),
      of_codes("packed IQ4", 4, 32, Levels::kIQ4, Float::kF16),
      of_codes("packed NVFP4", 4, 16, Levels::kFP4, Float::kFP8),
      of_codes("packed MXFP4", 4, 32, Levels::kFP4, Float::kE8M0),
      of_codes("FP8", 8, 128, Levels::kFP8, Float::kBF16),
      of_floats("F32", Float::kF32, kInputs),
      of_floats("F16", Float::kF16, kWidth),
      of_floats("BF16", Float::kBF16, kInputs)};
  for (Index bits : {2, 3, 4, 5, 6, 8})
    all.push_back(
        of_codes(std::to_string(bits) + " bits", bits, 64, Levels::kUnsigned, Float::kBF16));
  return all;
}

// Of many tokens, of a few, and of one alone.
Floats product(const Kernels& kernels, const Sample& sample, bool rounds_inputs) {
  Form form = sample.form;
  form.rounds_inputs = rounds_inputs;
  static const Bytes factors = random_factors(kRows * kInputs);
  const uint8_t* biases = form.levels == Levels::kUnsigned ? factors.data() + 4 : nullptr;
  const float row_scale = form.encoding == Encoding::kPacked ? 0.7f : 1;
  Resident source(form, {sample.data.data(), factors.data(), biases, nullptr, row_scale});
  Floats x = random_floats(kTokens * form.inputs, 3), out((kTokens + 3 + 1) * kRows);
  std::fill_n(x.begin(), form.inputs, -1.f);  // the largest sums, which must not overflow
  x[form.inputs + 5] = 5000;                  // an outlier, beside which the multiples are small
  float* next = out.data();
  for (Index tokens : {kTokens, Index{3}, Index{1}}) {
    const float* last = x.data() + (kTokens - tokens) * form.inputs;
    kernels.matmul({form, source, tokens, 1, last, nullptr, next});
    next += tokens * kRows;
  }
  return out;
}

Floats delta_rule(const Kernels& kernels) {
  const Floats x = random_floats(kWidth * kWidth + 9, 4),
               keys = random_floats(kTokens * kWidth, 5, 0.2f);
  const float log_decays[kTokens] = {-0.3f, 0, -70, -1e-3f, -2, -0.1f, -60, -0.7f, -0.01f};
  Floats out(2 * kTokens * kWidth + kWidth * kWidth);
  const Delta delta = {1, kTokens, 1, kWidth, kWidth, x.data(), keys.data(), log_decays};
  float *deltas = out.data() + kTokens * kWidth, *advanced = deltas + kTokens * kWidth;
  kernels.delta_rule(delta, x.data() + 2, x.data() + 3, x.data() + 4, out.data(), deltas);
  const int32_t start = 3, stop = 6;
  kernels.advance_memory(delta, deltas, &start, &stop, advanced);
  return out;
}

constexpr Index kHeads = 7, kCapacity = 256, kBlock = 4, kBudget = 37;
constexpr int32_t kPosition = 250;

std::vector<int32_t> selection(const Kernels& kernels) {
  const Floats x = random_floats(kCapacity * kWidth, 6);
  std::vector<int32_t> blocks(kBudget);
  kernels.select_blocks({1, 1, kHeads, kWidth, kCapacity / kBlock, kBlock, kBudget, x.data() + 1,
                         Float::kF32, x.data(), &kPosition, blocks.data()});
  return blocks;
}

Floats attention(const Kernels& kernels) {
  const Floats x = random_floats(kCapacity * kWidth + 9, 7, 2);
  const std::vector<int32_t> blocks = selection(kernels);
  Floats out(kHeads * kWidth);
  kernels.attention({1, 1, kHeads, 1, kWidth, kCapacity, kBlock, kBudget, x.data() + 2, Float::kF32,
                     x.data(), x.data() + 3, blocks.data(), &kPosition, out.data()});
  return out;
}

Floats biased_product(const Kernels& kernels, Float type) {
  constexpr Index kOutputs = 67, kColumns = 531;
  const Floats x = random_floats(kTokens * kColumns, 8);
  const Bytes weights = random_factors(4 * kOutputs * kColumns);
  Floats out(kTokens * kOutputs);
  kernels.biased_product(
      {kTokens, kColumns, kOutputs, x.data(), type, weights.data(), x.data(), out.data()});
  return out;
}

Floats dense_attention(const Kernels& kernels) {
  constexpr Index kPatches = 141, kChannels = 19;
  const Floats x = random_floats(kPatches * kChannels + 9, 9, 2);
  Floats out(kPatches * kChannels);
  kernels.dense_attention({1, kPatches, kChannels, kPatches - 2, x.data(), x.data() + 1,
                           x.data() + 2, out.data(), true});
  return out;
}

// run(x, out) has three arrays of `kTokens` rows to read, and one to write.
template <class Run>
Floats of_streams(const Run& run) {
  const Floats x = random_floats(3 * kTokens * kWidth, 10, 5);
  Floats out(kTokens * kWidth);
  run(x.data(), out.data());
  return out;
}

// Its inputs are of every size, with the ends of the floats' range among them.
Floats instruction(const Kernels& kernels, Op op) {
  Floats x = {0, -0.f, 1, -1, 0.5f, 2.5f, INFINITY, -INFINITY, 88.7f, -87.2f, 0x1p-140f, 3e38f};
  for (float size : {1e-38f, 1e-4f, 1.f, 9.f, 100.f, 6e5f, 1e10f}) {
    const Floats more = random_floats(kWidth, x.size(), size);
    x.insert(x.end(), more.begin(), more.end());
  }
  for (int32_t i = 0; i < 40; ++i) x.push_back(bits_as<float>(i));
  const bool is_reduction = int(op) >= kElementwiseOps;
  const int32_t rows = 4, columns = is_reduction ? kWidth : x.size() - rows,
                first = is_reduction * 154;
  Floats out(rows * columns);
  const View a = {1, first, 1, 1}, b = {1, first + 3, -1, 1}, c = {1, 200, 1, 0};
  const Instruction step = {op, rows, columns, 9, {2, 0, columns, 1}, {a, b, c}};
  kernels.tokenwise({1, 0, 1, &step, {{}, {x.data(), 0}, {out.data(), 0}}});
  return out;
}

constexpr Index kIds = 333;

// A row for greedy choice, one for each filter, and one for them all.
Floats draws(const Kernels& kernels) {
  constexpr Index kBatch = 6, kEach = 3, kAll = kBatch * kEach;
  const Floats logits = random_floats(kAll * kIds, 11, 6), bias = random_floats(kBatch * kIds, 12);
  std::vector<int32_t> counts(kBatch * kIds), positions(kAll), forced(kAll, -1), drawn(kAll);
  bool in_prompt[kBatch * kIds];
  for (Index i = 0; i < kBatch * kIds; ++i)
    counts[i] = i % 7 / 4 * (i % 3), in_prompt[i] = i % 5 == 0;
  for (Index i = 0; i < kAll; ++i) positions[i] = 17 * i;
  forced[4] = 100;
  const float repetitions[] = {1.3f, 0.7f, 1, 1, 1, 1, 1, 1, 1, 1, 1.1f, 0.9f};
  const float penalties[] = {0.3f, 0, 0, 0, -0.2f, 0.7f}, temperatures[] = {0, 1, 0.7f, 2, 0.1f, 3};
  const float top_ps[] = {1, 1, 1, 0.8f, 1, 0.95f}, min_ps[] = {0, 0, 0, 0, 0.01f, 0.3f};
  const int32_t top_ks[] = {0, 0, 20, 0, 0, 150};
  const uint32_t seeds[] = {0, 0, 0, 1, 2, 3, ~0u, ~0u, 5, 6, 7, 8};
  Floats out(kAll * (kIds + 1));
  kernels.draw({logits.data(),
                positions.data(),
                forced.data(),
                positions.data(),
                counts.data(),
                in_prompt,
                bias.data(),
                repetitions,
                penalties,
                penalties,
                temperatures,
                top_ks,
                top_ps,
                min_ps,
                seeds,
                drawn.data(),
                out.data(),
                out.data() + kAll,
                kEach,
                kIds,
                1},
               kBatch);
  out.insert(out.end(), drawn.begin(), drawn.end());
  return out;
}

Floats log_probabilities(const Kernels& kernels) {
  const Floats logits = random_floats(3 * kIds, 13, 20);
  const int32_t ids[] = {0, 1, 100, 200, 7, kIds - 1};
  Floats out(6);
  kernels.log_probabilities({3, kIds, 2, logits.data(), ids, out.data()});
  return out;
}

// FNV-1a of 32-bit words. A NaN's own bits are the processor's, so all count as one.
template <class Item>
std::string line(const std::string& name, const std::vector<Item>& results) {
  uint64_t hash = 0xcbf29ce484222325;
  for (Item item : results)
    hash = (hash ^ (item == item ? bits_as<uint32_t>(item) : 0x7fc00000)) * 0x100000001b3;
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, hash);
  return name + "\t" + digits + "\n";
}

}  // namespace

std::string hashes_of(const Kernels& kernels) {
  const KeepingSubnormals mode;
  std::string lines;
  for (const Sample& sample : samples()) {
    lines += line("product of " + sample.name + " in float32", product(kernels, sample, false));
    lines += line("product of " + sample.name + " in bfloat16", product(kernels, sample, true));
  }
  lines += line("delta rule", delta_rule(kernels));
  lines += line("block selection", selection(kernels));
  lines += line("sparse attention", attention(kernels));
  lines += line("tower's product in float32", biased_product(kernels, Float::kF32));
  lines += line("tower's product in bfloat16", biased_product(kernels, Float::kBF16));
  lines += line("tower's attention", dense_attention(kernels));
  lines += line("norm", of_streams([&](const float* x, float* out) {
                  kernels.rms_norm({3, 3, kWidth, x, out}, x + 1, 1e-6f);
                }));
  lines += line("gated mean", of_streams([&](const float* x, float* out) {
                  kernels.gated_mean({2, 3, kWidth, x, out}, x + 2);
                }));
  lines += line("convolution", of_streams([&](const float* x, float* out) {
                  kernels.causal_conv({1, kTokens, kWidth, 3, 2, x, x + 1, x + 2, out});
                }));
  int op = 0;
  for (const std::string name : {FNX_OP_NAMES})
    lines += line("instruction " + name, instruction(kernels, Op(op++)));
  lines += line("draw", draws(kernels));
  return lines + line("log-probabilities", log_probabilities(kernels));
}

}  // namespace fnx

// From XLA's buffers to the kernels. `calls.py` has checked the shapes.
#include <string_view>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace fnx {

extern const Kernels portable, avx2, avx512;

namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Result = ffi::Result<Floats>;
using Name = std::string_view;

// Null if this processor lacks the instruction set.
const Kernels* find(Name isa) {
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == "avx2" && has_avx2) return &avx2;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw");
  if (isa == "avx512" && has_avx2 && has_avx512) return &avx512;
#endif
  return isa == "portable" ? &portable : nullptr;
}

template <class Run>
ffi::Error with(Name isa, const Run& run) {
  if (!find(isa)) return ffi::Error::InvalidArgument("this processor lacks " + std::string(isa));
  run(*find(isa));
  return ffi::Error::Success();
}

Float type_of(const Any& array) {
  const ffi::DataType type = array.element_type();
  if (type == ffi::F32 || type == ffi::F16) return type == ffi::F32 ? Float::kF32 : Float::kF16;
  return type == ffi::F8E4M3FN ? Float::kFP8 : Float::kBF16;  // caches hold bfloat16 as uint16
}

// An array that a format lacks comes empty.
template <class Item>
const Item* data(const Any& array) {
  return array.element_count() ? static_cast<const Item*>(array.untyped_data()) : nullptr;
}

ffi::Error Matmul(Floats x, Any ids, Any weights, Any scales, Any biases, Any row_scales,
                  Any levels, Result out, Name isa, int64_t bits, int64_t group,
                  bool has_integer_levels, bool rounds_inputs) {
  const auto shape = weights.dimensions();
  const Matrices matrices = {shape.size() == 3 ? shape[0] : 1,
                             out->dimensions()[1],
                             x.dimensions()[1],
                             bits,
                             group,
                             data<uint8_t>(weights),
                             type_of(bits ? scales : weights),
                             data<void>(scales),
                             data<void>(biases),
                             data<float>(row_scales),
                             data<float>(levels),
                             has_integer_levels,
                             rounds_inputs};
  return with(isa, [&](const Kernels& kernels) {
    kernels.matmul(
        {matrices, x.dimensions()[0], x.typed_data(), data<int32_t>(ids), out->typed_data()});
  });
}

Delta delta_of(Floats memory, Floats keys, Floats log_decays) {
  const auto shape = memory.dimensions();
  return {shape[0], keys.dimensions()[1], shape[1],          shape[2],
          shape[3], memory.typed_data(),  keys.typed_data(), log_decays.typed_data()};
}

ffi::Error DeltaRule(Floats memory, Floats queries, Floats keys, Floats values, Floats log_decays,
                     Floats betas, Result outputs, Result deltas, Name isa) {
  return with(isa, [&](const Kernels& kernels) {
    kernels.delta_rule(delta_of(memory, keys, log_decays), queries.typed_data(),
                       values.typed_data(), betas.typed_data(), outputs->typed_data(),
                       deltas->typed_data());
  });
}

ffi::Error AdvanceMemory(Floats memory, Floats keys, Floats deltas, Floats log_decays, Ints starts,
                         Ints stops, Result advanced, Name isa) {
  return with(isa, [&](const Kernels& kernels) {
    kernels.advance_memory(delta_of(memory, keys, log_decays), deltas.typed_data(),
                           starts.typed_data(), stops.typed_data(), advanced->typed_data());
  });
}

ffi::Error Attend(Floats queries, Any keys, Any values, Ints blocks, Ints positions, Result out,
                  Name isa, int64_t block) {
  const auto shape = queries.dimensions(), cache = keys.dimensions();
  return with(isa, [&](const Kernels& kernels) {
    kernels.attention({shape[0], shape[1], shape[2], cache[2], shape[3], cache[1], block,
                       blocks.dimensions()[2], queries.typed_data(), type_of(keys),
                       keys.untyped_data(), values.untyped_data(), blocks.typed_data(),
                       positions.typed_data(), out->typed_data()});
  });
}

ffi::Error SelectBlocks(Floats queries, Any pooled, Ints positions, ffi::Result<Ints> out, Name isa,
                        int64_t block) {
  const auto shape = queries.dimensions();
  return with(isa, [&](const Kernels& kernels) {
    kernels.select_blocks({shape[0], shape[1], shape[2], shape[3], pooled.dimensions()[1], block,
                           out->dimensions()[2], queries.typed_data(), type_of(pooled),
                           pooled.untyped_data(), positions.typed_data(), out->typed_data()});
  });
}

Streams streams_of(Floats x, Result out) {
  const auto shape = x.dimensions();
  return {shape[0], shape[1], shape[2], x.typed_data(), out->typed_data()};
}

ffi::Error RmsNorm(Floats x, Floats offsets, Result out, Name isa, float epsilon) {
  return with(isa, [&](const Kernels& kernels) {
    kernels.rms_norm(streams_of(x, out), offsets.typed_data(), epsilon);
  });
}

ffi::Error GatedMean(Floats x, Floats gates, Result out, Name isa) {
  return with(isa, [&](const Kernels& kernels) {
    kernels.gated_mean(streams_of(x, out), gates.typed_data());
  });
}

}  // namespace
}  // namespace fnx

using namespace fnx;

#pragma GCC visibility push(default)

extern "C" bool fnx_supports(const char* isa) { return find(isa); }

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_matmul, Matmul, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Floats>()
    .Attr<Name>("isa").Attr<int64_t>("bits").Attr<int64_t>("group")
    .Attr<bool>("has_integer_levels").Attr<bool>("rounds_inputs"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_delta_rule, DeltaRule, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
    .Ret<Floats>().Ret<Floats>().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_advance_memory, AdvanceMemory, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
    .Ret<Floats>().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_attention, Attend, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Ints>().Arg<Ints>()
    .Ret<Floats>().Attr<Name>("isa").Attr<int64_t>("block"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_select_blocks, SelectBlocks, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Ints>().Ret<Ints>().Attr<Name>("isa").Attr<int64_t>("block"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_rms_norm, RmsNorm, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<Name>("isa").Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_gated_mean, GatedMean, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<Name>("isa"));
// clang-format on

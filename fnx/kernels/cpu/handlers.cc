// From XLA's buffers to the kernels. The ops' entry points have checked the shapes.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <string_view>

#include "../arithmetic.h"
#include "../host/mappings.h"
#include "../host/rows.h"
#include "../host/subnormals.h"
#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace fnx {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Result = ffi::Result<Floats>;
using Name = std::string_view;

using Numbers = ffi::Span<const int64_t>;

template <class Run>
ffi::Error with(Name isa, const Run& run) {
  const Kernels* kernels = find_kernels(isa);
  if (!kernels) return ffi::Error::InvalidArgument("this processor lacks " + std::string(isa));
  const KeepingSubnormals mode;
  run(*kernels);
  return ffi::Error::Success();
}

// Caches hold bfloat16 as uint16.
Float type_of(const Any& cache) {
  return cache.element_type() == ffi::F32 ? Float::kF32 : Float::kBF16;
}

// An array that a format lacks comes empty.
template <class Item>
const Item* data(const Any& array) {
  return array.element_count() ? static_cast<const Item*>(array.untyped_data()) : nullptr;
}

// XLA maps a call's scratch memory anew, and with small pages the faults take a sixth of the time.
template <class Buffer>
float* about_to_be_written(const Buffer& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(result.untyped_data());
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t stop = (start + result.size_bytes()) / kHugePage * kHugePage;
  if (first < stop) madvise(reinterpret_cast<void*>(first), stop - first, MADV_HUGEPAGE);
#endif
  return static_cast<float*>(result.untyped_data());
}

Form form_of(Numbers fields) {
  Form form;
  std::memcpy(&form, fields.begin(), sizeof form);
  return form;
}

ffi::Error multiply(Name isa, bool is_transposed, const Form& form, Source& source, Floats x,
                    Any ids, Result out) {
  const Index rows = out->dimensions()[0], uses = rows / std::max<Index>(x.dimensions()[0], 1);
  return with(isa, [&](const Kernels& kernels) {
    (is_transposed ? kernels.transposed_matmul : kernels.matmul)(
        {form, source, rows, uses, x.typed_data(), data<int32_t>(ids), about_to_be_written(*out)});
  });
}

ffi::Error Matmul(Floats x, Any ids, Any weights, Any scales, Any biases, Any row_scales,
                  Result out, Name isa, bool is_transposed, Numbers form) {
  Resident source(form_of(form), {data<uint8_t>(weights), data<uint8_t>(scales),
                                  data<uint8_t>(biases), data<float>(row_scales), 1});
  return multiply(isa, is_transposed, source.form, source, x, ids, out);
}

ffi::Error Decode(Any weights, Any scales, Any biases, Any row_scales, Result out, Numbers fields) {
  const Form form = form_of(fields);
  const MatrixRows part = {data<uint8_t>(weights), data<uint8_t>(scales), data<uint8_t>(biases),
                           data<float>(row_scales), 1};
  parallel(form.outputs, form.outputs * form.inputs, [&](Index row) {
    float* own = out->typed_data() + row * form.inputs;
    decode_row(form, part, row, own);
    for (Index k = 0; form.rounds_inputs && k < form.inputs; ++k)
      own[k] = rounded_to_bfloat16(own[k]);
  });
  return ffi::Error::Success();
}

// `place` is the mapping, the stack's first part, and the next stack's first part and parts.
ffi::Error MappedMatmul(Floats x, Any ids, Ints files, Result out, Name isa, bool is_transposed,
                        Numbers fields, Numbers place) {
  const auto mapping = find_mapping(*files.typed_data());
  if (!mapping) return ffi::Error::InvalidArgument("these experts' files are no longer open");
  const Form form = form_of(fields);
  MappedStack source(mapping, place[0], form.parts, place[1], place[2]);
  const ffi::Error outcome = multiply(isa, is_transposed, form, source, x, ids, out);
  // An error would destroy the whole batch's state, so the engine learns of it through the logits.
  if (!source.was_intact()) std::fill_n(out->typed_data(), out->element_count(), NAN);
  return outcome;
}

ffi::Error MultiplyWithBias(Floats x, Any weights, Floats bias, Result out, Name isa) {
  return with(isa, [&](const Kernels& kernels) {
    kernels.biased_product({x.dimensions()[0], x.dimensions()[1], out->dimensions()[1],
                            x.typed_data(), type_of(weights), weights.untyped_data(),
                            bias.typed_data(), about_to_be_written(*out)});
  });
}

// The first `mapped_count` arguments have a row for each token, and the tokens share the others.
ffi::Error RunTokenwise(ffi::RemainingArgs arguments, ffi::RemainingRets results, Name isa,
                        ffi::Span<const int32_t> instructions, ffi::Span<const int32_t> constants,
                        int64_t scratch_size, int64_t mapped_count) {
  const Index tokens = arguments.get<Any>(0)->dimensions()[0];
  Tokenwise program = {tokens,
                       scratch_size,
                       Index(4 * instructions.size() / sizeof(Instruction)),
                       reinterpret_cast<const Instruction*>(instructions.begin()),
                       {{}, {(float*)constants.begin(), 0}}};
  const auto add = [&](const Any& array, bool is_mapped) {
    const Index stride = is_mapped ? array.element_count() / std::max<Index>(tokens, 1) : 0;
    program.buffers.push_back({static_cast<float*>(array.untyped_data()), stride});
  };
  for (size_t i = 0; i < arguments.size(); ++i)
    add(*arguments.get<Any>(i), Index(i) < mapped_count);
  for (size_t i = 0; i < results.size(); ++i) {
    about_to_be_written(**results.get<Any>(i));
    add(**results.get<Any>(i), true);
  }
  return with(isa, [&](const Kernels& kernels) { kernels.tokenwise(program); });
}

using Dispatcher = bool (*)(int64_t function, const int64_t* buffers);
std::atomic<Dispatcher> dispatcher;

ffi::Error CallHost(ffi::RemainingArgs arguments, ffi::RemainingRets results, int64_t function) {
  std::vector<int64_t> described = {int64_t(arguments.size()), int64_t(results.size())};
  const auto add = [&](const Any& array) {
    const auto shape = array.dimensions();
    described.insert(described.end(), {reinterpret_cast<int64_t>(array.untyped_data()),
                                       int64_t(array.element_type()), int64_t(shape.size())});
    described.insert(described.end(), shape.begin(), shape.end());
  };
  for (size_t i = 0; i < arguments.size(); ++i) add(*arguments.get<Any>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<Any>(i));
  const KeepingSubnormals mode;  // for NumPy
  if (dispatcher.load()(function, described.data())) return ffi::Error::Success();
  return ffi::Error::Internal("a call from a compiled program to Python failed");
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
                       values.typed_data(), betas.typed_data(), about_to_be_written(*outputs),
                       about_to_be_written(*deltas));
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

ffi::Error AttendDensely(Floats queries, Floats keys, Floats values, Ints count, Result out,
                         Name isa, bool may_round) {
  const auto shape = queries.dimensions();
  return with(isa, [&](const Kernels& kernels) {
    kernels.dense_attention({shape[0], shape[1], shape[2], *count.typed_data(),
                             queries.typed_data(), keys.typed_data(), values.typed_data(),
                             about_to_be_written(*out), may_round});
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
  return {shape[0], shape[1], shape[2], x.typed_data(), about_to_be_written(*out)};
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

ffi::Error CausalConv(Floats x, Floats window, Floats taps, Result out, Name isa,
                      int64_t dilation) {
  const auto shape = x.dimensions();
  return with(isa, [&](const Kernels& kernels) {
    kernels.causal_conv({shape[0], shape[1], shape[2], taps.dimensions()[0], dilation,
                         x.typed_data(), window.typed_data(), taps.typed_data(),
                         about_to_be_written(*out)});
  });
}

// The arguments are the first fields of `spec::Draws`, and the results the next three.
ffi::Error Draw(ffi::RemainingArgs arguments, ffi::RemainingRets results, Name isa) {
  std::vector<const void*> arrays;
  for (size_t i = 0; i < arguments.size(); ++i)
    arrays.push_back(data<void>(*arguments.get<Any>(i)));
  for (size_t i = 0; i < results.size(); ++i) arrays.push_back(data<void>(**results.get<Any>(i)));
  spec::Draws draws;
  if (arrays.size() * sizeof(void*) != offsetof(spec::Draws, tokens))
    return ffi::Error::InvalidArgument("a draw was given the wrong number of arrays");
  std::memcpy(&draws, arrays.data(), offsetof(spec::Draws, tokens));
  const auto shape = arguments.get<Any>(0)->dimensions();
  draws.tokens = shape[1];
  draws.size = shape[2];
  draws.depth = arguments.get<Any>(3)->dimensions()[2];
  return with(isa, [&](const Kernels& kernels) { kernels.draw(draws, shape[0]); });
}

ffi::Error LogProbabilities(Floats logits, Ints ids, Result out, Name isa) {
  return with(isa, [&](const Kernels& kernels) {
    kernels.log_probabilities({ids.dimensions()[0], logits.dimensions()[1], ids.dimensions()[1],
                               logits.typed_data(), ids.typed_data(), out->typed_data()});
  });
}

}  // namespace
}  // namespace fnx

using namespace fnx;

#pragma GCC visibility push(default)

extern "C" bool fnx_supports(const char* isa) { return find_kernels(isa); }
extern "C" void fnx_set_host_dispatcher(Dispatcher given) { dispatcher = given; }

extern "C" const char* fnx_hashes(const char* isa) {
  static thread_local std::string lines;
  return (lines = hashes_of(*find_kernels(isa))).c_str();
}

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_matmul, Matmul, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Floats>()
    .Attr<Name>("isa").Attr<bool>("is_transposed").Attr<Numbers>("form"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_decode, Decode, ffi::Ffi::Bind()
    .Arg<Any>().Arg<Any>().Arg<Any>().Arg<Any>().Ret<Floats>().Attr<Numbers>("form"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_mapped_matmul, MappedMatmul, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Ints>().Ret<Floats>()
    .Attr<Name>("isa").Attr<bool>("is_transposed").Attr<Numbers>("form")
    .Attr<Numbers>("place"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_biased_product, MultiplyWithBias, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Floats>().Ret<Floats>().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_tokenwise, RunTokenwise, ffi::Ffi::Bind()
    .RemainingArgs().RemainingRets().Attr<Name>("isa")
    .Attr<ffi::Span<const int32_t>>("instructions").Attr<ffi::Span<const int32_t>>("constants")
    .Attr<int64_t>("scratch_size").Attr<int64_t>("mapped_count"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_call_host, CallHost, ffi::Ffi::Bind()
    .RemainingArgs().RemainingRets().Attr<int64_t>("function"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_delta_rule, DeltaRule, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
    .Ret<Floats>().Ret<Floats>().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_advance_memory, AdvanceMemory, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
    .Ret<Floats>().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_attention, Attend, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Ints>().Arg<Ints>()
    .Ret<Floats>().Attr<Name>("isa").Attr<int64_t>("block"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_dense_attention, AttendDensely, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Ret<Floats>()
    .Attr<Name>("isa").Attr<bool>("may_round"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_select_blocks, SelectBlocks, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Any>().Arg<Ints>().Ret<Ints>().Attr<Name>("isa").Attr<int64_t>("block"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_rms_norm, RmsNorm, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<Name>("isa").Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_gated_mean, GatedMean, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_causal_conv, CausalConv, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
    .Attr<Name>("isa").Attr<int64_t>("dilation"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_draw, Draw, ffi::Ffi::Bind()
    .RemainingArgs().RemainingRets().Attr<Name>("isa"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_log_probabilities, LogProbabilities, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Ints>().Ret<Floats>().Attr<Name>("isa"));
// clang-format on

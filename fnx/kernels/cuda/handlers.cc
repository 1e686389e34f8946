// From XLA's buffers to a launch, and to a call of Python.
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "launch.h"
#include "xla/ffi/api/ffi.h"

namespace fnx::cuda {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Numbers = ffi::Span<const int64_t>;

std::vector<Any> all_of(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  std::vector<Any> buffers;
  for (size_t i = 0; i < arguments.size(); ++i) buffers.push_back(*arguments.get<Any>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<Any>(i));
  return buffers;
}

// Copies of buffers in the host's memory. Making them waits for the stream.
class Copies {
 public:
  using Bytes = std::vector<std::vector<char>>;
  Bytes of;
  std::string error;

  Copies(const std::vector<Any>& buffers, size_t filled, void* stream) : stream_(stream) {
    of.reserve(buffers.size());
    for (const Any& buffer : buffers) {
      auto& own = of.emplace_back(buffer.size_bytes());
      if (of.size() <= filled) error += copy(own.data(), buffer.untyped_data(), own.size(), stream);
    }
    const std::vector<Bytes> earlier = take_written();
    error += wait_for(stream);
  }

  // Where a card can read the host's ordinary memory, it may do so long after the call. So these
  // bytes are kept until the stream has next been waited for.
  void write_back(const std::vector<Any>& buffers, size_t first) {
    for (size_t i = first; i < buffers.size(); ++i)
      error += copy(buffers[i].untyped_data(), of[i].data(), of[i].size(), stream_);
    const std::lock_guard lock(guard_);
    written_[stream_].push_back(std::move(of));
  }

 private:
  std::vector<Bytes> take_written() const {
    const std::lock_guard lock(guard_);
    return std::exchange(written_[stream_], {});
  }

  void* stream_;
  static inline std::mutex guard_;
  static inline std::map<void*, std::vector<Bytes>> written_;
};

// `words` is the kernel's struct. `pointers` has pairs: a word, and the buffer that it points to.
ffi::Error Launch(void* stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  std::string_view kernel, Numbers words, Numbers pointers, int64_t blocks) {
  const std::vector<Any> buffers = all_of(arguments, results);
  std::vector<void*> addresses;
#ifdef FNX_SANITISED
  // XLA's buffers share allocations, within which AddressSanitizer would see no overrun.
  Copies copies(buffers, buffers.size(), stream);
  for (auto& own : copies.of) addresses.push_back(own.data());
#else
  for (const Any& buffer : buffers) addresses.push_back(buffer.untyped_data());
#endif
  std::vector<int64_t> filled(words.begin(), words.end());
  for (size_t i = 0; i < pointers.size(); i += 2)
    filled[pointers[i]] = reinterpret_cast<int64_t>(addresses[pointers[i + 1]]);
  const std::string error = launch(kernel, filled.data(), 8 * filled.size(), blocks, stream);
#ifdef FNX_SANITISED
  copies.write_back(buffers, arguments.size());
#endif
  if (error.empty()) return ffi::Error::Success();
  return ffi::Error::Internal("the kernel " + std::string(kernel) + " failed: " + error);
}

using Dispatcher = bool (*)(int64_t function, const int64_t* buffers);
std::atomic<Dispatcher> dispatcher;

// It waits for the device once, for the arguments.
ffi::Error CallHost(void* stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                    int64_t function) {
  const std::vector<Any> buffers = all_of(arguments, results);
  Copies copies(buffers, arguments.size(), stream);
  std::vector<int64_t> described = {int64_t(arguments.size()), int64_t(results.size())};
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto shape = buffers[i].dimensions();
    described.insert(described.end(), {reinterpret_cast<int64_t>(copies.of[i].data()),
                                       int64_t(buffers[i].element_type()), int64_t(shape.size())});
    described.insert(described.end(), shape.begin(), shape.end());
  }
  if (copies.error.empty() && !dispatcher.load()(function, described.data()))
    copies.error = "a call from a compiled program to Python failed";
  copies.write_back(buffers, arguments.size());
  return copies.error.empty() ? ffi::Error::Success() : ffi::Error::Internal(copies.error);
}

#ifdef FNX_EMULATED
#define FNX_BIND ffi::Ffi::Bind()
#define FNX_HANDLER(Run) [](auto... arguments) { return Run(nullptr, arguments...); }
#else
#define FNX_BIND ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>()
#define FNX_HANDLER(Run) Run
#endif

}  // namespace
}  // namespace fnx::cuda

using namespace fnx::cuda;

#pragma GCC visibility push(default)

extern "C" void fnx_set_host_dispatcher(Dispatcher given) { dispatcher = given; }

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_launch, FNX_HANDLER(Launch), FNX_BIND
    .RemainingArgs().RemainingRets().Attr<std::string_view>("kernel")
    .Attr<Numbers>("words").Attr<Numbers>("pointers").Attr<int64_t>("blocks"),
    {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(fnx_call_host, FNX_HANDLER(CallHost), FNX_BIND
    .RemainingArgs().RemainingRets().Attr<int64_t>("function"));
// clang-format on

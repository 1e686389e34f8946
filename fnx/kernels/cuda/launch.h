// What the handlers need of the device. `kernels.cu` provides it, for a card or for the emulator.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace fnx::cuda {

// Each returns what went wrong, or nothing.
std::string launch(std::string_view kernel, const void* arguments, size_t bytes, unsigned blocks,
                   void* stream);
std::string copy(void* to, const void* from, size_t bytes, void* stream);
std::string wait_for(void* stream);

}  // namespace fnx::cuda

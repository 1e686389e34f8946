// Memory that a thread reuses from call to call.
#pragma once

#include <vector>

#include "../vocabulary.h"

namespace fnx {

inline Index round_up(Index value, Index step) { return (value + step - 1) / step * step; }

// It is aligned to a cache line, and ends with one.
class Scratch {
 public:
  template <class Item>
  Item* of(Index count) {
    const size_t lines = (count * sizeof(Item) + 63) / 64;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<Item*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace fnx

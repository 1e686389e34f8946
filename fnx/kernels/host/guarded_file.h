// A mapped file that can shrink, or whose disk can fail, without ending the process.
#pragma once

#include <vector>

#include "../vocabulary.h"

namespace fnx {

Index page_size();

// A row of Python's array.
struct Opened {
  Index descriptor, size, modified_ns;
};

struct Guard;

class GuardedFile {
 public:
  explicit GuardedFile(const Opened& opened);
  GuardedFile(const GuardedFile&) = delete;
  ~GuardedFile();

  // Whether a page was lost. From then on the whole mapping reads as zeros.
  bool has_faulted() const;
  // A file that shrank within a page reads as zeros there, with no signal.
  bool is_unchanged() const;
  bool is_intact() const { return !has_faulted() && is_unchanged(); }

  bool tells_residence() const { return tells_residence_; }
  // For each page of these bytes, whether the OS is known to hold it.
  std::vector<unsigned char> residence(Index start, Index size) const;
  bool is_in_memory(Index start, Index size) const;

  void advise(Index start, Index size, int advice) const;
  // Returns once these bytes can be read without a page fault.
  void populate(Index start, Index size) const;

  const Opened opened;
  uint8_t* bytes = nullptr;  // null if the file cannot be mapped

 private:
  Guard* guard_ = nullptr;
  bool tells_residence_ = false;
};

}  // namespace fnx

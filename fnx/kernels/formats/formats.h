// Every quantised format, written once for any number of rows at a time.
//
// A format is a struct whose `step(block, s)` unpacks columns 32 s to 32 s + 31 of a block. This
// file is included in a namespace that has defined a "lane" for each row:
//
//   Words, Ints, Vec         32 bits in each lane: unsigned, signed, and a float
//   to_floats(ints)          and `as_floats(words)`, which keeps the bits
//   low_float16(words)       the float16 in the low half of each lane
//   look_up(Table, words)    replaces each byte, which is below 16, by that entry
//   look_up_pairs<Book>(..)  replaces each half of each lane of some words by that entry
//
// A block offers its bytes by their place: `byte(at)`, `half(at)`, `float16(at)`, `word(at)`, and
// `load(at, words)` for several words.

// clang-format off
#include "codes.h"
#include "small_blocks.h"
#include "large_blocks.h"
#include "book_blocks.h"
#include "packed.h"
// clang-format on

// Calls run(format) with the one that unpacks `form`, and returns whether there is one.
template <class Run>
FNX_INLINE bool with_format(const Form& form, const Run& run) {
  switch (form.encoding) {
#define FNX_CASE(Format)    \
  case Encoding::k##Format: \
    return run(Format{}), true;
    FNX_BLOCK_TYPES(FNX_CASE)
#undef FNX_CASE
    case Encoding::kPacked:
      return with_packed_format(form, run);
    default:
      return false;
  }
}

// Experts that are read where they lie in their files. `mappings.py` is the other side.
#pragma once

#include <memory>

#include "source.h"

namespace fnx {

class Mapping;

// Null once Python has let it go.
std::shared_ptr<Mapping> find_mapping(Index number);

// One stack, for the length of one product.
class MappedStack final : public Source {
 public:
  // The same experts of the stack whose parts begin at `next_part`, if any, are queued after these.
  MappedStack(std::shared_ptr<Mapping> mapping, Index first_part, Index parts, Index next_part,
              Index next_parts)
      : mapping_(std::move(mapping)), own_{first_part, parts}, next_{next_part, next_parts} {}

  MatrixRows part(Index matrix, Index number) const override;
  void request(const std::vector<Index>& matrices) override;
  std::vector<Index> arrived(std::vector<Index>& matrices) override;
  // Whether all that was read is what the files held when they were opened.
  bool was_intact() const;

 private:
  struct Parts {
    Index first, each;
  };

  const std::shared_ptr<Mapping> mapping_;
  const Parts own_, next_;
  std::vector<Index> used_;  // parts
};

}  // namespace fnx

// What a rank writes to the log when it submits an operation, and what a full set of those makes.
#pragma once

#include <memory>
#include <string_view>

#include "engine/operation.h"

namespace roundel {

// The sorted ranks of a process set.
using Members = std::shared_ptr<const std::vector<int>>;

struct Announcement : Signature {
  int rank = 0;
  uint64_t ticket = 0;  // How the rank finds its Operation again.
  int64_t time_ns = 0;
  bool in_background = false;  // No caller waits for it, so it never counts as stalled.
  std::vector<Layout> tensors;
  std::vector<int64_t> numbers;              // Request::numbers, or the checksums of weights.
  std::optional<std::vector<char>> payload;  // A small input itself, as Transport::payload made it.
};

// The record holds everything but the rank, which the log keeps.
std::string encode(const Announcement& announcement);
// Records come from ranks of this job and version, so a broken one throws std::logic_error.
Announcement decode(std::string_view record);

struct Match {
  Members members;
  std::vector<Announcement> parts;  // In rank order. Members that have joined have none.
  Status status;
  int value = 0;  // For Operation::value.

  // The index of a rank's part, or parts.size().
  size_t index_of(int rank) const;
};

}  // namespace roundel

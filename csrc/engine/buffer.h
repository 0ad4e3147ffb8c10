// Memory that belongs to someone else, described by address, dtype, shape and strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/small_vector.h"
#include "kernels/kernels.h"

namespace roundel {

using Shape = SmallVector<int64_t, 4>;

size_t element_count(const Shape& shape);
// As Python writes a tuple.
template <class Numbers>
std::string to_text(const Numbers& numbers) {
  std::string text = "(";
  for (int64_t number : numbers) text += (text.size() > 1 ? ", " : "") + std::to_string(number);
  return text + (numbers.size() == 1 ? ",)" : ")");
}

struct Layout {
  DType dtype = DType::kUInt8;
  Shape shape;

  bool operator==(const Layout& other) const {
    return dtype == other.dtype && shape == other.shape;
  }
  size_t bytes() const { return element_count(shape) * size_of(dtype); }
  // A scalar counts as one row.
  int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  size_t row_bytes() const;
  Layout with_rows(int64_t rows) const;
};

struct Buffer : Layout {
  char* data = nullptr;
  Shape strides;  // In bytes. Empty when the elements are contiguous in row-major order.

  // Drops strides that say no more than "contiguous".
  void simplify();
  bool overlaps_itself() const;

  // Offsets count bytes of the row-major order, and fall between elements.
  void read(size_t offset, size_t bytes, char* to) const;
  void write(size_t offset, size_t bytes, const char* from) const;
};

}  // namespace roundel

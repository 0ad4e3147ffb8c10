#include "engine/buffer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace roundel {
namespace {

template <size_t kSize>
void copy_elements(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t n) {
  for (int64_t i = 0; i < n; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, kSize);
}

void copy_run(size_t size, char* to, int64_t to_stride, const char* from, int64_t from_stride,
              int64_t n) {
  if (to_stride == from_stride && to_stride == static_cast<int64_t>(size)) {
    std::memcpy(to, from, n * size);
    return;
  }
  constexpr decltype(&copy_elements<1>) kBySize[] = {copy_elements<1>,  copy_elements<2>,
                                                     copy_elements<4>,  copy_elements<8>,
                                                     copy_elements<16>, copy_elements<32>};
  kBySize[__builtin_ctzl(size)](to, to_stride, from, from_stride, n);
}

// Calls visit(address, bytes done so far, elements) for each stretch along the last axis.
template <class Visit>
void for_each_run(const Buffer& buffer, size_t offset, size_t bytes, Visit visit) {
  const size_t size = size_of(buffer.dtype), last = buffer.shape.size() - 1;
  Shape index(buffer.shape.size());
  int64_t address = 0;
  for (size_t axis = last + 1, rest = offset / size; axis-- > 0; rest /= buffer.shape[axis]) {
    index[axis] = rest % buffer.shape[axis];
    address += index[axis] * buffer.strides[axis];
  }
  for (size_t done = 0; done < bytes;) {
    int64_t n = std::min<int64_t>(buffer.shape[last] - index[last], (bytes - done) / size);
    visit(buffer.data + address, done, n);
    done += n * size;
    index[last] += n;
    address += n * buffer.strides[last];
    for (size_t axis = last; axis > 0 && index[axis] == buffer.shape[axis]; --axis) {
      address += buffer.strides[axis - 1] - index[axis] * buffer.strides[axis];
      index[axis] = 0;
      ++index[axis - 1];
    }
  }
}

}  // namespace

size_t element_count(const Shape& shape) {
  size_t count = 1;
  for (int64_t length : shape) count *= length;
  return count;
}

size_t Layout::row_bytes() const {
  size_t bytes = size_of(dtype);
  for (size_t axis = 1; axis < shape.size(); ++axis) bytes *= shape[axis];
  return bytes;
}

Layout Layout::with_rows(int64_t rows) const {
  Layout layout = *this;
  layout.shape.resize(std::max<size_t>(shape.size(), 1));
  layout.shape[0] = rows;
  return layout;
}

void Buffer::simplify() {
  if (strides.empty()) return;
  bool contiguous = true;
  int64_t expected = size_of(dtype);
  for (size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    contiguous &= shape[axis] == 1 || strides[axis] == expected;
  }
  if (contiguous || expected == 0) strides.clear();
}

// Errs on the side of "no" for views that only `as_strided` can make.
bool Buffer::overlaps_itself() const {
  if (strides.empty()) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (shape[axis] > 1) axes.emplace_back(std::abs(strides[axis]), shape[axis]);
  }
  std::sort(axes.begin(), axes.end());
  for (size_t i = 0; i < axes.size(); ++i) {
    auto [stride, length] = axes[i];
    if (stride == 0) return true;
    if (i + 1 == axes.size()) break;
    int64_t next = axes[i + 1].first;
    if (next % stride == 0 && next / stride < length) return true;
  }
  return false;
}

void Buffer::read(size_t offset, size_t bytes, char* to) const {
  if (bytes == 0) return;
  if (strides.empty()) return best_kernels().copy(to, data + offset, bytes);
  const size_t size = size_of(dtype);
  for_each_run(*this, offset, bytes, [&](const char* run, size_t done, int64_t n) {
    copy_run(size, to + done, size, run, strides.back(), n);
  });
}

void Buffer::write(size_t offset, size_t bytes, const char* from) const {
  if (bytes == 0 || (strides.empty() && from == data + offset)) return;
  if (strides.empty()) return best_kernels().copy(data + offset, from, bytes);
  const size_t size = size_of(dtype);
  for_each_run(*this, offset, bytes, [&](char* run, size_t done, int64_t n) {
    copy_run(size, run, strides.back(), from + done, size, n);
  });
}

}  // namespace roundel

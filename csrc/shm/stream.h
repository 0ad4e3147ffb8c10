// Parts of several buffers, laid end to end, so that many tensors pass through a slot together
// without a fusion buffer.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "engine/buffer.h"

namespace roundel {

// Whether a kernel can work on the buffer's own memory.
inline bool is_plain(const Buffer& buffer) {
  const size_t alignment = std::min(size_of(buffer.dtype), alignof(std::max_align_t));
  return buffer.strides.empty() &&
         (reinterpret_cast<uintptr_t>(buffer.data) & (alignment - 1)) == 0;
}

class Stream {
 public:
  // Some whole elements of one buffer.
  struct Piece {
    const Buffer* buffer;
    size_t from;  // In the buffer.
    size_t bytes;
    size_t at;  // In the stream, or in the window that is being visited.

    size_t count() const { return bytes / size_of(buffer->dtype); }
    char* memory() const { return buffer->data + from; }
  };

  // Windows are multiples of this: of every element size, and a cache line.
  static constexpr size_t kWindowUnit = 64;

  Stream() = default;
  explicit Stream(const std::vector<Buffer>& buffers) {
    pieces_.reserve(buffers.size());
    for (const Buffer& buffer : buffers) append(buffer, 0, buffer.bytes());
  }

  // Each piece starts at a multiple of its element size, so no window cuts an element.
  void append(const Buffer& buffer, size_t from, size_t bytes) {
    if (bytes == 0) return;
    const size_t size = size_of(buffer.dtype), at = (bytes_ + size - 1) / size * size;
    pieces_.push_back({&buffer, from, bytes, at});
    bytes_ = at + bytes;
  }
  void append_rows(const Buffer& buffer, int64_t first, int64_t count) {
    append(buffer, first * buffer.row_bytes(), count * buffer.row_bytes());
  }

  // Puts a window of another stream at `at`, which is a multiple of every element size in it.
  void place(const Stream& other, size_t index, size_t width, size_t at) {
    other.visit_window(index, width, [&](Piece piece) {
      piece.at += at;
      pieces_.push_back(piece);
      bytes_ = piece.at + piece.bytes;
    });
  }

  size_t bytes() const { return bytes_; }
  size_t window_count(size_t width) const { return (bytes_ + width - 1) / width; }

  // Calls visit(piece) for what lies in bytes [index * width, (index + 1) * width).
  template <class Visit>
  void visit_window(size_t index, size_t width, Visit visit) const {
    const size_t begin = index * width, end = begin + width;
    auto piece = std::partition_point(pieces_.begin(), pieces_.end(), [=](const Piece& each) {
      return each.at + each.bytes <= begin;
    });
    for (; piece != pieces_.end() && piece->at < end; ++piece) {
      const size_t start = std::max(begin, piece->at);
      const size_t stop = std::min(end, piece->at + piece->bytes);
      visit(Piece{piece->buffer, piece->from + start - piece->at, stop - start, start - begin});
    }
  }

  // Copies a window to a slot, multiplying it by `factor`.
  void stage(size_t index, size_t width, char* slot, double factor = 1) const {
    visit_window(index, width, [=](const Piece& piece) {
      char* staged = slot + piece.at;
      piece.buffer->read(piece.from, piece.bytes, staged);
      if (factor == 1) return;
      best_kernels().reduce(piece.buffer->dtype, ReduceOp::kSum, &staged, 1, staged, piece.count(),
                            factor);
    });
  }

  // The piece that starts a window and is all there is in it, if a kernel can work on its memory.
  std::optional<Piece> plain_window(size_t index, size_t width) const {
    std::optional<Piece> only;
    size_t count = 0;
    visit_window(index, width, [&](const Piece& piece) { ++count, only = piece; });
    return count == 1 && only->at == 0 && is_plain(*only->buffer) ? only : std::nullopt;
  }

  // What `stage` gives: where it lies if that can be, and otherwise staged in `scratch`.
  const char* view(size_t index, size_t width, char* scratch, double factor = 1) const {
    const std::optional<Piece> piece = factor == 1 ? plain_window(index, width) : std::nullopt;
    if (!piece) stage(index, width, scratch, factor);
    return piece ? piece->memory() : scratch;
  }

  void unstage(size_t index, size_t width, const char* slot) const {
    visit_window(index, width, [=](const Piece& piece) {
      piece.buffer->write(piece.from, piece.bytes, slot + piece.at);
    });
  }

  // Has compute(piece, memory) make each piece of a window, straight in its buffer if that can be.
  template <class Compute>
  void produce(size_t index, size_t width, Compute compute) {
    visit_window(index, width, [&](const Piece& piece) {
      const Buffer& buffer = *piece.buffer;
      if (is_plain(buffer)) return compute(piece, buffer.data + piece.from);
      scratch_.resize(std::max(scratch_.size(), piece.bytes));
      compute(piece, scratch_.data());
      buffer.write(piece.from, piece.bytes, scratch_.data());
    });
  }

 private:
  SmallVector<Piece, 1> pieces_;
  size_t bytes_ = 0;
  std::vector<char> scratch_;
};

}  // namespace roundel

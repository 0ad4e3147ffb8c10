// A vector of plain values that allocates only when it has more than a few. With std::vector,
// allocation is a third of a small operation's work.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>

namespace roundel {

// Unlike a std::vector's, its `data()` doesn't survive a move.
template <class T, size_t kFew>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  using value_type = T;

  SmallVector() = default;
  explicit SmallVector(size_t size) { resize(size); }
  SmallVector(std::initializer_list<T> values) { assign(values.begin(), values.end()); }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { *this = std::move(other); }

  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    if (many_ || other.many_) {
      assign(other.begin(), other.end());
    } else {
      few_ = other.few_;
      size_ = other.size_;
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    few_ = other.few_;
    many_ = std::move(other.many_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, kFew);
    return *this;
  }
  bool operator==(const SmallVector& other) const {
    return size_ == other.size_ && std::mismatch(begin(), end(), other.begin()).first == end();
  }
  bool operator!=(const SmallVector& other) const { return !(*this == other); }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return many_ ? many_.get() : few_.values; }
  const T* data() const { return many_ ? many_.get() : few_.values; }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }
  T& operator[](size_t index) { return data()[index]; }
  const T& operator[](size_t index) const { return data()[index]; }
  T& back() { return data()[size_ - 1]; }
  const T& back() const { return data()[size_ - 1]; }

  void clear() { size_ = 0; }
  void reserve(size_t capacity) {
    if (capacity > capacity_) move_to_heap(capacity);
  }
  void resize(size_t size) {
    reserve(size);
    if (size > size_) std::fill(end(), begin() + size, T{});
    size_ = size;
  }
  void push_back(T value) {
    if (size_ == capacity_) move_to_heap(2 * capacity_);
    data()[size_++] = value;
  }
  // The range is not its own.
  template <class Iterator>
  void assign(Iterator first, Iterator last) {
    clear();
    reserve(std::distance(first, last));
    size_ = std::copy(first, last, begin()) - begin();
  }

 private:
  [[gnu::noinline]] void move_to_heap(size_t capacity) {
    std::unique_ptr<T[]> larger(new T[capacity]);
    std::copy(begin(), end(), larger.get());
    many_ = std::move(larger);
    capacity_ = capacity;
  }

  struct {
    T values[kFew];
  } few_ = {};
  std::unique_ptr<T[]> many_;
  size_t size_ = 0, capacity_ = kFew;
};

}  // namespace roundel

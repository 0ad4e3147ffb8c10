#include "engine/announcement.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace roundel {
namespace {

// Lists the fields once, for both directions.
template <class Archive, class Self>
void content(Archive& archive, Self& self) {
  archive(self.kind, self.op, self.route, self.on_device, self.equal_shapes, self.process_set,
          self.root, self.prescale, self.postscale, self.sequence, self.in_background,
          self.is_patient, self.name, self.origin, self.tensors, self.numbers, self.payload);
}

template <class Archive, class Self>
void fields(Archive& archive, Self& self) {
  archive(self.ranks.runs, self.time_ns);
  content(archive, self);
}

template <class T>
constexpr bool kIsPlain =
    std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, RankSet::Run>;

struct Writer {
  std::string record = std::string(256, '\0');
  size_t length = 0;

  std::string take() {
    record.resize(length);
    return std::move(record);
  }
  template <class... T>
  void operator()(const T&... values) {
    (write(values), ...);
  }
  void bytes(const void* from, size_t count) {
    if (length + count > record.size()) record.resize(2 * (length + count));
    if (count) std::memcpy(record.data() + length, from, count);
    length += count;
  }
  void write(const Layout& layout) { (*this)(layout.dtype, layout.shape); }
  template <class T>
  void write(const std::optional<T>& value) {
    write(value.has_value());
    if (value) write(*value);
  }
  template <class T>
  void write(const T& value) {
    if constexpr (kIsPlain<T>) {
      bytes(&value, sizeof value);
    } else {
      write(static_cast<uint32_t>(value.size()));
      if constexpr (kIsPlain<typename T::value_type>) {
        bytes(value.data(), value.size() * sizeof value[0]);
      } else {
        for (const auto& item : value) write(item);
      }
    }
  }
};

struct Reader {
  std::string_view rest;

  template <class... T>
  void operator()(T&... values) {
    (read(values), ...);
  }
  void require(size_t count) {
    if (count > rest.size()) throw std::logic_error("An announcement ends too early.");
  }
  void bytes(void* to, size_t count) {
    require(count);
    if (count) std::memcpy(to, rest.data(), count);
    rest.remove_prefix(count);
  }
  void read(Layout& layout) { (*this)(layout.dtype, layout.shape); }
  void read(bool& value) {
    uint8_t byte;
    read(byte);
    value = byte != 0;
  }
  template <class T>
  void read(std::optional<T>& value) {
    bool present;
    read(present);
    if (present) read(value.emplace());
  }
  template <class T>
  void read(T& value) {
    if constexpr (kIsPlain<T>) {
      bytes(&value, sizeof value);
    } else {
      uint32_t count;
      read(count);
      require(count);
      value.resize(count);
      if constexpr (kIsPlain<typename T::value_type>) {
        bytes(value.data(), count * sizeof value[0]);
      } else {
        for (auto& item : value) read(item);
      }
    }
  }
};

}  // namespace

const std::string& Keys::of(const Signature& signature, uint64_t sequence) {
  const bool is_named = !signature.name.empty();
  char head[sizeof signature.process_set + 1];
  std::memcpy(head, &signature.process_set, sizeof signature.process_set);
  head[sizeof head - 1] = is_named ? ':' : 'a' + static_cast<int>(signature.counted_as());
  const std::string_view tail =
      is_named ? std::string_view(signature.name)
               : std::string_view(reinterpret_cast<const char*>(&sequence), sizeof sequence);
  key_.resize(sizeof head + tail.size());
  std::memcpy(key_.data(), head, sizeof head);
  tail.copy(key_.data() + sizeof head, tail.size());
  return key_;
}

std::string encode(const Announcement& announcement) {
  Writer writer;
  fields(writer, announcement);
  return writer.take();
}

Announcement decode(std::string_view record) {
  Announcement announcement;
  Reader reader{record};
  fields(reader, announcement);
  return announcement;
}

std::string content_of(const Announcement& announcement) {
  Writer writer;
  content(writer, announcement);
  return writer.take();
}

size_t Match::index_of(int rank) const {
  size_t index = 0;
  while (index < parts.size() && !parts[index].ranks.contains(rank)) ++index;
  return index;
}

bool Match::has_everyone() const {
  size_t count = 0;
  for (const Announcement& part : parts) count += part.ranks.size();
  return count == members->size();
}

std::vector<const Announcement*> Match::by_member() const {
  std::vector<const Announcement*> found(members->size());
  for (const Announcement& part : parts) {
    for (const RankSet::Run& run : part.ranks.runs) {
      std::fill_n(found.begin() + position_of(*members, run.first), run.end - run.first, &part);
    }
  }
  return found;
}

}  // namespace roundel

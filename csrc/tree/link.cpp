#include "tree/link.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <set>
#include <stdexcept>
#include <system_error>

namespace roundel {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint32_t) + sizeof(Link::Type);

// A data loader's workers would otherwise keep a dead leader's connections open.
std::mutex open_mutex;
std::set<int>& open_fds = *new std::set<int>;

int duplicate(int fd) {
  [[maybe_unused]] static int registered =
      pthread_atfork([] { open_mutex.lock(); }, [] { open_mutex.unlock(); },
                     [] {
                       for (int each : open_fds) close(each);
                       open_fds.clear();
                       open_mutex.unlock();
                     });
  std::lock_guard lock(open_mutex);
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw std::system_error(errno, std::generic_category(), "Can't keep a connection");
  open_fds.insert(copy);
  return copy;
}

void check_length(size_t bytes) {
  if (bytes <= Link::kLargestBody) return;
  throw std::length_error("a control message of " + std::to_string(bytes) +
                          " bytes is beyond the limit of 64 MiB");
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Link::Link(int original, int peer) : fd(duplicate(original)), peer(peer) {}

Link::~Link() {
  std::lock_guard lock(open_mutex);
  open_fds.erase(fd);
  shutdown(fd, SHUT_WR);
  close(fd);
}

void Link::send(Type type, std::string_view body) {
  check_length(body.size());
  const uint32_t length = static_cast<uint32_t>(body.size());
  unsent_.append(reinterpret_cast<const char*>(&length), sizeof length);
  unsent_.append(1, static_cast<char>(type)).append(body);
}

void Link::flush() {
  if (unsent_.empty()) return;
  const ssize_t sent = ::send(fd, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  // `receive` reports a broken connection, after the peer's last words.
  if (sent >= 0 || !would_block()) unsent_.erase(0, sent >= 0 ? sent : unsent_.size());
}

bool Link::receive() {
  received_.erase(0, consumed_);
  consumed_ = 0;
  char bytes[64 << 10];
  const ssize_t count = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT);
  if (count > 0) received_.append(bytes, count);
  return count > 0 || (count < 0 && would_block());
}

std::optional<Link::Message> Link::next() {
  const std::string_view rest = std::string_view(received_).substr(consumed_);
  if (rest.size() < kHeaderBytes) return std::nullopt;
  uint32_t length;
  std::memcpy(&length, rest.data(), sizeof length);
  check_length(length);
  if (rest.size() < kHeaderBytes + length) return std::nullopt;
  consumed_ += kHeaderBytes + length;
  return Message{static_cast<Type>(rest[sizeof length]), rest.substr(kHeaderBytes, length)};
}

}  // namespace roundel

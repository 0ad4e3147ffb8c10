#include "engine/timeline.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <system_error>

#include "engine/clock.h"

namespace roundel {
namespace {

using std::to_string;

constexpr std::string_view kEnding = "\n]\n";

std::string quoted(const std::string& text) {
  std::string json = "\"";
  for (unsigned char each : text) {
    char escaped[8] = {static_cast<char>(each)};
    if (each < 0x20 || each == '"' || each == '\\') std::snprintf(escaped, 8, "\\u%04x", each);
    json += escaped;
  }
  return json + "\"";
}

std::string activity_of(const Signature& signature) {
  std::string name = name_of(signature.kind);
  for (char& letter : name) letter = letter == '_' ? letter : static_cast<char>(letter - 'a' + 'A');
  return signature.op == ReduceOp::kAdasum ? "ADASUM" : name;
}

std::pair<int64_t, int64_t> first_and_last(const Match& match) {
  int64_t first_ns = kForever, last_ns = 0;
  for (const Announcement& part : match.parts) {
    first_ns = std::min(first_ns, part.time_ns);
    last_ns = std::max(last_ns, part.ordered_ns);
  }
  return {first_ns, last_ns};
}

int create_file(const std::string& path) {
  if (path.find('\0') != path.npos) throw std::invalid_argument("A path can't hold a zero byte.");
  // Without O_NONBLOCK, a named pipe would hang here.
  int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666);
  if (fd < 0)
    throw std::system_error(errno, std::generic_category(), "Can't write the timeline " + path);
  return fd;
}

}  // namespace

Timeline::Timeline(std::string path)
    : path(std::move(path)), fd_(create_file(this->path)), origin_ns_(now_ns()) {
  auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  unwritten_ =
      "[\n"
      R"({"name": "process_name", "ph": "M", "pid": 0, "args": {"start_time_since_epoch_in_micros": )" +
      to_string(since_epoch / std::chrono::microseconds(1)) + "}}";
}

Timeline::~Timeline() {
  flush();
  close(fd_);
}

int Timeline::row_of(const Signature& signature) {
  std::string label =
      signature.name.empty() ? name_of(signature.kind) + std::string(".noname") : signature.name;
  if (signature.process_set != 0)
    label += " (process set " + to_string(signature.process_set) + ")";
  auto [row, is_new] = rows_.try_emplace(label, rows_.size() + 1);
  if (is_new) {
    unwritten_ +=
        ",\n"
        R"({"name": "process_name", "ph": "M", "pid": )" +
        to_string(row->second) + R"(, "args": {"name": )" + quoted(label) + "}}";
  }
  return row->second;
}

void Timeline::event(const char* phase, const std::string& name, int row, int64_t time_ns) {
  unwritten_ +=
      ",\n"
      R"({"name": ")" +
      name + R"(", "ph": ")" + phase + R"(", "pid": )" + to_string(row) + R"(, "tid": 0, "ts": )" +
      to_string(std::max<int64_t>(time_ns - origin_ns_, 0) / kMicrosecond) + "}";
}

void Timeline::negotiated(const Match& match) {
  const int row = row_of(match.parts[0]);
  const std::string name = "NEGOTIATE_" + activity_of(match.parts[0]);
  auto [first_ns, last_ns] = first_and_last(match);
  event("B", name, row, first_ns);
  event("E", name, row, last_ns);
  if (marks_cycles) event("i", "CYCLE_START", 0, last_ns);
}

void Timeline::transferred(const Match& match, const char* medium, int64_t start_ns,
                           int64_t end_ns) {
  const int row = row_of(match.parts[0]);
  const std::string name = activity_of(match.parts[0]);
  const int64_t matched_ns = first_and_last(match).second;
  event("B", name, row, matched_ns);
  event("B", "QUEUE", row, matched_ns);
  event("E", "QUEUE", row, start_ns);
  event("B", medium + ("_" + name), row, start_ns);
  event("E", medium + ("_" + name), row, end_ns);
  event("E", name, row, end_ns);
}

bool Timeline::flush() {
  if (unwritten_.empty()) return true;
  // The next flush writes over the ending.
  unwritten_ += kEnding;
  ssize_t count = pwrite(fd_, unwritten_.data(), unwritten_.size(), written_);
  bool complete = count == static_cast<ssize_t>(unwritten_.size());
  if (complete) written_ += count - kEnding.size();
  unwritten_.clear();
  return complete;
}

}  // namespace roundel

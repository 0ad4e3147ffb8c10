// A Chrome trace of operations, with one row for each name. It is valid JSON after every flush.
#pragma once

#include <string>
#include <unordered_map>

#include "engine/announcement.h"

namespace roundel {

class Timeline {
 public:
  // Throws std::system_error.
  explicit Timeline(std::string path);
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  // From the first announcement to the last.
  void negotiated(const Match& match);
  // From the last announcement, through the start of the transfer, to its end.
  void transferred(const Match& match, const char* medium, int64_t start_ns, int64_t end_ns);
  // False if the file took no more.
  bool flush();

  const std::string path;
  bool marks_cycles = false;  // There is no cycle, so each match counts as one.

 private:
  int row_of(const Signature& signature);
  void event(const char* phase, const std::string& name, int row, int64_t time_ns);

  const int fd_;
  const int64_t origin_ns_;
  size_t written_ = 0;
  std::string unwritten_;
  std::unordered_map<std::string, int> rows_;
};

}  // namespace roundel

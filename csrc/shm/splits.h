// Tensors cut into one stream for each member of a process set.
#pragma once

#include "engine/outputs.h"
#include "shm/stream.h"

namespace roundel {

// Either side of an alltoall.
inline std::vector<Stream> split_rows(const Buffer& buffer, const std::vector<int64_t>& rows) {
  std::vector<Stream> streams;
  int64_t first = 0;
  for (int64_t count : rows) {
    streams.emplace_back().append_rows(buffer, first, count);
    first += count;
  }
  return streams;
}

// The inputs of a reducescatter.
inline std::vector<Stream> split_shares(const std::vector<Buffer>& inputs, size_t member_count) {
  std::vector<Stream> streams(member_count);
  for (size_t member = 0; member < member_count; ++member) {
    for (const Buffer& input : inputs) {
      const RowRange rows = share_of(input.rows(), member, member_count);
      streams[member].append_rows(input, rows.first, rows.count);
    }
  }
  return streams;
}

// The outputs of a gather. A sender that has joined is null.
inline std::vector<Stream> split_gathered(const std::vector<Buffer>& outputs,
                                          const std::vector<const Announcement*>& senders) {
  std::vector<Stream> streams(senders.size());
  std::vector<int64_t> rows_before(outputs.size());
  for (size_t sender = 0; sender < senders.size(); ++sender) {
    for (size_t tensor = 0; senders[sender] && tensor < outputs.size(); ++tensor) {
      const int64_t rows = senders[sender]->tensors[tensor].rows();
      streams[sender].append_rows(outputs[tensor], rows_before[tensor], rows);
      rows_before[tensor] += rows;
    }
  }
  return streams;
}

}  // namespace roundel

// How the engine hands work to MPI, Gloo or NCCL without ever taking the GIL: it posts mail, and a
// Python thread, the carrier, takes it and says when it is finished.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "engine/announcement.h"

namespace roundel {

struct Mail {
  virtual ~Mail() = default;

  Kind kind = Kind::kAllreduce;
  Members ranks;  // Of the world. All of them get this mail, in the same place of one order.
  int root = 0;   // Of a broadcast, as an index into `ranks`.
  std::atomic<bool> finished{false};
};

// Host memory that belongs to the mail, so that a carrier may go on using it after a failure.
struct Block {
  std::shared_ptr<char[]> memory;
  size_t bytes = 0;
};

// Keeps blocks that are done with, as fresh pages cost more than the copy into them.
class BlockPool {
 public:
  static constexpr size_t kBlockBytes = 6 << 20;

  Block take(size_t bytes);

 private:
  struct Spares {
    std::mutex mutex;
    std::vector<std::unique_ptr<char[]>> blocks;
  };
  const std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

// A sum, broadcast, allgather or alltoall among one rank of each host.
struct Parcel : Mail {
  DType dtype = DType::kUInt8;  // Of a sum.
  Block data;                   // All but an alltoall work in place.
  std::vector<size_t> counts;   // Allgather and alltoall: the bytes of `data` for each rank.
  Block received;
  std::vector<size_t> received_counts;
};

// One operation on tensors that stay on their devices, or several allreduces that differ only in
// their tensors. `ranks` is the whole process set: a member that has joined takes part with no
// tokens, and adds the op's identity, or no rows.
struct DeviceBatch : Mail {
  Route route = Route::kTorch;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1, postscale = 1;
  std::vector<uint64_t> tokens;         // Request::token of each operation.
  std::vector<Buffer> inputs, outputs;  // Of all operations. An address that is unknown is null.
  // Gathers: for each tensor, the rows from each rank. Reducescatter: for each tensor, the rows for
  // each rank. Alltoall: the rows for each rank, and then those from each rank.
  std::vector<std::vector<int64_t>> rows;
};

// Thread-safe.
class Mailbox {
 public:
  void post(std::shared_ptr<Mail> mail);
  // Waits for the next mail. Null once the mailbox is closed.
  std::shared_ptr<Mail> take();
  void close();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Mail>> queue_;
  bool closed_ = false;
};

}  // namespace roundel

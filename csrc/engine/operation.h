// One rank's part in one collective operation: what it asks for, and what comes back.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/buffer.h"
#include "engine/ranks.h"

namespace roundel {

enum class Kind : uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kSparseGather,  // An allgather to which a joined rank adds no rows, in place of failing it.
  kBarrier,
  kJoin,
  kCompareWeights,
  kAddProcessSet,
  kRemoveProcessSet,
  kShare,       // Gives every rank the small input of every rank, and needs no transport.
  kOpenGroup,   // Gives the id of a group, and waits for no other rank. See is_group.
  kLeaveGroup,  // A member's last operation, so that whatever else the others call is a mismatch.
  // The rest never reach the matcher.
  kShutdown,
  kSeal,      // Ends a batch. See Schedule.
  kTimeline,  // Rank 0 starts the timeline of this sequence number, or with 0 stops it.
  kProbe,     // Rank 0 asks where the ranks are. See StallInspector.
  kStatus,    // The answer.
};
constexpr int kKindCount = static_cast<int>(Kind::kStatus) + 1;

// Who moves an operation's bytes.
enum class Route : uint8_t {
  kHost,    // Shared memory, and a transport between hosts.
  kTorch,   // A process group of PyTorch's. The engine never sees the tensors' memory.
  kStream,  // NCCL on XLA's stream. The buffers are device memory.
};

const char* name_of(Kind kind);
// The name by which a user's operation matches, as in src/roundel/core/operations.py.
std::string full_name(Kind kind, std::string_view name);
inline bool moves_data(Kind kind) { return kind <= Kind::kSparseGather; }
inline bool is_matched(Kind kind) { return kind < Kind::kShutdown; }
inline bool reduces(Kind kind) { return kind == Kind::kAllreduce || kind == Kind::kReducescatter; }
inline bool gathers(Kind kind) { return kind == Kind::kAllgather || kind == Kind::kSparseGather; }

// A group is a process set that its members open by themselves, as torch.distributed's are. It is
// never removed. Its unnamed operations pair up in one sequence, so that mixed kinds are an error.
inline bool is_group(int process_set) { return process_set < 0; }

// Each binding turns these into the exception types that Horovod's scripts expect.
enum class Failure : uint8_t {
  kNone,
  kBadArgument,    // ValueError; TensorFlow's InvalidArgumentError
  kPrecondition,   // Mismatch, join, no init. HorovodInternalError; FailedPreconditionError
  kUnsupportedOp,  // A reducescatter that doesn't add. HorovodInternalError; AbortedError
  kJobEnded,       // Shutdown, or a peer is gone. HorovodInternalError; UnknownError
};

struct Status {
  Failure failure = Failure::kNone;
  std::string message;

  bool ok() const { return failure == Failure::kNone; }
};

// What a rank tells the others about its operation, besides the layouts of its tensors.
struct Signature {
  Kind kind = Kind::kAllreduce;
  std::string name;  // Operations with no name pair up in sequence, per process set and kind.
  int process_set = 0;
  ReduceOp op = ReduceOp::kSum;
  double prescale = 1;
  double postscale = 1;
  int root = 0;               // A rank of the world.
  bool on_device = false;     // The tensors were copied from an accelerator.
  bool equal_shapes = false;  // Row counts must agree too, as XLA has fixed the output's shape.
  std::string origin;         // Under `--check`, "file:line" of a call that the user didn't name.
  Route route = Route::kHost;

  // For messages: allreduce "fc1.weight"
  std::string title() const;
  // Among which an unnamed operation is counted.
  Kind counted_as() const { return is_group(process_set) ? Kind{} : kind; }
};

struct Request : Signature {
  // Several inputs make a group, which may mix dtypes.
  std::vector<Buffer> inputs;
  // One per input. It may be the input itself, or the rank's own part of the one may be the other.
  // When there are none, the engine calls Operation::allocate. Where the result's shape depends on
  // the other ranks, an output of any shape will do that is contiguous and has as many elements.
  std::vector<Buffer> outputs;
  // Alltoall: the splits, or none for equal shares. Adding a process set: its ranks, sorted.
  // Removing one: its id. Opening a group: a label, and then its ranks as (first, step, count)s.
  std::optional<std::vector<int64_t>> numbers;
  // A broadcast of a model's weights, after which the comparisons of weights start over.
  bool sends_weights = false;
  // The name of each input, for messages about a group or a comparison of weights. May be empty.
  std::vector<std::string> labels;
  // Tells a device's transport which operation this is.
  uint64_t token = 0;
};

// What timeline::Recorder keeps of an operation.
struct Trace {
  int64_t submitted_ns = 0, matched_ns = 0, begun_ns = 0;
  uint64_t number = 0;  // Of its match, from 1.
  const char* medium = nullptr;
  int waiters = 0;
  bool is_kernel = false, is_noted = false;
};

// The submitter fills in `request` and keeps its buffers alive until the operation is done.
class Operation {
 public:
  virtual ~Operation() = default;

  // Returns contiguous memory for output `index`, on any thread. Null fails the whole job, unless
  // the layout has no bytes.
  virtual char* allocate(size_t index, const Layout& layout) = 0;

  bool done() const { return done_.load(); }
  // Ends an operation that no engine has taken.
  void refuse(Status reason);

  Request request;
  // Runs exactly once after the operation is done, on any thread and with no lock held. After an
  // error at submission it runs before Engine::submit returns.
  std::function<void()> on_done;

  // Valid once done.
  Status status;
  std::vector<int64_t> received_splits;
  int value = 0;  // Join: the last rank to join. Adding a set or opening a group: its id.
  std::vector<std::pair<RankSet, std::vector<char>>> shared;  // Equal inputs may be one entry.

  Trace trace;

 private:
  friend class Engine;
  std::atomic<bool> done_{false};
  bool has_waiter_ = false;
};

}  // namespace roundel

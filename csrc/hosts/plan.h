// An operation between hosts. Its bytes are cut into parts of a few MiB, and the lanes take turns
// at them. Each part is collected by its lane's member on each host, crosses the network, and is
// delivered on each host. A round is one part for each lane.
#pragma once

#include <functional>

#include "hosts/crew.h"
#include "hosts/mailbox.h"
#include "shm/algorithms.h"

namespace roundel {

// What every plan is made from.
struct Journey {
  const Request& request;
  const Match& match;
  const Crew& crew;
  BlockPool& pool;
  size_t slot_bytes;
};

struct Round {
  size_t first_part, lanes;        // The last round may have fewer lanes than there are.
  std::shared_ptr<Parcel> parcel;  // If this rank carries a part.
  Buffer data, received;           // The parcel's blocks.
};

class Plan {
 public:
  virtual ~Plan() = default;

  // The steps on this host before the network, if any. It also makes the round's parcel.
  virtual std::unique_ptr<Algorithm> collect(Round& round) = 0;
  // For a parcel that has crossed. True if it has made another, which is to cross too.
  virtual bool combine(Round&) { return false; }
  virtual std::unique_ptr<Algorithm> deliver(Round& round) = 0;

  size_t part_count() const { return part_count_; }

 protected:
  explicit Plan(const Journey& journey) : journey_(journey), crew_(journey.crew) {}

  // `bytes` is what a lane would hold of the whole operation, on the host that has most.
  void cut(size_t bytes);
  // Every stream is cut into as many windows as there are parts.
  size_t width(size_t stream_bytes) const;
  size_t bytes_in(size_t stream_bytes, size_t part) const;
  void place(Stream& to, const Stream& from, size_t part, size_t at = 0) const;
  // The windows of one stream that the round's lanes carry.
  std::vector<Stream> windows(const Stream& stream, const Round& round) const;

  bool carries(const Round& round) const { return crew_.me < round.lanes; }
  size_t my_part(const Round& round) const { return round.first_part + crew_.me; }
  Routing routing(bool one_stream_each, size_t longest) const;
  // The views in the round get the dtype.
  Parcel& make_parcel(Round& round, Kind kind, size_t bytes, DType dtype = DType::kUInt8) const;
  void expect(Round& round, std::vector<size_t> counts) const;

  const Journey journey_;
  const Crew& crew_;

 private:
  size_t part_count_ = 0;
};

// Gives an operation's plans one by one, each when the last is done, and then null.
using Plans = std::function<std::unique_ptr<Plan>()>;

Plans plan_reductions(const Journey& journey);
Plans plan_adasum_levels(const Journey& journey);
std::unique_ptr<Plan> plan_broadcast(const Journey& journey);
std::unique_ptr<Plan> plan_gather(const Journey& journey);
std::unique_ptr<Plan> plan_alltoall(const Journey& journey);

// A stream from any member to any other, all of one dtype. The lists are by member.
struct Messages {
  std::function<size_t(size_t sender, size_t receiver)> bytes;
  std::vector<size_t> sent_totals, received_totals;
  std::vector<Stream> sent, received;  // This rank's.
};
std::unique_ptr<Plan> plan_messages(const Journey& journey, Messages messages);

// The length of the Stream of tensors with these layouts.
size_t stream_bytes(const std::vector<Layout>& tensors);
Stream stream_of(const Buffer& block, size_t from, size_t bytes);

}  // namespace roundel

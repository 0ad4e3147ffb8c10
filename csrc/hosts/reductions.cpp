// Allreduce and reducescatter between hosts, one dtype at a time.
#include <cmath>
#include <cstring>
#include <set>

#include "hosts/plan.h"
#include "shm/splits.h"

namespace roundel {
namespace {

bool adds(ReduceOp op) { return op == ReduceOp::kSum || op == ReduceOp::kAverage; }

// The dtype in which a transport adds these values just as the kernels do. They differ on all else:
// on NaN, on 16-bit floats, on overflow.
std::optional<DType> summed_as(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kComplex64) return DType::kFloat32;
  if (dtype == DType::kFloat64 || dtype == DType::kComplex128) return DType::kFloat64;
  if (dtype == DType::kInt32 || dtype == DType::kUInt32) return DType::kInt32;
  if (dtype == DType::kInt64 || dtype == DType::kUInt64) return DType::kInt64;
  return std::nullopt;
}

std::vector<Buffer> of_dtype(const std::vector<Buffer>& buffers, DType dtype) {
  std::vector<Buffer> chosen;
  std::copy_if(buffers.begin(), buffers.end(), std::back_inserter(chosen),
               [=](const Buffer& buffer) { return buffer.dtype == dtype; });
  return chosen;
}

class ReductionPlan : public Plan {
 protected:
  ReductionPlan(const Journey& journey, DType dtype)
      : Plan(journey),
        dtype_(dtype),
        inputs_(of_dtype(journey.request.inputs, dtype)),
        outputs_(of_dtype(journey.request.outputs, dtype)),
        on_host_{journey.request.op, 1, {}},
        between_hosts_{journey.request.op, final_factor(journey.request, journey.match), {}} {
    const std::vector<const Announcement*> parts = journey.match.by_member();
    for (size_t host = 0; host < crew_.by_host.size(); ++host) {
      const std::vector<size_t>& theirs = crew_.by_host[host];
      if (std::any_of(theirs.begin(), theirs.end(), [&](size_t each) { return parts[each]; })) {
        between_hosts_.senders.push_back(host);
      }
    }
    for (size_t i = 0; i < crew_.here().size(); ++i) {
      if (parts[crew_.here()[i]]) on_host_.senders.push_back(i);
    }
    // A host's sum of 16-bit floats may overflow where the result won't. Dividing by the whole
    // count here would lose small values instead.
    if (is_real_float(dtype) && size_of(dtype) == 2 && adds(on_host_.op) &&
        std::abs(between_hosts_.factor) < 1) {
      on_host_.factor = 1.0 / crew_.most_per_host;
      between_hosts_.factor *= crew_.most_per_host;
    }
  }

  std::unique_ptr<Algorithm> reduce_on_host(Round& round, std::vector<Stream> sent,
                                            size_t longest) const {
    Routing to_lanes = routing(true, longest);
    to_lanes.sent = std::move(sent);
    to_lanes.factor = journey_.request.prescale;
    Stream sums = carries(round) ? stream_of(round.data, 0, round.data.bytes()) : Stream();
    return plan_reduce(std::move(to_lanes), on_host_, std::move(sums));
  }

  // Makes the round's parcel give each host its block from every host.
  void scatter(Round& round, std::vector<size_t> counts) const {
    expect(round, std::vector(counts.size(), counts[crew_.host]));
    round.parcel->counts = std::move(counts);
  }

  void reduce_scattered(const Round& round, char* out) const {
    const size_t bytes = round.parcel->received_counts[0];
    std::vector<const char*> blocks;
    for (size_t host : between_hosts_.senders) blocks.push_back(round.received.data + host * bytes);
    best_kernels().reduce(dtype_, between_hosts_.op, blocks.data(), blocks.size(), out,
                          bytes / size_of(dtype_), between_hosts_.factor);
  }

  const DType dtype_;
  const std::vector<Buffer> inputs_, outputs_;
  Reduction on_host_, between_hosts_;
};

// The transport's own sum, or else an alltoall, the kernels and an allgather, which move as much.
class AllreducePlan : public ReductionPlan {
 public:
  AllreducePlan(const Journey& journey, DType dtype)
      : ReductionPlan(journey, dtype),
        summed_as_(adds(journey.request.op) ? summed_as(dtype) : std::nullopt),
        input_(inputs_),
        output_(outputs_) {
    for (const Layout& tensor : journey.match.parts[0].tensors) {
      if (tensor.dtype == dtype) bytes_ += tensor.bytes();
    }
    cut(bytes_);
  }

  std::unique_ptr<Algorithm> collect(Round& round) override {
    if (carries(round)) {
      const size_t bytes = bytes_in(bytes_, my_part(round));
      Parcel& parcel =
          make_parcel(round, summed_as_ ? Kind::kAllreduce : Kind::kAlltoall, bytes, dtype_);
      parcel.dtype = summed_as_.value_or(DType::kUInt8);
      if (!summed_as_) scatter(round, equal_blocks(bytes / size_of(dtype_)));
      if (on_host_.senders.empty()) std::memset(round.data.data, 0, bytes);
    }
    if (on_host_.senders.empty()) return nullptr;
    return reduce_on_host(round, windows(input_, round), width(bytes_));
  }

  bool combine(Round& round) override {
    if (summed_as_) return false;
    const Parcel& scattered = *round.parcel;
    const RowRange mine = share_of(round.data.rows(), crew_.host, crew_.by_host.size());
    reduce_scattered(round, round.data.data + mine.first * size_of(dtype_));
    auto gathered = std::make_shared<Parcel>();
    gathered->kind = Kind::kAllgather;
    gathered->ranks = scattered.ranks;
    gathered->data = scattered.data;
    gathered->counts = scattered.counts;
    round.parcel = gathered;
    return true;
  }

  std::unique_ptr<Algorithm> deliver(Round& round) override {
    if (on_host_.senders.empty()) return nullptr;
    Routing from_lanes = routing(false, width(bytes_));
    if (carries(round)) from_lanes.sent = {stream_of(round.data, 0, round.data.bytes())};
    if (summed_as_) from_lanes.factor = between_hosts_.factor;
    return plan_copy(std::move(from_lanes), windows(output_, round));
  }

 private:
  std::vector<size_t> equal_blocks(size_t elements) const {
    std::vector<size_t> counts(crew_.by_host.size());
    for (size_t host = 0; host < counts.size(); ++host) {
      counts[host] = share_of(elements, host, counts.size()).count * size_of(dtype_);
    }
    return counts;
  }

  const std::optional<DType> summed_as_;
  const Stream input_, output_;
  size_t bytes_ = 0;
};

// A part has a window of every member's share, host by host.
class ReducescatterPlan : public ReductionPlan {
 public:
  ReducescatterPlan(const Journey& journey, DType dtype)
      : ReductionPlan(journey, dtype), shares_(split_shares(inputs_, crew_.size())) {
    cut(Stream(inputs_).bytes());
  }

  std::unique_ptr<Algorithm> collect(Round& round) override {
    std::vector<Stream> sent(round.lanes);
    size_t longest = 0;
    for (size_t lane = 0; lane < round.lanes; ++lane) {
      std::vector<size_t> counts;
      for (const std::vector<size_t>& theirs : crew_.by_host) {
        const size_t start = sent[lane].bytes();
        for (size_t member : theirs) {
          place(sent[lane], shares_[member], round.first_part + lane, sent[lane].bytes());
        }
        counts.push_back(sent[lane].bytes() - start);
      }
      longest = std::max(longest, sent[lane].bytes());
      if (lane != crew_.me) continue;
      make_parcel(round, Kind::kAlltoall, sent[lane].bytes(), dtype_);
      scatter(round, std::move(counts));
    }
    return reduce_on_host(round, std::move(sent), longest);
  }

  bool combine(Round& round) override {
    reduce_scattered(round, round.data.data);
    return false;
  }

  std::unique_ptr<Algorithm> deliver(Round& round) override {
    // The first member's share is the largest.
    Routing from_lanes = routing(true, width(shares_[0].bytes()));
    size_t at = 0;
    for (size_t i = 0; carries(round) && i < crew_.here().size(); ++i) {
      const size_t bytes = bytes_in(shares_[crew_.here()[i]].bytes(), my_part(round));
      from_lanes.sent.push_back(stream_of(round.data, at, bytes));
      at += bytes;
    }
    return plan_copy(std::move(from_lanes), windows(Stream(outputs_), round));
  }

 private:
  const std::vector<Stream> shares_;
};

}  // namespace

Plans plan_reductions(const Journey& journey) {
  std::set<DType> dtypes;
  for (const Layout& tensor : journey.match.parts[0].tensors) dtypes.insert(tensor.dtype);
  return [=]() mutable -> std::unique_ptr<Plan> {
    if (dtypes.empty()) return nullptr;
    const DType dtype = dtypes.extract(dtypes.begin()).value();
    if (journey.request.kind == Kind::kAllreduce) {
      return std::make_unique<AllreducePlan>(journey, dtype);
    }
    return std::make_unique<ReducescatterPlan>(journey, dtype);
  };
}

}  // namespace roundel

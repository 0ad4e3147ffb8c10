#include "hosts/plan.h"

#include <numeric>

namespace roundel {
namespace {

// Large enough for a network's full speed, and small enough to overlap with the work on the host.
constexpr size_t kPartBytes = 4 << 20;
static_assert(kPartBytes < BlockPool::kBlockBytes);
// Below this, another lane costs more than it carries.
constexpr size_t kSmallestPartBytes = 256 << 10;

size_t divide_up(size_t number, size_t unit) { return (number + unit - 1) / unit; }

Buffer view_of(const Block& block, DType dtype) {
  return {{dtype, {static_cast<int64_t>(block.bytes / size_of(dtype))}}, block.memory.get(), {}};
}

}  // namespace

void Plan::cut(size_t bytes) {
  const size_t lanes = std::clamp<size_t>(bytes / kSmallestPartBytes, 1, crew_.lanes);
  part_count_ = divide_up(bytes, lanes * kPartBytes) * lanes;
}

size_t Plan::width(size_t stream_bytes) const {
  return divide_up(stream_bytes, part_count_ * Stream::kWindowUnit) * Stream::kWindowUnit;
}

size_t Plan::bytes_in(size_t stream_bytes, size_t part) const {
  const size_t each = width(stream_bytes);
  return std::min(each, stream_bytes - std::min(stream_bytes, part * each));
}

void Plan::place(Stream& to, const Stream& from, size_t part, size_t at) const {
  to.place(from, part, width(from.bytes()), at);
}

std::vector<Stream> Plan::windows(const Stream& stream, const Round& round) const {
  std::vector<Stream> windows(round.lanes);
  for (size_t lane = 0; lane < round.lanes; ++lane) {
    place(windows[lane], stream, round.first_part + lane);
  }
  return windows;
}

Routing Plan::routing(bool one_stream_each, size_t longest) const {
  return {crew_.me, crew_.here().size(), journey_.slot_bytes, one_stream_each, {}, longest};
}

Parcel& Plan::make_parcel(Round& round, Kind kind, size_t bytes, DType dtype) const {
  round.parcel = std::make_shared<Parcel>();
  round.parcel->kind = kind;
  round.parcel->ranks = crew_.lane_ranks;
  round.parcel->data = journey_.pool.take(bytes);
  round.data = view_of(round.parcel->data, dtype);
  return *round.parcel;
}

void Plan::expect(Round& round, std::vector<size_t> counts) const {
  Parcel& parcel = *round.parcel;
  parcel.received = journey_.pool.take(std::accumulate(counts.begin(), counts.end(), size_t{0}));
  parcel.received_counts = std::move(counts);
  round.received = view_of(parcel.received, round.data.dtype);
}

size_t stream_bytes(const std::vector<Layout>& tensors) {
  std::vector<Buffer> outlines;
  for (const Layout& tensor : tensors) outlines.push_back({tensor, nullptr, {}});
  return Stream(outlines).bytes();
}

Stream stream_of(const Buffer& block, size_t from, size_t bytes) {
  Stream stream;
  stream.append(block, from, bytes);
  return stream;
}

}  // namespace roundel

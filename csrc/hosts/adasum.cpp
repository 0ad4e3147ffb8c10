// Adasum between hosts, over the same tree as on one. At each level a rank fetches its partner's
// whole value, so it holds two copies of its tensors.
#include "shm/adasum.h"

#include "hosts/plan.h"

namespace roundel {
namespace {

class Levels {
 public:
  explicit Levels(const Journey& journey)
      : journey_(journey),
        me_(static_cast<int>(journey.crew.here()[journey.crew.me])),
        bytes_(stream_bytes(journey.match.parts[0].tensors)),
        outputs_(journey.request.outputs),
        my_memory_(outputs_.bytes()),
        their_memory_(outputs_.bytes()),
        mine_{{DType::kUInt8, {static_cast<int64_t>(outputs_.bytes())}}, my_memory_.data(), {}},
        theirs_{mine_, their_memory_.data(), {}} {
    const std::vector<const Announcement*> parts = journey.match.by_member();
    for (size_t member = 0; member < parts.size(); ++member) {
      if (parts[member]) present_.push_back(static_cast<int>(member));
    }
    Stream(journey.request.inputs).stage(0, bytes_, mine_.data, journey.request.prescale);
  }

  std::unique_ptr<Plan> next() {
    const size_t size = journey_.crew.size();
    if (span_ > 0) blend(2 * span_ >= size ? journey_.request.postscale : 1);
    span_ = std::max<size_t>(2 * span_, 1);
    if (span_ >= size) {
      outputs_.unstage(0, bytes_, mine_.data);
      return nullptr;
    }
    Messages messages{{},
                      std::vector<size_t>(size),
                      std::vector<size_t>(size),
                      std::vector<Stream>(size),
                      std::vector<Stream>(size)};
    std::vector<size_t> sources(size, size);
    for (int member : present_) {
      const int source = adasum_partner(present_, member, span_);
      if (source == member) continue;
      sources[member] = source;
      messages.sent_totals[source] += bytes_;
      messages.received_totals[member] = bytes_;
      if (source == me_) messages.sent[member].append(mine_, 0, bytes_);
      if (member == me_) messages.received[source].append(theirs_, 0, bytes_);
    }
    messages.bytes = [sources, bytes = bytes_](size_t sender, size_t receiver) {
      return sources[receiver] == sender ? bytes : 0;
    };
    return plan_messages(journey_, std::move(messages));
  }

 private:
  void blend(double factor) {
    const int partner = adasum_partner(present_, me_, span_);
    const char* a = partner < me_ ? theirs_.data : mine_.data;
    const char* b = partner > me_ ? theirs_.data : mine_.data;
    outputs_.visit_window(0, bytes_, [&](const Stream::Piece& piece) {
      const DType dtype = piece.buffer->dtype;
      DotProducts dots;
      best_kernels().add_dot_products(dtype, a + piece.at, b + piece.at, piece.count(), &dots);
      adasum_blend(dtype, a + piece.at, b + piece.at, dots, factor, mine_.data + piece.at,
                   piece.count());
    });
  }

  const Journey journey_;
  const int me_;
  const size_t bytes_;
  const Stream outputs_;  // Empty on a rank that has joined.
  std::vector<char> my_memory_, their_memory_;
  const Buffer mine_, theirs_;
  std::vector<int> present_;
  size_t span_ = 0;  // Of the level that is under way.
};

}  // namespace

Plans plan_adasum_levels(const Journey& journey) {
  return [levels = std::make_shared<Levels>(journey)] { return levels->next(); };
}

}  // namespace roundel

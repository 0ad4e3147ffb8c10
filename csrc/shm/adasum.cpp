#include "shm/adasum.h"

#include <cfloat>
#include <cmath>

namespace roundel {
namespace {

double coefficient(double dot, double squared_norm) {
  return squared_norm < std::sqrt(DBL_MIN) ? 1 : 1 - dot / (2 * squared_norm);
}

// For each level, the index of a part.
std::vector<size_t> find_partners(const Exchange& exchange) {
  const std::vector<int>& members = *exchange.match.members;
  std::vector<int> present;
  for (const Announcement& part : exchange.match.parts) {
    present.push_back(static_cast<int>(position_of(members, part.rank())));
  }
  std::vector<size_t> partners;
  for (size_t span = 1; span < members.size() || partners.empty(); span *= 2) {
    partners.push_back(position_of(present, adasum_partner(present, present[exchange.me], span)));
  }
  return partners;
}

class Adasum : public Algorithm {
 public:
  explicit Adasum(const Exchange& exchange)
      : request_(exchange.request),
        me_(exchange.me),
        width_(exchange.slot_bytes),
        partners_(find_partners(exchange)),
        inputs_(request_.inputs),
        outputs_(request_.outputs),
        windows_(inputs_.window_count(width_)) {
    step_count = 2 * partners_.size() * windows_ + 1;
  }

  void run_step(size_t step, const Inboxes& inboxes, char* outbox) override {
    if (step > 0) receive(step - 1, inboxes);
    if (step + 1 == step_count) return;
    if (step < 2 * windows_) {
      inputs_.stage(step % windows_, width_, outbox, request_.prescale);
    } else {
      outputs_.stage(step % windows_, width_, outbox);
    }
  }

 private:
  void receive(size_t round, const Inboxes& inboxes) {
    const size_t window = round % windows_, pass = round / windows_, level = pass / 2;
    const char* a = inboxes[std::min(me_, partners_[level])];
    const char* b = inboxes[std::max(me_, partners_[level])];
    auto dots_of = [&](const Stream::Piece& piece) -> DotProducts& {
      return dots_[piece.buffer - request_.outputs.data()];
    };
    if (pass % 2 == 0) {
      if (window == 0) dots_.assign(request_.outputs.size(), {});
      outputs_.visit_window(window, width_, [&](const Stream::Piece& piece) {
        best_kernels().add_dot_products(piece.buffer->dtype, a + piece.at, b + piece.at,
                                        piece.count(), &dots_of(piece));
      });
      return;
    }
    const double factor = level + 1 == partners_.size() ? request_.postscale : 1;
    outputs_.produce(window, width_, [&](const Stream::Piece& piece, char* out) {
      adasum_blend(piece.buffer->dtype, a + piece.at, b + piece.at, dots_of(piece), factor, out,
                   piece.count());
    });
  }

  const Request& request_;
  const size_t me_, width_;
  const std::vector<size_t> partners_;
  Stream inputs_, outputs_;
  const size_t windows_;
  std::vector<DotProducts> dots_;  // By tensor.
};

}  // namespace

int adasum_partner(const std::vector<int>& present, int member, size_t span) {
  const int other_half = static_cast<int>(((member / span) ^ 1) * span);
  const size_t first = position_of(present, other_half);
  const size_t end = position_of(present, other_half + static_cast<int>(span));
  // Spread out, so that no member has to serve many.
  return first == end ? member : present[first + member % (end - first)];
}

void adasum_blend(DType dtype, const char* a, const char* b, const DotProducts& dots, double factor,
                  char* out, size_t count) {
  const double a_factor = a == b ? 0.5 : coefficient(dots.ab, dots.aa);
  const double b_factor = a == b ? 0.5 : coefficient(dots.ab, dots.bb);
  best_kernels().blend(dtype, a, a_factor * factor, b, b_factor * factor, out, count);
}

std::unique_ptr<Algorithm> plan_adasum(const Exchange& exchange) {
  return std::make_unique<Adasum>(exchange);
}

}  // namespace roundel

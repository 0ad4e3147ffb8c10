// Adasum over a binary tree. At each level a rank and its partner stream their values past each
// other twice: once for the dot products, and once to blend. Both arrive at the same bits.
#include <cfloat>
#include <cmath>

#include "shm/algorithms.h"
#include "shm/stream.h"

namespace roundel {
namespace {

double coefficient(double dot, double squared_norm) {
  return squared_norm < std::sqrt(DBL_MIN) ? 1 : 1 - dot / (2 * squared_norm);
}

// For each level, the part that holds the value of the other half of this rank's subtree. When
// that half has joined, it is this rank's own part, which leaves the value as it is.
std::vector<size_t> find_partners(const Exchange& exchange) {
  const std::vector<int>& members = *exchange.match.members;
  auto position = [&](size_t part) -> size_t {
    return std::lower_bound(members.begin(), members.end(), exchange.match.parts[part].rank) -
           members.begin();
  };
  std::vector<size_t> partners;
  for (size_t span = 1; span < members.size() || partners.empty(); span *= 2) {
    size_t& partner = partners.emplace_back(exchange.me);
    for (size_t part = 0; part < exchange.size(); ++part) {
      if (position(part) / span == ((position(exchange.me) / span) ^ 1)) partner = part;
    }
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
      const DotProducts& dots = dots_of(piece);
      const double a_factor = a == b ? 0.5 : coefficient(dots.ab, dots.aa);
      const double b_factor = a == b ? 0.5 : coefficient(dots.ab, dots.bb);
      best_kernels().blend(piece.buffer->dtype, a + piece.at, a_factor * factor, b + piece.at,
                           b_factor * factor, out, piece.count());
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

std::unique_ptr<Algorithm> plan_adasum(const Exchange& exchange) {
  return std::make_unique<Adasum>(exchange);
}

}  // namespace roundel

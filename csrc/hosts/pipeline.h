// Runs plans, with three rounds under way: one is collected, one crosses, and one is delivered.
#pragma once

#include "hosts/plan.h"
#include "shm/transport.h"

namespace roundel {

class Pipeline : public Transfer {
 public:
  Pipeline(const Crew& crew, Plans plans, SharedMemoryTransport& on_host, Mailbox& mailbox)
      : crew_(crew), plans_(std::move(plans)), on_host_(on_host), mailbox_(mailbox) {}

  Progress poll() override;
  const char* medium() const override { return "NETWORK"; }

 private:
  // Every rank takes these in turn, whatever is ready, so all post their mail in one order.
  enum class Stage { kCollect, kPost, kDeliver, kCombine };

  bool take_stage();
  // The round that was collected so many turns ago, if there is one.
  Round* round(size_t turns_ago);
  void run_on_host(std::unique_ptr<Algorithm> algorithm);

  const Crew& crew_;
  const Plans plans_;
  SharedMemoryTransport& on_host_;
  Mailbox& mailbox_;

  std::unique_ptr<Plan> plan_;
  size_t round_count_ = 0, turn_ = 0;
  Stage stage_ = Stage::kCollect;
  Round rounds_[3];
  std::unique_ptr<Transfer> steps_;  // On this host.
};

}  // namespace roundel

#include "hosts/mailbox.h"

namespace roundel {
namespace {

// What is under way in a pipeline, with some to spare.
constexpr size_t kMostSpareBlocks = 8;

}  // namespace

void Mailbox::post(std::shared_ptr<Mail> mail) {
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(mail));
  }
  changed_.notify_one();
}

std::shared_ptr<Mail> Mailbox::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !queue_.empty(); });
  if (closed_) return nullptr;
  std::shared_ptr<Mail> mail = std::move(queue_.front());
  queue_.pop_front();
  return mail;
}

void Mailbox::close() {
  std::lock_guard lock(mutex_);
  closed_ = true;
  queue_.clear();
  changed_.notify_all();
}

Block BlockPool::take(size_t bytes) {
  if (bytes > kBlockBytes) return {std::shared_ptr<char[]>(new char[bytes]), bytes};
  std::unique_ptr<char[]> memory;
  if (std::lock_guard lock(spares_->mutex); !spares_->blocks.empty()) {
    memory = std::move(spares_->blocks.back());
    spares_->blocks.pop_back();
  }
  if (!memory) memory.reset(new char[kBlockBytes]);
  auto give_back = [spares = spares_](char* block) {
    std::unique_ptr<char[]> spare(block);
    std::lock_guard lock(spares->mutex);
    if (spares->blocks.size() < kMostSpareBlocks) spares->blocks.push_back(std::move(spare));
  };
  return {std::shared_ptr<char[]>(memory.release(), give_back), bytes};
}

}  // namespace roundel

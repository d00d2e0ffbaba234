#include "net/completions.h"

#include <algorithm>

namespace myext::net {

void Completions::add(Wire::Transfer transfer, std::function<void(bool)> done) {
  const std::scoped_lock lock(mutex_);
  items_.push_back({std::move(transfer), std::move(done)});
  staff();
}

std::list<Completions::Item>::iterator Completions::next_item() {
  return std::ranges::find_if(items_,
                              [&](const Item& item) { return !busy_peers_.contains(item.transfer.peer); });
}

void Completions::staff() {
  if (stopping_ || next_item() == items_.end()) return;
  if (busy_peers_.size() < threads_.size()) {
    work_added_.notify_one();
  } else if (threads_.size() < kMaxThreads) {
    threads_.emplace_back().start("myext-sent", {}, [this] { serve(); });
  }
}

void Completions::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_added_.wait(lock, [this] { return stopping_ || next_item() != items_.end(); });
    const auto next = next_item();
    if (next == items_.end()) return;
    Item item = std::move(*next);
    items_.erase(next);
    busy_peers_.insert(item.transfer.peer);
    staff();
    lock.unlock();
    const bool succeeded = wire_.wait(item.transfer);
    item.transfer.work.reset();
    std::exchange(item.done, nullptr)(succeeded);
    lock.lock();
    busy_peers_.erase(item.transfer.peer);
    if (items_.empty() && busy_peers_.empty()) emptied_.notify_all();
  }
}

void Completions::flush(Duration limit) {
  std::unique_lock lock(mutex_);
  emptied_.wait_for(lock, limit, [this] { return items_.empty() && busy_peers_.empty(); });
}

void Completions::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_added_.notify_all();
  for (os::Service& thread : threads_) thread.join();
  serve();
}

}  // namespace myext::net

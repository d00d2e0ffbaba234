#include "transport/network/gloo/completions.h"

#include <utility>

namespace myext {

void Completions::add(Wire::Transfer transfer, std::function<void(bool)> done) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = items_.try_emplace(transfer.peer);
  entry->second.push_back({std::move(transfer), std::move(done)});
  if (is_new) unserved_.push_back(entry->first);
  staff();
}

void Completions::staff() {
  if (stopping_ || unserved_.empty()) return;
  if (items_.size() - unserved_.size() < threads_.size()) {
    work_added_.notify_one();
  } else if (threads_.size() < kMaxThreads) {
    threads_.emplace_back().start("myext-sent", {}, [this] { serve(); });
  }
}

void Completions::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_added_.wait(lock, [this] { return stopping_ || !unserved_.empty(); });
    if (unserved_.empty()) return;
    const int peer = unserved_.front();
    unserved_.pop_front();
    std::deque<Item>& of_peer = items_[peer];
    Item item = std::move(of_peer.front());
    of_peer.pop_front();
    staff();
    lock.unlock();
    const bool succeeded = wire_.wait(item.transfer);
    item.transfer.work.reset();
    std::exchange(item.done, nullptr)(succeeded);
    lock.lock();
    if (of_peer.empty()) {
      items_.erase(peer);
    } else {
      unserved_.push_back(peer);
    }
    if (items_.empty()) emptied_.notify_all();
  }
}

void Completions::flush(Duration limit) {
  std::unique_lock lock(mutex_);
  emptied_.wait_for(lock, limit, [this] { return items_.empty(); });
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

}  // namespace myext

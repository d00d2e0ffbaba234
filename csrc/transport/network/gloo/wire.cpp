#include "transport/network/gloo/wire.h"

#include <ATen/ops/from_blob.h>

#include <set>
#include <utility>

#include "common/signature.h"

namespace myext {
namespace {

constexpr std::chrono::years kNever{10};

}  // namespace

template <class Post>
Wire::Transfer Wire::post(int peer, Bytes data, const Post& post) {
  std::unique_lock lock(mutex_);
  const c10::intrusive_ptr<c10d::Backend> gloo = gloo_;
  lock.unlock();
  if (!gloo) return {peer, nullptr};
  std::vector<at::Tensor> tensors{at::from_blob(data.data(), {static_cast<int64_t>(data.size())}, at::kByte)};
  try {
    return {peer, post(*gloo, tensors)};
  } catch (const std::runtime_error&) {  // Gloo's IoException.
    return {peer, nullptr};
  }
}

Wire::Transfer Wire::send(int peer, int tag, Bytes data) {
  return post(peer, data, [&](c10d::Backend& gloo, auto& tensors) { return gloo.send(tensors, peer, tag); });
}

Wire::Transfer Wire::receive(int peer, int tag, Bytes data) {
  return post(peer, data, [&](c10d::Backend& gloo, auto& tensors) {
    return peer == kNoRank ? gloo.recvAnysource(tensors, tag) : gloo.recv(tensors, peer, tag);
  });
}

bool Wire::wait(const Transfer& transfer) {
  std::unique_lock lock(mutex_);
  if (!transfer.work || !gloo_) return false;
  waits_.emplace(transfer.work.get(), Wait{transfer.peer});
  lock.unlock();
  bool completed = false;
  try {
    completed = transfer.work->wait(kNever);
  } catch (const std::exception&) {
    completed = false;
  }
  lock.lock();
  waits_.erase(transfer.work.get());
  return completed;
}

// A wait that has been aborted beforehand returns at once, unless it has an error to throw.
bool Wire::reaches(int peer) {
  const std::scoped_lock lock(sentinels_mutex_);
  if (is_cut()) return false;
  if (!sentinels_.contains(peer)) sentinels_.emplace(peer, receive(peer, kFirstTag - 1, {}));
  c10::intrusive_ptr<c10d::Work>& sentinel = sentinels_.at(peer).work;
  if (!sentinel) return false;
  try {
    sentinel->abort();
    sentinel->wait(kNever);
  } catch (const std::exception&) {
    sentinel.reset();
  }
  return static_cast<bool>(sentinel);
}

void Wire::end_waits_for_lost_peers() {
  std::set<int> peers;
  std::unique_lock lock(mutex_);
  for (auto& [work, wait] : waits_) {
    if (wait.peer != kNoRank && ++wait.patrols > 1) peers.insert(wait.peer);
  }
  lock.unlock();
  std::erase_if(peers, [this](int peer) { return reaches(peer); });
  lock.lock();
  for (auto& [work, wait] : waits_) {
    // An abort also fails a transfer that has just succeeded, so its thread gets until the next patrol to
    // wake.
    if (peers.contains(wait.peer) && std::exchange(wait.peer_lost, true)) work->abort();
  }
}

void Wire::cut() {
  c10::intrusive_ptr<c10d::Backend> gloo;  // Destroyed after the lock is released.
  const std::scoped_lock lock(sentinels_mutex_, mutex_);
  sentinels_.clear();
  gloo.swap(gloo_);
  for (const auto& [work, wait] : waits_) work->abort();
}

bool Wire::is_cut() const {
  const std::scoped_lock lock(mutex_);
  return !gloo_;
}

}  // namespace myext

#include "transport/network/wire.h"

#include <ATen/ops/from_blob.h>

#include "common/signature.h"

namespace myext {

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
  constexpr std::chrono::years kNever{10};
  std::unique_lock lock(mutex_);
  if (!transfer.work || !gloo_) return false;
  awaited_.insert(transfer.work.get());
  lock.unlock();
  bool completed = false;
  try {
    completed = transfer.work->wait(kNever);
  } catch (const std::exception&) {
    completed = false;
  }
  lock.lock();
  awaited_.erase(transfer.work.get());
  return completed;
}

void Wire::cut() {
  c10::intrusive_ptr<c10d::Backend> gloo;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  gloo.swap(gloo_);
  for (c10d::Work* work : awaited_) work->abort();
}

bool Wire::is_cut() const {
  const std::scoped_lock lock(mutex_);
  return !gloo_;
}

}  // namespace myext

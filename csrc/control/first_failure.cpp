#include "control/first_failure.h"

#include <algorithm>
#include <utility>

namespace myext {

void FirstFailure::set_observer(std::function<std::string()> observer) {
  const std::scoped_lock lock(mutex_);
  observer_ = std::move(observer);
}

Failure FirstFailure::get() {
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    const FailureRecord& shared = layout_.host().failure;
    const auto lost = std::span(shared.lost).first(std::min<size_t>(shared.lost_count, kMaxLostRanks));
    failure_.emplace(shared.cause,
                     std::string(shared.text.data(), std::min<size_t>(shared.length, shared.text.size())),
                     std::vector(lost.begin(), lost.end()));
    known_ = true;
  }
  if (observer_) failure_->postscript = std::exchange(observer_, nullptr)();
  return *failure_;
}

Failure FirstFailure::record(const Failure& failure) {
  if (publish(failure) && announce_) announce_(failure);
  return get();
}

// Returns whether this is the host's first failure.
bool FirstFailure::publish(const Failure& failure) {
  if (happened()) return false;
  FailureRecord& shared = layout_.host().failure;
  auto empty = FailureRecord::kEmpty;
  const bool first = shared.state.compare_exchange_strong(empty, FailureRecord::kClaimed);
  if (first) {
    shared.cause = failure.cause();
    shared.lost_count = failure.lost().size();
    std::ranges::copy(failure.lost(), shared.lost.begin());
    shared.length = std::string_view(failure.what()).copy(shared.text.data(), shared.text.size());
    shared.state = FailureRecord::kWritten;
  } else {
    // The first writer may never finish, so this rank keeps its own account.
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = failure;
    known_ = true;
  }
  layout_.host().round_bell.ring();
  for (int rank = 0; rank < layout_.local_size(); ++rank) layout_.rank(rank).message_bell.ring();
  return first;
}

}  // namespace myext

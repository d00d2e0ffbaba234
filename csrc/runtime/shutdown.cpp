// The part of Communicator that ends it.

#include <list>
#include <thread>

#include "os/process.h"
#include "runtime/communicator.h"

namespace myext {
namespace {

// How long the end of a group waits for peers that show no progress.
constexpr Duration kGrace = 2s;

struct Registry {
  struct Entry {
    os::ForkDetector process;
    std::weak_ptr<Communicator> communicator;
  };
  std::mutex mutex;
  std::list<Entry> entries;
};

// Never destroyed, since communicators may outlive statics.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

std::vector<std::shared_ptr<Communicator>> all_communicators() {
  std::vector<std::shared_ptr<Communicator>> all;
  const std::scoped_lock lock(registry().mutex);
  for (const Registry::Entry& entry : registry().entries) {
    if (auto live = entry.process.forked() ? nullptr : entry.communicator.lock())
      all.push_back(std::move(live));
  }
  return all;
}

}  // namespace

void Communicator::enlist(const std::shared_ptr<Communicator>& communicator) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().entries,
                [](const Registry::Entry& entry) { return entry.communicator.expired(); });
  registry().entries.push_back({{}, communicator});
}

Backlog Communicator::backlog() {
  Backlog all;
  if (failure().happened()) return all;
  for (Transport* gpu : router_.gpu_transports()) {
    const Backlog own = gpu->backlog();
    all = {all.collectives || own.collectives, all.sends || own.sends, all.receives || own.receives,
           all.unanswered_sends || own.unanswered_sends};
  }
  return all;
}

bool Communicator::idle() {
  const Backlog pending = backlog();
  return (queue_.idle() || queue_.has_turn()) && router_.host().messages().idle() && !pending.collectives &&
         !pending.sends && !pending.receives;
}

uint64_t Communicator::progress() const { return router_.host().progress() + control_.progress.delegated(); }

// torch destroys groups one after another. So this watches the others meanwhile, and time in which neither
// they nor this one have moved counts for them too.
bool Communicator::await_idle() {
  if (idle()) return true;
  const auto all = all_communicators();
  for (uint64_t seen = progress(); !idle(); std::this_thread::sleep_for(1ms)) {
    const bool moved = std::exchange(seen, progress()) != progress();
    for (const auto& other : all) {
      if (moved) other->stall_clock_.restart();
      other->stall_clock_.observe(other->progress());
    }
    // What is enqueued on a stream may have been a blocking call, so it gets the timeout of one.
    const Backlog pending = backlog();
    const Duration limit = pending.collectives || pending.sends || comparisons_ != 0 ? timeout() : kGrace;
    if (stall_clock_.observe(progress()) >= limit) return false;
  }
  return true;
}

void Communicator::drain() {
  // The answer that they wait for is one of the recvs.
  const Clock::time_point start = Clock::now();
  while (backlog().unanswered_sends && since(start) < kGrace) std::this_thread::sleep_for(1ms);
  if (backlog().unanswered_sends) abort("ended with operations pending that its peers had not joined");
  router_.host().messages().cancel_receives(abandonment(topology(), "ended with a recv pending"));
  if (await_idle()) return;
  abort("ended with operations pending that its peers had not joined");
  stall_clock_.restart();
  await_idle();
}

void Communicator::prepare_for_exit() {
  control_.liveness.declare(Presence::kExited);
  drain();
  failure().notice();
  for (Transport* gpu : router_.gpu_transports()) gpu->prepare_for_exit();
  router_.host().prepare_for_exit();
}

void Communicator::prepare_all_for_exit() {
  for (const auto& communicator : all_communicators()) communicator->prepare_for_exit();
}

void Communicator::close() {
  // From a signal handler, in the middle of a collective that now cannot finish.
  if (queue_.is_mid_collective()) abort("called destroy during a collective");
  queue_.close();
  queue_.abandon(std::make_exception_ptr(abandonment(topology(), "called destroy with operations pending")));
  for (Transport* gpu : router_.gpu_transports()) gpu->close();
  if (failure().happened()) *final_failure_ = failure().get();
  unwatch();
  control_.liveness.leave();
  router_.host().close();
}

}  // namespace myext

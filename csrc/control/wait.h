#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "common/clock.h"
#include "os/futex.h"

namespace myext {

// Wakes threads of any process that sleep on a condition, and costs one load when nobody does.
//
// No wake-up is lost if the condition is written and read sequentially consistently: a sleeper arms the bell
// and then tests, a writer stores and then rings, so at least one of them sees the other.
class Doorbell {
 public:
  bool armed() const { return (word_.load() & kArmed) != 0; }
  void ring() {
    uint32_t seen = word_.load();
    // Adding one disarms the bell and makes every armed ticket stale. Whoever wins the exchange wakes all.
    if ((seen & kArmed) != 0 && word_.compare_exchange_strong(seen, seen + 1)) os::futex_wake_all(word_);
  }

  uint32_t arm() { return word_.fetch_or(kArmed) | kArmed; }
  void sleep(uint32_t ticket, Duration limit) { os::futex_wait(word_, ticket, limit); }

 private:
  static constexpr uint32_t kArmed = 1;
  std::atomic<uint32_t> word_{0};
};

// How long a wait stays on the core before it sleeps, counted from its start.
struct Spin {
  std::chrono::microseconds busy;
  std::chrono::microseconds yielding;

  // A thread with nothing else to do. Waking a sleeper takes tens of microseconds, far longer than a round.
  static constexpr Spin foreground() { return {20us, 500us}; }
  // Ranks outnumber cores, so the peer may need this very core; handing it over is cheaper than sleeping.
  static constexpr Spin crowded() { return {0us, 200us}; }
  // A helper thread beside the user's computation. Yielding would forfeit a whole time slice to it.
  static constexpr Spin background() { return {30us, 30us}; }
  static constexpr Spin none() { return {0us, 0us}; }

  constexpr Spin without_busy() const { return {0us, yielding - busy}; }
};

// Yields the core while that is cheap. A busy process keeps it for a whole time slice, whereas a sleeper is
// woken ahead of one. So a long yield stops the yielding for a while, and for longer each time that it
// recurs.
class Yielder {
 public:
  bool try_yield(Clock::time_point now) {
    if (now < resume_) return false;
    std::this_thread::yield();
    if (const Clock::time_point back = Clock::now(); back - now >= kTimeSlice) {
      pause_ = now - resume_ < pause_ ? std::min(2 * pause_, kLongestPause) : kShortestPause;
      resume_ = back + pause_;
    }
    return true;
  }

 private:
  static constexpr Duration kTimeSlice = 1ms;
  static constexpr Duration kShortestPause = 8ms;
  static constexpr Duration kLongestPause = 256ms;

  Clock::time_point resume_;
  Duration pause_{};
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a constant initialiser cannot throw.
inline constinit thread_local Yielder yielder;

struct WaitPolicy {
  Duration timeout{};  // For one wait, so a long transfer that keeps moving never times out.
  Spin spin = Spin::none();
  // Throws if the user wants a wait that began at the given time to end.
  void (*check_interrupt)(Clock::time_point) = nullptr;
  bool on_caller = false;  // The thread is the user's, and has nothing else to do.

  // Throws if the user wants the wait to end.
  bool expired(Clock::time_point start) const {
    if (check_interrupt != nullptr) check_interrupt(start);
    return since(start) >= timeout;
  }
};

// The one wait loop: spin, yield, then sleep. `check(start)` runs after each sleep and throws to give up.
// `bell` is a Doorbell, or acts like one. Returns how long it took, as of its last look at the clock.
template <class Bell, class Ready, class Check>
Clock::duration await(Bell&& bell, Spin spin, const Ready& ready, const Check& check, Duration tick = kTick) {
  const Clock::time_point start = Clock::now();
  for (Clock::time_point now = start; now - start < spin.yielding; now = Clock::now()) {
    if (now - start < spin.busy) {
      for (int turn = 0; turn < 16; ++turn) {
        if (ready()) return now - start;
        os::cpu_relax();
      }
    } else {
      if (ready()) return now - start;
      if (!yielder.try_yield(now)) break;
    }
  }
  while (true) {
    const uint32_t ticket = bell.arm();
    if (ready()) break;
    bell.sleep(ticket, tick);
    if (ready()) break;
    check(start);
  }
  return Clock::now() - start;
}

}  // namespace myext

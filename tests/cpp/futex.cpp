// The linker sends every `syscall` here (--wrap), so that a test can take the tick away from all waits.

#include "os/futex.h"
#include "harness.h"

namespace {

std::atomic<bool> ticks_forbidden{false};

}  // namespace

void myext::testing::forbid_lost_wake_ups() {
  ticks_forbidden = true;
  alarm(60);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
extern "C" long __real_syscall(long number, ...);

extern "C" long __wrap_syscall(long number, void* word, int operation, int value, const timespec* limit,
                               void* other, int mask) {
  const bool is_tick = number == SYS_futex && operation == FUTEX_WAIT && limit != nullptr &&
                       std::chrono::nanoseconds(limit->tv_nsec) == myext::kTick;
  return __real_syscall(number, word, operation, value, is_tick && ticks_forbidden ? nullptr : limit, other,
                        mask);
}
// NOLINTEND(bugprone-reserved-identifier)

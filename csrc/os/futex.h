#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

#include "common/clock.h"

namespace myext::os {

// Sleeps while `word` is `expected`, for at most `limit`; may return early. Works between processes.
inline void futex_wait(std::atomic<uint32_t>& word, uint32_t expected, Duration limit) {
  const timespec span{.tv_sec = limit / 1s, .tv_nsec = (limit % 1s) / 1ns};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &span, nullptr, 0);
}

inline void futex_wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Counts from 1, so that 0 can stand for "unknown".
inline int current_core() { return sched_getcpu() + 1; }

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace myext::os

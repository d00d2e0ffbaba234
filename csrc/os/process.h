#pragma once

#include <csignal>
#include <cstdint>

namespace myext::os {

// Tells whether an object has been carried into a forked child, where its threads and mappings do not exist.
class ForkDetector {
 public:
  ForkDetector();
  bool forked() const;

 private:
  uint64_t generation_;
};

bool on_main_thread();

// Blocks all signals on this thread for as long as it lives.
class SignalsBlocked {
 public:
  SignalsBlocked();
  ~SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t before_{};
};

// Calls `observer` in the handler of each SIGINT, after the handler that is installed now.
void observe_sigint(void (*observer)());

}  // namespace myext::os

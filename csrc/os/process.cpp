#include "os/process.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace myext::os {
namespace {

std::atomic<uint64_t> fork_generation{0};
std::atomic<void (*)()> sigint_observer{nullptr};
std::atomic<void (*)(int)> next_sigint_handler{nullptr};

void note_sigint(int number) {
  next_sigint_handler.load()(number);
  sigint_observer.load()();
}

}  // namespace

ForkDetector::ForkDetector() : generation_(fork_generation) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
}

bool ForkDetector::forked() const { return fork_generation.load(std::memory_order_relaxed) != generation_; }

bool on_main_thread() {
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  return is_main;
}

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

void observe_sigint(void (*observer)()) {
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  const auto wrapped = next_sigint_handler.load();
  // Only ever wrap one handler: another one may itself be passing the signal on to ours.
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN ||
      (wrapped != nullptr && handler != wrapped)) {
    return;
  }
  next_sigint_handler = handler;
  sigint_observer = observer;
  action.sa_handler = note_sigint;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace myext::os

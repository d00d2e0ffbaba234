#include "binding/interpreter.h"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "core/failure.h"
#include "os/process.h"
#include "os/service.h"

namespace myext::interpreter {
namespace {

pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

std::atomic<pid_t> finalising_thread{0};

// When the SIGINT came that the main thread has yet to see.
std::atomic<Clock::time_point> unanswered_since{Clock::time_point::max()};

// A pending call runs as soon as the main thread executes Python again. CPython adds one from its own signal
// handler too; the lock that this takes is only held while one is pending, and then we add none.
void on_sigint() {
  auto none = Clock::time_point::max();
  if (Py_IsInitialized() == 0 || !unanswered_since.compare_exchange_strong(none, Clock::now())) return;
  const auto answer = [](void*) {
    unanswered_since = Clock::time_point::max();
    return 0;
  };
  if (Py_AddPendingCall(answer, nullptr) != 0) answer(nullptr);
}

}  // namespace

void shut_out_other_threads() { finalising_thread = thread_id(); }

void admit_caller() {
  const pid_t finalising = finalising_thread.load(std::memory_order_relaxed);
  if (finalising == 0 || finalising == thread_id() || os::Service::runs_this_thread()) return;
  const WithoutGil without_gil;
  while (true) pause();
}

void run_signal_handlers(Clock::time_point wait_start) {
  // Short waits are spared the GIL.
  if (since(wait_start) < kTick / 2 || thread_id() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void watch_sigint() { os::observe_sigint(on_sigint); }

void check_unanswered_interrupt(Clock::time_point wait_start) {
  constexpr Duration kTimeToAnswer = 400ms;
  if (since(std::max(wait_start, unanswered_since.load())) >= kTimeToAnswer) throw Interrupted();
}

}  // namespace myext::interpreter

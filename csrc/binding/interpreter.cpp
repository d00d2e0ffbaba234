#include "binding/interpreter.h"

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "core/failure.h"
#include "os/process.h"

namespace myext::interpreter {
namespace {

// The last SIGINT that we asked the main thread about, and the last that it is known to have seen.
std::atomic<Clock::time_point> asked{};
std::atomic<Clock::time_point> answered{};

}  // namespace

void run_signal_handlers(Clock::time_point wait_start) {
  // Short waits are spared the GIL.
  if (since(wait_start) < kTick / 2 || syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void check_unanswered_interrupt(Clock::time_point wait_start) {
  constexpr Duration kTimeToAnswer = 400ms;
  const Clock::time_point sigint = os::last_sigint();
  if (sigint < wait_start || answered.load() >= sigint || Py_IsInitialized() == 0) return;
  if (asked.exchange(sigint) != sigint) {
    const auto answer = [](void*) {
      answered = asked.load();
      return 0;
    };
    Py_AddPendingCall(answer, nullptr);  // Runs as soon as the main thread executes Python again.
  } else if (since(sigint) >= kTimeToAnswer) {
    throw Interrupted();
  }
}

}  // namespace myext::interpreter

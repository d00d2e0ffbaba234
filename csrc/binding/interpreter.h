#pragma once

#include <Python.h>

#include "core/clock.h"

// What a blocked call owes the Python interpreter.
namespace myext::interpreter {

// Lets go of the GIL if this thread holds it: a helper thread that we wait for may need it.
class WithoutGil {
 public:
  WithoutGil() : state_(PyGILState_Check() != 0 && Py_IsInitialized() != 0 ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() {
    if (state_ != nullptr) PyEval_RestoreThread(state_);
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

// A daemon thread that returns from a call while Python finalises aborts the process. So once the calling
// thread is about to finalise, `admit_caller` never returns on the user's other threads.
void shut_out_other_threads();
void admit_caller();

// On the main thread, runs Python's signal handlers and throws what they raise.
void run_signal_handlers(Clock::time_point wait_start);

// For a helper thread. The main thread may be blocked on a future, as in DDP's backward pass, where Python
// cannot raise KeyboardInterrupt. Throws `Interrupted` if it has left a Ctrl-C unanswered for a while.
void check_unanswered_interrupt(Clock::time_point wait_start);
// Makes that possible. Only for when SIGINT has Python's default handler.
void watch_sigint();

}  // namespace myext::interpreter

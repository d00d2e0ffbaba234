#pragma once

#include "common/clock.h"

// What a blocked call owes the Python interpreter.
namespace myext::interpreter {

// Sets `Interpreter::instance`.
void install();

// A daemon thread that returns from a call while Python finalises aborts the process. So once the calling
// thread is about to finalise, calls never return on the user's other threads.
void shut_out_other_threads();

// On the main thread, runs Python's signal handlers and throws what they raise as `Interrupted`.
void run_signal_handlers(Clock::time_point wait_start);

// For a helper thread. The main thread may be blocked on a future, as in DDP's backward pass, where Python
// cannot raise KeyboardInterrupt. Throws `Interrupted` if it has left a Ctrl-C unanswered for a while.
void check_unanswered_interrupt(Clock::time_point wait_start);
// Makes that possible. Only for when SIGINT has Python's default handler.
void watch_sigint();

}  // namespace myext::interpreter

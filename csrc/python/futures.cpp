#include "python/futures.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include "c10d/errors.h"
#include "control/blocked_threads.h"
#include "p2p/progress_engine.h"
#include "runtime/callbacks.h"

namespace myext {
namespace {

using c10::ivalue::Future;
using PythonFuture = std::shared_ptr<torch::jit::PythonFutureWrapper>;

// A line number is alike on hosts whose paths are not.
uint16_t line_of(const py::function& callback) {
  const py::object function = py::getattr(callback, "func", callback);  // Of a functools.partial.
  const py::object code = py::getattr(function, "__code__", py::none());
  return std::clamp(py::getattr(code, "co_firstlineno", py::int_(1)).cast<int>(), 1, UINT16_MAX);
}

// `run` gets the callback, with the GIL, at its place and once the future is complete. It hands it to torch's
// own method, which then runs it at once, and deals with its streams and its errors.
void attach(const PythonFuture& future, py::function callback, std::function<void(const py::function&)> run) {
  const uint16_t line = line_of(callback);
  auto body = [kept = std::make_shared<torch::jit::PythonFunctionGuard>(std::move(callback)),
               run = std::move(run)] {
    const py::gil_scoped_acquire gil;
    run(kept->func_);
  };
  const py::gil_scoped_release released;
  // Within a callback, the new one takes the place that that one has reached.
  if (CallbackScheduler* scheduler = CallbackScheduler::current())
    translating_errors([&] { scheduler->catch_up(); });
  future->fut->addCallback([ordered = std::make_shared<Callback>(line, std::move(body))](
                               Future&) mutable { CallbackScheduler::submit(std::move(ordered)); },
                           /*uses_future=*/false);
}

PythonFuture then(const PythonFuture& future, py::function callback) {
  auto next = future->fut->createInstance(c10::PyObjectType::get());
  attach(future, std::move(callback), [future, next](const py::function& function) {
    const PythonFuture result = future->then(function);
    const py::gil_scoped_release released;
    result->fut->addCallback([next](Future& done) {
      done.hasError() ? next->setError(done.exception_ptr())
                      : next->markCompleted(done.value(), done.storages());
    });
  });
  return std::make_shared<torch::jit::PythonFutureWrapper>(std::move(next));
}

void add_done_callback(const PythonFuture& future, py::function callback) {
  attach(future, std::move(callback),
         [future](const py::function& function) { future->add_done_callback(function); });
}

// In a callback, this thread may be the one that would have completed the future.
py::object wait(const PythonFuture& future) {
  const py::gil_scoped_release released;
  const BlockedThreads::Stay blocked(blocked_on_futures);
  if (CallbackScheduler* scheduler = CallbackScheduler::current()) {
    const auto done = [&] { return future->done(); };
    translating_errors([&] { scheduler->catch_up(done); });
    p2p::ProgressEngine::help_until(done);
  }
  return future->wait();
}

}  // namespace

py::dict ordered_future_methods(const py::type& future_class) {
  py::dict methods;
  const auto replace = [&](const char* name, auto method) {
    methods[name] = py::cpp_function(method, py::name(name), py::is_method(future_class));
  };
  replace("then", &then);
  replace("add_done_callback", &add_done_callback);
  replace("wait", &wait);
  return methods;
}

}  // namespace myext

#include "python/interpreter.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <atomic>

#include "c10d/interpreter.h"
#include "common/failure.h"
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

class Python final : public Interpreter {
 public:
  void admit_caller() override {
    const pid_t finalising = finalising_thread.load(std::memory_order_relaxed);
    if (finalising == 0 || finalising == thread_id() || os::Service::runs_this_thread()) return;
    without_gil([] {
      while (true) pause();
    });
  }

  void without_gil(c10::function_ref<void()> body) override {
    if (PyGILState_Check() == 0 || Py_IsInitialized() == 0) return body();
    const py::gil_scoped_release released;
    body();
  }

  c10::intrusive_ptr<c10d::Backend> create_group(
      const c10::intrusive_ptr<c10d::Store>& store, const std::string& name, int rank,
      const std::vector<int>& global_ranks, Duration timeout,
      const c10::intrusive_ptr<c10d::Backend::Options>& nccl_options) override {
    return call_creator("create_group", store, name, rank, global_ranks, timeout, nccl_options);
  }

  c10::intrusive_ptr<c10d::Backend> merge_groups(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::string& name, int rank, int size,
                                                 Duration timeout) override {
    return call_creator("merge_groups", store, name, rank, size, timeout);
  }

  c10::intrusive_ptr<c10d::Backend> shrink_group(
      const std::string& token, const std::vector<int64_t>& excluded, int flags,
      const c10::intrusive_ptr<c10d::Backend::Options>& options) override {
    const py::gil_scoped_acquire gil;
    const py::object shrink =
        py::module_::import("torch_ext._backend.survival.shrink_group").attr("shrink_backend");
    return shrink(token, excluded, flags, options).cast<c10::intrusive_ptr<c10d::Backend>>();
  }

 private:
  template <class... Arguments>
  static c10::intrusive_ptr<c10d::Backend> call_creator(const char* function, const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    const py::object create = py::module_::import("torch_ext._backend.creator").attr(function);
    return create(arguments...).template cast<c10::intrusive_ptr<c10d::Backend>>();
  }
};

}  // namespace

// Never destroyed, since backends may outlive statics.
void install() { Interpreter::instance = new Python; }

void shut_out_other_threads() { finalising_thread = thread_id(); }

void run_signal_handlers(Clock::time_point wait_start) {
  // Short waits are spared the GIL.
  if (since(wait_start) < kTick / 2 || thread_id() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw Interrupted(std::make_exception_ptr(py::error_already_set()));
}

void watch_sigint() { os::observe_sigint(on_sigint); }

void check_unanswered_interrupt(Clock::time_point wait_start) {
  constexpr Duration kTimeToAnswer = 400ms;
  if (since(std::max(wait_start, unanswered_since.load())) >= kTimeToAnswer) throw Interrupted();
}

}  // namespace myext::interpreter

#include "python/stacks.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <sstream>
#include <thread>

#include "common/bytes.h"
#include "common/clock.h"
#include "common/signature.h"
#include "os/sandbox.h"

namespace myext::stacks {
namespace {

// faulthandler's signal handler is the one public way to walk the stacks without the GIL.
std::atomic<void (*)(int)> write_stacks{nullptr};
int stack_signal = 0;

auto handler_of(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action.sa_handler;
}

// Keeps the stacks still. Either it gets the GIL, or a thread that is in C code keeps that from everybody.
class Standstill {
 public:
  Standstill() {
    constexpr Duration kPatience = 100ms;
    static std::atomic<bool> queueing{false};
    if (queueing.exchange(true)) return;
    std::promise<void> has_gil;
    const std::future<void> got_gil = has_gil.get_future();
    std::thread([has_gil = std::move(has_gil), ended = end_.get_future()]() mutable {
      if (Py_IsInitialized() == 0) return;
      const PyGILState_STATE state = PyGILState_Ensure();
      queueing = false;
      has_gil.set_value();
      ended.wait();
      PyGILState_Release(state);
    }).detach();
    got_gil.wait_for(kPatience);
  }

 private:
  std::promise<void> end_;  // Breaking it releases the thread.
};

}  // namespace

void prepare() {
  // The highest numbers belong to debuggers, and programs count from the lowest.
  for (int number = SIGRTMAX - 5; number > SIGRTMIN && write_stacks == nullptr; --number) {
    if (handler_of(number) != SIG_DFL) continue;
    pybind11::module_::import("faulthandler").attr("register")(number, STDERR_FILENO);
    stack_signal = number;
    write_stacks = handler_of(number);
  }
}

std::string capture() {
  if (write_stacks == nullptr || Py_IsInitialized() == 0) return "";
  const Standstill standstill;
  const std::string text = os::output_of_sandboxed([] { write_stacks.load()(stack_signal); }, kMiB);
  // The main thread comes last.
  return text.substr(text.size() - std::min(text.size(), 64 * kKiB));
}

// A frame reads `File "train.py", line 7 in main`, and each thread's outermost one comes last.
uint32_t model_site() {
  constexpr std::array kEntries{" in _wrapped_call_impl", " in _engine_run_backward",
                                " in __torch_dispatch__"};
  uint64_t site = 0;
  bool outside_model = false;
  std::istringstream frames(capture());
  for (std::string frame; std::getline(frames, frame);) {
    const size_t path_end = frame.rfind("\", line ");  // Paths may differ between hosts.
    if (path_end == std::string::npos) {
      outside_model = false;
    } else if (std::ranges::any_of(kEntries, [&](const char* entry) { return frame.ends_with(entry); })) {
      outside_model = true;
      site = 1;
    } else if (outside_model) {
      for (const char letter : frame.substr(path_end)) site = mix(site, letter);
    }
  }
  return static_cast<uint32_t>(site);
}

}  // namespace myext::stacks

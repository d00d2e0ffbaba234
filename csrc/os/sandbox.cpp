#include "os/sandbox.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <vector>

#include "common/bytes.h"
#include "os/process.h"

namespace myext::os {
namespace {

struct SandboxedTask {
  const std::function<void()>& body;
  int output;
};

// Its descriptors and its signal handlers are copies.
int run_in_child(void* argument) {
  const SandboxedTask& task = *static_cast<SandboxedTask*>(argument);
  struct sigaction leave{};
  leave.sa_handler = [](int /*number*/) { _exit(1); };
  sigset_t faults;
  sigemptyset(&faults);
  for (const int number : {SIGSEGV, SIGBUS, SIGABRT}) {
    sigaction(number, &leave, nullptr);
    sigaddset(&faults, number);
  }
  pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
  if (dup2(task.output, STDERR_FILENO) >= 0) task.body();
  return 0;
}

}  // namespace

std::string output_of_sandboxed(const std::function<void()>& body, size_t limit) {
  std::vector<std::byte> stack(256 * kKiB);
  std::string text(limit, '\0');
  SandboxedTask task{body, memfd_create("output", MFD_CLOEXEC)};
  if (task.output < 0) return "";
  const SignalsBlocked inherited_mask;
  const pid_t child = clone(run_in_child, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &task);
  if (child > 0) waitpid(child, nullptr, __WCLONE);
  text.resize(std::max<ssize_t>(pread(task.output, text.data(), limit, 0), 0));
  close(task.output);
  return text;
}

}  // namespace myext::os

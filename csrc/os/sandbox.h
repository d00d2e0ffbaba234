#pragma once

#include <functional>
#include <string>

namespace myext::os {

// Returns what `body` writes to stderr, up to `limit` bytes. It runs in a child that shares this process's
// memory, so that a bad pointer ends only that child. The program cannot see the child: it sends no SIGCHLD,
// and `wait` passes it by. `body` must keep to what a signal handler may do.
std::string output_of_sandboxed(const std::function<void()>& body, size_t limit);

}  // namespace myext::os

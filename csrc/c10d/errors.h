#pragma once

#include <c10/util/Exception.h>

#include <exception>

#include "common/failure.h"
#include "os/process.h"

namespace myext {

// What the user gets for an error of the runtime's: a DistBackendError, or what a signal handler raised.
inline std::exception_ptr translated(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Failure& failure) {
    return std::make_exception_ptr(
        c10::DistBackendError({__func__, __FILE__, __LINE__}, failure.what() + failure.postscript));
  } catch (const Interrupted& interrupt) {
    return interrupt.raised ? interrupt.raised : error;
  } catch (const std::exception&) {
    return error;
  }
  return nullptr;
}

template <class Body>
decltype(auto) translating_errors(const Body& body) {
  try {
    return body();
  } catch (const std::exception&) {
    std::rethrow_exception(translated(std::current_exception()));
  }
}

inline void refuse_if_forked(const os::ForkDetector& process) {
  TORCH_CHECK_WITH(DistBackendError, !process.forked(),
                   "myext: a process group cannot be used from a forked child, such as a DataLoader worker. "
                   "Communicate in the process that made the group.");
}

}  // namespace myext

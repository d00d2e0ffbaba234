#pragma once

// What differs between the torch versions that we support.

#include <c10/core/Stream.h>
#include <torch/version.h>

#include <optional>

#define MYEXT_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace myext {

// Older versions can only be asked in Python.
template <class Stream>
std::optional<bool> is_capturing_if_known(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) return stream.is_capturing();
  return std::nullopt;
}

}  // namespace myext

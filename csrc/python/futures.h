#pragma once

#include <pybind11/pybind11.h>

namespace myext {

// Replaces `then`, `add_done_callback` and `wait` of torch's Future class, so that the runtime knows when a
// callback was attached, and goes on working while one waits. A backend sees neither by itself.
pybind11::dict ordered_future_methods(const pybind11::type& future_class);

}  // namespace myext

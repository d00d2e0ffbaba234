#pragma once

#include <pybind11/pybind11.h>

namespace myext {

// `then`, `add_done_callback` and `wait` for torch's Future class, with which the runtime knows when a
// callback was attached, and goes on working while one waits. A backend sees neither by itself.
pybind11::dict ordered_future_methods(const pybind11::type& future_class);

}  // namespace myext

#pragma once

#include <pybind11/pybind11.h>

namespace myext {

// The engines between hosts, and what their set-up needs.
void define_network(pybind11::module_& module);

}  // namespace myext

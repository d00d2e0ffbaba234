#pragma once

#include <pybind11/pybind11.h>

namespace myext {

// Adds the functions that look into a group.
void define_status(pybind11::module_& module);

}  // namespace myext

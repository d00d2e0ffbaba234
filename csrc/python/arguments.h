#pragma once

#include <pybind11/pybind11.h>

namespace myext {

// `check_arguments`, with which a dry run refuses what a group of ours would.
void define_arguments(pybind11::module_& module);

}  // namespace myext

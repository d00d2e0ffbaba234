#pragma once

#include <torch/csrc/utils/pybind.h>

#include "c10d/backend.h"

namespace myext {

using BackendClass = py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>;

// Adds what finding the dead and shrinking need.
void define_survival(py::module_& module, BackendClass backend_class);

}  // namespace myext

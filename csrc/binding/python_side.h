#pragma once

#include <Python.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "core/clock.h"
#include "gpu/platform.h"

// Calls into the Python half of the package. Each takes the GIL.
namespace myext {

c10::intrusive_ptr<c10d::Backend> create_group_in_python(const c10::intrusive_ptr<c10d::Store>& store,
                                                         const std::string& name, int rank,
                                                         const std::vector<int>& global_ranks,
                                                         Duration timeout);

// Wraps a torch_ext._backend.gpu.Platform. Called with the GIL.
std::unique_ptr<gpu::Platform> wrap_python_platform(PyObject* platform);

}  // namespace myext

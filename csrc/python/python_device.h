#pragma once

#include <Python.h>

#include <memory>

#include "transport/device.h"

namespace myext {

// Wraps the package's Python DeviceApi: torch offers these services nowhere else. Called with the GIL.
std::unique_ptr<DeviceApi> wrap_device_api(PyObject* api);

}  // namespace myext

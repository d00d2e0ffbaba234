#include "python/python_device.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/compat.h"
#include "common/failure.h"
#include "transport/streams.h"

namespace myext {
namespace {

class PythonDeviceApi final : public DeviceApi {
 public:
  explicit PythonDeviceApi(PyObject* api) : api_(Py_NewRef(api)) {}
  ~PythonDeviceApi() override {
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(api_);
    PyGILState_Release(state);
  }
  PythonDeviceApi(const PythonDeviceApi&) = delete;
  PythonDeviceApi& operator=(const PythonDeviceApi&) = delete;

  DeviceLocation locate(c10::Device device) override {
    auto [gpu, card, has_nccl] = call<std::tuple<std::string, std::string, bool>>("locate", device);
    return {std::move(gpu), std::move(card), has_nccl};
  }

  bool is_capturing(c10::Device device) override {
    const auto known = is_capturing_if_known(current_stream(device));
    return known ? *known : call<bool>("is_capturing", device);
  }

  std::pair<at::Tensor, std::vector<std::string>> allocate_shared(c10::Device device, size_t bytes) override {
    return call<std::pair<at::Tensor, std::vector<std::string>>>("allocate_shared", device, bytes);
  }

  at::Tensor open_shared(c10::Device device, const std::string& ticket) override {
    return call<at::Tensor>("open_shared", device, ticket);
  }

  void release_shared(const std::string& ticket) override {
    if (Py_IsInitialized() != 0) call<void>("release_shared", ticket);
  }

  void collect_shared() override {
    if (Py_IsInitialized() != 0) call<void>("collect_shared");
  }

  c10::intrusive_ptr<c10d::Backend> create_nccl(c10::Device device, const std::vector<int>& ranks,
                                                const std::string& part) override {
    return call<c10::intrusive_ptr<c10d::Backend>>("create_nccl", device, ranks, part);
  }

  void warn(const std::string& message) override { call<void>("warn", message); }

 private:
  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      return py::handle(api_).attr(method)(arguments...).template cast<Result>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw Interrupted(std::current_exception());
      throw std::runtime_error(py::str(error.value()));
    }
  }

  PyObject* api_;
};

}  // namespace

std::unique_ptr<DeviceApi> wrap_device_api(PyObject* api) { return std::make_unique<PythonDeviceApi>(api); }

}  // namespace myext

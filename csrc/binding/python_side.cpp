#include "binding/python_side.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/compat.h"
#include "gpu/streams.h"

namespace myext {
namespace {

class PythonPlatform final : public gpu::Platform {
 public:
  explicit PythonPlatform(PyObject* platform) : platform_(Py_NewRef(platform)) {}
  ~PythonPlatform() override {
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(platform_);
    PyGILState_Release(state);
  }
  PythonPlatform(const PythonPlatform&) = delete;
  PythonPlatform& operator=(const PythonPlatform&) = delete;

  std::string locate(c10::Device device) override { return call<std::string>("locate", device); }

  gpu::Route choose_route(const std::vector<std::string>& locations) override {
    const auto name = call<std::string>("choose_route", locations);
    if (name == "shared") return gpu::Route::kShared;
    return name == "nccl" ? gpu::Route::kNccl : gpu::Route::kHost;
  }

  std::pair<at::Tensor, std::vector<std::string>> allocate_shared(c10::Device device, size_t bytes) override {
    auto [memory, tickets] = call<std::pair<std::optional<at::Tensor>, std::vector<std::string>>>(
        "allocate_shared", device, bytes);
    return {memory.value_or(at::Tensor()), std::move(tickets)};
  }

  at::Tensor open_shared(c10::Device device, const std::string& ticket) override {
    return call<std::optional<at::Tensor>>("open_shared", device, ticket).value_or(at::Tensor());
  }

  void collect_shared() override {
    if (Py_IsInitialized() != 0) call<void>("collect_shared");
  }

  c10::intrusive_ptr<c10d::Backend> create_nccl() override {
    return call<c10::intrusive_ptr<c10d::Backend>>("create_nccl");
  }

  bool is_capturing(c10::Device device) override {
    const auto known = device.is_cpu() ? std::nullopt : is_capturing_if_known(gpu::current_stream(device));
    return known ? *known : call<bool>("is_capturing", device);
  }

 private:
  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      return py::handle(platform_).attr(method)(arguments...).template cast<Result>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;  // Such as KeyboardInterrupt.
      throw std::runtime_error(py::str(error.value()));
    }
  }

  PyObject* platform_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> create_group_in_python(const c10::intrusive_ptr<c10d::Store>& store,
                                                         const std::string& name, int rank,
                                                         const std::vector<int>& global_ranks,
                                                         Duration timeout) {
  const py::gil_scoped_acquire gil;
  const py::object create = py::module_::import("torch_ext._backend.creator").attr("create_group");
  return create(store, name, rank, global_ranks, timeout).cast<c10::intrusive_ptr<c10d::Backend>>();
}

std::unique_ptr<gpu::Platform> wrap_python_platform(PyObject* platform) {
  return std::make_unique<PythonPlatform>(platform);
}

}  // namespace myext

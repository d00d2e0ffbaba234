// A GPU and its NCCL, made of host memory and threads. Loading this module registers the device with torch.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "device.h"
#include "kernels.h"
#include "nccl.h"

namespace stand_in {
namespace {

template <class Value>
void bind_flag(auto& type, const char* name, std::atomic<Value> Nccl::* flag) {
  type.def_property(
      name, [flag](Nccl& nccl) { return (nccl.*flag).load(); },
      [flag](Nccl& nccl, Value value) { nccl.*flag = value; });
}

}  // namespace

PYBIND11_MODULE(_stand_in, module) {
  register_device();
  module.def("seed", [](unsigned value) { seed = value; });
  module.def("set_capturing", [](bool value) { capturing = value; });
  module.def("is_capturing", [] { return capturing.load(); });
  module.def("set_stall", [](Clock::duration value) { stall = value; });
  module.def("device_view", device_view);
  py::class_<Gate>(module, "Gate").def(py::init()).def("open", &Gate::open);

  py::class_<Nccl::Options, c10d::Backend::Options, c10::intrusive_ptr<Nccl::Options>>(module, "NcclOptions")
      .def(py::init())
      .def("__deepcopy__",
           [](const Nccl::Options& options, const py::object& /*memo*/) {
             return c10::make_intrusive<Nccl::Options>(options);
           })
      .def_readwrite("is_high_priority_stream", &Nccl::Options::is_high_priority_stream)
      .def_readwrite("lazy_init", &Nccl::Options::lazy_init);
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>> nccl(module, "Nccl", py::dynamic_attr());
  nccl.def(py::init<std::string, int, int, std::chrono::milliseconds, std::optional<c10::Device>,
                    std::chrono::seconds>())
      .def("fail", &Nccl::fail)
      .def_property_readonly("batch_is_open", &Nccl::batch_is_open);
  bind_flag(nccl, "connected", &Nccl::connected);
  bind_flag(nccl, "aborted", &Nccl::aborted);
  bind_flag(nccl, "is_held", &Nccl::is_held);
  bind_flag(nccl, "bytes_sent", &Nccl::bytes_sent);
  bind_flag(nccl, "peers_addressed", &Nccl::peers_addressed);
  bind_flag(nccl, "allocator_requests", &Nccl::allocator_requests);
  bind_flag(nccl, "rejected_peer", &Nccl::rejected_peer);
}

}  // namespace stand_in

#include "python/network.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "transport/network/gloo/gloo_engine.h"
#include "transport/network/ucx/ucx_engine.h"

namespace myext {
namespace {

// Holds the GIL from one look to the other, so that Python's other threads start nothing meanwhile.
py::tuple call_noting_listeners(const py::function& function) {
  const os::SocketAddresses before = os::listening_addresses();
  const py::object result = function();
  os::SocketAddresses added = os::listening_addresses();
  std::erase_if(added, [&](const std::string& address) { return before.contains(address); });
  return py::make_tuple(result, added);
}

}  // namespace

void define_network(py::module_& module) {
  py::class_<NetworkEngine, std::shared_ptr<NetworkEngine>>(module, "NetworkEngine", py::module_local())
      .def_property_readonly("devices", &NetworkEngine::devices)
      .def("close_on_fork", &NetworkEngine::close_on_fork)
      .def("stop", &NetworkEngine::stop, py::call_guard<py::gil_scoped_release>());

  py::class_<GlooEngine, NetworkEngine, std::shared_ptr<GlooEngine>>(module, "GlooEngine", py::module_local())
      .def(py::init<c10::intrusive_ptr<c10d::Backend>, std::vector<std::string>>());

  py::class_<UcxEngine, NetworkEngine, std::shared_ptr<UcxEngine>>(module, "UcxEngine", py::module_local())
      .def(py::init<const std::string&, const ucx::Settings&>())
      .def_property_readonly("address", [](const UcxEngine& engine) { return py::bytes(engine.address()); })
      .def("introduce", &UcxEngine::introduce)
      .def("greet", &UcxEngine::greet, py::call_guard<py::gil_scoped_release>());

  module.def("call_noting_listeners", &call_noting_listeners);
  module.def("interface_of_host_name", &os::interface_of_host_name);
}

}  // namespace myext

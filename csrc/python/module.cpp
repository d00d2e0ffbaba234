// The Python module. torch_ext/_C.pyi describes it.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/backend.h"
#include "c10d/dispatch.h"
#include "c10d/limit_backends.h"
#include "python/arguments.h"
#include "python/futures.h"
#include "python/interpreter.h"
#include "python/network.h"
#include "python/python_device.h"
#include "python/status.h"
#include "python/survival.h"

namespace myext {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;

py::list recent_operations(const Backend& backend) {
  constexpr std::array kStates{"pending", "done", "failed", "delegated"};
  const auto communicator = backend.communicator();
  py::list operations;
  for (const History::Record& record : communicator->history().recent()) {
    operations.append(py::make_tuple(name_of(record.signature.kind),
                                     record.signature.describe(communicator->topology()), record.sequence,
                                     record.sizes.bytes, kStates.at(static_cast<size_t>(record.state))));
  }
  return operations;
}

py::dict totals(const Backend& backend) {
  py::dict by_kind;
  size_t kind = 0;
  for (const History::Total& total : backend.communicator()->history().totals()) {
    if (total.calls != 0)
      by_kind[name_of(static_cast<Kind>(kind))] = py::make_tuple(total.calls, total.bytes);
    ++kind;
  }
  return by_kind;
}

std::vector<std::pair<std::string, std::vector<int>>> hosts(const Backend& backend) {
  const auto communicator = backend.communicator();
  const Topology& topology = communicator->topology();
  std::vector<std::pair<std::string, std::vector<int>>> all;
  for (int host = 0; host < topology.hosts(); ++host) {
    std::vector<int>& ranks = all.emplace_back(topology.host_name(host), topology.members(host)).second;
    for (int& rank : ranks) rank = topology.global_ranks()[rank];
  }
  return all;
}

std::optional<std::pair<std::string, std::vector<std::string>>> network(const Backend& backend) {
  const auto communicator = backend.communicator();
  const NetworkEngine* engine = communicator->router().engine();
  if (engine == nullptr) return std::nullopt;
  return std::pair(engine->name(), engine->devices());
}

std::optional<std::string_view> gpu_route(const Backend& backend) {
  const std::string_view name = backend.communicator()->router().gpu_route();
  return name.empty() ? std::nullopt : std::optional(name);
}

size_t device_bytes(const Backend& backend) {
  const auto communicator = backend.communicator();
  const Transport* gpu = communicator->router().gpu();
  return gpu != nullptr ? gpu->device_bytes() : 0;
}

std::optional<std::string> error(const Backend& backend) {
  const auto communicator = backend.communicator();
  if (!communicator->failure().happened()) return std::nullopt;
  return communicator->failure().get().what();
}

// A method that only torch's NCCL has, and only in Python.
auto forward_to_nccl(const char* method) {
  return [method](Backend& backend, const py::args& args, const py::kwargs& kwargs) {
    const auto nccl = [&] {
      const py::gil_scoped_release released;
      return backend.connected_nccl();
    }();
    if (nccl) py::cast(nccl).attr(method)(*args, **kwargs);
  };
}

// Takes over the descriptor.
std::shared_ptr<ControlBlock> map_control_block(const Topology& topology, int descriptor) {
  return std::make_shared<ControlBlock>(
      topology, std::make_shared<os::Segment>(descriptor, Layout::bytes_for(topology.local_size())));
}

c10::intrusive_ptr<Backend> create_backend(
    std::shared_ptr<ControlBlock> control, std::shared_ptr<NetworkEngine> engine, Duration timeout, int cores,
    int job_ranks, int checks, std::string gpu_route, const py::object& device_api,
    const std::optional<c10::intrusive_ptr<c10d::Backend::Options>>& nccl_options) {
  GroupResources resources{std::move(control),
                           {cores, job_ranks},
                           static_cast<Checks>(checks),
                           std::move(engine),
                           wrap_device_api(device_api.ptr())};
  const InterruptChecks interrupts{interpreter::run_signal_handlers, interpreter::check_unanswered_interrupt};
  return c10::make_intrusive<Backend>(
      Communicator::create(std::move(resources), std::move(gpu_route), timeout, interrupts),
      nccl_options.value_or(nullptr));
}

void define(py::module_& module) {
  py::module_::import("torch.distributed");  // Registers the base classes.
  interpreter::install();
  pass_lazy_views_through();
  explain_sparse_layouts();
  define_network(module);

  py::class_<Topology>(module, "Topology", py::module_local())
      .def(py::init<std::string, int, std::vector<int>, std::vector<int>, std::vector<std::string>>());

  py::class_<ControlBlock, std::shared_ptr<ControlBlock>>(module, "ControlBlock", py::module_local())
      .def(py::init(&map_control_block));

  py::class_<Backend::Options, c10d::Backend::Options, c10::intrusive_ptr<Backend::Options>>(module,
                                                                                             "Options")
      .def("__deepcopy__", [](const Backend::Options& options, const py::object& /*memo*/) {
        return c10::make_intrusive<Backend::Options>(options);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init(&create_backend), py::arg("control"), py::arg("engine"), py::arg("timeout"),
           py::arg("cores"), py::arg("job_ranks"), py::arg("checks"), py::arg("gpu_route"),
           py::arg("device_api"), py::arg("nccl_options"))
      .def("_has_left",
           [](const Backend& backend, int rank) { return backend.communicator()->has_left(rank); })
      .def("_recent_operations", &recent_operations)
      .def("_totals", &totals)
      .def("_hosts", &hosts)
      .def("_network", &network)
      .def("_gpu_route", &gpu_route)
      .def("_device_bytes", &device_bytes)
      .def("_error", &error)
      .def(
          "_await_gpu",
          [](const Backend& backend) { translating_errors([&] { backend.communicator()->await_gpu(); }); },
          NoGil())
      .def_property("_aliases", &Backend::aliases, &Backend::set_aliases)
      // torch calls the rest by these names on its own backends.
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("perform_nocolor_split",
           [](const Backend&, const py::object& /*device*/) {})  // Non-members have no part.
      .def("_set_default_timeout", &Backend::setTimeout, NoGil())
      // torch's own cannot return None.
      .def_property_readonly("mem_allocator",
                             [](Backend& backend) {
                               const auto allocator = backend.getMemAllocator();
                               return allocator ? py::cast(allocator) : py::none();
                             })
      .def("register_mem_pool", forward_to_nccl("register_mem_pool"))
      .def("deregister_mem_pool", forward_to_nccl("deregister_mem_pool"))
      .def("get_error", [](Backend& backend) { return backend.getError(); });

  define_survival(module, py::reinterpret_borrow<BackendClass>(module.attr("Backend")));

  py::class_<NullBackend, c10d::Backend, c10::intrusive_ptr<NullBackend>>(module, "NullBackend")
      .def(py::init<int, int>());
  py::class_<CopyingBackend, NullBackend, c10::intrusive_ptr<CopyingBackend>>(module, "CopyingBackend")
      .def(py::init<int, int>());

  define_arguments(module);
  define_status(module);
  module.def("create_segment", &create_segment);
  module.def("vector_width", [] { return kernels::name_of(kernels::vector_width()); });
  module.def("set_inside_trace", [](bool inside) { return std::exchange(inside_trace, inside); });
  module.def("ordered_future_methods", &ordered_future_methods);
  module.def("watch_sigint", &interpreter::watch_sigint);
  module.def("shut_out_other_threads", &interpreter::shut_out_other_threads);
  module.def("prepare_for_exit", &Communicator::prepare_all_for_exit, NoGil());
}

}  // namespace
}  // namespace myext

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { myext::define(module); }

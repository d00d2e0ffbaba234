// The Python module. torch_ext/_C.pyi describes it.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "binding/backend.h"
#include "binding/interpreter.h"
#include "binding/lazy_views.h"
#include "binding/null_backend.h"
#include "binding/python_side.h"

namespace myext {
namespace {

using NoGil = py::call_guard<py::gil_scoped_release>;

py::list recent_operations(const Backend& backend) {
  constexpr std::array kStates{"pending", "done", "failed", "delegated"};
  const std::shared_ptr<Group> group = backend.group();
  py::list operations;
  for (const History::Record& record : group->history().recent()) {
    operations.append(py::make_tuple(name_of(record.signature.kind),
                                     record.signature.describe(group->roster()), record.sequence,
                                     record.bytes, kStates.at(static_cast<size_t>(record.state))));
  }
  return operations;
}

py::dict totals(const Backend& backend) {
  py::dict by_kind;
  size_t kind = 0;
  for (const History::Total& total : backend.group()->history().totals()) {
    if (total.calls != 0)
      by_kind[name_of(static_cast<Kind>(kind))] = py::make_tuple(total.calls, total.bytes);
    ++kind;
  }
  return by_kind;
}

std::vector<std::pair<std::string, std::vector<int>>> hosts(const Backend& backend) {
  const std::shared_ptr<Group> group = backend.group();
  const Roster& roster = group->roster();
  std::vector<std::pair<std::string, std::vector<int>>> all;
  for (int host = 0; host < roster.hosts(); ++host) {
    std::vector<int>& ranks = all.emplace_back(roster.host_name(host), roster.members(host)).second;
    for (int& rank : ranks) rank = roster.global_ranks()[rank];
  }
  return all;
}

const char* gpu_route(const Backend& backend) {
  constexpr std::array<const char*, 4> kRoutes{nullptr, "shared", "nccl", "host"};
  return kRoutes.at(static_cast<size_t>(backend.group()->router().route()));
}

std::optional<std::string> error(const Backend& backend) {
  const std::shared_ptr<Group> group = backend.group();
  if (!group->health().failed()) return std::nullopt;
  return group->health().first_failure().what();
}

c10::intrusive_ptr<Backend> attach(const Roster& roster, int descriptor, Duration timeout, int cores,
                                   int job_ranks, int checks, const py::object& platform, bool cpu_is_gpu) {
  const GroupSetup setup{roster, timeout, cores, job_ranks, static_cast<Checks>(checks), cpu_is_gpu};
  return c10::make_intrusive<Backend>(Group::create(setup, descriptor, wrap_python_platform(platform.ptr())));
}

void define(py::module_& module) {
  py::module_::import("torch.distributed");  // Registers the base classes.
  pass_lazy_views_through();

  py::class_<Roster>(module, "Roster", py::module_local())
      .def(py::init<std::string, int, std::vector<int>, std::vector<int>, std::vector<std::string>>());

  py::class_<Backend::Options, c10d::Backend::Options, c10::intrusive_ptr<Backend::Options>>(module,
                                                                                             "Options")
      .def("__deepcopy__", [](const Backend::Options& options, const py::object& /*memo*/) {
        return c10::make_intrusive<Backend::Options>(options);
      });

  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init(&attach), py::arg("roster"), py::arg("descriptor"), py::arg("timeout"), py::arg("cores"),
           py::arg("job_ranks"), py::arg("checks"), py::arg("platform"), py::arg("cpu_is_gpu"))
      .def("_connect",
           [](Backend& backend, c10::intrusive_ptr<c10d::Backend> gloo) {
             backend.group()->connect(std::move(gloo));
           })
      .def("_has_left", [](const Backend& backend, int rank) { return backend.group()->has_left(rank); })
      .def("_recent_operations", &recent_operations)
      .def("_totals", &totals)
      .def("_hosts", &hosts)
      .def("_gpu_route", &gpu_route)
      .def("_device_bytes",
           [](const Backend& backend) {
             const std::shared_ptr<Group> group = backend.group();
             const gpu::SharedDevice* shared = group->router().shared();
             return shared != nullptr ? shared->bytes() : 0;
           })
      .def("_error", &error)
      // torch calls the rest by these names on its own backends.
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("perform_nocolor_split",
           [](const Backend&, const py::object& /*device*/) {})  // Non-members have no part.
      .def("_set_default_timeout", &Backend::setTimeout, NoGil())
      .def("get_error", [](Backend& backend) { return backend.getError(); });

  py::class_<NullBackend, c10d::Backend, c10::intrusive_ptr<NullBackend>>(module, "NullBackend")
      .def(py::init<int, int>());

  module.def("create_segment",
             [](int seats) { return os::Segment::create_file(shm::Layout::bytes_for(seats)); });
  module.def("vector_width", [] { return cpu::name_of(cpu::vector_width()); });
  module.def("set_inside_trace", [](bool inside) { return std::exchange(inside_trace, inside); });
  module.def("watch_sigint", &interpreter::watch_sigint);
  module.def("shut_out_other_threads", &interpreter::shut_out_other_threads);
  module.def("prepare_for_exit", &Backend::prepare_for_exit, NoGil());
}

}  // namespace
}  // namespace myext

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { myext::define(module); }

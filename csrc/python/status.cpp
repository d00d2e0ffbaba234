#include "python/status.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/backend.h"
#include "python/stacks.h"

namespace myext {
namespace {

void watch_group(const Backend& backend, uint32_t id, std::string job, std::string identity,
                 double stall_warning, size_t flight_records, std::string dump_path, bool dynamic_dump_path) {
  stacks::prepare();
  const py::gil_scoped_release released;
  backend.communicator()->watch({id, std::move(job), std::move(identity), stall_warning, flight_records,
                                 std::move(dump_path), dynamic_dump_path, stacks::capture});
}

std::map<int, double> seconds_waited_for(const Backend& backend) {
  const auto communicator = backend.communicator();
  std::map<int, double> seconds;
  for (int rank = 0; rank < communicator->topology().size(); ++rank) {
    seconds[communicator->topology().global_ranks()[rank]] = communicator->waited_for().seconds(rank);
  }
  return seconds;
}

py::bytes dump_flight_record(const Backend& backend, std::string path) {
  try {
    const py::gil_scoped_release released;
    path = backend.communicator()->dump_flight_record(std::move(path));
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(error.code().value(), error.what()).ptr());
    throw py::error_already_set();
  }
  return path;
}

}  // namespace

void define_status(py::module_& module) {
  Description::find_model_site = stacks::model_site;
  module.def("watch", &watch_group, py::arg("backend"), py::arg("id"), py::arg("job"), py::arg("identity"),
             py::arg("stall_warning"), py::arg("flight_records"), py::arg("dump_path"),
             py::arg("dynamic_dump_path"));
  module.def("waited_for", &seconds_waited_for);
  module.def("dump_flight_record", &dump_flight_record);
}

}  // namespace myext

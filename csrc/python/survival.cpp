#include "python/survival.h"

#include <pybind11/stl.h>

#include <map>

namespace myext {
namespace {

// The ranks that are known to be gone, and whether each has died.
std::map<int, bool> departures(const Backend& backend) {
  const auto communicator = backend.communicator();
  std::map<int, bool> gone;
  for (int rank = 0; rank < communicator->topology().size(); ++rank) {
    const RankStatus status = communicator->liveness().status(rank);
    if (status.gone()) gone.emplace(rank, status.presence == Presence::kDied);
  }
  return gone;
}

// Unlike abort, it leaves this rank in the group, where the others can see whether it lives.
void fail(const Backend& backend, const std::string& message) {
  backend.communicator()->failure().record({Cause::kAborted, message});
}

}  // namespace

void define_survival(BackendClass backend_class) {
  backend_class
      .def("_enrol",
           [](Backend& backend, std::string token, std::vector<std::string> lifelines) {
             backend.membership() = {std::move(token), std::move(lifelines)};
           })
      .def("_token", [](Backend& backend) { return backend.membership().token; })
      .def("_lifelines", [](Backend& backend) { return backend.membership().lifelines; })
      .def("_departures", &departures)
      .def("_fail", &fail, py::call_guard<py::gil_scoped_release>())
      .def("_nccl_options", &Backend::nccl_options);
}

}  // namespace myext

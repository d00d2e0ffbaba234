#include "python/survival.h"

#include <pybind11/stl.h>

#include <map>

namespace myext {
namespace {

constexpr std::array<std::string_view, 6> kFates{"died", "exited",  "destroyed",
                                                 "late", "gave up", "shrinking"};
static_assert(kFates.size() == static_cast<size_t>(Fate::kShrinking) + 1);

// By global rank.
using Fates = std::map<int, std::string_view>;

Fates fates_of(std::span<const LostRank> lost) {
  Fates fates;
  for (const auto& [rank, fate] : lost) fates.emplace(rank, kFates.at(static_cast<size_t>(fate)));
  return fates;
}

// The members that are known to be gone.
Fates departures(const Backend& backend) {
  const auto communicator = backend.communicator();
  const Topology& topology = communicator->topology();
  std::vector<LostRank> gone;
  for (int rank = 0; rank < topology.size(); ++rank) {
    const RankStatus status = communicator->liveness().status(rank);
    if (status.gone()) gone.push_back(lost_rank(topology, rank, status.presence));
  }
  return fates_of(gone);
}

// The ranks that the group's failure names, or nothing if it has not failed.
std::optional<Fates> blamed(const Backend& backend) {
  const auto communicator = backend.communicator();
  if (!communicator->failure().happened()) return std::nullopt;
  return fates_of(communicator->failure().get().lost());
}

// Unlike abort, it leaves this rank in the group, where the others can see whether it lives.
void fail(const Backend& backend, const std::string& message, const std::map<int, std::string>& fates) {
  std::vector<LostRank> lost;
  for (const auto& [rank, fate] : fates) {
    const auto* const name = std::ranges::find(kFates, fate);
    TORCH_INTERNAL_ASSERT(name != kFates.end());
    lost.push_back({rank, static_cast<Fate>(name - kFates.begin())});
  }
  backend.communicator()->failure().record({Cause::kAborted, message, std::move(lost)});
}

template <class Value>
void define_membership(BackendClass& backend_class, const char* name, Value Backend::Membership::* field) {
  backend_class.def_property(
      name, [field](Backend& backend) { return backend.membership().*field; },
      [field](Backend& backend, Value value) { backend.membership().*field = std::move(value); });
}

}  // namespace

void define_survival(py::module_& module, BackendClass backend_class) {
  module.def("hold_lifeline", [](ControlBlock& control, int descriptor, std::string address) {
    control.liveness.hold_lifeline(descriptor, std::move(address));
  });
  define_membership(backend_class, "_token", &Backend::Membership::token);
  define_membership(backend_class, "_lifelines", &Backend::Membership::lifelines);
  define_membership(backend_class, "_store_file", &Backend::Membership::store_file);
  backend_class.def("_departures", &departures)
      .def("_blamed", &blamed)
      .def("_fail", &fail, py::call_guard<py::gil_scoped_release>())
      .def("_nccl_options", &Backend::nccl_options);
}

}  // namespace myext

#include "c10d/lazy_views.h"

#include <c10/core/TensorOptions.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "c10d/backend.h"

namespace myext {
namespace {

bool is_for_our_group(c10::ArrayRef<c10::IValue> arguments, c10::DispatchKeySet keys) {
  const c10::DeviceType device = c10::dispatchKeyToDeviceType(
      c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey()));
  return std::ranges::any_of(arguments, [&](const c10::IValue& argument) {
    return argument.isCustomClass() &&
           argument.type() == c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>() &&
           argument.toCustomClass<c10d::ProcessGroup>()->getBackend(device)->getBackendName() ==
               Backend::kName;
  });
}

template <c10::DispatchKey kKey>
void pass_or_resolve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  if (!is_for_our_group(torch::jit::last(*stack, count), keys)) {
    // Other backends get what torch's fallback would have given them.
    const auto resolve = [](const at::Tensor& tensor) {
      return kKey == c10::DispatchKey::Conjugate ? tensor.resolve_conj() : tensor.resolve_neg();
    };
    for (c10::IValue& argument : std::span(*stack).last(count)) {
      if (argument.isTensor()) {
        argument = resolve(argument.toTensor());
      } else if (argument.isTensorList()) {
        std::vector<at::Tensor> tensors = argument.toTensorVector();
        std::ranges::transform(tensors, tensors.begin(), resolve);
        argument = tensors;
      }
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

template <c10::DispatchKey kKey>
void register_for_collectives() {
  // A registration lasts as long as its library.
  static auto* const library = new torch::Library(torch::Library::IMPL, "c10d", kKey, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name.starts_with("c10d::") && name.overload_name.empty()) {
      library->impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&pass_or_resolve<kKey>>());
    }
  }
}

}  // namespace

void pass_lazy_views_through() {
  register_for_collectives<c10::DispatchKey::Conjugate>();
  register_for_collectives<c10::DispatchKey::Negative>();
}

}  // namespace myext

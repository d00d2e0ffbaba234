#include "c10d/dispatch.h"

#include <c10/core/TensorOptions.h>
#include <torch/library.h>

#include <set>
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

// The ops and keys for which torch has no kernel, and we have registered one.
std::set<std::pair<std::string, c10::DispatchKey>>& own_kernels() {
  static std::set<std::pair<std::string, c10::DispatchKey>> kernels;
  return kernels;
}

[[noreturn]] void explain_layout(const std::string& op, c10::DispatchKey key) {
  C10_THROW_ERROR(
      NotImplementedError,
      c10::str("myext: ", op, " cannot take a ", key,
               " tensor. all_reduce takes it after to_sparse_coo(), and every call after to_dense()."));
}

void refuse_layout(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_for_our_group(torch::jit::last(*stack, op.schema().arguments().size()), keys), "Could not run '",
      op.schema().name(), "' with arguments from the '", keys.highestPriorityTypeId(), "' backend.");
  explain_layout(op.schema().name(), keys.highestPriorityTypeId());
}

template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kKernel>
void register_for_collectives(c10::DispatchKey key) {
  // A registration lasts as long as its library.
  auto* const library = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("c10d::") || !name.overload_name.empty()) continue;
    if (const auto op = dispatcher.findOp(name); op && !op->hasKernelForDispatchKey(key)) {
      library->impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<kKernel>());
      own_kernels().emplace(name.name, key);
    }
  }
}

}  // namespace

void pass_lazy_views_through() {
  using enum c10::DispatchKey;
  register_for_collectives<&pass_or_resolve<Conjugate>>(Conjugate);
  register_for_collectives<&pass_or_resolve<Negative>>(Negative);
}

void explain_sparse_layouts() {
  using enum c10::DispatchKey;
  for (c10::DispatchKey key : {SparseCPU, SparseCUDA, SparseCsrCPU, SparseCsrCUDA}) {
    register_for_collectives<&refuse_layout>(key);
  }
}

void check_layout(const std::string& op, const at::Tensor& tensor) {
  if (tensor.layout() == c10::kStrided) return;
  const c10::DispatchKey key =
      c10::computeDispatchKey(tensor.scalar_type(), tensor.layout(), tensor.device());
  if (own_kernels().contains({op, key})) explain_layout(op, key);
}

}  // namespace myext

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/resize_native.h>
#include <torch/library.h>

#include "memory.h"
#include "streams.h"

// ATen's operators on the device: the CPU's kernels, run by the current stream.
namespace stand_in {

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                        std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_generic(sizes, &CachingAllocator::instance(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                                std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_strided_generic(sizes, strides, &CachingAllocator::instance(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

inline const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), tensor.storage_offset());
  if (sizes != tensor.sizes() && bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return at::native::resize_(tensor, sizes, format);
}

inline void record_stream(at::Tensor& tensor, c10::Stream stream) {
  CachingAllocator::instance().record_stream(tensor.storage().data_ptr(), stream);
}

// With the waits of CUDA's copy, and no more.
inline at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return to;
  if (from.is_cpu() && !to.is_non_overlapping_and_dense())  // Only the first of the two steps blocks.
    return to.copy_(at::empty_like(to).copy_(from, non_blocking));
  if (to.is_cpu() && !from.is_contiguous() && (from.is_conj() || from.is_neg())) {
    const at::Tensor resolved = from.contiguous();  // CUDA's fault: it sets the bits again.
    resolved._set_conj(from.is_conj());
    resolved._set_neg(from.is_neg());
    return copy(to, resolved, non_blocking);
  }
  const c10::Stream source = current_stream((from.is_cpu() ? to : from).device());
  const c10::Stream target = current_stream((to.is_cpu() ? from : to).device());
  const at::Tensor& host = from.is_cpu() ? from : to;
  const bool pinned = host.storage().allocator() == &PinnedAllocator::instance();
  if (source != target) Event(target).block(source);
  queue_of(source).push([to = host_view(to, Access::kWrite), from = host_view(from, Access::kRead),
                         kept = pinned ? host.storage() : c10::Storage()] { to.copy_(from); });
  if (source != target) Event(source).block(target);
  if (host.is_cpu() && !(non_blocking && pinned)) Event(source).synchronize();
  return to;
}

inline at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return to.resize_(from.sizes()).copy_(from);
}

// An operator's arguments as its kernel takes them.
class Launch {
 public:
  Launch(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t index = 0; index < arguments.size(); ++index) {
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      const Access access = alias != nullptr && alias->isWrite() ? Access::kWrite : Access::kRead;
      if (access == Access::kWrite) outputs.push_back(arguments[index]);
      stack.push_back(convert(arguments[index], access));
    }
  }

  torch::jit::Stack stack;
  std::vector<c10::IValue> outputs;
  c10::Device device = kType;
  bool outputs_are_sized = true;

 private:
  c10::IValue convert(const c10::IValue& value, Access access) {
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const c10::IValue& element : value.toListRef()) list.push_back(convert(element, access));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_cpu()) return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    TORCH_CHECK(!device.has_index() || device == tensor.device(), "tensors on two devices in one operator");
    device = tensor.device();
    if (access == Access::kWrite && tensor.numel() == 0) outputs_are_sized = false;
    return host_view(tensor, access);
  }
};

// Most operators that return a new tensor allocate it and come here as their out= form. The host waits only
// for the others, whose result has a size that only the kernel knows.
inline void run_dense(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto is_argument = [](const c10::Argument& result) { return result.alias_info() != nullptr; };
  const bool is_view = !schema.is_mutable() && std::ranges::any_of(schema.returns(), is_argument);
  if (is_view || op.hasTag(at::Tag::inplace_view))
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  Launch launch(schema, torch::jit::last(*stack, schema.arguments().size()));
  if (!schema.is_mutable() || !launch.outputs_are_sized ||
      !std::ranges::all_of(schema.returns(), is_argument))
    return at::native::cpu_fallback(op, stack);
  queue_of(current_stream(launch.device)).push([op, arguments = std::move(launch.stack)]() mutable {
    op.callBoxed(arguments);
  });
  torch::jit::drop(*stack, schema.arguments().size());
  stack->insert(stack->end(), launch.outputs.end() - std::ssize(schema.returns()), launch.outputs.end());
}

inline void run_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

inline at::Tensor to_dense(const at::Tensor& sparse, std::optional<at::ScalarType> dtype,
                           std::optional<bool> masked_grad) {
  return sparse.cpu().to_dense(dtype, masked_grad).to(sparse.device());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("record_stream", record_stream);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_dense>());
}

// Enough to make, copy and take apart sparse tensors, for which the CPU's kernels only call dense operators.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (const char* name :
       {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty.memory_format",
        "empty_like", "copy_", "copy_sparse_to_sparse_", "sparse_dim", "dense_dim", "_nnz", "_indices",
        "indices", "values", "_values", "is_coalesced", "_coalesced_", "sparse_resize_and_clear_"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_sparse>());
  library.impl("_to_dense", to_dense);
}

TORCH_LIBRARY_IMPL(c10d, SparsePrivateUse1, library) {
  library.impl("allreduce_", torch::CppFunction::makeFromBoxedFunction<&run_sparse>());
}

}  // namespace stand_in

#include "op/staging.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "op/integer_mean.h"

namespace myext {
namespace {

struct Extent {
  uintptr_t begin;
  uintptr_t end;
  size_t part;
  bool own;
};

template <class Visit>
void visit_extents(const Side& side, size_t part, int rank, const Visit& visit) {
  uintptr_t begin = 0;
  for (size_t index = 0; index < side.counts.size(); ++index) {
    if (index < side.tensors.size())
      begin = reinterpret_cast<uintptr_t>(side.tensors[index].const_data_ptr());
    const uintptr_t end = begin + side.counts[index] * side.tensors.front().element_size();
    const bool own = side.counts.size() == 1 || std::cmp_equal(index, rank);
    if (begin != end) visit(Extent{begin, end, part, own}, std::min(index, side.tensors.size() - 1));
    begin = end;
  }
}

// ATen can neither copy nor fill every dtype that we can move, but it can integers of the same width.
DType plain_dtype(const at::Tensor& tensor) {
  const int64_t width = tensor.element_size();
  if (width > 2) return tensor.scalar_type();
  return width == 1 ? at::kByte : at::kShort;
}

void copy_elements(const at::Tensor& to, const at::Tensor& from) {
  const PlainTensorOps plain;
  const DType dtype = plain_dtype(to);
  const bool is_lazy = from.is_conj() || from.is_neg();
  if (is_lazy && to.device() != from.device()) {
    to.copy_(from.resolve_conj().resolve_neg());  // CUDA's copy would apply them twice to a strided tensor.
  } else if (is_lazy || dtype == to.scalar_type() || to.is_conj() || to.is_neg()) {
    to.copy_(from);
  } else {
    to.view(dtype).copy_(from.view(dtype));
  }
}

}  // namespace

PlainTensorOps::PlainTensorOps()
    : guard_(c10::default_included_set,
             c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                 c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::PythonTLSSnapshot})) {}

Staging::Staging(Op& op, c10::Device device, Aliasing aliasing, int rank)
    : device_(device), ranks_(op.ranks) {
  for (Part& part : op.parts) {
    stage(part);
    if (part.reduce_kind(op.signature) != op.signature.reduce) widen(part);
  }
  separate(op, aliasing, rank);
}

at::Tensor Staging::scratch_like(const at::Tensor& tensor) const {
  const PlainTensorOps plain;
  const bool pinned = device_.is_cpu() && !tensor.is_cpu();
  // With deterministic algorithms on, ATen fills what it allocates.
  const DType dtype = plain_dtype(tensor);
  const at::Tensor scratch =
      at::empty(tensor.sizes(), at::dtype(dtype).device(device_).pinned_memory(pinned));
  return dtype == tensor.scalar_type() ? scratch : scratch.view(tensor.scalar_type());
}

void Staging::stage(Part& part) {
  const auto usable = [&](const at::Tensor& tensor) {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() && tensor.device() == device_;
  };
  const bool in_place = part.is_in_place();
  for (at::Tensor& tensor : part.in.tensors) {
    if (usable(tensor)) continue;
    at::Tensor copy = scratch_like(tensor);
    copy_elements(copy, tensor);
    tensor = std::move(copy);
  }
  for (at::Tensor& tensor : part.out.tensors) {
    if (usable(tensor)) continue;
    outputs_.emplace_back(tensor, in_place ? part.in.tensors[0] : scratch_like(tensor));
    tensor = outputs_.back().second;
  }
}

void Staging::widen(Part& part) {
  const PlainTensorOps plain;
  const bool in_place = part.is_in_place();
  const int64_t words = words_per_element(part.any_tensor());
  for (at::Tensor& tensor : part.in.tensors) tensor = widen_for_mean(tensor);
  for (at::Tensor& tensor : part.out.tensors) {
    const at::Tensor& input = part.in.tensors[0];
    means_.emplace_back(tensor, in_place ? input : input.new_empty({tensor.numel() * words}));
    tensor = means_.back().second;
  }
  for (Side* side : {&part.in, &part.out}) {
    for (int64_t& count : side->counts) count *= words;
  }
}

void Staging::separate(Op& op, Aliasing aliasing, int rank) {
  if (op.parts.size() == 1 &&
      (op.parts[0].is_in_place() || op.parts[0].in.empty() || op.parts[0].out.empty()))
    return;
  c10::SmallVector<Extent, 16> outputs;
  for (size_t part = 0; part < op.parts.size(); ++part) {
    visit_extents(op.parts[part].out, part, rank,
                  [&](const Extent& extent, size_t) { outputs.push_back(extent); });
  }
  std::ranges::sort(outputs, {}, &Extent::begin);
  // Outputs may overlap each other, so the search needs the furthest end up to each one.
  c10::SmallVector<uintptr_t, 16> reach;
  for (const Extent& output : outputs)
    reach.push_back(std::max(output.end, reach.empty() ? 0 : reach.back()));

  const auto endangered = [&](const Extent& input) {
    for (size_t index = std::ranges::upper_bound(reach, input.begin) - reach.begin();
         index < outputs.size() && outputs[index].begin < input.end; ++index) {
      const Extent& output = outputs[index];
      const bool tolerated = output.begin == input.begin && output.part == input.part &&
                             (aliasing == Aliasing::kSameStart || (input.own && output.own));
      if (output.end > input.begin && !tolerated) return true;
    }
    return false;
  };
  for (size_t part = 0; part < op.parts.size(); ++part) {
    Side& in = op.parts[part].in;
    c10::SmallVector<size_t, 4> unsafe;
    visit_extents(in, part, rank, [&](const Extent& input, size_t tensor) {
      if (endangered(input) && (unsafe.empty() || unsafe.back() != tensor)) unsafe.push_back(tensor);
    });
    for (size_t tensor : unsafe) {
      at::Tensor copy = scratch_like(in.tensors[tensor]);
      copy_elements(copy, in.tensors[tensor]);
      in.tensors[tensor] = std::move(copy);
    }
  }
}

void Staging::write_back() const {
  for (const auto& [means, sums] : means_) {
    const PlainTensorOps plain;
    narrow_to_mean(sums, ranks_, means);
  }
  for (const auto& [tensor, stand_in] : outputs_) copy_elements(tensor, stand_in);
}

}  // namespace myext

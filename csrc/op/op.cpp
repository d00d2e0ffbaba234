#include "op/op.h"

#include <algorithm>
#include <numeric>

namespace myext {
namespace {

std::string list_counts(const Side& side) {
  std::string text;
  for (int64_t count : side.counts) text += (text.empty() ? "" : ", ") + std::to_string(count);
  return "[" + text + "]";
}

std::string details_of(const Op& op) {
  if (op.parts.empty()) return op.details.value_or("");
  const Part& first = op.parts.front();
  if (op.parts.size() > 1) {
    std::string text;
    for (const Part& part : op.parts) {
      const int64_t count = (op.signature.kind == Kind::kReduceScatter ? part.out : part.in).total();
      text += (text.empty() ? ", coalesced from " : ", ") + name_of(part.any_tensor().scalar_type()) + "[" +
              std::to_string(count) + "]";
    }
    return text;
  }
  switch (op.signature.kind) {
    case Kind::kAllGather:
    case Kind::kGather:
      return first.out.is_even() ? "" : " in pieces of " + list_counts(first.out);
    case Kind::kReduceScatter:
    case Kind::kScatter:
      return first.in.is_even() ? "" : " in pieces of " + list_counts(first.in);
    case Kind::kAllToAll:
      if (first.in.is_even() && first.in.counts == first.out.counts) return "";
      return ", sends " + list_counts(first.in) + ", expects " + list_counts(first.out);
    default:
      return "";
  }
}

std::vector<at::Tensor> tensors_of(const Op& op, Side Part::* side) {
  std::vector<at::Tensor> tensors;
  for (const Part& part : op.parts) {
    tensors.insert(tensors.end(), (part.*side).tensors.begin(), (part.*side).tensors.end());
  }
  return tensors;
}

void cut(const Side& side, bool written, std::vector<Bytes>& pieces) {
  pieces.clear();
  std::byte* next = nullptr;
  for (size_t index = 0; index < side.counts.size(); ++index) {
    if (index < side.tensors.size()) {
      // Asking for a mutable pointer would copy an input that is shared copy-on-write.
      const at::Tensor& tensor = side.tensors[index];
      next = static_cast<std::byte*>(written ? tensor.mutable_data_ptr()
                                             : const_cast<void*>(tensor.const_data_ptr()));
    }
    next += pieces.emplace_back(next, side.counts[index] * side.tensors.front().element_size()).size();
  }
}

}  // namespace

bool Side::is_even() const { return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end(); }

int64_t Side::total() const { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

Op Op::outline() const { return {.signature = signature, .timeout = timeout, .details = details_of(*this)}; }

Call Op::call(uint64_t sequence) const {
  return {signature, sequence, [this] { return details_of(*this); }};
}

uint64_t Op::bytes() const {
  uint64_t bytes = 0;
  for (const Part& part : parts) bytes += std::max(part.in.bytes(), part.out.bytes());
  return bytes;
}

std::vector<at::Tensor> Op::inputs() const {
  std::vector<at::Tensor> inputs = tensors_of(*this, &Part::in);
  return inputs.empty() ? tensors_of(*this, &Part::out) : inputs;
}

std::vector<at::Tensor> Op::results() const {
  std::vector<at::Tensor> outputs = tensors_of(*this, &Part::out);
  return outputs.empty() && signature.kind != Kind::kGather ? tensors_of(*this, &Part::in) : outputs;
}

algorithms::Step StepBuilder::build(const Signature& signature, const Part& part, int ranks,
                                    const double* factors) {
  cut(part.out, true, outputs_);  // First, since it may move the data of a tensor that is on both sides.
  cut(part.in, false, inputs_);
  const ReduceKind kind = part.reduce_kind(signature);
  const kernels::Reduction reduction{.kind = kind,
                                     .dtype = part.any_tensor().scalar_type(),
                                     .weights = kind == ReduceKind::kPremulSum ? factors : nullptr,
                                     .divisor = kind == ReduceKind::kAvg ? ranks : 1.0};
  return {signature.kind, signature.root, reduction, inputs_, outputs_};
}

}  // namespace myext

#include "op/lowering.h"

#include <ATen/EmptyTensor.h>

#include <cmath>
#include <limits>
#include <utility>

#include "op/overlap.h"

namespace myext {

thread_local bool inside_trace = false;

namespace {

Side whole(const at::Tensor& tensor) {
  Side side;
  side.tensors.push_back(tensor);
  side.counts.push_back(tensor.numel());
  return side;
}

size_t storage_needed(const at::Tensor& tensor) {
  if (tensor.numel() != 0 && tensor.is_contiguous()) {
    return (tensor.storage_offset() + tensor.numel()) * tensor.element_size();
  }
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                          tensor.storage_offset());
}

uint64_t transfer_hash(int from, int to, int64_t count) { return mix(mix(mix(0, from), to), count); }

}  // namespace

Lowering::Lowering(const Topology& topology, Kind kind) : topology_(topology) {
  op_.ranks = topology.size();
  op_.signature.kind = kind;
  op_.signature.traced = inside_trace ? 1 : 0;
}

void Lowering::reject(const std::string& reason) const {
  C10_THROW_ERROR(ValueError, c10::str("myext: ", name_of(op_.signature.kind), ": ", reason));
}

void Lowering::require_pairs(size_t outputs, size_t inputs) const {
  if (outputs != inputs) reject(c10::str("the lists have ", outputs, " outputs for ", inputs, " inputs"));
}

void Lowering::set_waiting(bool blocking, Duration timeout) {
  op_.blocking = blocking;
  if (timeout > Duration::zero()) op_.timeout = timeout;
}

void Lowering::set_reduction(ReduceKind reduce, double factor) {
  op_.signature.reduce = reduce;
  // The bfloat16 kernel relies on NaNs having no low bits.
  op_.signature.factor = std::isnan(factor) ? std::numeric_limits<double>::quiet_NaN() : factor;
}

void Lowering::set_root(int64_t root, const char* role) {
  if (root < 0 || root >= topology_.size()) {
    reject(c10::str("the ", role, " rank ", root, " is outside ", topology_.title(), ", whose size is ",
                    topology_.size()));
  }
  op_.signature.root = static_cast<int32_t>(root);
}

// Whether this rank holds the side that has a piece for each rank.
bool Lowering::has_list() const {
  return op_.signature.root == kNoRank || op_.signature.root == topology_.rank();
}

Side Lowering::listed(const Tensors& tensors, const char* role) const {
  if (std::cmp_not_equal(tensors.size(), topology_.size())) {
    reject(c10::str("the ", role, " list has length ", tensors.size(), ", but the group's size is ",
                    topology_.size()));
  }
  Side side;
  for (const at::Tensor& tensor : tensors) {
    side.tensors.push_back(tensor);
    side.counts.push_back(tensor.numel());
  }
  return side;
}

Side Lowering::listed_at_root(const TensorLists& lists, const at::Tensor& own, const char* role) const {
  static const Tensors kNone;
  const Tensors& tensors = lists.empty() ? kNone : only(lists);
  if (!has_list()) {
    if (!tensors.empty()) reject(c10::str("only the root takes an ", role, " list"));
    return {};
  }
  const int rank = topology_.rank();
  if (std::cmp_equal(tensors.size(), topology_.size()) && tensors[rank].numel() != own.numel()) {
    reject(c10::str("tensor ", rank, " of the ", role, " list has size ", tensors[rank].sizes(),
                    ", but this rank's tensor has size ", own.sizes()));
  }
  return listed(tensors, role);
}

Side Lowering::stacked(const at::Tensor& tensor, const at::Tensor& piece, const char* role) const {
  if (!has_list()) return {};
  if (tensor.numel() != piece.numel() * topology_.size()) {
    reject(c10::str("the ", role, " has size ", tensor.sizes(), ", but must hold ", topology_.size(),
                    " tensors of size ", piece.sizes()));
  }
  Side side = whole(tensor);
  side.counts.assign(topology_.size(), piece.numel());
  return side;
}

Side Lowering::split(const at::Tensor& tensor, c10::IntArrayRef splits, const char* role) const {
  const int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  Side side = whole(tensor);
  if (splits.empty()) {
    if (rows % topology_.size() != 0) {
      reject(c10::str("the ", role, " has size ", tensor.sizes(),
                      ", whose first dimension does not split into ", topology_.size(), " equal parts"));
    }
    side.counts.assign(topology_.size(), tensor.numel() / topology_.size());
    return side;
  }
  side.counts.assign(splits.begin(), splits.end());
  if (std::cmp_not_equal(splits.size(), topology_.size()) ||
      std::ranges::any_of(splits, [&](int64_t size) { return size < 0 || size > rows; }) ||
      side.total() != rows) {
    reject(c10::str("the ", role, " split sizes ", splits, " must be ", topology_.size(),
                    " non-negative numbers that add up to ", rows, ", the size of its first dimension"));
  }
  for (int64_t& count : side.counts) count *= rows == 0 ? 0 : tensor.numel() / rows;
  return side;
}

Lowering& Lowering::in_place(const at::Tensor& tensor) {
  const bool is_root = op_.signature.root == topology_.rank();
  if (op_.signature.kind == Kind::kBroadcast) {
    return add(is_root ? Part{whole(tensor), {}} : Part{{}, whole(tensor)});
  }
  return add({whole(tensor), has_list() ? whole(tensor) : Side{}});
}

Lowering& Lowering::sparse(const at::Tensor& tensor) {
  op_.signature.kind = Kind::kSparseAllReduce;
  const ReduceKind reduce = op_.signature.reduce;
  if (reduce != ReduceKind::kSum && reduce != ReduceKind::kAvg && reduce != ReduceKind::kPremulSum) {
    reject(c10::str("sparse tensors cannot be reduced with ", name_of(reduce)));
  }
  if (is_integer_mean(tensor.scalar_type(), reduce))
    reject("AVG of a sparse tensor needs floats; use SUM, or to_dense()");
  op_.signature.layout = mix(0, tensor.sparse_dim());
  for (int64_t size : tensor.sizes()) op_.signature.layout = mix(op_.signature.layout, size);
  return add({whole(tensor), whole(tensor)});
}

Lowering& Lowering::message(const at::Tensor& tensor, std::optional<int64_t> peer, int tag) {
  op_.tag = tag;
  const bool sending = op_.signature.kind == Kind::kSend;
  if (peer) set_root(*peer, sending ? "destination" : "source");
  return add(sending ? Part{whole(tensor), {}} : Part{{}, whole(tensor)});
}

Lowering& Lowering::gather(const TensorLists& outputs, const at::Tensor& input) {
  return add({whole(input), listed_at_root(outputs, input, "output")});
}

Lowering& Lowering::gather(const at::Tensor& output, const at::Tensor& input) {
  return add({whole(input), stacked(output, input, "output")});
}

Lowering& Lowering::scatter(const at::Tensor& output, const TensorLists& inputs) {
  return add({listed_at_root(inputs, output, "input"), whole(output)});
}

Lowering& Lowering::scatter(const at::Tensor& output, const at::Tensor& input) {
  return add({stacked(input, output, "input"), whole(output)});
}

Lowering& Lowering::all_to_all(const Tensors& outputs, const Tensors& inputs) {
  return add({listed(inputs, "input"), listed(outputs, "output")});
}

Lowering& Lowering::all_to_all(const at::Tensor& output, const at::Tensor& input,
                               c10::IntArrayRef output_splits, c10::IntArrayRef input_splits) {
  return add({split(input, input_splits, "input"), split(output, output_splits, "output")});
}

void Lowering::check_tensor(const at::Tensor& tensor, const at::Tensor& first, bool written) const {
  if (tensor.scalar_type() != first.scalar_type()) {
    reject(c10::str("the tensors must have one dtype, got ", name_of(first.scalar_type()), " and ",
                    name_of(tensor.scalar_type())));
  }
  // Only a dry run has meta tensors, which stand for those of any device.
  if (tensor.device() != op_.device && !tensor.is_meta() && !op_.device.is_meta()) {
    reject(c10::str("the tensors must be on one device, got ", op_.device, " and ", tensor.device()));
  }
  if (op_.signature.kind == Kind::kSparseAllReduce) return;
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    reject(c10::str("only dense tensors are supported, and sparse COO ones in all_reduce; got ",
                    tensor.toString()));
  }
  if (tensor.storage().nbytes() < storage_needed(tensor)) {
    reject(c10::str("the storage of a tensor of size ", tensor.sizes(), " has been freed or shrunk"));
  }
  if (written && !tensor.is_contiguous() && overlaps_itself(tensor.sizes(), tensor.strides())) {
    reject(c10::str("cannot write to a tensor whose elements share memory (size ", tensor.sizes(),
                    ", strides ", tensor.strides(), "); clone it first"));
  }
}

Lowering& Lowering::add(Part&& part) {
  const at::Tensor& first = part.any_tensor();
  if (op_.parts.empty()) {
    op_.device = first.device();
    op_.signature.dtype = first.scalar_type();
  }
  for (const at::Tensor& tensor : part.in.tensors) check_tensor(tensor, first, false);
  for (const at::Tensor& tensor : part.out.tensors) check_tensor(tensor, first, true);
  const ReduceKind reduce = op_.signature.reduce;
  if (reduce != ReduceKind::kNone && !can_reduce(first.scalar_type(), reduce)) {
    reject(c10::str("the op ", name_of(reduce), " is not defined for dtype ", name_of(first.scalar_type())));
  }
  sign(part);
  op_.parts.push_back(std::move(part));
  return *this;
}

void Lowering::sign(const Part& part) {
  Signature& signature = op_.signature;
  const int me = topology_.rank();
  const at::Tensor& first = part.any_tensor();
  for (const Side* side : {&part.in, &part.out}) {
    for (int64_t count : side->counts) {
      signature.longest_piece = std::max<uint64_t>(signature.longest_piece, count * first.element_size());
    }
  }
  if (signature.kind == Kind::kAllToAll) {
    if (part.in.counts[me] != part.out.counts[me]) {
      reject(c10::str("the split sizes have this rank send itself ", part.in.counts[me],
                      " elements, but expect ", part.out.counts[me]));
    }
    for (int rank = 0; rank < topology_.size(); ++rank) {
      signature.balance +=
          transfer_hash(me, rank, part.in.counts[rank]) - transfer_hash(rank, me, part.out.counts[rank]);
    }
    signature.count = part.in.total();
    return;
  }
  if (is_pairwise(signature.kind)) {
    const bool gathers = signature.kind == Kind::kGather;
    const auto& listed = (gathers ? part.out : part.in).counts;
    signature.count = (gathers ? part.in : part.out).total();
    signature.balance = transfer_hash(me, signature.root, signature.count);
    for (int rank = 0; std::cmp_less(rank, listed.size()); ++rank) {
      signature.balance -= transfer_hash(rank, signature.root, listed[rank]);
    }
    return;
  }
  // The side with the most pieces says all that there is to agree on.
  const Side& side = part.in.counts.size() >= part.out.counts.size() ? part.in : part.out;
  const bool even = side.is_even();
  signature.count += even ? side.counts.front() : side.total();
  if (!even) {
    for (int64_t count : side.counts) signature.layout = mix(signature.layout, count);
  }
  if (!op_.parts.empty()) {
    signature.layout = mix(mix(signature.layout, side.counts.front()), static_cast<int>(first.scalar_type()));
  }
}

Op&& Lowering::finish() {
  op_.signature.on_gpu = op_.device.is_cpu() ? 0 : 1;
  return std::move(op_);
}

}  // namespace myext

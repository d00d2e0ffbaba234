#include "transport/sparse.h"

#include <ATen/ATen.h>

#include <numeric>

#include "op/lowering.h"
#include "transport/fold.h"

namespace myext {
namespace {

// Every rank's tensor, joined along the first dimension. `rows` has each rank's size in it.
std::pair<at::Tensor, Tensors> room_for_all(const at::Tensor& own, const std::vector<int64_t>& rows) {
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  const at::Tensor all = at::empty(sizes, own.options());
  return {all, all.split_with_sizes(rows)};
}

}  // namespace

void sparse_all_reduce(HostTransport& host, const Op& op, const WaitPolicy& policy) {
  const Topology& topology = host.topology();
  const PlainTensorOps plain;
  const at::Tensor& tensor = op.parts.front().any_tensor();
  const at::Tensor own = tensor.cpu();
  const DType stored = arithmetic_type(own.scalar_type());
  const DType wide = accumulator_type(stored);
  host.compare(op, policy);

  const auto all_gather = [&](const at::Tensor& piece, const std::vector<int64_t>& rows) {
    const auto [all, pieces] = room_for_all(piece, rows);
    Op gather = Lowering(topology, Kind::kAllGather).gather(TensorLists{pieces}, piece).finish();
    host.run(gather, policy);
    return all;
  };
  const at::Tensor counts =
      all_gather(at::full({1}, own._nnz(), at::kLong), std::vector<int64_t>(topology.size(), 1));
  const std::vector<int64_t> rows(counts.const_data_ptr<int64_t>(),
                                  counts.const_data_ptr<int64_t>() + counts.numel());
  const bool scaled = op.signature.reduce == ReduceKind::kPremulSum;
  const at::Tensor indices = all_gather(own._indices().t(), rows).t().contiguous();
  const at::Tensor entries = own._values().view(stored);
  const at::Tensor values = all_gather(scaled ? entries.to(wide) * op.signature.factor : entries, rows);

  const at::Tensor sum =
      at::_sparse_coo_tensor_unsafe(indices, values.to(wide), own.sizes(), own.options().dtype(wide))
          .coalesce();
  if (op.signature.reduce == ReduceKind::kAvg) sum._values().div_(topology.size());
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(sum._indices().to(tensor.device()),
                                    sum._values().to(tensor.device(), stored).view(tensor.scalar_type()),
                                    own.sizes(), tensor.options(), /*is_coalesced=*/true));
}

}  // namespace myext

#include "transport/nccl/nccl_calls.h"

#include "transport/fold.h"

namespace myext {
namespace {

using Tensors = std::vector<at::Tensor>;

bool is_nccl_float(DType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble;
}

bool is_nccl_integer(DType dtype) {
  return dtype == at::kLong || dtype == at::kInt || dtype == at::kByte || dtype == at::kChar;
}

bool is_nccl_dtype(DType dtype) { return is_nccl_float(dtype) || is_nccl_integer(dtype); }

bool nccl_reduces(DType dtype, ReduceKind kind) {
  if (kind == ReduceKind::kAnd || kind == ReduceKind::kOr || kind == ReduceKind::kXor) return false;
  return is_nccl_integer(dtype) ||
         (is_nccl_float(dtype) && kind != ReduceKind::kMin && kind != ReduceKind::kMax);
}

at::Tensor flat(const at::Tensor& tensor) {
  return tensor.dim() == 1 && tensor.stride(0) == 1 ? tensor : tensor.as_strided({tensor.numel()}, {1});
}

// In a dtype that NCCL knows.
at::Tensor movable(const at::Tensor& tensor) {
  return is_nccl_dtype(tensor.scalar_type()) ? flat(tensor) : flat(tensor).view(at::kByte);
}

Tensors movable_pieces(const Side& side) {
  Tensors pieces(side.tensors.begin(), side.tensors.end());
  if (side.is_cut()) pieces = flat(side.tensors.front()).split_with_sizes(side.counts);
  for (at::Tensor& piece : pieces) piece = movable(piece);
  return pieces;
}

// NCCL returns no Work for most blocking calls.
void join(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

std::vector<Tensors> list_if_any(const Side& side) {
  return side.empty() ? std::vector<Tensors>{} : std::vector<Tensors>{movable_pieces(side)};
}

}  // namespace

template <class Options>
Options NcclCalls::options() const {
  Options options;
  options.asyncOp = false;
  if constexpr (requires { options.rootRank; }) options.rootRank = signature_.root;
  if constexpr (requires { options.reduceOp; }) {
    const ReduceKind kind =
        signature_.reduce == ReduceKind::kPremulSum ? ReduceKind::kSum : signature_.reduce;
    options.reduceOp = static_cast<c10d::ReduceOp::RedOpType>(static_cast<int>(kind) - 1);
  }
  return options;
}

void NcclCalls::run() {
  for (const Part& part : op_.parts) {
    signature_.reduce = part.reduce_kind(op_.signature);
    if (signature_.reduce == ReduceKind::kNone) {
      join(move(part));
    } else if (nccl_reduces(part.any_tensor().scalar_type(), signature_.reduce)) {
      join(reduce(part));
    } else {
      move_and_fold(part);
    }
  }
}

Tensors NcclCalls::for_each_rank(const Tensors& pieces, const at::Tensor& nothing) const {
  if (std::cmp_equal(pieces.size(), nccl_.getSize())) return pieces;
  Tensors all(nccl_.getSize(), nothing);
  if (!pieces.empty()) all[signature_.root] = pieces[0];
  return all;
}

c10::intrusive_ptr<c10d::Work> NcclCalls::move(const Part& part) {
  if (signature_.kind == Kind::kAllGather && part.out.is_cut()) {
    at::Tensor output = movable(part.out.tensors[0]);
    at::Tensor input = movable(part.in.tensors[0]);
    return nccl_._allgather_base(output, input, options<c10d::AllgatherOptions>());
  }
  Tensors inputs = movable_pieces(part.in);
  Tensors outputs = movable_pieces(part.out);
  std::vector<Tensors> lists = list_if_any(part.out);
  switch (signature_.kind) {
    case Kind::kBroadcast:
      return nccl_.broadcast(inputs.empty() ? outputs : inputs, options<c10d::BroadcastOptions>());
    case Kind::kAllGather:
      return nccl_.allgather(lists, inputs, options<c10d::AllgatherOptions>());
    case Kind::kSend:
      return nccl_.send(inputs, signature_.root, 0);
    case Kind::kRecv:
      return nccl_.recv(outputs, signature_.root, 0);
    default:  // NCCL's own gather and scatter need equal sizes.
      if (signature_.root != kNoRank) {
        const at::Tensor nothing = at::empty({0}, (inputs.empty() ? outputs : inputs)[0].options());
        inputs = for_each_rank(inputs, nothing);
        outputs = for_each_rank(outputs, nothing);
      }
      return nccl_.alltoall(outputs, inputs, options<c10d::AllToAllOptions>());
  }
}

c10::intrusive_ptr<c10d::Work> NcclCalls::reduce(const Part& part) {
  Side in = part.in;
  if (signature_.reduce == ReduceKind::kPremulSum) {
    for (at::Tensor& tensor : in.tensors) tensor = tensor.mul(signature_.factor);
  }
  if (signature_.kind == Kind::kReduceScatter) {
    at::Tensor output = part.out.tensors[0];
    if (in.is_cut())
      return nccl_._reduce_scatter_base(output, in.tensors[0], options<c10d::ReduceScatterOptions>());
    Tensors outputs{flat(output)};
    std::vector<Tensors> inputs = list_if_any(in);
    return nccl_.reduce_scatter(outputs, inputs, options<c10d::ReduceScatterOptions>());
  }
  Tensors data{part.out.empty() ? in.tensors[0] : part.out.tensors[0]};
  if (!data[0].is_same(in.tensors[0])) data[0].copy_(in.tensors[0]);
  return signature_.kind == Kind::kReduce ? nccl_.reduce(data, options<c10d::ReduceOptions>())
                                          : nccl_.allreduce(data, options<c10d::AllreduceOptions>());
}

void NcclCalls::move_and_fold(const Part& part) {
  const int ranks = nccl_.getSize();
  const DType dtype = part.any_tensor().scalar_type();
  Side in = part.in;
  if (signature_.reduce == ReduceKind::kPremulSum) {  // Only this rank knows its factor.
    for (at::Tensor& tensor : in.tensors) {
      const at::Tensor scaled = at::empty({tensor.numel()}, tensor.options());
      fold_tensors({ReduceKind::kPremulSum, dtype, &signature_.factor}, {flat(tensor)}, scaled);
      tensor = scaled;
    }
  }
  Tensors inputs = movable_pieces(in);
  const at::Tensor nothing = at::empty({0}, inputs[0].options());
  Tensors received(ranks, nothing);
  inputs = signature_.kind == Kind::kAllReduce ? Tensors(ranks, inputs[0]) : for_each_rank(inputs, nothing);
  Tensors sources;
  if (!part.out.empty()) {
    sources = at::empty({ranks, part.out.total()}, part.any_tensor().options()).unbind();
    std::ranges::transform(sources, received.begin(), movable);
  }
  join(nccl_.alltoall(received, inputs, options<c10d::AllToAllOptions>()));
  if (part.out.empty()) return;
  const double divisor = signature_.reduce == ReduceKind::kAvg ? ranks : 1;
  fold_tensors({signature_.reduce, dtype, nullptr, divisor}, sources, flat(part.out.tensors[0]));
}

}  // namespace myext

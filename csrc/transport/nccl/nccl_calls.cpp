#include "transport/nccl/nccl_calls.h"

#include "transport/fold.h"
#include "transport/nccl/ordered_floats.h"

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

bool is_extremum(ReduceKind kind) { return kind == ReduceKind::kMin || kind == ReduceKind::kMax; }

bool nccl_reduces(DType dtype, ReduceKind kind) {
  if (kind == ReduceKind::kAnd || kind == ReduceKind::kOr || kind == ReduceKind::kXor) return false;
  return is_nccl_integer(dtype) || (is_nccl_float(dtype) && !is_extremum(kind));
}

// NCCL has no integers of 16 bits. Past this size, doubling the traffic costs more than a second call.
bool orders_as_integers(DType dtype, const Signature& signature) {
  constexpr size_t kLongestWidened = 256 * kKiB;
  return is_nccl_float(dtype) && is_extremum(signature.reduce) &&
         (c10::elementSize(dtype) > 2 || signature.longest_piece <= kLongestWidened);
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

c10::intrusive_ptr<c10d::Work> NcclCalls::post(int peer) {
  Tensors data{movable(op_.parts.front().any_tensor())};
  return signature_.kind == Kind::kSend ? nccl_.send(data, peer, 0) : nccl_.recv(data, peer, 0);
}

void NcclCalls::run() {
  for (const Part& part : op_.parts) {
    signature_.reduce = part.reduce_kind(op_.signature);
    const DType dtype = part.any_tensor().scalar_type();
    if (signature_.reduce == ReduceKind::kNone) {
      move(part);
    } else if (nccl_reduces(dtype, signature_.reduce)) {
      reduce(premultiplied(part.in), part.out);
    } else if (orders_as_integers(dtype, signature_)) {
      reduce_as_integers(part);
    } else {
      move_and_fold(part);
    }
  }
}

void NcclCalls::move(const Part& part) {
  if (signature_.kind == Kind::kAllGather && part.out.is_cut()) {
    at::Tensor output = movable(part.out.tensors[0]);
    at::Tensor input = movable(part.in.tensors[0]);
    return join(nccl_._allgather_base(output, input, options<c10d::AllgatherOptions>()));
  }
  Tensors inputs = movable_pieces(part.in);
  Tensors outputs = movable_pieces(part.out);
  switch (signature_.kind) {
    case Kind::kBroadcast:
      return join(nccl_.broadcast(inputs.empty() ? outputs : inputs, options<c10d::BroadcastOptions>()));
    case Kind::kAllGather: {
      if (std::ranges::count(part.out.counts, 0) > 1) {  // torch's new engine takes them for one tensor.
        inputs.resize(outputs.size(), at::Tensor(inputs[0]));
        return join(nccl_.alltoall(outputs, inputs, options<c10d::AllToAllOptions>()));
      }
      std::vector<Tensors> lists{std::move(outputs)};
      return join(nccl_.allgather(lists, inputs, options<c10d::AllgatherOptions>()));
    }
    case Kind::kGather:
      return move_with_root(true, inputs[0], outputs);
    case Kind::kScatter:
      return move_with_root(false, outputs[0], inputs);
    default:
      return join(nccl_.alltoall(outputs, inputs, options<c10d::AllToAllOptions>()));
  }
}

// The messages that torch's own gather and scatter are made of. Those need equal sizes.
void NcclCalls::move_with_root(bool gathers, const at::Tensor& own, const Tensors& pieces) {
  const int root = signature_.root;
  const bool is_root = nccl_.getRank() == root;
  std::vector<std::pair<int, at::Tensor>> messages;
  if (!is_root) messages.emplace_back(root, own);
  for (int rank = 0; is_root && rank < nccl_.getSize(); ++rank) {
    if (rank != root) messages.emplace_back(rank, pieces[rank]);
  }
  std::erase_if(messages, [](const auto& message) { return message.second.numel() == 0; });
  if (is_root && own.const_data_ptr() != pieces[root].const_data_ptr()) {
    gathers ? pieces[root].copy_(own) : own.copy_(pieces[root]);
  }
  if (messages.empty()) return;
  nccl_.startCoalescing();
  try {
    for (const auto& [peer, piece] : messages) {
      Tensors data{piece};
      gathers == is_root ? nccl_.recv(data, peer, 0) : nccl_.send(data, peer, 0);
    }
  } catch (const std::exception&) {  // Left open, the batch would swallow this thread's later calls.
    nccl_.endCoalescing();
    throw;
  }
  join(nccl_.endCoalescing());
}

// Only this rank knows its factor. One in a tensor is read by the device, so that the host need not wait.
Side NcclCalls::premultiplied(const Side& side) const {
  Side scaled = side;
  if (signature_.reduce != ReduceKind::kPremulSum) return scaled;
  for (at::Tensor& tensor : scaled.tensors) {
    const DType dtype = tensor.scalar_type();
    const DType real = c10::toRealValueType(dtype);
    const at::Tensor terms = flat(tensor).view(real).to(is_nccl_float(real) ? real : accumulator_type(real));
    const at::Tensor products =
        op_.factor.defined() ? terms.mul(op_.factor.to(terms.device())) : terms.mul(signature_.factor);
    tensor = products.to(real).view(dtype);
  }
  return scaled;
}

void NcclCalls::reduce(const Side& in, const Side& out) {
  if (signature_.kind == Kind::kReduceScatter) {
    Tensors outputs{flat(out.tensors[0])};
    if (in.is_cut()) {
      at::Tensor input = flat(in.tensors[0]);
      return join(nccl_._reduce_scatter_base(outputs[0], input, options<c10d::ReduceScatterOptions>()));
    }
    std::vector<Tensors> inputs{movable_pieces(in)};
    return join(nccl_.reduce_scatter(outputs, inputs, options<c10d::ReduceScatterOptions>()));
  }
  Tensors data{out.empty() ? in.tensors[0] : out.tensors[0]};
  if (!data[0].is_same(in.tensors[0])) flat(data[0]).copy_(flat(in.tensors[0]));
  join(signature_.kind == Kind::kReduce ? nccl_.reduce(data, options<c10d::ReduceOptions>())
                                        : nccl_.allreduce(data, options<c10d::AllreduceOptions>()));
}

void NcclCalls::reduce_as_integers(const Part& part) {
  const bool in_place = part.is_in_place();
  Side in = part.in;
  Side out = part.out;
  for (at::Tensor& tensor : in.tensors)
    tensor = to_ordered_integers(flat(tensor), signature_.reduce, in_place);
  if (out.empty()) return reduce(in, out);
  const at::Tensor result = flat(out.tensors[0]);
  const DType integer = in.tensors[0].scalar_type();
  if (in_place) {
    out.tensors[0] = in.tensors[0];
  } else {
    out.tensors[0] =
        result.element_size() > 2 ? result.view(integer) : result.new_empty(result.sizes(), integer);
  }
  reduce(in, out);
  from_ordered_integers(out.tensors[0], result);
}

// Each rank folds one slice, so the traffic is that of a ring, and the memory one more copy of the input.
void NcclCalls::move_and_fold(const Part& part) {
  const int ranks = nccl_.getSize();
  const int rank = nccl_.getRank();
  const bool scatters = signature_.kind == Kind::kReduceScatter;
  const auto slices_of = [&](const at::Tensor& tensor) {
    Tensors slices = flat(tensor).tensor_split(ranks);
    std::ranges::transform(slices, slices.begin(), movable);
    return slices;
  };
  const Side in = premultiplied(part.in);
  const at::Tensor& any = part.any_tensor();
  Tensors inputs = scatters ? movable_pieces(in) : slices_of(in.tensors[0]);
  const auto count = static_cast<int64_t>(inputs[rank].nbytes() / any.element_size());
  const Tensors terms = at::empty({ranks, count}, any.options()).unbind();
  Tensors received(ranks);
  std::ranges::transform(terms, received.begin(), movable);
  join(nccl_.alltoall(received, inputs, options<c10d::AllToAllOptions>()));

  const ReduceKind kind = signature_.reduce == ReduceKind::kPremulSum ? ReduceKind::kSum : signature_.reduce;
  const double divisor = kind == ReduceKind::kAvg ? ranks : 1;
  const at::Tensor folded = scatters ? flat(part.out.tensors[0]) : terms[0];
  fold_tensors({kind, any.scalar_type(), nullptr, divisor}, terms, folded);
  if (scatters) return;
  Tensors outputs = part.out.empty() ? Tensors() : slices_of(part.out.tensors[0]);
  if (signature_.kind == Kind::kReduce) return move_with_root(true, movable(folded), outputs);
  Tensors copies(ranks, movable(folded));
  join(nccl_.alltoall(outputs, copies, options<c10d::AllToAllOptions>()));
}

}  // namespace myext

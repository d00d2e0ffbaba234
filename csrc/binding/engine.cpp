#include "binding/engine.h"

#include <ATen/Parallel.h>

#include "gpu/fold.h"
#include "op/lowering.h"

namespace myext {
namespace {

void on_intra_op_threads(int tasks, const std::function<void(int)>& body) {
  at::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(static_cast<int>(task));
  });
}

// Every rank's tensor, joined along the first dimension. `rows` has each rank's size in it.
std::pair<at::Tensor, Tensors> room_for_all(const at::Tensor& own, const std::vector<int64_t>& rows) {
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  const at::Tensor all = at::empty(sizes, own.options());
  return {all, all.split_with_sizes(rows)};
}

}  // namespace

Engine::Engine(shm::Health& health, const cpu::Tuning& tuning, std::unique_ptr<gpu::Platform> platform)
    : health_(health),
      roster_(health.roster()),
      rounds_(health),
      slots_(rounds_, health, tuning, on_intra_op_threads),
      router_(health, rounds_, std::move(platform)) {}

void Engine::span_hosts(net::Network& network, bool compare_hosts) {
  hierarchy_ = std::make_unique<net::Hierarchy>(health_, rounds_, slots_, network, compare_hosts);
}

void Engine::run(Op& op, const shm::Patience& patience, int threads) {
  patience_ = patience;
  slots_.use_threads(threads);
  switch (op.signature.kind) {
    case Kind::kSparseAllReduce:
      return run_sparse(op);
    case Kind::kGpuSetup:
      transfer(op.call(), {});
      return router_.decide(op.device, *this);
    case Kind::kBarrier:
      await_gpu_work();
      return transfer(op.call(), {});
    default:
      break;
  }
  if (op.signature.on_gpu) {
    if (router_.nccl() != nullptr) return transfer(op.call(), {});  // Only to compare, ahead of NCCL.
    if (gpu::SharedDevice* shared = router_.shared()) return run_on_shared_device(op, *shared);
  }
  run_on_host(std::move(op));
}

void Engine::transfer(const Call& call, c10::ArrayRef<Part> parts) {
  const auto step = [&](const Part& part) {
    return steps_.build(call.signature, part, roster_.size(), rounds_.factors());
  };
  if (hierarchy_) {
    hierarchy_->begin(call, patience_, parts.empty());
    for (const Part& part : parts) hierarchy_->run(step(part));
    hierarchy_->end();
  } else {
    rounds_.begin(call, patience_);
    for (const Part& part : parts) cpu::run(slots_, step(part));
    rounds_.settle();
  }
}

void Engine::run_on_host(Op&& op) {
  const Staging staging(op, c10::kCPU, hierarchy_ ? Aliasing::kOwnPiece : Aliasing::kSameStart,
                        roster_.rank());
  transfer(op.call(), op.parts);
  staging.write_back();
}

void Engine::run_on_shared_device(Op& op, gpu::SharedDevice& shared) {
  transfer(op.call(), {});
  // Growing the buffer takes further calls, after which the rounds no longer know this one.
  const Signature tally = rounds_.tally();
  const std::vector<double> factors(rounds_.factors(), rounds_.factors() + roster_.seats());
  if (!shared.reserve(tally, *this)) return run_on_host(std::move(op));
  if (op.signature.kind == Kind::kAllToAll) transfer(op.call(), {});  // It reads its tally from them.
  shared.run(op, factors.data());
}

// Every rank gathers all entries in rank order and adds up those with equal indices.
void Engine::run_sparse(const Op& op) {
  const PlainTensorOps plain;
  const at::Tensor& tensor = op.parts.front().any_tensor();
  const at::Tensor own = tensor.cpu();
  const DType stored = gpu::arithmetic_type(own.scalar_type());
  const DType wide = gpu::accumulator_type(stored);
  transfer(op.call(), {});

  const auto all_gather = [&](const at::Tensor& piece, const std::vector<int64_t>& rows) {
    const auto [all, pieces] = room_for_all(piece, rows);
    run_on_host(Lowering(roster_, Kind::kAllGather).gather(TensorLists{pieces}, piece).finish());
    return all;
  };
  const at::Tensor counts =
      all_gather(at::full({1}, own._nnz(), at::kLong), std::vector<int64_t>(roster_.size(), 1));
  const std::vector<int64_t> rows(counts.const_data_ptr<int64_t>(),
                                  counts.const_data_ptr<int64_t>() + counts.numel());
  const bool scaled = op.signature.reduce == ReduceKind::kPremulSum;
  const at::Tensor indices = all_gather(own._indices().t(), rows).t().contiguous();
  const at::Tensor entries = own._values().view(stored);
  const at::Tensor values = all_gather(scaled ? entries.to(wide) * op.signature.factor : entries, rows);

  const at::Tensor sum =
      at::_sparse_coo_tensor_unsafe(indices, values.to(wide), own.sizes(), own.options().dtype(wide))
          .coalesce();
  if (op.signature.reduce == ReduceKind::kAvg) sum._values().div_(roster_.size());
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(sum._indices().to(tensor.device()),
                                    sum._values().to(tensor.device(), stored).view(tensor.scalar_type()),
                                    own.sizes(), tensor.options(), /*is_coalesced=*/true));
}

void Engine::await_gpu_work() {
  gpu::SharedDevice* shared = router_.shared();
  gpu::NcclRoute* nccl = router_.nccl();
  if (shared == nullptr && nccl == nullptr) return;
  // Polls, so that a dead peer or Ctrl-C still ends the wait.
  const Clock::time_point start = Clock::now();
  while (shared != nullptr ? !shared->idle() : nccl->collectives_pending()) {
    health_.throw_if_failed();
    if (patience_.check_interrupt != nullptr) patience_.check_interrupt(start);
    if (since(start) >= patience_.timeout) throw health_.time_out_collective(patience_.timeout);
    std::this_thread::sleep_for(since(start) < kTick ? 20us : 5ms);
  }
}

std::vector<std::string> Engine::exchange(const std::vector<std::string>& texts) {
  constexpr int64_t kMaxText = 4 * kKiB;
  const PlainTensorOps plain;
  const at::Tensor sent = at::zeros({roster_.size(), kMaxText}, at::kByte);
  const at::Tensor received = at::empty_like(sent);
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const std::string& text = texts[texts.size() == 1 ? 0 : rank];
    TORCH_CHECK(std::cmp_less(text.size(), kMaxText), "myext: a device description is too long");
    text.copy(static_cast<char*>(sent.data_ptr()) + rank * kMaxText, text.size());
  }
  run_on_host(Lowering(roster_, Kind::kAllToAll).all_to_all(received, sent, {}, {}).finish());
  std::vector<std::string> answers;
  for (int rank = 0; rank < roster_.size(); ++rank) {
    const char* text = static_cast<const char*>(received.const_data_ptr()) + rank * kMaxText;
    answers.emplace_back(text, strnlen(text, kMaxText));
  }
  return answers;
}

}  // namespace myext

#pragma once

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "links.h"
#include "memory.h"
#include "streams.h"

namespace stand_in {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The work that the current stream has when this is made. The host never waits for it.
class NcclWork final : public c10d::Work {
 public:
  explicit NcclWork(Tensors tensors)
      : tensors_(std::move(tensors)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_})) {
    future_->markCompleted(tensors_);
  }

  bool isCompleted() override { return end_.query(); }
  Tensors result() override { return tensors_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  void synchronize() override { end_.block(current_stream(device_)); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }

 private:
  const c10::Device device_ = current_stream().device();
  const Event end_{current_stream()};
  Tensors tensors_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// The calls of ProcessGroupNCCL that myext makes. Each only enqueues, and holds up its stream until all its
// peers have taken part or `abort` is called. A timeout shows only in `getError`.
class Nccl final : public c10d::Backend {
 public:
  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options("nccl") {}
    bool is_high_priority_stream = false;
  };

  Nccl(const std::string& folder, int rank, int size, std::chrono::milliseconds timeout)
      : Backend(rank, size), links_(std::make_shared<Links>(folder, rank)), timeout_(timeout) {}

  // For tests.
  std::atomic<bool> connected{false};
  std::atomic<bool> aborted{false};
  std::atomic<bool> has_error{false};
  std::atomic<int> rejected_peer{-1};
  bool batch_is_open() const { return batch_.has_value(); }

  WorkPtr broadcast(Tensors& data, const c10d::BroadcastOptions& options) override {
    const int root = static_cast<int>(options.rootRank);
    return collective(options, rank_ == root ? for_all(data[0]) : Tensors(), for_one(root, data[0]));
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    const auto is_uneven = [&](const at::Tensor& output) { return output.sizes() != inputs[0].sizes(); };
    // As torch does, whatever the options say.
    if (std::ranges::any_of(outputs[0], is_uneven))
      return run_aside(kAllRanks, with_all(for_all(inputs[0]), outputs[0]));
    return collective(options, for_all(inputs[0]), outputs[0]);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return collective(options, for_all(input), cut(output));
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return collective(options, inputs, outputs);
  }
  WorkPtr allreduce(Tensors& data, const c10d::AllreduceOptions& options) override {
    return reduction(options, for_all(data[0]), data[0]);
  }
  WorkPtr reduce(Tensors& data, const c10d::ReduceOptions& options) override {
    const Tensors inputs = for_one(options.rootRank, data[0]);
    return rank_ == options.rootRank ? reduction(options, inputs, data[0]) : collective(options, inputs, {});
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return reduction(options, inputs[0], outputs[0]);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return reduction(options, cut(input), output);
  }

  WorkPtr send(Tensors& data, int peer, int /*tag*/) override { return message({true, peer, data[0]}); }
  WorkPtr recv(Tensors& data, int peer, int /*tag*/) override { return message({false, peer, data[0]}); }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    const std::optional<std::vector<Transfer>> batch = std::exchange(batch_, std::nullopt);
    TORCH_CHECK(batch, "no batch is open");
    return batch->empty() ? nullptr : run_aside(kAllRanks, *batch);
  }

  void eagerConnectSingleDevice(at::Device /*device*/) override { connected = true; }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  c10::intrusive_ptr<Backend::Options> getBackendOptions() override {
    return c10::make_intrusive<Backend::Options>("nccl", timeout_);
  }
  c10d::ErrorType getError() override {
    if (has_error) return c10d::ErrorType::COMM_ERROR;
    const std::scoped_lock lock(mutex_);
    std::erase_if(pending_, [](const Pending& call) { return call.end.query(); });
    const auto is_late = [](const Pending& call) { return call.deadline < Clock::now(); };
    return std::ranges::any_of(pending_, is_late) ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::SUCCESS;
  }
  void abort() override {
    aborted = true;
    links_->abort();
  }
  void shutdown() override {
    std::unique_lock lock(mutex_);
    const std::vector<Pending> pending = pending_;
    lock.unlock();
    for (const Pending& call : pending) call.end.synchronize();
  }

 private:
  // Collectives and batches use the communicator of all ranks, and a lone message that of its two.
  static constexpr int kAllRanks = -1;

  struct Pending {
    Event end;
    Clock::time_point deadline;
  };

  Tensors for_all(const at::Tensor& tensor) const { return Tensors(size_, tensor); }
  Tensors for_one(int64_t peer, const at::Tensor& tensor) const {
    Tensors tensors(size_);
    tensors.at(peer) = tensor;
    return tensors;
  }
  Tensors cut(const at::Tensor& tensor) const {
    return tensor.view({size_, tensor.numel() / size_}).unbind();
  }

  // `inputs` and `outputs` are by peer, and may have gaps.
  std::vector<Transfer> with_all(Tensors inputs, Tensors outputs) const {
    inputs.resize(size_);
    outputs.resize(size_);
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size_; ++peer) {
      transfers.push_back({true, peer, inputs[peer]});
      transfers.push_back({false, peer, outputs[peer]});
    }
    return transfers;
  }

  template <class CallOptions>
  WorkPtr collective(const CallOptions& options, const Tensors& inputs, const Tensors& outputs) {
    TORCH_CHECK(!options.asyncOp, "the stand-in has collectives only on the current stream");
    enqueue(kAllRanks, with_all(inputs, outputs));
    return nullptr;
  }

  template <class CallOptions>
  WorkPtr reduction(const CallOptions& options, const Tensors& inputs, const at::Tensor& output) {
    const at::Tensor terms = at::empty({size_, output.numel()}, output.options());
    collective(options, inputs, terms.unbind());
    at::Tensor result = output.view(-1);
    // clang-format off
    switch (options.reduceOp.op_) {
      case c10d::ReduceOp::SUM:     at::sum_out(result, terms, 0); break;
      case c10d::ReduceOp::AVG:     at::mean_out(result, terms, 0); break;
      case c10d::ReduceOp::PRODUCT: at::prod_out(result, terms, 0); break;
      case c10d::ReduceOp::MIN:     at::amin_out(result, terms, 0); break;
      case c10d::ReduceOp::MAX:     at::amax_out(result, terms, 0); break;
      default:                      TORCH_CHECK(false, "NCCL has no such reduction");
    }
    // clang-format on
    const std::scoped_lock lock(mutex_);
    last_of_all_ranks_.emplace(current_stream(output.device()));
    return nullptr;
  }

  WorkPtr message(const Transfer& transfer) {
    TORCH_CHECK(transfer.peer != rejected_peer, "NCCL rejects the message");
    if (!batch_) return run_aside(transfer.peer, {transfer});
    batch_->push_back(transfer);
    return nullptr;
  }

  WorkPtr run_aside(int communicator, const std::vector<Transfer>& transfers) {
    const c10::Device device = transfers.front().data.device();
    std::unique_lock lock(mutex_);
    if (!streams_.contains(communicator)) streams_.emplace(communicator, pool_stream(device, false));
    const c10::Stream stream = streams_.at(communicator);
    lock.unlock();
    Event(current_stream(device)).block(stream);
    const c10::StreamGuard guard(stream);
    Tensors tensors;
    for (const Transfer& transfer : transfers) tensors.emplace_back(transfer.data).record_stream(stream);
    enqueue(communicator, transfers);
    return c10::make_intrusive<NcclWork>(std::move(tensors));
  }

  void enqueue(int communicator, std::vector<Transfer> transfers) {
    TORCH_CHECK(!aborted, "the NCCL communicator was aborted");
    c10::Device device = kType;
    for (auto& [sending, peer, data] : transfers) {
      TORCH_CHECK(!data.defined() || (data.is_privateuseone() && data.is_contiguous() && !data.is_conj()),
                  "NCCL takes only contiguous tensors on the device");
      if (data.defined()) device = data.device();
      data = data.defined() ? host_view(data, sending ? Access::kRead : Access::kWrite) : at::empty({0});
    }
    const c10::Stream stream = current_stream(device);
    const bool of_all = communicator == kAllRanks;
    const std::scoped_lock lock(mutex_);
    if (of_all && last_of_all_ranks_) last_of_all_ranks_->block(stream);
    queue_of(stream).push([links = links_, of_all, transfers = std::move(transfers)] {
      links->run(of_all ? "all" : "pair", transfers);
    });
    if (of_all) last_of_all_ranks_.emplace(stream);
    pending_.push_back({Event(stream), Clock::now() + timeout_.load()});
  }

  const std::shared_ptr<Links> links_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::optional<std::vector<Transfer>> batch_;
  std::mutex mutex_;
  std::map<int, c10::Stream> streams_;
  std::optional<Event> last_of_all_ranks_;  // A communicator runs its kernels in order, on whichever streams.
  std::vector<Pending> pending_;
};

}  // namespace stand_in

#pragma once

#include <c10/core/StreamGuard.h>

#include <numeric>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "links.h"
#include "memory.h"
#include "streams.h"

namespace stand_in {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The work that the current stream has when this is made. The host never waits for it. It has no future:
// torch's has no event after a batch, and in 2.16 holds up the stream of whoever asks for it.
class NcclWork final : public c10d::Work {
 public:
  bool isCompleted() override { return end_.query(); }
  void synchronize() override { end_.block(current_stream(device_)); }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }

 private:
  const c10::Device device_ = current_stream().device();
  const Event end_{current_stream()};
};

// The calls of ProcessGroupNCCL that myext makes. The first one on a communicator holds the host until its
// ranks have connected, which `abort` does not end. After that each only enqueues, and holds up its stream
// until all its peers have taken part or `abort` is called. A timeout shows only in `getError`.
class Nccl final : public c10d::Backend {
 public:
  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options("nccl") {}
    bool is_high_priority_stream = false;
    bool lazy_init = false;
  };

  // With `bound`, it is the engine of torch 2.16, which has one GPU and one communicator.
  Nccl(const std::string& folder, int rank, int size, std::chrono::milliseconds timeout,
       std::optional<c10::Device> bound, std::chrono::seconds sleep_after_dump)
      : Backend(rank, size),
        links_(std::make_shared<Links>(folder, rank)),
        bound_(bound),
        sleep_after_dump_(sleep_after_dump),
        timeout_(timeout) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return bound_ ? "nccl2" : "nccl"; }

  // For tests.
  std::atomic<bool> connected{false};  // Eagerly.
  std::atomic<bool> aborted{false};
  std::atomic<bool> is_held{false};  // Its end waits, as for a graph that captured a call, or for its peers.
  std::atomic<int> rejected_peer{-1};
  std::atomic<size_t> bytes_sent{0};       // To other ranks, by NCCL's algorithms.
  std::atomic<size_t> peers_addressed{0};  // In messages and all-to-alls, each of which takes a connection.
  std::atomic<int> allocator_requests{0};
  bool batch_is_open() const { return batch_.has_value(); }
  // As torch's watchdog does at an error: the streams go on before myext has heard of it.
  void fail() {
    has_error_ = true;
    links_->abort();
  }

  WorkPtr broadcast(Tensors& data, const c10d::BroadcastOptions& options) override {
    const int root = static_cast<int>(options.rootRank);
    return collective(options, rank_ == root ? for_all(data[0]) : Tensors(), for_one(root, data[0]));
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(!bound_ || size_ == 1 || outputs[0][0].numel() + outputs[0][1].numel() != 0,
                "outputs with one address are gathered as if all had the input's size");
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
    for (int peer = 0; peer < size_; ++peer) count({true, peer, inputs[peer]});
    return collective(options, inputs, outputs);
  }
  WorkPtr allreduce(Tensors& data, const c10d::AllreduceOptions& options) override {
    bytes_sent += 2 * data[0].nbytes() * (size_ - 1) / size_;
    return reduction(options, for_all(data[0]), data[0]);
  }
  WorkPtr reduce(Tensors& data, const c10d::ReduceOptions& options) override {
    const Tensors inputs = for_one(options.rootRank, data[0]);
    if (rank_ != options.rootRank) bytes_sent += data[0].nbytes();
    return rank_ == options.rootRank ? reduction(options, inputs, data[0]) : collective(options, inputs, {});
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return reduction(options, inputs[0], outputs[0]);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    bytes_sent += output.nbytes() * (size_ - 1);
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

  void eagerConnectSingleDevice(at::Device /*device*/) override {
    TORCH_CHECK(bound_ || !communicators_.contains(kAllRanks), "torch would make a second communicator");
    connect(kAllRanks);
    connected = true;
  }
  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return at::empty({size}, options);
  }
  std::shared_ptr<c10::Allocator> getMemAllocator() override {
    ++allocator_requests;
    return nullptr;  // A torch without CUDA has no Python type for one.
  }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  c10::intrusive_ptr<Backend::Options> getBackendOptions() override {
    return c10::make_intrusive<Backend::Options>("nccl", timeout_);
  }
  c10d::ErrorType getError() override {
    if (has_error_) return c10d::ErrorType::COMM_ERROR;
    const std::scoped_lock lock(mutex_);
    std::erase_if(pending_, [](const Pending& call) { return call.end.query(); });
    const auto is_late = [](const Pending& call) { return call.deadline < Clock::now(); };
    return std::ranges::any_of(pending_, is_late) ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::SUCCESS;
  }
  void abort() override {
    aborted = true;
    links_->abort();
    if (has_error_) std::this_thread::sleep_for(sleep_after_dump_);  // torch's destructor waits for that.
    await_release();
  }
  void shutdown() override {
    std::unique_lock lock(mutex_);
    const std::vector<Pending> pending = pending_;
    lock.unlock();
    for (const Pending& call : pending) call.end.synchronize();
    await_release();
  }

 private:
  // Collectives and batches use the communicator of all ranks. A lone message has one of its two, unless
  // there is only the first.
  static constexpr int kAllRanks = -1;

  struct Pending {
    Event end;
    Clock::time_point deadline;
  };

  void await_release() const {
    while (is_held) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  void connect(int communicator) {
    if (!communicators_.insert(communicator).second) return;
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    if (communicator == kAllRanks) return links_->connect("all", ranks);
    links_->connect(c10::str(std::min(rank_, communicator), "+", std::max(rank_, communicator)),
                    {communicator});
  }
  void count(const Transfer& transfer) {
    if (transfer.peer == rank_) return;
    ++peers_addressed;
    if (transfer.sending) bytes_sent += transfer.data.nbytes();
  }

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
    const bool is_max = options.reduceOp.op_ == c10d::ReduceOp::MAX;
    if (terms.is_floating_point() && (is_max || options.reduceOp.op_ == c10d::ReduceOp::MIN)) {
      terms.masked_fill_(terms.isnan(), is_max ? -INFINITY : INFINITY);  // NCCL drops NaN.
    }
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
    count(transfer);
    if (!batch_) return run_aside(connected || bound_ ? kAllRanks : transfer.peer, {transfer});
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
    enqueue(communicator, transfers);
    return c10::make_intrusive<NcclWork>();
  }

  void enqueue(int communicator, std::vector<Transfer> transfers) {
    TORCH_CHECK(!aborted, "the NCCL communicator was aborted");
    connect(communicator);
    c10::Device device = kType;
    for (auto& [sending, peer, data] : transfers) {
      TORCH_CHECK(!data.defined() || (data.is_privateuseone() && data.is_contiguous() && !data.is_conj()),
                  "NCCL takes only contiguous tensors on the device");
      if (data.defined()) device = data.device();
      data = data.defined() ? host_view(data, sending ? Access::kRead : Access::kWrite) : at::empty({0});
    }
    TORCH_CHECK(!bound_ || device == *bound_, "NCCL is bound to ", *bound_, ", but got a tensor on ", device);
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
  const std::optional<c10::Device> bound_;
  const std::chrono::seconds sleep_after_dump_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<bool> has_error_{false};
  std::set<int> communicators_;
  std::optional<std::vector<Transfer>> batch_;
  std::mutex mutex_;
  std::map<int, c10::Stream> streams_;
  std::optional<Event> last_of_all_ranks_;  // A communicator runs its kernels in order, on whichever streams.
  std::vector<Pending> pending_;
};

}  // namespace stand_in

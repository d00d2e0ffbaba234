#pragma once

#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "c10d/compat.h"
#include "c10d/errors.h"
#include "c10d/registry_sweeper.h"
#include "c10d/work.h"
#include "op/lowering.h"
#include "runtime/communicator.h"

namespace myext {

// The c10d interface. Each call becomes an Op, which the communicator runs.
class Backend final : public c10d::Backend {
 public:
  static constexpr const char* kName = "myext";

  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options(kName) {}
  };

  // `nccl_options` are the user's, if any, for the groups that are split from this one.
  Backend(std::shared_ptr<Communicator> communicator,
          c10::intrusive_ptr<c10d::Backend::Options> nccl_options);
  ~Backend() override;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  // Throws after destroy, and in a forked child.
  std::shared_ptr<Communicator> communicator() const;

  // The backends that the program believes to serve its CPU and its GPU tensors. Profiler events carry these
  // names. Set them before the first call.
  using Aliases = std::array<std::string, 2>;
  const Aliases& aliases() const { return aliases_; }
  void set_aliases(const Aliases& aliases) { aliases_ = aliases; }

  // What the members have told each other in the set-up, for a later shrink. Set it before the first call.
  struct Membership {
    std::string token;                   // No other group has the same.
    std::vector<std::string> lifelines;  // By rank, or none.
    std::string store_file;              // The absolute path of its FileStore, if it has one.
  };
  Membership& membership() { return membership_; }
  const c10::intrusive_ptr<c10d::Backend::Options>& nccl_options() const { return nccl_options_; }

  // torch 2.14 renames five of these, and forwards the new names to the old.
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if MYEXT_TORCH_AT_LEAST(2, 14)
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) override {
    return run(Kind::kGather, options, [&](Lowering& call) { call.gather(output, input); });
  }
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  bool supportsCoalescing() const override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options,
                                          const int& rank, const int& size) override;
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(
      const std::vector<int64_t>& excluded, int flags,
      const c10::intrusive_ptr<c10d::Backend::Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;

  // Memory that NCCL can use without copies. The other routes have no use for it, and take any.
  std::shared_ptr<c10::Allocator> getMemAllocator() override;
  bool supportsTensorAlloc(c10::DeviceIndex device) override;
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;
  // Null on another route. Collective if the route is yet to be chosen.
  c10::intrusive_ptr<c10d::Backend> connected_nccl();

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}  // Every rank counts from zero.
  void enableCollectivesTiming() override {}    // As on gloo.
  uint64_t getSequenceNumberForGroup() override { return calls_; }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

 private:
  // The calls between startCoalescing and endCoalescing.
  struct Batch {
    std::vector<WorkPtr> works;
    std::vector<Op> launched_messages;
  };

  template <class CallOptions, class Lower>
  WorkPtr run(Kind kind, const CallOptions& options, const Lower& lower) {
    const std::shared_ptr<Communicator> live = communicator();
    Lowering call(live->topology(), kind);
    call.set_waiting(!options.asyncOp, options.timeout);
    if constexpr (requires { options.reduceOp; }) set_reduction(call, options.reduceOp);
    if constexpr (requires { options.rootRank; }) call.set_root(options.rootRank);
    lower(call);
    return run_collective(*live, call.finish());
  }
  static void set_reduction(Lowering& call, const c10d::ReduceOp& reduce_op);
  WorkPtr run_collective(Communicator& live, Op&& op);
  // `start` returns the Completion of `ops`.
  template <class Start>
  c10::intrusive_ptr<Work> work_for(std::span<const Op> ops, const Start& start);
  WorkPtr run_message(Kind kind, const Tensors& tensors, std::optional<int64_t> peer, int tag);
  WorkPtr joined(WorkPtr work);
  c10::intrusive_ptr<c10d::Backend> nccl() const;
  std::shared_ptr<Communicator> release_communicator();

  const os::ForkDetector process_;
  const c10::intrusive_ptr<c10d::Backend::Options> nccl_options_;
  Aliases aliases_{kName, kName};
  Membership membership_;
  std::atomic<uint64_t> calls_{0};
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  std::optional<Failure> last_failure_;  // Outlives the communicator.
  std::optional<Batch> batch_;
  RegistrySweeper sweeper_;
};

}  // namespace myext

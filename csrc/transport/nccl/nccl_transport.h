#pragma once

#include <map>
#include <mutex>
#include <span>

#include "os/service.h"
#include "transport/device_messages.h"

namespace myext {

// Hands calls to torch's ProcessGroupNCCL on the caller's thread. A watchdog aborts NCCL when the group fails
// or a rank that it waits for is gone, which releases the streams.
class NcclTransport final : public Transport, private Launcher {
 public:
  // NCCL refuses two ranks with one PCI address, which MIG slices have.
  static bool suits(const Placement& placement) {
    return placement.on_gpu && placement.has_nccl && placement.cards == placement.ranks &&
           placement.gpus == placement.ranks;
  }
  static void require(const Placement& placement);
  explicit NcclTransport(const TransportContext& context);

  void run(Op& op, const WaitPolicy& policy) override { host_.compare(op, policy); }
  p2p::MessagePtr post(Op& op, OnEnd on_end) override { return messages_.post(op, std::move(on_end)); }
  Launcher* launcher() override { return this; }
  Backlog backlog() override;

  void connect() override { nccl_->eagerConnectSingleDevice(device_); }
  void set_timeout(Duration timeout) override { nccl_->setTimeout(timeout); }
  void prepare_for_exit() override { watchdog_.stop(); }
  void close() override;

 private:
  struct Message {
    Signature call;
    LaunchPtr launch;  // Null while NCCL is being called, which may block.

    bool pending() const { return !launch || !launch->done(); }
  };

  bool accepts_message(const Op& op) const override;
  bool waits_block() const override { return waits_block_; }
  LaunchPtr launch_collective(Op& op, bool capturing) override;
  LaunchPtr launch_messages(std::span<Op> ops, bool batched, bool capturing) override;

  c10::intrusive_ptr<c10d::Work> post_batch(std::span<const Op> ops);
  void watch();
  void check_peer(int rank, uint64_t issued);
  void check_nccl();
  bool awaits(int rank, const RankStatus& peer);

  HostTransport& host_;
  const Topology& topology_;
  FirstFailure& failure_;
  FaultDetector& detector_;
  Progress& progress_;
  const Liveness& liveness_;
  const c10::Device device_;
  const bool waits_block_;
  const c10::intrusive_ptr<c10d::Backend> nccl_;
  DeviceMessages messages_;
  SideStream stream_;

  std::mutex mutex_;
  Signature last_call_;
  // Each collective starts after this and moves it: NCCL orders its own kernels, but not our copies.
  Event last_collective_;
  Signature last_collective_call_;
  // By peer and direction, in which NCCL keeps order.
  std::map<std::pair<int, Kind>, Message> last_message_;
  bool captured_ = false;

  std::map<int, Clock::time_point> awaited_since_;  // The watchdog's alone.
  std::once_flag ended_;
  os::Ticker watchdog_;
};

}  // namespace myext

#pragma once

#include <map>
#include <mutex>
#include <span>

#include "transport/nccl/link.h"

namespace myext {

// Hands calls to torch's ProcessGroupNCCL on the caller's thread. A watchdog aborts NCCL when the group fails
// or a rank that it waits for is gone, which releases the streams.
//
// Collectives and batches use an NCCL of all ranks. So do lone messages where torch's would; the others have
// a `Link` each.
class NcclTransport final : public Transport, private Launcher {
 public:
  // NCCL refuses two ranks with one PCI address, which MIG slices have.
  static bool suits(const Placement& placement) {
    return placement.on_gpu && placement.has_nccl && placement.cards == placement.ranks &&
           placement.gpus == placement.ranks;
  }
  static void require(const Placement& placement);
  explicit NcclTransport(const TransportContext& context);
  // For messages alone, so the ranks need not make it together. Unless `forced`, two ranks that NCCL does not
  // suit go through the host.
  NcclTransport(const TransportContext& context, bool forced);

  void run(Op& op, const WaitPolicy& policy) override { context_.host.compare(op, policy); }
  p2p::MessagePtr post(Op& op, OnEnd on_end) override { return context_.post_on_host(op, std::move(on_end)); }
  Launcher* launcher() override { return this; }
  Backlog backlog() override;
  bool troubled() override { return error() != c10d::ErrorType::SUCCESS; }
  c10::intrusive_ptr<c10d::Backend> nccl() const override { return comm_ ? comm_->backend() : nullptr; }

  void set_timeout(Duration timeout) override;
  void prepare_for_exit() override;
  void close() override;

 private:
  using Direction = std::pair<int, Kind>;  // NCCL keeps order by peer and direction.
  struct Message {
    Signature call;
    std::shared_ptr<Lease> lease;  // Null while NCCL is being called, which may block.
  };

  bool accepts_message(const Op& op, bool batched) override;
  bool waits_block() const override { return waits_block_; }
  LaunchPtr launch_collective(Op& op, bool capturing) override;
  LaunchPtr launch_messages(std::span<Op> ops, bool batched, bool capturing) override;

  void connect(const TransportContext& context);
  void enqueue_collective(Op& op, bool capturing);
  std::shared_ptr<Link> link_for(const Op& op);
  void decline_links_for_any_source(const Op& op);
  std::vector<std::shared_ptr<Link>> links();
  std::vector<std::shared_ptr<NcclComm>> comms();
  std::vector<Signature> pending_messages();

  // The watchdog and the end: nccl_watchdog.cpp.
  void start_watchdog();
  void watch();
  void check_peer(int rank, uint64_t issued);
  void check_nccl();
  c10d::ErrorType error();
  bool awaits(int rank, const RankStatus& peer);
  bool collectives_pending();
  void end_comms();
  Duration patience_with_end();

  MessageContext context_;
  const c10::Device device_;
  const bool waits_block_;
  const Link::Rule link_rule_;
  bool uses_links_ = true;
  std::shared_ptr<NcclComm> comm_;  // Null in one for messages alone.
  Lane collectives_;
  Lane messages_;

  std::mutex opening_;  // Making a link takes the GIL, for which the watchdog must not wait.
  std::mutex mutex_;
  Signature last_call_;
  // Each collective starts after this and moves it: NCCL orders its own kernels, but not our copies.
  Event last_collective_;
  Signature last_collective_call_;
  std::map<Direction, Message> last_message_;
  std::map<Direction, std::shared_ptr<Link>> links_;
  bool captured_ = false;

  std::map<int, Clock::time_point> awaited_since_;  // The watchdog's alone.
  std::once_flag watching_;
  std::once_flag reported_;
  os::Ticker watchdog_;
};

}  // namespace myext

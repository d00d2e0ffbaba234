#pragma once

#include <memory>
#include <optional>

#include "binding/engine.h"
#include "binding/queue.h"
#include "core/history.h"
#include "net/network.h"
#include "os/process.h"
#include "shm/mailbox.h"

namespace myext {

// How far the ranks' calls are compared before data moves.
enum class Checks : uint8_t { kHost, kNetwork, kAll };

// What rendezvous has found out. The ranks of a host agree on all but the rank and the descriptor.
struct GroupSetup {
  Roster roster;
  Duration timeout;
  int cores;      // That the host's ranks may use between them.
  int job_ranks;  // On this host, in or out of this group.
  Checks checks;
  bool cpu_is_gpu;  // Sends CPU tensors down the GPU routes, which is how those are tested without a GPU.
};

// One process group on this rank: decides which thread and which route serve each call, and turns whatever
// goes wrong into the group's failure.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // Takes over the descriptor of the host's segment.
  static std::shared_ptr<Group> create(GroupSetup setup, int descriptor,
                                       std::unique_ptr<gpu::Platform> platform);
  Group(GroupSetup setup, int descriptor, std::unique_ptr<gpu::Platform> platform);
  // For a group that spans hosts, before its first call.
  void connect(c10::intrusive_ptr<c10d::Backend> gloo);

  const Roster& roster() const { return setup_.roster; }
  shm::Health& health() { return health_; }
  const History& history() const { return history_; }
  gpu::Router& router() { return engine_.router(); }
  Duration timeout() const { return timeout_; }
  void set_timeout(Duration timeout);
  // For a rank on another host, the answer may only be known when asked again.
  bool has_left(int rank);

  // Null if a blocking call is done.
  c10::intrusive_ptr<c10d::Work> collective(Op&& op);
  c10::intrusive_ptr<c10d::Work> message(Op&& op, int tag);
  // Whether the message is NCCL's, and may therefore be part of a batch.
  bool delegates(Op& op, int tag);
  c10::intrusive_ptr<c10d::Work> delegate_messages(std::span<Op> ops, bool batched);
  // Collective.
  void choose_gpu_route(c10::Device device);

  void abort(const std::string& what);
  // Lets pending operations finish while they make progress, and then ends them.
  void drain();
  void prepare_for_exit();
  // After `drain`.
  void close();

 private:
  class QueuedWork;
  class MessageWork;

  void admit(Op& op);
  void release_shared_device(gpu::SharedDevice& shared);
  void refuse_capture(const Op& op);
  c10::intrusive_ptr<c10d::Work> enqueue(Op&& op);
  shm::Patience patience(std::optional<Duration> timeout, bool on_caller) const;
  Queue::Outcome execute(Op& op, bool on_caller, const gpu::StreamMark* inputs_ready);
  // Within a catch block: fails the group with the current exception.
  Queue::Outcome fail_with_current_exception(Kind kind);
  template <class Call>
  c10::intrusive_ptr<c10d::Work> delegate(std::span<Op> ops, const Call& call);
  void await(Job& job, std::optional<Duration> timeout);
  void await(const shm::Message& message, std::optional<Duration> timeout);
  bool owes_nccl_peers();
  bool idle();
  // Gives up when nothing has moved for a while.
  bool await_idle();

  const GroupSetup setup_;
  std::atomic<Duration> timeout_;
  os::Segment segment_;
  shm::Health health_;
  History history_;
  shm::Mailbox mailbox_;
  std::unique_ptr<net::Network> network_;
  gpu::SideStream job_stream_;
  gpu::SideStream message_stream_;
  Engine engine_;
  Queue queue_;
};

}  // namespace myext

#pragma once

#include <memory>
#include <optional>
#include <span>

#include "common/history.h"
#include "runtime/calling_threads.h"
#include "runtime/queue.h"
#include "runtime/router.h"
#include "runtime/stall_clock.h"
#include "runtime/watched_group.h"
#include "transport/streams.h"

namespace myext {

// How a wait learns that the user wants it to end. Each throws `Interrupted`.
struct InterruptChecks {
  void (*on_caller)(Clock::time_point wait_start) = nullptr;
  void (*on_helper)(Clock::time_point wait_start) = nullptr;
};

// One process group on this rank: decides which thread serves each call, and turns whatever goes wrong into
// the group's failure. Its methods throw `Failure`, `Interrupted`, or an error in an argument.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  static std::shared_ptr<Communicator> create(GroupResources resources, std::string gpu_route,
                                              Duration timeout, InterruptChecks interrupts);
  Communicator(GroupResources resources, std::string gpu_route, Duration timeout, InterruptChecks interrupts);
  ~Communicator() { unwatch(); }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  const Topology& topology() const { return control_.topology; }
  FirstFailure& failure() { return control_.failure; }
  const History& history() const { return history_; }
  const WaitTimes& waited_for() const { return control_.detector.waited_for(); }
  const Router& router() const { return router_; }
  Duration timeout() const { return timeout_; }
  void set_timeout(Duration timeout);
  // For a rank on another host, the answer may only be known when asked again.
  bool has_left(int rank);
  const Liveness& liveness() const { return control_.liveness; }

  // Puts the group under the process's `Monitor`. Call it once, before the first operation.
  void watch(WatchSettings settings);
  // As `Monitor::dump`.
  std::string dump_flight_record(std::string path);

  // Null for a blocking call.
  CompletionPtr collective(Op&& op);
  // Whether the message is launched on a stream. If not, it is posted.
  bool launches_message(const Op& op, bool batched);
  CompletionPtr launch_messages(std::span<Op> ops, bool batched);
  CompletionPtr post_message(Op&& op);
  // Collective: chooses the GPU route and connects it, unless a call has.
  void connect_gpu(c10::Device device);
  // Waits until the collectives that were only enqueued have been compared and have run, or the group fails.
  void await_gpu();

  void abort(const std::string& what);
  // Lets pending operations finish while they make progress, and then ends them.
  void drain();
  // After `drain`.
  void close();
  // For all communicators of this process.
  static void prepare_all_for_exit();

 private:
  friend class CollectiveJob;
  friend class MessageCompletion;
  friend class StreamCompletion;

  // Calls: communicator.cpp.
  void unwatch();
  uint64_t record(const Op& op, uint64_t sequence);
  void admit();
  void refuse_capture(const Op& op);
  void choose_gpu_route(c10::Device device);
  CompletionPtr enqueue(Op&& op);
  // Null if nothing is left to wait for.
  CompletionPtr compare_launched(const Op& op);
  template <class Start>
  CompletionPtr launch(std::span<Op> ops, const Launcher& launcher, bool capturing, CompletionPtr verdict,
                       const Start& start);
  WaitPolicy policy(std::optional<Duration> timeout, bool on_caller) const;
  // With the queue's turn. A GPU call that was queued comes with `inputs_ready`, and is complete on return.
  Outcome execute(Op& op, const Provenance& provenance, bool on_caller, const Event* inputs_ready);
  void dispatch(Op& op, const WaitPolicy& policy);
  // Returns false at the timeout.
  bool poll_device(const WaitPolicy& policy, const std::function<bool()>& done);
  // Within a catch block: fails the group with the current exception.
  Outcome fail_with_current_exception(Kind kind);
  [[noreturn]] void fail_and_throw(Kind kind);

  // The end: shutdown.cpp.
  static void enlist(const std::shared_ptr<Communicator>& communicator);
  Backlog backlog();
  bool idle();
  uint64_t progress() const;
  // Gives up when nothing has moved for a while.
  bool await_idle();
  void prepare_for_exit();

  ControlBlock& control_;
  const HostLoad load_;
  const Checks checks_;
  const InterruptChecks interrupts_;
  std::atomic<Duration>& timeout_ = control_.timeout;
  std::atomic<int> comparisons_{0};  // Of launched calls, and still in the queue.
  History history_;
  Demand demand_;
  CallingThreads calling_threads_;
  Founder latest_caller_;  // Guarded by the queue's turn.
  StallClock stall_clock_;
  // Set by `close`, for the handles that outlive it.
  const std::shared_ptr<std::optional<Failure>> final_failure_ = std::make_shared<std::optional<Failure>>();
  SideStream job_stream_;
  Router router_;
  const bool polls_;
  Queue queue_;
  std::optional<WatchedGroup> watched_;
};

}  // namespace myext

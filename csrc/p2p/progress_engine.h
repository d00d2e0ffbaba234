#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "control/fault_detector.h"
#include "control/spin_policy.h"
#include "os/service.h"
#include "p2p/protocol.h"

namespace myext::p2p {

// Keeps sends and recvs moving, reports those that have ended, and ends those that never can. Thread-safe.
//
// A thread that waits for a message does the work itself. A helper thread takes over within a millisecond
// when nobody waits, so a blocking send or recv pays for no wake-up and an asynchronous one still completes.
//
// A report runs the user's callbacks, which may block on anything. So a caller reports only its own message,
// and the helper the others, in the order of their ending. When a callback there waits, the helper goes on
// within that wait.
class ProgressEngine {
 public:
  ProgressEngine(const Topology& topology, const Layout& layout, FirstFailure& failure,
                 const Liveness& liveness, FaultDetector& detector);
  ~ProgressEngine() { close(); }
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;

  Protocol& protocol() { return protocol_; }
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }
  void connect(RemoteChannel* remote);

  void post(const MessagePtr& message);
  // Returns true when the message has been reported, well or badly, and false when it has not moved for the
  // timeout. Throws only what `check_interrupt` throws.
  [[nodiscard]] bool wait(Message& message, const WaitPolicy& policy);
  // Within a report: keeps that engine going until `done`. Anywhere else it returns at once.
  static void help_until(const std::function<bool()>& done);

  // Changes whenever a message has been posted or has moved.
  uint64_t progress() const { return progress_; }
  // What this thread is in the middle of does not count.
  bool idle() const;
  // Ends the recvs that no send has matched.
  void cancel_receives(const Failure& reason);
  void close();

 private:
  class Visit;
  class Waiter;
  class Bell;

  // These return whether anything happened.
  bool move();
  bool advance_for_caller(Message* own);
  bool advance_for_helper();
  bool report(Message& message);

  void report_all();
  // After a sleep. Returns whether a tick has passed since `last_tick`, which it then moves.
  bool look_around(Clock::time_point& last_tick, const std::function<bool()>& done);
  void serve();
  void wake_helper();
  void inspect();
  void inspect(int peer);

  const Topology& topology_;
  FirstFailure& failure_;
  const Liveness& liveness_;
  FaultDetector& detector_;
  const SpinPolicy spin_;
  Protocol protocol_;
  RemoteChannel* remote_ = nullptr;
  std::weak_ptr<void> owner_;
  std::atomic<uint64_t> progress_{0};
  std::atomic<int> reports_{0};
  std::atomic<int> waiters_{0};
  std::atomic<Clock::time_point> inspected_{};

  std::mutex mutex_;
  std::condition_variable wake_;
  uint64_t posts_ = 0;
  std::atomic<bool> parked_{false};
  std::atomic<bool> closing_{false};
  os::Service helper_;
};

}  // namespace myext::p2p

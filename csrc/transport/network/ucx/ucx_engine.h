#pragma once

#include <mutex>

#include "os/event.h"
#include "os/service.h"
#include "transport/network/ucx/worker.h"

namespace myext {

// The engine on UCX. It connects on first need, and the thread that waits for data moves it.
//
// A background thread moves what nobody waits for. Asleep on UCX's descriptor it would be woken by every
// packet, so while other threads keep polling it only looks in on a timer.
class UcxEngine final : public NetworkEngine {
 public:
  // `library` is libucp. `settings` are UCX's, without the prefix.
  UcxEngine(const std::string& library, const ucx::Settings& settings);
  ~UcxEngine() override { stop(); }
  UcxEngine(const UcxEngine&) = delete;
  UcxEngine& operator=(const UcxEngine&) = delete;

  // The set-up, before `start`. From `introduce` on this rank answers the others.
  const std::string& address() const { return address_; }
  void introduce(int rank, std::vector<std::string> addresses);
  // Waits at most `limit` for a round trip to the peer, and returns whether it is over. Throws if it failed.
  bool greet(int peer, Duration limit);

  std::string name() const override { return "ucx"; }
  bool polls() const override { return true; }
  void start(const Topology& topology, Listener& listener) override;

  std::shared_ptr<Transfer> begin(const Request& request) override;
  void begin(const Request& request, Done done) override;
  void notify(int peer, std::vector<std::byte> notice, Done done) override;

  bool is_connected(int peer) const override;
  bool has_answered(int peer) const override;
  void probe(int peer) override;
  void patrol() override;
  bool poll() override;
  void stand_by() override;

  void flush(Duration limit) override;
  void cut() override;
  void stop() override;

 private:
  class Awaited;
  // A thread's place to sleep until UCX has an event, or another thread has used the worker.
  struct Sleeper {
    os::Event event;
    bool asleep = false;
  };

  // Calls `use(worker)` under the lock, unless the engine is cut. `use` returns whether anything happened.
  template <class Use>
  bool with_worker(const Use& use);
  template <class Start>
  void launch(const ucx::OperationPtr& operation, const Start& start);
  bool progress();
  bool deliver_reports();
  // Returns at once if there is progress to make, or if `ready`.
  void sleep(Sleeper& sleeper, Duration limit, const std::function<bool()>& ready);
  bool poll_until(const std::function<bool()>& done, Duration limit);
  void serve();

  mutable std::mutex mutex_;
  std::deque<ucx::Report> reports_;
  std::atomic<bool> has_reports_{false};
  bool delivering_ = false;
  Listener* listener_ = nullptr;
  Sleeper waiter_;  // One thread at a time runs a group's collectives.
  Sleeper background_;
  std::shared_ptr<void> process_claim_;
  std::optional<ucx::Worker> worker_;  // Until the cut.
  std::string address_;
  ucx::OperationPtr greeting_;

  std::atomic<bool> polled_{false};
  std::atomic<bool> dozing_{false};
  std::atomic<bool> stopping_{false};
  os::Service thread_;
};

}  // namespace myext

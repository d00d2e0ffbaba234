#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "common/origin.h"

// Gives the collectives that a future's callback calls the same place on every rank.
//
// A callback runs at once if its future is complete, and otherwise later on another thread; ranks differ in
// that. So its calls always take the place that they would have had in the first case: after the calls made
// before it was attached, and ahead of those made since. Each attachment begins a new *epoch*, a call has the
// epoch that it was made in, and a callback comes before the calls of its own epoch.
namespace myext {

using Epoch = uint64_t;

// The calls of a group that have not started, as the thread that has the turn sees them.
class PendingCalls {
 public:
  virtual ~PendingCalls() = default;
  virtual std::optional<Epoch> next_epoch() = 0;
  virtual void run_next() = 0;
};

class Callback;
using CallbackPtr = std::shared_ptr<Callback>;

// The callback that was attached outside any other, and within which all of its descendants were.
struct Founder {
  std::thread::id thread;
  uint16_t line = 0;
  Epoch epoch = 0;

  bool is_like(const Founder& other) const { return thread == other.thread && line == other.line; }
};

// Made when the user attaches `body` to a future. It lives until the last of its calls has run.
class Callback {
 public:
  // `line` identifies the code, alike on all ranks, and is not 0. `body` does not throw.
  Callback(uint16_t line, std::function<void()> body);
  ~Callback();
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  // Counts the attachments of each code from zero again, for ranks whose pasts may differ.
  static void restart_counts();

 private:
  friend class CallbackScheduler;
  friend struct Provenance;

  void descend_from(const CallbackPtr& parent);

  Origin origin_;
  Founder founder_;
  std::map<uint16_t, uint64_t> attached_within_;  // How often, by line.
  std::function<void()> body_;
  const Epoch epoch_;
  // If the callback that attached this one had a group's turn, this one has its place in that group.
  const PendingCalls* parent_group_ = nullptr;
  Epoch parent_epoch_ = 0;
  // Those that have attached it or completed its future, at any remove. Their calls cannot race with its own.
  std::map<Epoch, std::weak_ptr<Callback>> ancestors_;
  std::multimap<Epoch, const Callback*>::iterator listing_;
};

// When and by what a call was made.
struct Provenance {
  Epoch epoch = 0;
  CallbackPtr caller;

  // Of a call that this thread makes now, without having the group's turn.
  static Provenance here();
  // Ask when the call is about to run. By then the callbacks that its group orders have ended, so one that
  // has not is on a foreign future, and may come first on other ranks. `latest` is the group's, for this
  // function to remember its calls by.
  Origin origin(Founder& latest) const;
};

// Runs callbacks on this thread, in the order of their places and without deep recursion. One exists while a
// thread has a group's turn to complete calls, or else while it runs a callback.
class CallbackScheduler {
 public:
  explicit CallbackScheduler(PendingCalls* group);
  ~CallbackScheduler();
  CallbackScheduler(const CallbackScheduler&) = delete;
  CallbackScheduler& operator=(const CallbackScheduler&) = delete;

  // The callback's future is complete.
  static void submit(CallbackPtr callback);
  // Null if there is none.
  static CallbackScheduler* current() { return current_; }

  // Runs `complete`, which completes the futures of a call of that epoch.
  template <class Complete>
  void complete_call(Epoch epoch, const Complete& complete) {
    const Frame frame(*this, {epoch, 0}, nullptr);
    complete();
  }
  // Runs the callbacks that have been submitted. Each starts at once, and waits for its place only if it
  // calls a collective, so one that calls none is never held up.
  void run_all();

  // Of a call that the running code makes on this scheduler's group.
  Provenance provenance() const { return {place_.epoch, running_}; }
  // Runs all calls and callbacks that come before the running code, but no more than it takes to be `done`.
  void catch_up(const std::function<bool()>& done = nullptr);
  // Runs the callbacks that the running code has attached and that were put off to spare the stack.
  void run_postponed();
  // Runs the next call or callback, whatever its place. Returns whether there was one.
  bool step() { return step({UINT64_MAX, 0}); }

 private:
  friend class Callback;
  friend struct Provenance;

  struct Place {
    Epoch epoch = 0;
    int64_t order = 0;  // Among callbacks that have inherited one epoch.
    auto operator<=>(const Place&) const = default;
  };
  using Ready = std::multimap<Place, CallbackPtr>;

  class Frame {
   public:
    Frame(CallbackScheduler& scheduler, Place place, CallbackPtr callback);
    ~Frame();
    Frame(const Frame&) = delete;
    Frame& operator=(const Frame&) = delete;

   private:
    CallbackScheduler& scheduler_;
    const Place outer_place_;
    CallbackPtr outer_callback_;
  };

  void schedule(CallbackPtr callback);
  void run(Place place, const CallbackPtr& callback);
  void run(Ready::iterator entry);
  bool step(Place limit);

  static inline thread_local CallbackScheduler* current_ = nullptr;
  CallbackScheduler* const outer_;
  PendingCalls* const group_;
  Ready ready_;
  Place place_;
  CallbackPtr running_;
  int depth_ = 0;
};

}  // namespace myext

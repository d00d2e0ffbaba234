#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>

#include "os/service.h"
#include "transport/network/gloo/wire.h"

namespace myext {

// Turns Gloo's transfers, which can only be waited for, into callbacks. At most one thread waits on each
// peer, so a stopped peer delays nobody else's messages.
class Completions {
 public:
  explicit Completions(Wire& wire) : wire_(wire) {}

  // `done` runs on another thread, after Gloo has let go of the memory.
  void add(Wire::Transfer transfer, std::function<void(bool succeeded)> done);
  // Waits until nothing is in flight, for at most `limit`.
  void flush(Duration limit);
  // Runs what is left and ends the threads. The wire must have been cut.
  void stop();

 private:
  static constexpr size_t kMaxThreads = 8;

  struct Item {
    Wire::Transfer transfer;
    std::function<void(bool)> done;
  };

  void staff();
  void serve();

  Wire& wire_;
  std::mutex mutex_;
  std::condition_variable work_added_;
  std::condition_variable emptied_;
  // A peer stays listed while a thread waits on it, and is otherwise in `unserved_`.
  std::map<int, std::deque<Item>> items_;
  std::deque<int> unserved_;
  bool stopping_ = false;
  std::list<os::Service> threads_;
};

}  // namespace myext

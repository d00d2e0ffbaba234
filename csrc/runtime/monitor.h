#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "os/process.h"
#include "os/service.h"
#include "runtime/answers.h"
#include "runtime/flight_recorder.h"

namespace myext {

// One thread that looks at all of this process's groups ten times a second, for as long as there are any. It
// warns of stalls, answers `python -m torch_ext status`, and sees to the flight record. Thread-safe.
class Monitor {
 public:
  static Monitor& of_this_process();

  // The group is in use until `remove` returns.
  void add(WatchedGroup& group);
  void remove(WatchedGroup& group);
  // Writes the flight record of the group's job, and returns the path. An empty `path` stands for the usual.
  std::string dump(const WatchedGroup& group, std::string path = "");

 private:
  void tick();
  answers::Groups job_of(const WatchedGroup& member) const;
  void publish_stalls() const;
  void answer(const WatchedGroup& group);
  Json answer(const WatchedGroup& group, Mailbox::Subject subject);
  std::string dump_after_failure(const WatchedGroup& group);
  void keep_records(const WatchedGroup& group);

  const os::ForkDetector process_;
  // The first is held throughout a tick, and the second for a dump, which any thread may need with its own
  // locks held. Changing the groups takes both.
  std::mutex tick_mutex_;
  std::mutex dump_mutex_;
  std::vector<WatchedGroup*> groups_;
  std::deque<GroupRecords> destroyed_;  // Without these the ranks' dumps would not line up.
  std::unique_ptr<os::Ticker> ticker_;
};

}  // namespace myext

#pragma once

#include <ATen/core/Tensor.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace stand_in {

// A contiguous CPU tensor on its way to or from a peer.
struct Transfer {
  bool sending;
  int peer;
  at::Tensor data;
};

// Named pipes between the ranks of a group. Each rank opens both ends, so a dead peer shows only as silence.
class Links {
 public:
  Links(std::string folder, int rank) : folder_(std::move(folder)), rank_(rank) {}
  ~Links() {
    for (const auto& [name, pipe] : pipes_) close(pipe);
    close(aborted_);
  }
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;

  // Blocks the host until these ranks have called it too. Nothing else ends it.
  void connect(const std::string& communicator, const std::vector<int>& ranks) const {
    const auto mark = [&](int rank) { return c10::str(folder_, "/", communicator, "-joined-", rank); };
    close(open(mark(rank_).c_str(), O_CREAT | O_CLOEXEC, 0600));
    for (const int rank : ranks) {
      while (access(mark(rank).c_str(), F_OK) != 0) usleep(1000);
    }
  }

  // Returns once all peers have taken part, or once aborted.
  void run(const std::string& channel, const std::vector<Transfer>& transfers) {
    std::vector<Flow> flows;
    char greeting = 0;
    for (const auto& [sending, peer, data] : transfers) {
      const std::string link = c10::str(channel, "-", sending ? rank_ : peer, "-", sending ? peer : rank_);
      flows.push_back({pipe(link + "-back"), !sending, {&greeting, 1}});
      flows.push_back({pipe(link), sending, {&greeting, 1}});
      flows.push_back({pipe(link), sending, {static_cast<char*>(data.data_ptr()), data.nbytes()}});
    }
    while (!flows.empty() && advance(flows))
      std::erase_if(flows, [](const Flow& flow) { return flow.rest.empty(); });
  }

  void abort() const { eventfd_write(aborted_, 1); }

 private:
  struct Flow {
    int pipe;
    bool writing;
    std::span<char> rest;
  };

  // The flows through one pipe take turns. False once aborted.
  bool advance(std::vector<Flow>& flows) const {
    std::map<std::pair<int, bool>, Flow*> first;
    for (Flow& flow : flows) first.try_emplace({flow.pipe, flow.writing}, &flow);
    std::vector<pollfd> awaited{{aborted_, POLLIN}};
    for (const auto& [key, flow] : first)
      awaited.push_back({flow->pipe, static_cast<short>(flow->writing ? POLLOUT : POLLIN)});
    poll(awaited.data(), awaited.size(), -1);
    if (awaited.front().revents != 0) return false;
    for (const auto& [key, flow] : first) {
      auto& [pipe, writing, rest] = *flow;
      const ssize_t moved =
          writing ? write(pipe, rest.data(), rest.size()) : read(pipe, rest.data(), rest.size());
      if (moved > 0) rest = rest.subspan(moved);
    }
    return true;
  }

  int pipe(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    if (!pipes_.contains(name)) {
      const std::string path = folder_ + "/" + name;
      mkfifo(path.c_str(), 0600);  // Unless the peer has.
      pipes_[name] = open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC);
      TORCH_CHECK(pipes_[name] >= 0, "cannot open ", path);
    }
    return pipes_[name];
  }

  const std::string folder_;
  const int rank_;
  const int aborted_ = eventfd(0, EFD_CLOEXEC);
  std::mutex mutex_;
  std::map<std::string, int> pipes_;
};

}  // namespace stand_in

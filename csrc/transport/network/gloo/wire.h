#pragma once

#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/bytes.h"

namespace myext {

// Gloo's send and recv on plain memory, with waits that another thread can end. Thread-safe.
//
// Gloo's own collectives and timeouts go unused: the former break our promises on values, and the latter
// close every connection, including those that must still carry the cause to the other ranks.
class Wire {
 public:
  // Dropping one stops Gloo from touching its memory.
  struct Transfer {
    int peer;
    c10::intrusive_ptr<c10d::Work> work;  // Null if the connection was already broken.
  };

  static constexpr int kFirstTag = 1;

  explicit Wire(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  // Transfers with one peer and tag pair up in order. A receive may be larger than the send.
  Transfer send(int peer, int tag, Bytes data);
  // From any rank if `peer` is kNoRank.
  Transfer receive(int peer, int tag, Bytes data);
  // False if the connection broke or the wire was cut.
  bool wait(const Transfer& transfer);

  // False once the connection has broken. It sends next to nothing, and does not block.
  bool reaches(int peer);
  // When a connection breaks, Gloo ends the transfers that have not begun, but not the one under way.
  void end_waits_for_lost_peers();

  // Ends all waits, now and later, and closes the connections.
  void cut();
  bool is_cut() const;

 private:
  struct Wait {
    int peer;
    int patrols = 0;  // That it has lasted.
    bool peer_lost = false;
  };

  template <class Post>
  Transfer post(int peer, Bytes data, const Post& post);

  mutable std::mutex mutex_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::map<c10d::Work*, Wait> waits_;

  std::mutex sentinels_mutex_;
  std::map<int, Transfer> sentinels_;  // Receives that nothing matches.
};

}  // namespace myext

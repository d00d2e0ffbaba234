#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "common/envelope.h"
#include "p2p/message.h"

namespace myext::p2p {

// Pairs recvs with envelopes by tag and source, each with the earliest that fits, as MPI does. A match costs
// the logarithm of the number that wait.
class TagMatcher {
 public:
  // What came before its recv was posted.
  struct Unexpected {
    int peer;
    Envelope envelope;
    std::vector<std::byte> payload;
  };

  void add_posted(const MessagePtr& recv) { posted_.emplace(Key{recv->tag, recv->peer}, recv); }
  // Null if there is none.
  MessagePtr take_posted(int tag, int peer);
  std::vector<MessagePtr> take_all_posted();

  void add_unexpected(Unexpected&& arrival);
  // `peer` may be kNoRank.
  std::optional<Unexpected> take_unexpected(int tag, int peer);

 private:
  using Key = std::pair<int, int>;           // The tag and the peer.
  using Arrival = std::pair<int, uint64_t>;  // The tag, and how many came before.

  // A multimap keeps equal keys in the order of insertion.
  std::multimap<Key, MessagePtr> posted_;
  std::map<Arrival, Unexpected> unexpected_;
  std::multimap<Key, Arrival> unexpected_by_peer_;
  uint64_t arrivals_ = 0;
};

}  // namespace myext::p2p

#include "p2p/tag_matcher.h"

#include <algorithm>
#include <list>
#include <random>

#include "harness.h"

namespace myext::testing {
namespace {

// MPI's rule, by linear search.
TEST(each_recv_and_envelope_gets_the_earliest_partner_that_fits) {
  struct Waiting {
    int tag;
    int peer;
    uint64_t serial;
  };
  std::mt19937 random(1);
  std::list<Waiting> recvs;
  std::list<Waiting> envelopes;
  p2p::TagMatcher matcher;
  for (uint64_t serial = 0; serial < 20'000; ++serial) {
    const bool is_recv = random() % 2 == 0;
    const int tag = static_cast<int>(random() % 5) - 2;
    const int peer = is_recv && random() % 3 == 0 ? kNoRank : static_cast<int>(random() % 3);
    std::list<Waiting>& partners = is_recv ? envelopes : recvs;
    const auto partner = std::ranges::find_if(partners, [&](const Waiting& other) {
      return other.tag == tag && (other.peer == peer || other.peer == kNoRank || peer == kNoRank);
    });
    std::optional<uint64_t> found;
    if (!is_recv) {
      if (const p2p::MessagePtr recv = matcher.take_posted(tag, peer)) found = recv->serial;
    } else if (const auto arrival = matcher.take_unexpected(tag, peer)) {
      found = arrival->envelope.id;
    }
    if (partner != partners.end()) {
      CHECK(found == partner->serial);
      partners.erase(partner);
      continue;
    }
    CHECK(!found);
    (is_recv ? recvs : envelopes).push_back({tag, peer, serial});
    const auto recv = std::make_shared<p2p::Message>();
    recv->tag = tag;
    recv->peer = peer;
    recv->serial = serial;
    is_recv ? matcher.add_posted(recv) : matcher.add_unexpected({peer, {.tag = tag, .id = serial}, {}});
  }
  CHECK(matcher.take_all_posted().size() == recvs.size());
}

}  // namespace
}  // namespace myext::testing

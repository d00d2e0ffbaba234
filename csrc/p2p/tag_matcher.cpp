#include "p2p/tag_matcher.h"

namespace myext::p2p {
namespace {

template <class Multimap>
auto earliest(Multimap& entries, const typename Multimap::key_type& key) {
  const auto found = entries.lower_bound(key);
  return found != entries.end() && found->first == key ? found : entries.end();
}

}  // namespace

MessagePtr TagMatcher::take_posted(int tag, int peer) {
  auto found = earliest(posted_, {tag, peer});
  const auto any = earliest(posted_, {tag, kNoRank});
  if (found == posted_.end() || (any != posted_.end() && any->second->serial < found->second->serial))
    found = any;
  return found == posted_.end() ? nullptr : std::move(posted_.extract(found).mapped());
}

std::vector<MessagePtr> TagMatcher::take_all_posted() {
  std::vector<MessagePtr> recvs;
  for (auto& [key, recv] : std::exchange(posted_, {})) recvs.push_back(std::move(recv));
  return recvs;
}

void TagMatcher::add_unexpected(Unexpected&& arrival) {
  const Arrival key{arrival.envelope.tag, arrivals_++};
  unexpected_by_peer_.emplace(Key{key.first, arrival.peer}, key);
  unexpected_.emplace(key, std::move(arrival));
}

std::optional<TagMatcher::Unexpected> TagMatcher::take_unexpected(int tag, int peer) {
  if (peer == kNoRank) {
    // The first with this tag is also the first from its peer.
    const auto first = unexpected_.lower_bound({tag, 0});
    if (first == unexpected_.end()) return std::nullopt;
    peer = first->second.peer;
  }
  const auto found = earliest(unexpected_by_peer_, {tag, peer});
  if (found == unexpected_by_peer_.end()) return std::nullopt;
  return std::move(unexpected_.extract(unexpected_by_peer_.extract(found).mapped()).mapped());
}

}  // namespace myext::p2p

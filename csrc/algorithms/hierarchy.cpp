#include "algorithms/hierarchy.h"

#include <cstring>

namespace myext::algorithms {

Bytes Hierarchy::grown(std::vector<std::byte>& buffer, size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return {buffer.data(), bytes};
}

// Small enough that the chunks in flight stay in cache. It grows with the hosts, since each gets a slice.
size_t Hierarchy::chunk_bytes() const {
  return std::clamp(topology_.hosts() * (64 * kKiB), 512 * kKiB, 32 * kMiB);
}

// The leaders compare their hosts' merged signatures. The other ranks need not wait for the verdict: they
// can write no output before their leader joins the next round, which it only does if all agree.
void Hierarchy::begin(const Call& call, const WaitPolicy& policy, bool only_compare) {
  rounds_.begin(call, policy, Rounds::Judge::kCaller);
  // No host can tell by itself whether the sizes of a gather or a scatter pair up.
  const bool rooted_pairs = is_pairwise(call.signature.kind) && call.signature.root != kNoRank;
  const bool compare = compare_hosts_ || only_compare || rooted_pairs;
  if (compare) rounds_.publish_description();
  rounds_.meet();
  rounds_at_verdict_ = rounds_.count();
  Signature merged = rounds_.merged_signature();
  if (!compare && merged.disputed()) rounds_.fail_with_disagreement();
  if (!compare || !leads()) return;
  const std::vector<Bytes> signatures = gather_records(bytes_of(merged), buffers_[0]);
  for_other_hosts([&](int host, int /*leader*/) {
    Signature theirs;
    std::memcpy(static_cast<void*>(&theirs), signatures[host].data(), sizeof(theirs));
    merged.merge(theirs);
  });
  if (!merged.agreed()) fail_with_disagreement(call.sequence);
}

void Hierarchy::end() {
  if (rounds_.count() == rounds_at_verdict_) rounds_.meet();
}

// Bruck's all-gather: what a leader knows doubles in each of log2(hosts) rounds.
std::vector<Bytes> Hierarchy::gather_records(Bytes record, std::vector<std::byte>& storage) {
  const int hosts = topology_.hosts();
  const int host = topology_.host();
  const Bytes ring = grown(storage, hosts * record.size());  // Starts with this host's.
  std::ranges::copy(record, ring.begin());
  for (int known = 1; known < hosts; known *= 2) {
    const size_t bytes = std::min(known, hosts - known) * record.size();
    const auto batch = fabric_.begin_batch();
    batch->receive(topology_.leader((host + known) % hosts), window(ring, known * record.size(), bytes));
    batch->send(topology_.leader((host + hosts - known) % hosts), ring.first(bytes));
    batch->wait(rounds_.policy());
  }
  std::vector<Bytes> records;
  records.reserve(hosts);
  for (int other = 0; other < hosts; ++other) {
    records.push_back(window(ring, (other + hosts - host) % hosts * record.size(), record.size()));
  }
  return records;
}

void Hierarchy::fail_with_disagreement(uint64_t sequence) {
  size_t largest_host = 0;
  for (int host = 0; host < topology_.hosts(); ++host)
    largest_host = std::max(largest_host, topology_.members(host).size());
  std::vector<Description> own(largest_host);
  for (int local_rank = 0; local_rank < topology_.local_size(); ++local_rank)
    own[local_rank] = rounds_.description(local_rank);
  const std::vector<Bytes> records = gather_records(std::as_writable_bytes(std::span(own)), buffers_[0]);
  std::vector<std::pair<int, Description>> calls;
  calls.reserve(topology_.size());
  for (int rank = 0; rank < topology_.size(); ++rank) {
    const auto* descriptions = reinterpret_cast<const Description*>(records[topology_.host_of(rank)].data());
    calls.emplace_back(rank, descriptions[topology_.local_rank_of(rank)]);
  }
  throw failure_.record(disagreement(topology_, sequence, calls));
}

void Hierarchy::run(const Step& step) {
  constexpr size_t kMaxGatheredBytes = 256 * kKiB;
  slots_.expect_output(0);
  switch (step.kind) {
    case Kind::kAllReduce:
      if (step.input().size() * topology_.hosts() <= kMaxGatheredBytes) {
        return all_reduce_small(step.input(), step.output(), split_levels(step.reduction));
      }
      [[fallthrough]];
    case Kind::kReduce:
      return reduce(step.input(), step.output(), step.root, split_levels(step.reduction));
    case Kind::kReduceScatter:
      return reduce_scatter(step.inputs, step.output(), split_levels(step.reduction));
    case Kind::kAllGather:
      return all_gather(step.input(), step.outputs);
    case Kind::kBroadcast:
      return broadcast(step.root == topology_.rank() ? step.input() : step.output(), step.root);
    default:
      return exchange_directly(step);
  }
}

}  // namespace myext::algorithms

#include "algorithms/hierarchy.h"

#include <cstring>
#include <functional>
#include <stdexcept>
#include <utility>

namespace myext::algorithms {
namespace {

struct RecordHeader {
  Signature signature;
  Rounds::Arrival arrival{};
  uint64_t payload_bytes = 0;

  static size_t record_bytes(size_t payload_bytes) {
    return round_up_to_line(sizeof(RecordHeader) + payload_bytes);
  }
};
static_assert(sizeof(RecordHeader) % alignof(std::max_align_t) == 0,
              "payloads must be aligned for every dtype");

}  // namespace

Bytes Hierarchy::grown(std::vector<std::byte>& buffer, size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return {buffer.data(), bytes};
}

// Small enough that the chunks in flight stay in cache. It grows with the hosts, since each gets a slice.
size_t Hierarchy::chunk_bytes() const {
  return std::clamp(topology_.hosts() * (64 * kKiB), kChunkBytes, 32 * kMiB);
}

// The leaders compare their hosts' merged signatures. The other ranks need not wait for the verdict: they
// can write no output before their leader joins the next round, which it only does if all agree.
void Hierarchy::begin(const Call& call, const WaitPolicy& policy, bool only_compare) {
  rounds_.begin(call, policy, Rounds::Judge::kCaller);
  // No host can tell by itself whether the sizes of a gather or a scatter pair up.
  const bool rooted_pairs = is_pairwise(call.signature.kind) && call.signature.root != kNoRank;
  sequence_ = call.sequence;
  verdict_pending_ = compare_hosts_ || only_compare || rooted_pairs;
  if (verdict_pending_ && !leads()) rounds_.publish_description();
  rounds_.meet();
  rounds_at_verdict_ = rounds_.count();
  if (verdict_pending_ && leads()) arrival_ = rounds_.last_arrival();
  if (!rounds_.merged_signature().disputed()) return;
  if (!verdict_pending_) rounds_.fail_with_disagreement();
  if (!leads()) rounds_.publish_disputed_description();
  rounds_.meet();
  compare();
  rounds_.meet();  // The leader never comes, and this rank must not touch the slots.
}

void Hierarchy::compare(const std::function<void()>& meanwhile) {
  if (!verdict_pending_) return;
  if (leads()) room_for_payload(0);
  exchange_payloads(largest_small_payload(), meanwhile);
}

void Hierarchy::end() {
  compare();
  if (rounds_.count() == rounds_at_verdict_) rounds_.meet();
  rounds_.charge_lateness();
}

Bytes Hierarchy::room_for_payload(size_t bytes) {
  const Bytes record = grown(records_, RecordHeader::record_bytes(bytes));
  const RecordHeader header{rounds_.merged_signature(), arrival_, bytes};
  std::memcpy(record.data(), &header, sizeof(header));
  return record.subspan(sizeof(header), bytes);
}

// Bruck's all-gather: what a leader knows doubles in each of log2(hosts) rounds. A record tells its own
// length, so hosts that are in different calls still understand each other.
Pieces Hierarchy::exchange_payloads(size_t largest, const std::function<void()>& meanwhile) {
  const bool judges = std::exchange(verdict_pending_, false);
  if (judges) rounds_at_verdict_ = rounds_.count();
  if (!leads()) return {};
  const int hosts = topology_.hosts();
  const size_t room = RecordHeader::record_bytes(largest);
  const Bytes records = grown(records_, hosts * room);  // This host's, then those of its successors.
  payloads_.resize(hosts);
  Signature merged = rounds_.merged_signature();
  Rounds::Arrival last_arrival = arrival_;
  int known = 0;
  size_t filled = 0;
  const auto read_record = [&] {
    RecordHeader header;
    std::memcpy(static_cast<void*>(&header), &records[filled], sizeof(header));
    if (header.payload_bytes > largest) throw std::runtime_error("another host is in a different call");
    if (known > 0) merged.merge(header.signature);
    last_arrival = std::max(last_arrival, header.arrival);
    payloads_[(topology_.host() + known++) % hosts] =
        records.subspan(filled + sizeof(header), header.payload_bytes);
    filled += RecordHeader::record_bytes(header.payload_bytes);
  };
  read_record();
  // Where calls go uncompared, sharing the data's channel lets most mismatches fail on a size rather than
  // hang.
  const auto batch =
      fabric_.begin_batch(compare_hosts_ ? Fabric::Channel::kComparison : Fabric::Channel::kData);
  while (known < hosts) {
    const int count = std::min(known, hosts - known);
    const Bytes last = payloads_[(topology_.host() + count - 1) % hosts];
    batch->send(topology_.leader((topology_.host() + hosts - known) % hosts),
                {records.data(), last.data() + last.size()});
    batch->receive(topology_.leader((topology_.host() + known) % hosts),
                   records.subspan(filled, count * room));
    if (known == 1 && meanwhile) meanwhile();
    batch->wait(rounds_.policy());
    for (int record = 0; record < count; ++record) read_record();
  }
  if (!judges) return payloads_;
  rounds_.note_last_arrival(arrival_, last_arrival);
  if (!merged.agreed()) fail_with_disagreement();
  return payloads_;
}

void Hierarchy::fail_with_disagreement() {
  rounds_.publish_disputed_description();
  const Bytes own = room_for_payload(topology_.local_size() * sizeof(Description));
  for (int local_rank = 0; local_rank < topology_.local_size(); ++local_rank) {
    std::memcpy(&own[local_rank * sizeof(Description)], &rounds_.description(local_rank),
                sizeof(Description));
  }
  size_t largest_host = 0;
  for (int host = 0; host < topology_.hosts(); ++host)
    largest_host = std::max(largest_host, topology_.members(host).size());
  const Pieces by_host = exchange_payloads(largest_host * sizeof(Description));
  std::vector<std::pair<int, Description>> calls;
  calls.reserve(topology_.size());
  for (int rank = 0; rank < topology_.size(); ++rank) {
    const auto* descriptions = reinterpret_cast<const Description*>(by_host[topology_.host_of(rank)].data());
    calls.emplace_back(rank, descriptions[topology_.local_rank_of(rank)]);
  }
  throw failure_.record(disagreement(topology_, sequence_, calls));
}

size_t Hierarchy::largest_small_payload() const { return 256 * kKiB / topology_.hosts(); }

// Whether the step's data travels with the comparison, which saves a trip between the hosts. An all_reduce
// gains from that way even if there is nothing to compare.
bool Hierarchy::is_small(const Step& step) const {
  if (!verdict_pending_ && step.kind != Kind::kAllReduce) return false;
  size_t bytes = 0;
  if (step.kind == Kind::kAllGather) {
    for (int host = 0; host < topology_.hosts(); ++host) {
      size_t of_host = 0;
      for (int rank : topology_.members(host)) of_host += step.outputs[rank].size();
      bytes = std::max(bytes, of_host);
    }
  } else if (step.kind == Kind::kAllReduce || step.kind == Kind::kReduce || step.kind == Kind::kBroadcast) {
    bytes = std::max(step.input().size(), step.output().size());
  }
  return bytes > 0 && bytes <= largest_small_payload();
}

void Hierarchy::run(const Step& step) {
  slots_.expect_output(0);
  const bool small = is_small(step);
  const bool reduces =
      step.kind == Kind::kAllReduce || step.kind == Kind::kReduce || step.kind == Kind::kReduceScatter;
  if (!small && !reduces) compare();  // Reductions do in `post_partials`.
  switch (step.kind) {
    case Kind::kAllReduce:
    case Kind::kReduce:
      return std::invoke(small ? &Hierarchy::reduce_small : &Hierarchy::reduce, this, step.input(),
                         step.output(), step.root, split_levels(step.reduction));
    case Kind::kReduceScatter:
      return reduce_scatter(step.inputs, step.output(), split_levels(step.reduction));
    case Kind::kAllGather:
      return small ? all_gather_small(step.input(), step.outputs) : all_gather(step.input(), step.outputs);
    case Kind::kBroadcast: {
      const Bytes data = step.root == topology_.rank() ? step.input() : step.output();
      return small ? broadcast_small(data, step.root) : broadcast(data, step.root);
    }
    default:
      return exchange_directly(step);
  }
}

}  // namespace myext::algorithms

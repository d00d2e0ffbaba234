#pragma once

#include <array>
#include <functional>
#include <vector>

#include "algorithms/collectives.h"
#include "algorithms/fabric.h"

namespace myext::algorithms {

// Collectives over several hosts: inside each host, between the hosts' leaders, and inside each host again.
// Large tensors go in chunks, so that one chunk is on the network while its neighbours cross shared memory.
class Hierarchy {
 public:
  Hierarchy(const Topology& topology, FirstFailure& failure, Rounds& rounds, Slots& slots, Fabric& fabric,
            bool compare_hosts)
      : topology_(topology),
        failure_(failure),
        rounds_(rounds),
        slots_(slots),
        fabric_(fabric),
        compare_hosts_(compare_hosts) {}

  // A call is `begin`, any number of `run`, and `end`. A barrier has no steps, and only compares.
  void begin(const Call& call, const WaitPolicy& policy, bool only_compare);
  // The root is a rank of the group, and lists have a piece for each rank.
  void run(const Step& step);
  void end();

 private:
  static constexpr size_t kDepth = 3;
  // Of what one rank sends to another. Smaller ones suit a slow link better, and cost a fast one a sixth.
  static constexpr size_t kChunkBytes = 512 * kKiB;

  // What one chunk in flight needs.
  struct Lane {
    Fabric::Batch& batch;
    std::vector<std::byte>& own_buffer;
    std::vector<std::byte>& received_buffer;

    Bytes own(size_t bytes) const { return grown(own_buffer, bytes); }
    Bytes received(size_t bytes) const { return grown(received_buffer, bytes); }
  };
  // A reduction as each of the two levels performs it.
  struct Levels {
    kernels::Reduction in_host;
    kernels::Reduction across;
  };

  static Bytes grown(std::vector<std::byte>& buffer, size_t bytes);
  bool leads() const { return topology_.local_rank() == 0; }
  size_t chunk_bytes() const;
  void wait(const Lane& lane) const { lane.batch.wait(rounds_.policy()); }

  template <class... Stages>
  void pipeline(size_t chunks, const Stages&... stages);
  template <class Visit>
  void for_other_hosts(const Visit& visit) const;
  // Leaders only. Each fills the room for its payload, and then gets every host's, in host order. The first
  // exchange of a call also compares it. `meanwhile` runs once this host's first message is on its way.
  Bytes room_for_payload(size_t bytes);
  Pieces exchange_payloads(size_t largest, const std::function<void()>& meanwhile = {});
  size_t largest_small_payload() const;
  void compare(const std::function<void()>& meanwhile = {});
  [[noreturn]] void fail_with_disagreement();

  bool is_small(const Step& step) const;
  void reduce_small(Bytes in, Bytes out, int root, const Levels& levels);
  void all_gather_small(Bytes in, Pieces out);
  void broadcast_small(Bytes data, int root);

  Levels split_levels(const kernels::Reduction& reduction);
  template <class Share>
  void post_partials(const Lane& lane, const Share& share_of);
  void fold_hosts(const kernels::Reduction& across, Bytes own, Bytes received, std::byte* out);
  void reduce(Bytes in, Bytes out, int root, const Levels& levels);
  void reduce_scatter(Pieces in, Bytes out, const Levels& levels);
  void all_gather(Bytes in, Pieces out);
  void broadcast(Bytes data, int root);
  void exchange_directly(const Step& step);

  const Topology& topology_;
  FirstFailure& failure_;
  Rounds& rounds_;
  Slots& slots_;
  Fabric& fabric_;
  const bool compare_hosts_;

  uint64_t sequence_ = 0;
  bool verdict_pending_ = false;
  Rounds::Arrival arrival_{};
  uint64_t rounds_at_verdict_ = 0;
  std::vector<std::byte> records_;
  std::vector<Bytes> payloads_;
  std::vector<const std::byte*> sources_;
  std::vector<double> host_weights_;
  std::array<std::vector<std::byte>, 2 * kDepth> buffers_;
};

// Stage s works on chunk t - s at step t.
template <class... Stages>
void Hierarchy::pipeline(size_t chunks, const Stages&... stages) {
  static_assert(sizeof...(Stages) <= kDepth);
  std::array<std::unique_ptr<Fabric::Batch>, kDepth> batches;
  for (auto& batch : batches) batch = fabric_.begin_batch(Fabric::Channel::kData);
  for (size_t step = 0; step + 1 < chunks + sizeof...(Stages); ++step) {
    size_t lag = 0;
    const auto advance = [&](const auto& stage) {
      const size_t chunk = step - lag++;  // Wraps around before the stage's first chunk.
      const size_t lane = chunk % kDepth;
      if (chunk < chunks) stage(chunk, Lane{*batches[lane], buffers_[2 * lane], buffers_[2 * lane + 1]});
    };
    (advance(stages), ...);
  }
}

// Calls visit(host, its leader) on a leader. Each starts with its successor, which spreads the load.
template <class Visit>
void Hierarchy::for_other_hosts(const Visit& visit) const {
  for (int distance = 1; distance < topology_.hosts() && leads(); ++distance) {
    const int host = (topology_.host() + distance) % topology_.hosts();
    visit(host, topology_.leader(host));
  }
}

}  // namespace myext::algorithms

#include "algorithms/hierarchy.h"
#include "algorithms/packing.h"

namespace myext::algorithms {

Hierarchy::Levels Hierarchy::split_levels(const kernels::Reduction& reduction) {
  Levels levels{reduction, reduction};
  if (reduction.kind == ReduceKind::kPremulSum) {
    levels.across = {ReduceKind::kSum, reduction.dtype};
  } else if (reduction.kind == ReduceKind::kAvg && is_small_float(reduction.dtype)) {
    // A host's sum may not fit the type that it crosses the network in, but its mean does.
    host_weights_.clear();
    for (int host = 0; host < topology_.hosts(); ++host) {
      host_weights_.push_back(static_cast<double>(topology_.members(host).size()));
    }
    levels.in_host.divisor = topology_.local_size();
    levels.across = {ReduceKind::kPremulSum, reduction.dtype, host_weights_.data(), reduction.divisor};
  } else {
    levels.in_host.divisor = 1;
  }
  return levels;
}

// Sends each other leader `share_of(its host)`, and receives its part of this host's share.
//
// A reduction has written only scratch memory so far, so its first chunk leaves without waiting for the
// verdict. The receives do wait: Gloo aborts the process on one that is too short.
template <class Share>
void Hierarchy::post_partials(const Lane& lane, const Share& share_of) {
  const size_t bytes = share_of(topology_.host()).size();
  const auto send = [&](int host, int leader) { lane.batch.send(leader, share_of(host)); };
  const bool sent_early = verdict_pending_;
  compare([&] { for_other_hosts(send); });
  for_other_hosts([&](int host, int leader) {
    lane.batch.receive(leader, window(lane.received(topology_.hosts() * bytes), host * bytes, bytes));
    if (!sent_early) send(host, leader);
  });
}

// `received` has room for every host's contribution, each the size of `own`.
void Hierarchy::fold_hosts(const kernels::Reduction& across, Bytes own, Bytes received, std::byte* out) {
  sources_.clear();
  for (int host = 0; host < topology_.hosts(); ++host) {
    sources_.push_back(host == topology_.host() ? own.data() : received.data() + host * own.size());
  }
  slots_.fold({across, sources_, out, nullptr, 0, own.size()});
}

// Every leader gets every host's partial result, and reduces them itself if its host wants the result.
void Hierarchy::reduce_small(Bytes in, Bytes out, int root, const Levels& levels) {
  const bool receives = root == kEveryone || root == topology_.rank();
  const bool host_receives = root == kEveryone || topology_.is_local(root);
  const bool others_receive = root == kEveryone || !host_receives;
  const Bytes own = leads() && host_receives ? grown(buffers_[0], in.size()) : Bytes{};
  const Bytes payload = leads() ? room_for_payload(others_receive ? in.size() : 0) : Bytes{};
  algorithms::reduce(slots_, in, others_receive ? payload : own, 0, levels.in_host);
  const Pieces partials = exchange_payloads(largest_small_payload());
  if (!host_receives) return;
  const Bytes result = receives ? out : own;
  if (leads()) {
    sources_.clear();
    for (Bytes partial : partials) sources_.push_back(partial.empty() ? own.data() : partial.data());
    slots_.fold({levels.across, sources_, result.data(), nullptr, 0, in.size()});
  }
  if (root != topology_.leader(topology_.host())) algorithms::broadcast(slots_, result, in.size(), 0);
}

// Each leader reduces one slice of a chunk for all, and sends it to the hosts that want the result. Two hosts
// skip the slicing: they send as many bytes by swapping whole chunks, in one round instead of two.
void Hierarchy::reduce(Bytes in, Bytes out, int root, const Levels& levels) {
  const int here = topology_.host();
  const bool sliced = topology_.hosts() > 2;
  const bool receives = root == kEveryone || root == topology_.rank();
  const bool needs_local_step = topology_.local_size() > 1 || levels.in_host.weights != nullptr;
  const size_t chunk_size = chunk_bytes();
  const auto wants = [&](int host) { return root == kEveryone || topology_.host_of(root) == host; };
  const auto share = [&](Bytes data, int host) {
    if (!sliced) return wants(host) ? data : Bytes{};
    const size_t slice = round_up_to_line(ceil_div(data.size(), topology_.hosts()));
    return window(data, host * slice, slice);
  };
  const auto input = [&](size_t chunk) { return window(in, chunk * chunk_size, chunk_size); };
  const auto result = [&](size_t chunk, const Lane& lane) {
    if (receives) return window(out, chunk * chunk_size, chunk_size);
    return leads() ? lane.own(input(chunk).size()) : Bytes{};
  };
  const auto partial = [&](size_t chunk, const Lane& lane) {
    if (!needs_local_step) return input(chunk);
    return leads() ? lane.own(input(chunk).size()) : Bytes{};
  };
  pipeline(
      ceil_div(in.size(), chunk_size),
      [&](size_t chunk, const Lane& lane) {
        if (needs_local_step)
          algorithms::reduce(slots_, input(chunk), partial(chunk, lane), 0, levels.in_host);
        post_partials(lane, [&](int host) { return share(partial(chunk, lane), host); });
      },
      [&](size_t chunk, const Lane& lane) {
        if (!leads()) return;
        wait(lane);
        const Bytes own = share(partial(chunk, lane), here);
        const Bytes reduced = share(result(chunk, lane), here);
        fold_hosts(levels.across, own, lane.received(topology_.hosts() * own.size()), reduced.data());
        if (!sliced) return;
        for_other_hosts([&](int host, int leader) {
          if (wants(here)) lane.batch.receive(leader, share(result(chunk, lane), host));
          if (wants(host)) lane.batch.send(leader, reduced);
        });
      },
      [&](size_t chunk, const Lane& lane) {
        wait(lane);
        if (wants(here) && root != topology_.leader(here)) {
          algorithms::broadcast(slots_, result(chunk, lane), input(chunk).size(), 0);
        }
      });
}

// A host reduces everybody's pieces, and its leader sends each other leader the share of that host's ranks.
void Hierarchy::reduce_scatter(Pieces in, Bytes out, const Levels& levels) {
  const size_t length = share_of_chunk(topology_, chunk_bytes());
  pipeline(
      ceil_div(longest(in), length),
      [&](size_t chunk, const Lane& lane) {
        const Packing packing(topology_, in, chunk * length, length);
        const Bytes pack = lane.own(packing.bytes());
        for (int rank = 0; rank < topology_.size(); ++rank)
          slots_.keep(packing.of_rank(pack, rank), packing.piece(rank));
        algorithms::reduce(slots_, pack, pack, 0, levels.in_host);
        post_partials(lane, [&](int host) { return packing.of_host(pack, host); });
      },
      [&](size_t chunk, const Lane& lane) {
        const Packing packing(topology_, in, chunk * length, length);
        const Bytes pack = lane.own(packing.bytes());
        const Bytes own = packing.of_host(pack, topology_.host());
        wait(lane);
        if (leads())
          fold_hosts(levels.across, own, lane.received(topology_.hosts() * own.size()), own.data());
        const std::vector<Bytes> pieces = packing.of_local_ranks(pack);
        algorithms::scatter(slots_, pieces, window(out, chunk * length, length), 0, longest(pieces));
      });
}

}  // namespace myext::algorithms

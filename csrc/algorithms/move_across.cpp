#include "algorithms/hierarchy.h"
#include "algorithms/packing.h"

namespace myext::algorithms {

// A host gathers its own pieces, its leader swaps them with the other leaders, and broadcasts what it got.
void Hierarchy::all_gather(Bytes in, Pieces out) {
  // Large pieces go straight between the users' tensors; small ones are packed, to save messages.
  constexpr size_t kLargePiece = 256 * kKiB;
  const bool packed = longest(out) < kLargePiece;
  const size_t length = packed ? share_of_chunk(topology_, chunk_bytes()) : kMiB;
  const auto parcels = [&](const Packing& packing, const Lane& lane, int host) {
    if (packed) return std::vector{packing.of_host(lane.own(packing.bytes()), host)};
    std::vector<Bytes> pieces;
    for (int rank : topology_.members(host)) pieces.push_back(packing.piece(rank));
    return pieces;
  };
  pipeline(
      ceil_div(longest(out), length),
      [&](size_t chunk, const Lane& lane) {
        const Packing packing(topology_, out, chunk * length, length);
        const std::vector<Bytes> own = parcels(packing, lane, topology_.host());
        algorithms::all_gather(slots_, window(in, chunk * length, length),
                               packed ? packing.of_local_ranks(lane.own(packing.bytes())) : own);
        for_other_hosts([&](int host, int leader) {
          for (Bytes parcel : parcels(packing, lane, host)) lane.batch.receive(leader, parcel);
          for (Bytes parcel : own) lane.batch.send(leader, parcel);
        });
      },
      [&](size_t chunk, const Lane& lane) {
        const Packing packing(topology_, out, chunk * length, length);
        wait(lane);
        if (packed) {
          const Bytes pack = lane.own(packing.bytes());
          algorithms::broadcast(slots_, pack, pack.size(), 0);
          for (int rank = 0; rank < topology_.size(); ++rank)
            slots_.keep(packing.piece(rank), packing.of_rank(pack, rank));
          return;
        }
        for (int rank = 0; rank < topology_.size(); ++rank) {
          if (!topology_.is_local(rank))
            algorithms::broadcast(slots_, packing.piece(rank), packing.piece(rank).size(), 0);
        }
      });
}

// The chunks flow down a binary tree of leaders, whose top is the root's host.
void Hierarchy::broadcast(Bytes data, int root) {
  const int hosts = topology_.hosts();
  const int top = topology_.host_of(root);
  const int place = (topology_.host() + hosts - top) % hosts;
  const size_t chunk_size = chunk_bytes();
  const auto leader_at = [&](int other) { return topology_.leader((top + other) % hosts); };
  const auto part = [&](size_t chunk) { return window(data, chunk * chunk_size, chunk_size); };
  pipeline(
      ceil_div(data.size(), chunk_size),
      [&](size_t chunk, const Lane& lane) {
        if (place == 0) {
          algorithms::broadcast(slots_, part(chunk), part(chunk).size(), topology_.local_rank_of(root));
        } else if (leads()) {
          lane.batch.receive(leader_at((place - 1) / 2), part(chunk));
        }
      },
      [&](size_t chunk, const Lane& lane) {
        wait(lane);
        for (int child : {2 * place + 1, 2 * place + 2}) {
          if (leads() && child < hosts) lane.batch.send(leader_at(child), part(chunk));
        }
        if (place != 0) algorithms::broadcast(slots_, part(chunk), part(chunk).size(), 0);
      },
      [&](size_t /*chunk*/, const Lane& lane) { wait(lane); });
}

// all_to_all, gather and scatter have nothing to combine, so each pair takes its own shortest path.
void Hierarchy::exchange_directly(const Step& step) {
  const auto piece_for = [&](Pieces pieces, int rank) {
    if (std::cmp_equal(pieces.size(), topology_.size())) return pieces[rank];
    return rank == step.root && !pieces.empty() ? pieces.front() : Bytes{};
  };
  rounds_.meet();  // Nobody may send before its leader has the verdict.
  const auto batch = fabric_.begin_batch();
  std::vector<Bytes> inputs;
  std::vector<Bytes> outputs;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    if (topology_.is_local(rank)) {
      inputs.push_back(piece_for(step.inputs, rank));
      outputs.push_back(piece_for(step.outputs, rank));
    } else {
      batch->receive(rank, piece_for(step.outputs, rank));
      batch->send(rank, piece_for(step.inputs, rank));
    }
  }
  algorithms::all_to_all(slots_, inputs, outputs);
  batch->wait(rounds_.policy());
}

}  // namespace myext::algorithms

#include "algorithms/hierarchy.h"
#include "algorithms/packing.h"

namespace myext::algorithms {

void Hierarchy::all_gather_small(Bytes in, Pieces out) {
  const bool alone = topology_.local_size() == 1;
  const Packing packing(topology_, out, 0, longest(out));
  const Bytes pack = grown(buffers_[0], packing.bytes());
  if (!alone) algorithms::all_gather(slots_, in, packing.of_local_ranks(pack));
  const Bytes own = alone ? in : packing.of_host(pack, topology_.host());
  if (leads()) slots_.keep(room_for_payload(own.size()), own);
  const Pieces payloads = exchange_payloads(largest_small_payload());
  if (!alone) {
    for_other_hosts(
        [&](int host, int /*leader*/) { slots_.keep(packing.of_host(pack, host), payloads[host]); });
    algorithms::broadcast(slots_, pack, pack.size(), 0);
  }
  for (int host = 0; host < topology_.hosts(); ++host) {
    Bytes rest = leads() ? payloads[host] : packing.of_host(pack, host);
    for (int rank : topology_.members(host)) {
      slots_.keep(out[rank], rest.first(out[rank].size()));
      rest = rest.subspan(out[rank].size());
    }
  }
}

void Hierarchy::broadcast_small(Bytes data, int root) {
  const bool from_here = topology_.is_local(root);
  const Bytes payload = leads() ? room_for_payload(from_here ? data.size() : 0) : Bytes{};
  if (root == topology_.leader(topology_.host())) {
    slots_.keep(payload, data);
  } else if (from_here) {
    algorithms::broadcast(slots_, root == topology_.rank() ? data : payload, data.size(),
                          topology_.local_rank_of(root));
  }
  const Pieces payloads = exchange_payloads(largest_small_payload());
  const bool receives = root != topology_.rank();
  if (leads() && receives) slots_.keep(data, payloads[topology_.host_of(root)]);
  algorithms::broadcast(slots_, leads() || receives ? data : Bytes{}, data.size(), 0);
}

// A host gathers its own pieces, its leader swaps them with the other leaders, and broadcasts what it got.
void Hierarchy::all_gather(Bytes in, Pieces out) {
  // Large pieces go straight between the users' tensors; small ones are packed, to save messages.
  constexpr size_t kLargePiece = 256 * kKiB;
  const bool packed = longest(out) < kLargePiece;
  const size_t length = packed ? share_of_chunk(topology_, chunk_bytes()) : kChunkBytes;
  const auto parcels = [&](const Packing& packing, const Lane& lane, int host) {
    if (packed) return std::vector{packing.of_host(lane.own(packing.bytes()), host)};
    std::vector<Bytes> pieces;
    for (int rank : topology_.members(host)) pieces.push_back(packing.piece(rank));
    return pieces;
  };
  // A rank that is alone on its host sends from its input, and reads none of its output again.
  const bool sends_input = !packed && topology_.local_size() == 1;
  if (sends_input) slots_.expect_output(topology_.size() * longest(out));
  pipeline(
      ceil_div(longest(out), length),
      [&](size_t chunk, const Lane& lane) {
        const Packing packing(topology_, out, chunk * length, length);
        std::vector<Bytes> own = parcels(packing, lane, topology_.host());
        algorithms::all_gather(slots_, window(in, chunk * length, length),
                               packed ? packing.of_local_ranks(lane.own(packing.bytes())) : own);
        if (sends_input) own = {window(in, chunk * length, length)};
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
  std::vector<Bytes> inputs;
  std::vector<Bytes> outputs;
  for (int rank : topology_.local_members()) {
    inputs.push_back(piece_for(step.inputs, rank));
    outputs.push_back(piece_for(step.outputs, rank));
  }
  // In chunks, so that a transfer is seen to move. The timeout limits the wait for one.
  const size_t bytes = std::max({longest(step.inputs), longest(step.outputs), size_t{1}});
  pipeline(
      ceil_div(bytes, kChunkBytes),
      [&](size_t chunk, const Lane& lane) {
        for (int distance = 1; distance < topology_.size(); ++distance) {
          const int rank = (topology_.rank() + distance) % topology_.size();
          if (topology_.is_local(rank)) continue;
          lane.batch.receive(rank, window(piece_for(step.outputs, rank), chunk * kChunkBytes, kChunkBytes));
          lane.batch.send(rank, window(piece_for(step.inputs, rank), chunk * kChunkBytes, kChunkBytes));
        }
      },
      [&](size_t chunk, const Lane& /*lane*/) {
        if (chunk == 0) algorithms::all_to_all(slots_, inputs, outputs);
      },
      [&](size_t /*chunk*/, const Lane& lane) { wait(lane); });
}

}  // namespace myext::algorithms

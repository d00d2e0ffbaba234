#pragma once

#include <vector>

#include "algorithms/collectives.h"
#include "common/topology.h"

namespace myext::algorithms {

// Lays out one chunk of every rank's piece back to back, host by host, so that a host's share is one message.
class Packing {
 public:
  Packing(const Topology& topology, Pieces pieces, size_t offset, size_t length)
      : topology_(topology), places_(topology.size()) {
    for (int host = 0; host < topology.hosts(); ++host) {
      for (int rank : topology.members(host)) {
        places_[rank] = {bytes_, window(pieces[rank], offset, length)};
        bytes_ += places_[rank].piece.size();
      }
    }
  }

  size_t bytes() const { return bytes_; }
  // The chunk of the rank's piece where the user has it, and where `pack` has it.
  Bytes piece(int rank) const { return places_[rank].piece; }
  Bytes of_rank(Bytes pack, int rank) const { return window(pack, places_[rank].offset, piece(rank).size()); }

  Bytes of_host(Bytes pack, int host) const {
    const size_t begin = places_[topology_.leader(host)].offset;
    const Place& last = places_[topology_.members(host).back()];
    return window(pack, begin, last.offset + last.piece.size() - begin);
  }

  std::vector<Bytes> of_local_ranks(Bytes pack) const {
    std::vector<Bytes> pieces;
    pieces.reserve(topology_.local_size());
    for (int rank : topology_.local_members()) pieces.push_back(of_rank(pack, rank));
    return pieces;
  }

 private:
  struct Place {
    size_t offset = 0;
    Bytes piece;
  };

  const Topology& topology_;
  std::vector<Place> places_;
  size_t bytes_ = 0;
};

// How much of each rank's piece makes a pack of about `chunk` bytes.
inline size_t share_of_chunk(const Topology& topology, size_t chunk) {
  return std::max(4 * kKiB, round_down_to_line(chunk / topology.size()));
}

}  // namespace myext::algorithms

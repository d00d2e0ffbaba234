#include "algorithms/collectives.h"

namespace myext::algorithms {
namespace {

// Of any rank. Known after the call's first exchange.
size_t longest_piece(const Slots& slots) { return slots.rounds().merged_signature().longest_piece; }

// Takes a chunk of every rank's piece.
void collect(Slots& slots, Bytes in, Pieces out, size_t offset, size_t chunk) {
  const int me = slots.local_rank();
  slots.keep(window(out[me], offset, chunk), window(in, offset, chunk));
  for (int rank = 0; rank < slots.local_size(); ++rank) {
    if (rank != me) slots.get(window(out[rank], offset, chunk), rank, 0);
  }
}

// Each rank takes the peer's chunk out of the slot and leaves its own next one there.
void all_gather_pair(Slots& slots, Bytes in, Bytes own, Bytes theirs) {
  const size_t bytes = std::max(own.size(), theirs.size());
  const size_t chunk = slots.tuning().two_way_chunk(bytes);
  slots.put(0, window(in, 0, chunk));
  for (size_t offset = 0; offset < bytes; offset += chunk) {
    slots.exchange();
    if (offset == 0) slots.keep(window(own, 0, chunk), window(in, 0, chunk));
    slots.trade(window(theirs, offset, chunk), window(in, offset + chunk, chunk),
                window(own, offset + chunk, chunk));
  }
}

}  // namespace

// The root writes one chunk while the others read the one before.
void broadcast(Slots& slots, Bytes data, size_t bytes, int root) {
  if (slots.local_size() == 1) return;
  const size_t chunk = slots.tuning().one_way_chunk(bytes);
  for (size_t offset = 0; offset < bytes; offset += chunk) {
    if (slots.local_rank() == root) slots.put(0, window(data, offset, chunk));
    slots.exchange();
    if (slots.local_rank() != root) slots.get(window(data, offset, chunk), root, 0);
  }
}

// Each rank writes a chunk of its piece once, and all others read it.
void all_gather(Slots& slots, Bytes in, Pieces out) {
  const int me = slots.local_rank();
  if (slots.local_size() == 2) return all_gather_pair(slots, in, out[me], out[1 - me]);
  const size_t chunk = slots.tuning().chunk;
  for (size_t offset = 0; offset < longest(out); offset += chunk) {
    if (slots.local_size() > 1) slots.put(0, window(in, offset, chunk));
    slots.exchange();
    collect(slots, in, out, offset, chunk);
  }
}

// The first chunk goes out before the ranks know each other's sizes, so it has the least size.
void gather(Slots& slots, Bytes in, Pieces out, int root) {
  size_t chunk = slots.tuning().one_way_chunk(0);
  size_t offset = 0;
  do {
    if (slots.local_rank() != root) slots.put(0, window(in, offset, chunk));
    slots.exchange();
    if (slots.local_rank() == root) collect(slots, in, out, offset, chunk);
    offset += chunk;
    chunk = slots.tuning().one_way_chunk(longest_piece(slots));
  } while (offset < longest_piece(slots));
}

// The root writes a slice of every piece, and each rank reads its own.
void scatter(Slots& slots, Pieces in, Bytes out, int root, std::optional<size_t> longest_bytes) {
  const int me = slots.local_rank();
  const size_t slice = slots.tuning().slice(slots.local_size());
  size_t offset = 0;
  do {
    for (int rank = 0; rank < slots.local_size() && me == root; ++rank) {
      if (rank != me) slots.put(rank * slice, window(in[rank], offset, slice));
    }
    slots.exchange();
    if (me == root) {
      slots.keep(window(out, offset, slice), window(in[me], offset, slice));
    } else {
      slots.get(window(out, offset, slice), root, me * slice);
    }
    offset += slice;
  } while (offset < longest_bytes.value_or(longest_piece(slots)));
}

// Every rank scatters at once.
void all_to_all(Slots& slots, Pieces in, Pieces out) {
  const int me = slots.local_rank();
  const size_t slice = slots.tuning().slice(slots.local_size());
  size_t offset = 0;
  do {
    for (int local_rank = 0; local_rank < slots.local_size(); ++local_rank) {
      if (local_rank != me) slots.put(slots.place(local_rank, slice), window(in[local_rank], offset, slice));
    }
    slots.exchange();
    slots.keep(window(out[me], offset, slice), window(in[me], offset, slice));
    for (int local_rank = 0; local_rank < slots.local_size(); ++local_rank) {
      if (local_rank != me)
        slots.get(window(out[local_rank], offset, slice), local_rank, slots.place(me, slice));
    }
    offset += slice;
  } while (offset < longest_piece(slots));
}

}  // namespace myext::algorithms

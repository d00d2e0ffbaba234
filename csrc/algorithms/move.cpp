#include "algorithms/collectives.h"

namespace myext::algorithms {
namespace {

// Each rank takes the peer's chunk out of the slot and leaves its own next one there.
void all_gather_pair(Slots& slots, Bytes in, Bytes own, Bytes theirs) {
  const size_t chunk = slots.tuning().chunk;
  slots.put(0, window(in, 0, chunk));
  for (size_t offset = 0; offset < std::max(own.size(), theirs.size()); offset += chunk) {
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

// Each rank writes a chunk of its piece once, and every receiver reads it.
void gather(Slots& slots, Bytes in, Pieces out, int root) {
  const int me = slots.local_rank();
  if (root == kEveryone && slots.local_size() == 2) return all_gather_pair(slots, in, out[me], out[1 - me]);
  const bool receives = root == kEveryone || root == me;
  const size_t bytes = root == kEveryone ? longest(out) : in.size();
  const size_t chunk = root == kEveryone ? slots.tuning().chunk : slots.tuning().one_way_chunk(bytes);
  for (size_t offset = 0; offset < bytes; offset += chunk) {
    const Bytes own = window(in, offset, chunk);
    if (root != me && slots.local_size() > 1) slots.put(0, own);
    slots.exchange();
    if (!receives) continue;
    slots.keep(window(out[me], offset, chunk), own);
    for (int local_rank = 0; local_rank < slots.local_size(); ++local_rank) {
      if (local_rank != me) slots.get(window(out[local_rank], offset, chunk), local_rank, 0);
    }
  }
}

// The root writes a slice of every piece, and each rank reads its own.
void scatter(Slots& slots, Pieces in, Bytes out, int root) {
  const int me = slots.local_rank();
  const size_t bytes = in.empty() ? out.size() : longest(in);
  const size_t slice = std::min(slots.tuning().slice(slots.local_size()), round_up_to_line(bytes));
  for (size_t offset = 0; offset < bytes; offset += slice) {
    for (int local_rank = 0; local_rank < slots.local_size() && me == root; ++local_rank) {
      if (local_rank != me) slots.put(local_rank * slice, window(in[local_rank], offset, slice));
    }
    slots.exchange();
    if (me == root) {
      slots.keep(window(out, offset, slice), window(in[me], offset, slice));
    } else {
      slots.get(window(out, offset, slice), root, me * slice);
    }
  }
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
  } while (offset < slots.rounds().merged_signature().longest_piece);
}

}  // namespace myext::algorithms

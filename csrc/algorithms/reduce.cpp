#include "algorithms/collectives.h"

namespace myext::algorithms {
namespace {

// Each receiver reduces everything: one round per chunk, and `local_size` times the payload to read.
void reduce_direct(Slots& slots, Bytes in, Bytes out, int root, const kernels::Reduction& reduction) {
  const size_t chunk = root == kEveryone ? slots.tuning().chunk : slots.tuning().one_way_chunk(in.size());
  for (size_t offset = 0; offset < in.size(); offset += chunk) {
    const Bytes own = window(in, offset, chunk);
    if (root != slots.local_rank() && slots.local_size() > 1) slots.put(0, own);
    slots.exchange();
    if (root == kEveryone || root == slots.local_rank()) slots.reduce(reduction, own, 0, out.data() + offset);
  }
}

// Each rank reduces one slice of a chunk, then the receivers collect the slices: twice the payload per rank,
// whatever their number. A rank's own place in its slot is free, so the reduced slice of one chunk travels
// there beside the inputs of the next, and a chunk costs one round.
void reduce_split(Slots& slots, Bytes in, Bytes out, int root, const kernels::Reduction& reduction) {
  const int me = slots.local_rank();
  const size_t local_size = slots.local_size();
  const bool receives = root == kEveryone || root == me;
  const size_t slice =
      std::min(slots.tuning().slice(slots.local_size()), round_up_to_line(ceil_div(in.size(), local_size)));
  const size_t chunks = ceil_div(in.size(), slice * local_size);
  const auto slice_of = [&](Bytes data, size_t chunk, int local_rank) {
    return window(data, (chunk * local_size + local_rank) * slice, slice);
  };
  for (size_t chunk = 0; chunk <= chunks; ++chunk) {
    for (int local_rank = 0; local_rank < slots.local_size(); ++local_rank) {
      if (local_rank != me) slots.put(local_rank * slice, slice_of(in, chunk, local_rank));
    }
    slots.exchange();
    for (int local_rank = 0; local_rank < slots.local_size() && receives && chunk > 0; ++local_rank) {
      if (local_rank != me) slots.get(slice_of(out, chunk - 1, local_rank), local_rank, local_rank * slice);
    }
    std::byte* const shared = root == me ? nullptr : slots.outbox() + me * slice;
    const Bytes own = slice_of(in, chunk, me);
    if (receives) {
      slots.reduce(reduction, own, me * slice, slice_of(out, chunk, me).data(), shared);
    } else {
      slots.reduce(reduction, own, me * slice, shared);
    }
  }
}

}  // namespace

void reduce(Slots& slots, Bytes in, Bytes out, int root, const kernels::Reduction& reduction) {
  const bool direct = slots.tuning().reduces_directly(in.size(), slots.local_size(), root != kEveryone);
  (direct ? reduce_direct : reduce_split)(slots, in, out, root, reduction);
}

// Each rank hands the others a slice of their pieces, and reduces its own.
void reduce_scatter(Slots& slots, Pieces in, Bytes out, const kernels::Reduction& reduction) {
  const int me = slots.local_rank();
  const size_t bytes = longest(in);
  const size_t slice = std::min(slots.tuning().slice(slots.local_size()), round_up_to_line(bytes));
  for (size_t offset = 0; offset < bytes; offset += slice) {
    for (int local_rank = 0; local_rank < slots.local_size(); ++local_rank) {
      if (local_rank != me) slots.put(slots.place(local_rank, slice), window(in[local_rank], offset, slice));
    }
    slots.exchange();
    slots.reduce(reduction, window(in[me], offset, slice), slots.place(me, slice),
                 window(out, offset, slice).data());
  }
}

}  // namespace myext::algorithms

#include "cpu/collectives.h"

namespace myext::cpu {
namespace {

// Each receiver reduces everything: one round per chunk, and `seats` times the payload to read.
void reduce_direct(Slots& slots, Bytes in, Bytes out, int root, const Reduction& reduction) {
  const size_t chunk = root == kEveryone ? slots.tuning().chunk : slots.tuning().one_way_chunk(in.size());
  for (size_t offset = 0; offset < in.size(); offset += chunk) {
    const Bytes own = window(in, offset, chunk);
    if (root != slots.seat() && slots.seats() > 1) slots.put(0, own);
    slots.exchange();
    if (root == kEveryone || root == slots.seat()) slots.reduce(reduction, own, 0, out.data() + offset);
  }
}

// Each rank reduces one slice of a chunk, then the receivers collect the slices: twice the payload per rank,
// whatever their number. A rank's own place in its slot is free, so the reduced slice of one chunk travels
// there beside the inputs of the next, and a chunk costs one round.
void reduce_split(Slots& slots, Bytes in, Bytes out, int root, const Reduction& reduction) {
  const int me = slots.seat();
  const size_t seats = slots.seats();
  const bool receives = root == kEveryone || root == me;
  const size_t slice =
      std::min(slots.tuning().slice(slots.seats()), round_up_to_line(ceil_div(in.size(), seats)));
  const size_t chunks = ceil_div(in.size(), slice * seats);
  const auto slice_of = [&](Bytes data, size_t chunk, int seat) {
    return window(data, (chunk * seats + seat) * slice, slice);
  };
  for (size_t chunk = 0; chunk <= chunks; ++chunk) {
    for (int seat = 0; seat < slots.seats(); ++seat) {
      if (seat != me) slots.put(seat * slice, slice_of(in, chunk, seat));
    }
    slots.exchange();
    for (int seat = 0; seat < slots.seats() && receives && chunk > 0; ++seat) {
      if (seat != me) slots.get(slice_of(out, chunk - 1, seat), seat, seat * slice);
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

void reduce(Slots& slots, Bytes in, Bytes out, int root, const Reduction& reduction) {
  const bool direct = slots.tuning().reduces_directly(in.size(), slots.seats(), root != kEveryone);
  (direct ? reduce_direct : reduce_split)(slots, in, out, root, reduction);
}

// Each rank hands the others a slice of their pieces, and reduces its own.
void reduce_scatter(Slots& slots, Pieces in, Bytes out, const Reduction& reduction) {
  const int me = slots.seat();
  const size_t bytes = longest(in);
  const size_t slice = std::min(slots.tuning().slice(slots.seats()), round_up_to_line(bytes));
  for (size_t offset = 0; offset < bytes; offset += slice) {
    for (int seat = 0; seat < slots.seats(); ++seat) {
      if (seat != me) slots.put(slots.place(seat, slice), window(in[seat], offset, slice));
    }
    slots.exchange();
    slots.reduce(reduction, window(in[me], offset, slice), slots.place(me, slice),
                 window(out, offset, slice).data());
  }
}

}  // namespace myext::cpu

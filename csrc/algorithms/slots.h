#pragma once

#include <vector>

#include "algorithms/tuning.h"
#include "common/bytes.h"
#include "control/rounds.h"
#include "kernels/reduction.h"

namespace myext::algorithms {

// Two buffers for each local rank, used in turn, and the operations on the memory that they are in. The
// collectives are written against this alone, so they serve host memory and a shared GPU alike.
//
// A rank writes its outbox, exchanges, and reads the inboxes. It writes the same buffer again only after the
// next exchange, which every peer enters after its reads. The outbox may be an inbox, so a place in it is
// written only once that place in the inboxes has been read, or by the fold that reads it.
class Slots {
 public:
  Slots(Rounds& rounds, int local_rank, int local_size)
      : rounds_(rounds), local_rank_(local_rank), sources_(local_size) {}
  virtual ~Slots() = default;

  int local_rank() const { return local_rank_; }
  int local_size() const { return static_cast<int>(sources_.size()); }
  const Tuning& tuning() const { return tuning_; }
  const Rounds& rounds() const { return rounds_; }

  std::byte* outbox() const { return buffer(local_rank_, turn_); }
  const std::byte* inbox(int local_rank) const { return buffer(local_rank, turn_ ^ 1); }

  // Where a slice for `local_rank` lies in a slot. Two ranks use one place, to write the lines that they have
  // read.
  size_t place(int local_rank, size_t slice) const { return local_size() == 2 ? 0 : local_rank * slice; }

  void exchange() {
    flush();
    rounds_.meet();
    turn_ ^= 1;
  }

  void put(size_t offset, Bytes from) {
    if (!from.empty()) copy_in(outbox() + offset, from.data(), from.size());
  }
  void get(Bytes to, int local_rank, size_t offset) {
    if (!to.empty()) copy_out(to.data(), inbox(local_rank) + offset, to.size());
  }
  // This rank's own piece skips the slots.
  void keep(Bytes to, Bytes from) {
    if (!to.empty() && to.data() != from.data()) copy_out(to.data(), from.data(), to.size());
  }
  // For two ranks: gets the peer's chunk, then puts and keeps this rank's next one.
  virtual void trade(Bytes got, Bytes next, Bytes kept) {
    get(got, 1 - local_rank_, 0);
    put(0, next);
    keep(kept, next);
  }
  // Reduces `own` with what the other ranks put at `offset`.
  void reduce(const kernels::Reduction& reduction, Bytes own, size_t offset, std::byte* out,
              std::byte* echo = nullptr) {
    if (own.empty()) return;
    if (local_size() == 1 && echo == nullptr && !reduction.scales()) return keep({out, own.size()}, own);
    for (int local_rank = 0; local_rank < local_size(); ++local_rank)
      sources_[local_rank] = local_rank == local_rank_ ? own.data() : inbox(local_rank) + offset;
    fold({reduction, sources_, out, echo, 0, own.size()});
  }

  // Tells how many bytes of output the coming collective writes.
  virtual void expect_output(size_t /*bytes*/) {}
  virtual void fold(const kernels::Fold& job) = 0;

 protected:
  // `memory` holds 2 * local_size buffers of `tuning.capacity` bytes.
  void assign(std::byte* memory, const Tuning& tuning) {
    memory_ = memory;
    tuning_ = tuning;
  }

  virtual void copy_in(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void copy_out(std::byte* to, const std::byte* from, size_t bytes) = 0;
  // Returns when all copies and folds so far are complete.
  virtual void flush() {}

 private:
  std::byte* buffer(int local_rank, int turn) const {
    // Two ranks swap one pair of buffers instead, so each writes lines that it has just read and already
    // owns. That halves the traffic between their caches.
    const int index = local_size() == 2 ? local_rank ^ turn : 2 * local_rank + turn;
    return memory_ + static_cast<size_t>(index) * tuning_.capacity;
  }

  Rounds& rounds_;
  int local_rank_;
  int turn_ = 0;
  std::byte* memory_ = nullptr;
  Tuning tuning_{};
  std::vector<const std::byte*> sources_;
};

}  // namespace myext::algorithms

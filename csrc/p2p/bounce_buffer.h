#pragma once

#include "common/bytes.h"
#include "control/layout.h"
#include "kernels/stores.h"

namespace myext::p2p {

// Memory through which messages pass between the ranks of a host: one buffer for each cell of each ring.
class BounceBuffer {
 public:
  BounceBuffer(Bytes memory, int local_size)
      : memory_(memory),
        local_size_(local_size),
        cell_bytes_(round_down_to_line(memory.size() / (local_size_ * local_size_ * kCellsPerRing))) {}
  virtual ~BounceBuffer() = default;

  size_t cell_bytes() const { return cell_bytes_; }
  std::byte* cell(int from, int to, uint64_t number) const {
    return memory_.data() +
           ((to * local_size_ + from) * kCellsPerRing + number % kCellsPerRing) * cell_bytes_;
  }
  // Both return when the bytes have arrived.
  virtual void write(std::byte* cell, Bytes from) {
    stores_.store(from.size(),
                  [&](bool uncached) { kernels::copy(cell, from.data(), from.size(), uncached); });
  }
  virtual void read(const std::byte* cell, Bytes to) { kernels::copy(to.data(), cell, to.size(), false); }

 private:
  Bytes memory_;
  size_t local_size_;
  size_t cell_bytes_;
  kernels::StoreChooser stores_;
};

}  // namespace myext::p2p

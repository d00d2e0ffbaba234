#pragma once

#include <cstddef>

#include "common/bytes.h"

namespace myext::os {

// A mapping of the memory file that a host's ranks share, which also tells who is alive.
//
// Each rank holds a POSIX record lock on one byte of the file. The kernel drops the lock when the process
// ends, and a forked child does not inherit it: so neither an orphaned DataLoader worker nor a reused or
// namespaced process id can hide a death, and a stopped process still counts as alive.
class Segment {
 public:
  // A new file that has no name, cannot be resized, and is gone with its last user. The caller owns it.
  // It holds `start`, and then zeros.
  static int create_file(size_t bytes, Bytes start = {});

  // Takes over `descriptor`, even on failure. Closing any other descriptor of the file would drop the lock.
  Segment(int descriptor, size_t bytes);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  std::byte* data() const { return data_; }

  void lock(int local_rank) const;
  void unlock(int local_rank) const;
  bool is_locked(int local_rank) const;

 private:
  int descriptor_;
  size_t bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace myext::os

#include "control/control_block.h"

namespace myext {

int create_segment(int local_size) {
  SegmentHeader header = Layout(nullptr, local_size).header();
  return os::Segment::create_file(Layout::bytes_for(local_size), bytes_of(header));
}

}  // namespace myext

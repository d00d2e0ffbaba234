#pragma once

#include <string>
#include <vector>

#include "common/clock.h"
#include "common/history.h"

namespace myext {

// A copy of what a group has recorded.
struct GroupRecords {
  Topology topology;
  Duration timeout;
  std::vector<History::Record> records;
};

// Both are an `order` of the history.
struct RecordWindow {
  uint64_t first;   // Of the operations to write.
  uint64_t origin;  // Gets the id 0. torchfrtrace lines the ranks' records up by their ids.
};

// The pickle that torch's flight recorder would write.
std::string flight_record(const std::vector<GroupRecords>& groups, RecordWindow window);

}  // namespace myext

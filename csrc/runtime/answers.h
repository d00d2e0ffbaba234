#pragma once

#include <vector>

#include "common/encoded.h"
#include "runtime/watched_group.h"

// What a rank tells `python -m torch_ext status` about one job. All ranks in these are global.
namespace myext::answers {

// The job's groups in this process, oldest first.
using Groups = std::vector<WatchedGroup*>;

Json counters(const Groups& groups);
// Asks the other hosts, and so may take as long as a survey does.
Json waits(const Groups& groups);

}  // namespace myext::answers

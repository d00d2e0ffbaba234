#pragma once

#include <cstdint>

namespace myext {

// Which future's callback has made a call; all zeros outside any. Ranks may make one call from different
// callbacks, so origins must only agree where a race may have brought the calls together.
struct Origin {
  uint16_t line = 0;  // The first of its code.
  uint16_t path = 0;  // A hash of the lines of the callbacks within which it was attached.
  // A hash of how often its code, and that of each of those, had been attached before.
  uint32_t instance : 27 = 0;
  // A callback that may run on any thread was still to make its calls, so their place is open.
  uint32_t contested : 1 = 0;
  // And that one may come to the same code, and was attached first.
  uint32_t overtakes : 1 = 0;
  // The group's call before this one came from the same code, attached later.
  uint32_t overtaken : 1 = 0;
  uint32_t code_differs : 1 = 0;  // These two are set by `merge`.
  uint32_t instances_differ : 1 = 0;

  void merge(const Origin& other) {
    code_differs |= other.code_differs | (line != other.line || path != other.path);
    instances_differ |= other.instances_differ | (instance != other.instance);
    contested |= other.contested;
    overtakes |= other.overtakes;
    // This catches a swap that the instances hide, as they can if ranks attach some code unequally often.
    if (overtaken != other.overtaken) contested = code_differs = 1;
  }
  bool disputed() const { return (contested && code_differs) || (overtakes && instances_differ); }
};

}  // namespace myext

#pragma once

#include <c10/util/ArrayRef.h>

namespace myext {

// Whether two elements of a tensor share memory. ATen's own test only recognises a stride of zero.
bool overlaps_itself(c10::IntArrayRef sizes, c10::IntArrayRef strides);

}  // namespace myext

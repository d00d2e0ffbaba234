#include "op/overlap.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <span>
#include <vector>

namespace myext {
namespace {

struct Dimension {
  int64_t stride;
  int64_t size;
};

bool repeats_an_offset(std::span<const Dimension> dimensions) {
  std::vector<int64_t> offsets{0};
  for (const auto [stride, size] : dimensions) {
    const size_t inner = offsets.size();
    for (size_t index = 0; index < inner * (size - 1); ++index) offsets.push_back(offsets[index] + stride);
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets) != offsets.end();
}

}  // namespace

bool overlaps_itself(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  c10::SmallVector<Dimension, 6> dimensions;
  for (size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index] == 0) return false;
    if (sizes[index] > 1) dimensions.push_back({strides[index], sizes[index]});
  }
  std::ranges::sort(dimensions, {}, &Dimension::stride);
  // A dimension that steps over all smaller ones adds no overlap. That settles every slice and permutation.
  size_t interleaved = 0;
  int64_t elements = 1;
  int64_t span = 1;
  for (size_t index = 0; index < dimensions.size(); ++index) {
    const auto [stride, size] = dimensions[index];
    if (stride < span) interleaved = index + 1;
    elements *= size;
    span += stride * (size - 1);
    if (elements > span) return true;
  }
  return interleaved != 0 && repeats_an_offset({dimensions.data(), interleaved});
}

}  // namespace myext

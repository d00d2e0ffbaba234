#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/dtype.h"

namespace myext::kernels {

// Combines the sources element by element and in their order, so every caller gets the same bits.
// Small floats are widened to fp32 and rounded once.
struct Reduction {
  ReduceKind kind = ReduceKind::kNone;
  DType dtype = DType::Byte;
  const double* weights = nullptr;  // PREMUL_SUM: a factor for each source.
  double divisor = 1;               // Applies to SUM, AVG and PREMUL_SUM.

  bool scales() const { return weights != nullptr || divisor != 1; }
};

using Sources = std::span<const std::byte* const>;

// Reduces bytes [begin, end) of the sources into `out`, and into `echo` too unless that is null.
// `out` may be one of the sources.
struct Fold {
  Reduction reduction;
  Sources sources;
  std::byte* out = nullptr;
  std::byte* echo = nullptr;
  size_t begin = 0;
  size_t end = 0;
};

enum class VectorWidth : uint8_t { kPortable, kAvx2, kAvx512 };

// The widest that this CPU runs.
VectorWidth vector_width();
const char* name_of(VectorWidth width);

// The reduction must be one that `can_reduce` allows, and no mean of integers.
void fold(const Fold& job, VectorWidth width = vector_width());

}  // namespace myext::kernels

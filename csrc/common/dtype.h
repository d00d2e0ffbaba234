#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <cstdint>
#include <string>

namespace myext {

using DType = c10::ScalarType;

enum class ReduceKind : uint8_t { kNone, kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor, kPremulSum };

std::string name_of(DType dtype);
const char* name_of(ReduceKind kind);

// Floats narrower than 32 bits, which accumulate in fp32.
bool is_small_float(DType dtype);
// Staging turns this into a sum, so no kernel sees it.
bool is_integer_mean(DType dtype, ReduceKind kind);
bool can_reduce(DType dtype, ReduceKind kind);

}  // namespace myext

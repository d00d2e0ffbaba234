#include "common/dtype.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace myext {
namespace {

enum class Family : uint8_t { kInteger, kSmallFloat, kFloat, kComplex, kSmallComplex };

struct DTypeFacts {
  DType dtype;
  const char* name;
  Family family;
};

constexpr auto kReducible = std::to_array<DTypeFacts>({
    {DType::Float, "float32", Family::kFloat},
    {DType::BFloat16, "bfloat16", Family::kSmallFloat},
    {DType::Half, "float16", Family::kSmallFloat},
    {DType::Double, "float64", Family::kFloat},
    {DType::Long, "int64", Family::kInteger},
    {DType::Int, "int32", Family::kInteger},
    {DType::Short, "int16", Family::kInteger},
    {DType::Char, "int8", Family::kInteger},
    {DType::UInt64, "uint64", Family::kInteger},
    {DType::UInt32, "uint32", Family::kInteger},
    {DType::UInt16, "uint16", Family::kInteger},
    {DType::Byte, "uint8", Family::kInteger},
    {DType::Bool, "bool", Family::kInteger},
    {DType::ComplexHalf, "complex32", Family::kSmallComplex},
    {DType::ComplexFloat, "complex64", Family::kComplex},
    {DType::ComplexDouble, "complex128", Family::kComplex},
    {DType::Float8_e4m3fn, "float8_e4m3fn", Family::kSmallFloat},
    {DType::Float8_e5m2, "float8_e5m2", Family::kSmallFloat},
    {DType::Float8_e4m3fnuz, "float8_e4m3fnuz", Family::kSmallFloat},
    {DType::Float8_e5m2fnuz, "float8_e5m2fnuz", Family::kSmallFloat},
    {DType::Float8_e8m0fnu, "float8_e8m0fnu", Family::kSmallFloat},
});

const DTypeFacts* facts_of(DType dtype) {
  const auto* found = std::ranges::find(kReducible, dtype, &DTypeFacts::dtype);
  return found == kReducible.end() ? nullptr : found;
}

}  // namespace

std::string name_of(DType dtype) {
  if (const DTypeFacts* facts = facts_of(dtype)) return facts->name;
  std::string name = c10::toString(dtype);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

const char* name_of(ReduceKind kind) {
  constexpr std::array kNames{"", "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"};
  const auto index = static_cast<size_t>(kind);
  return index < kNames.size() ? kNames[index] : "?";
}

bool is_small_float(DType dtype) {
  const DTypeFacts* facts = facts_of(dtype);
  return facts != nullptr && (facts->family == Family::kSmallFloat || facts->family == Family::kSmallComplex);
}

bool is_integer_mean(DType dtype, ReduceKind kind) {
  const DTypeFacts* facts = kind == ReduceKind::kAvg ? facts_of(dtype) : nullptr;
  return facts != nullptr && facts->family == Family::kInteger;
}

bool can_reduce(DType dtype, ReduceKind kind) {
  const DTypeFacts* facts = facts_of(dtype);
  if (facts == nullptr) return false;
  switch (kind) {
    case ReduceKind::kSum:
    case ReduceKind::kProduct:
      return true;
    case ReduceKind::kAvg:
      return dtype != DType::Bool;
    case ReduceKind::kPremulSum:
      return facts->family != Family::kInteger;
    case ReduceKind::kMin:
    case ReduceKind::kMax:
      return facts->family != Family::kComplex && facts->family != Family::kSmallComplex;
    case ReduceKind::kAnd:
    case ReduceKind::kOr:
    case ReduceKind::kXor:
      return facts->family == Family::kInteger;
    case ReduceKind::kNone:
      break;
  }
  return false;
}

}  // namespace myext

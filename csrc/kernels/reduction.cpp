#include "kernels/reduction.h"

#include <torch/headeronly/util/complex.h>

#include <array>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "common/bytes.h"
#include "kernels/lanes.h"
#include "kernels/strands.h"

namespace myext::kernels {
namespace {

// Calls `step(a, b)` on the vectors that `a` and `b` consist of.
template <class Vector, class Step>
void each(Vector& a, const Vector& b, const Step& step) {
  if constexpr (requires { a.even; }) {
    step(a.even, b.even);
    step(a.odd, b.odd);
  } else {
    step(a, b);
  }
}

template <ReduceKind kKind, class Vector>
void combine(Vector& total, const Vector& next) {
  each(total, next, [](auto& a, const auto& b) {
    using enum ReduceKind;
    if constexpr (kKind == kSum || kKind == kPremulSum) a += b;
    if constexpr (kKind == kProduct) a *= b;
    // A comparison with NaN is false, which keeps a NaN in `b`; `a != a` keeps one in `a`.
    if constexpr (kKind == kMin) a = ((a < b) | (a != a)) ? a : b;  // NOLINT(misc-redundant-expression)
    if constexpr (kKind == kMax) a = ((a > b) | (a != a)) ? a : b;  // NOLINT(misc-redundant-expression)
    if constexpr (kKind == kAnd) a &= b;
    if constexpr (kKind == kOr) a |= b;
    if constexpr (kKind == kXor) a ^= b;
  });
}

// kSources is the number of sources if it is known when compiling, and otherwise 0. Each step reduces kWays
// vectors.
template <class Lanes, ReduceKind kKind, size_t kSources, size_t kWays>
void fold_vectors(const Fold& job) {
  using Scalar = typename Lanes::Scalar;
  using Vector = typename Lanes::Vector;
  constexpr bool kMayDivide =
      std::is_floating_point_v<Scalar> && (kKind == ReduceKind::kSum || kKind == ReduceKind::kPremulSum);
  // Copies, because a store through std::byte* could otherwise have changed any of them.
  std::array<const std::byte*, kSources> fixed{};
  std::copy_n(job.sources.begin(), kSources, fixed.begin());
  const Sources sources = kSources != 0 ? Sources(fixed) : job.sources;
  const auto [reduction, ignored, out, echo, begin, end] = job;
  const bool divide = reduction.divisor != 1;
  const auto divisor = static_cast<Scalar>(reduction.divisor);
  const double* const weights = reduction.weights;

  const auto load = [&](Vector& vector, size_t source, size_t offset) {
    Lanes::load(vector, sources[source] + offset);
    if constexpr (kKind == ReduceKind::kPremulSum) {
      each(vector, vector, [&](auto& a, const auto&) { a *= static_cast<Scalar>(weights[source]); });
    }
  };
  // Many sources are strands enough, so their vectors lie side by side.
  const bool stranded = sources.size() < kStrands;
  const size_t gap = stranded ? (end - begin) / kWays : Lanes::kStoredBytes;
  const size_t step = Lanes::kStoredBytes * (stranded ? 1 : kWays);
  for (size_t offset = begin; offset < (stranded ? begin + gap : end); offset += step) {
    std::array<Vector, kWays> totals;
#pragma GCC unroll 4
    for (size_t way = 0; way < kWays; ++way) load(totals[way], 0, offset + way * gap);
    for (size_t source = 1; source < sources.size(); ++source) {
#pragma GCC unroll 4
      for (size_t way = 0; way < kWays; ++way) {
        Vector next;
        load(next, source, offset + way * gap);
        combine<kKind>(totals[way], next);
      }
    }
#pragma GCC unroll 4
    for (size_t way = 0; way < kWays; ++way) {
      Vector& total = totals[way];
      if constexpr (kMayDivide) {
        if (divide) each(total, total, [&](auto& a, const auto&) { a /= divisor; });
      }
      Lanes::store(out + offset + way * gap, total);
      if (echo != nullptr) Lanes::store(echo + offset + way * gap, total);
    }
  }
}

// Sums of floats are nearly all of the traffic, and the only kernels worth the code.
template <class Lanes, ReduceKind kKind>
void fold_any(const Fold& job) {
  constexpr bool kTuned = kKind == ReduceKind::kSum && std::is_floating_point_v<typename Lanes::Scalar> &&
                          sizeof(typename Lanes::Vector) > sizeof(typename Lanes::Scalar);
  if constexpr (kTuned) {
    if (job.sources.size() == 2) return fold_vectors<Lanes, kKind, 2, kStrands>(job);
  }
  fold_vectors<Lanes, kKind, 0, kTuned ? kStrands : 1>(job);
}

constexpr size_t kBlock = kStrands * kCacheLine;

// Takes whole blocks only.
using Kernel = void (*)(const Fold&);

// `flatten` inlines the generic code, which is thereby compiled for this instruction set.
template <VectorWidth kWidth, class Lanes, ReduceKind kKind>
struct Compiled {
  [[gnu::flatten]] static void run(const Fold& job) { fold_any<Lanes, kKind>(job); }
};

#ifdef __x86_64__
template <class Lanes, ReduceKind kKind>
struct Compiled<VectorWidth::kAvx2, Lanes, kKind> {
  [[gnu::flatten]] MYEXT_AVX2 static void run(const Fold& job) { fold_any<Lanes, kKind>(job); }
};

template <class Lanes, ReduceKind kKind>
struct Compiled<VectorWidth::kAvx512, Lanes, kKind> {
  [[gnu::flatten]] MYEXT_AVX512 static void run(const Fold& job) { fold_any<Lanes, kKind>(job); }
};
#endif

template <VectorWidth kWidth, class Lanes, ReduceKind... kKinds>
Kernel among(ReduceKind kind) {
  Kernel kernel = nullptr;
  ((kind == kKinds ? kernel = &Compiled<kWidth, Lanes, kKinds>::run : nullptr), ...);
  return kernel;
}

template <VectorWidth kWidth, class Lanes>
Kernel for_floats(ReduceKind kind) {
  using enum ReduceKind;
  return among<kWidth, Lanes, kSum, kPremulSum, kProduct, kMin, kMax>(kind);
}

// Only the order depends on the sign. Unsigned arithmetic wraps around, as torch's integers do.
template <VectorWidth kWidth, class T>
Kernel for_integers(ReduceKind kind) {
  using enum ReduceKind;
  if (kind == kMin || kind == kMax) return among<kWidth, PlainLanes<T, kWidth>, kMin, kMax>(kind);
  if (kind == kSum || kind == kProduct) {
    return among<kWidth, PlainLanes<std::make_unsigned_t<T>, kWidth>, kSum, kProduct>(kind);
  }
  return among<kWidth, PlainLanes<uint64_t, kWidth>, kAnd, kOr, kXor>(kind);
}

template <class Real, class Wide>
Kernel complex_product() {
  using Lanes = ScalarLanes<c10::complex<Real>, c10::complex<Wide>, Wide>;
  return among<VectorWidth::kPortable, Lanes, ReduceKind::kProduct>(ReduceKind::kProduct);
}

template <class Stored>
Kernel for_float8(ReduceKind kind) {
  return for_floats<VectorWidth::kPortable, ScalarLanes<Stored, float>>(kind);
}

ReduceKind logical(ReduceKind kind) {
  using enum ReduceKind;
  if (kind == kSum || kind == kMax) return kOr;
  return kind == kProduct || kind == kMin ? kAnd : kind;
}

template <VectorWidth kWidth>
Kernel select(DType dtype, ReduceKind kind) {
  // Complex numbers add as pairs of reals.
  const bool product = kind == ReduceKind::kProduct;
  // clang-format off
  switch (dtype) {
    case DType::ComplexHalf:     if (product) return complex_product<c10::Half, float>(); [[fallthrough]];
    case DType::Half:            return for_floats<kWidth, HalfLanes<kWidth>>(kind);
    case DType::ComplexFloat:    if (product) return complex_product<float, float>(); [[fallthrough]];
    case DType::Float:           return for_floats<kWidth, PlainLanes<float, kWidth>>(kind);
    case DType::ComplexDouble:   if (product) return complex_product<double, double>(); [[fallthrough]];
    case DType::Double:          return for_floats<kWidth, PlainLanes<double, kWidth>>(kind);
    case DType::BFloat16:        return for_floats<kWidth, BFloat16Lanes<kWidth>>(kind);
    case DType::Float8_e4m3fn:   return for_float8<c10::Float8_e4m3fn>(kind);
    case DType::Float8_e5m2:     return for_float8<c10::Float8_e5m2>(kind);
    case DType::Float8_e4m3fnuz: return for_float8<c10::Float8_e4m3fnuz>(kind);
    case DType::Float8_e5m2fnuz: return for_float8<c10::Float8_e5m2fnuz>(kind);
    case DType::Float8_e8m0fnu:  return for_float8<c10::Float8_e8m0fnu>(kind);
    case DType::Bool:            return for_integers<kWidth, uint8_t>(logical(kind));
    case DType::Byte:            return for_integers<kWidth, uint8_t>(kind);
    case DType::UInt16:          return for_integers<kWidth, uint16_t>(kind);
    case DType::UInt32:          return for_integers<kWidth, uint32_t>(kind);
    case DType::UInt64:          return for_integers<kWidth, uint64_t>(kind);
    case DType::Char:            return for_integers<kWidth, int8_t>(kind);
    case DType::Short:           return for_integers<kWidth, int16_t>(kind);
    case DType::Int:             return for_integers<kWidth, int32_t>(kind);
    case DType::Long:            return for_integers<kWidth, int64_t>(kind);
    default:                     return nullptr;
  }
  // clang-format on
}

Kernel select(const Reduction& reduction, [[maybe_unused]] VectorWidth width) {
  const ReduceKind kind = reduction.kind == ReduceKind::kAvg ? ReduceKind::kSum : reduction.kind;
#ifdef __x86_64__
  if (width == VectorWidth::kAvx512) return select<VectorWidth::kAvx512>(reduction.dtype, kind);
  if (width == VectorWidth::kAvx2) return select<VectorWidth::kAvx2>(reduction.dtype, kind);
#endif
  return select<VectorWidth::kPortable>(reduction.dtype, kind);
}

// The last, partial block goes through the same kernel on padded copies.
void fold_tail(Kernel kernel, const Fold& job) {
  using Block = std::array<std::byte, kBlock>;
  thread_local std::vector<Block> blocks;
  thread_local std::vector<const std::byte*> sources;
  const size_t bytes = job.end - job.begin;
  blocks.assign(job.sources.size(), Block{});
  sources.clear();
  for (size_t source = 0; source < blocks.size(); ++source) {
    std::copy_n(job.sources[source] + job.begin, bytes, blocks[source].data());
    sources.push_back(blocks[source].data());
  }
  Block result;
  kernel({job.reduction, sources, result.data(), nullptr, 0, kBlock});
  std::copy_n(result.data(), bytes, job.out + job.begin);
  if (job.echo != nullptr) std::copy_n(result.data(), bytes, job.echo + job.begin);
}

// torch.set_flush_denormal acts on one thread of one rank, and would make the ranks' bits differ.
class KeepDenormals {
#ifdef __x86_64__
 public:
  KeepDenormals() {
    if ((saved_ & kFlush) != 0) _mm_setcsr(saved_ & ~kFlush);
  }
  ~KeepDenormals() {
    if ((saved_ & kFlush) != 0) _mm_setcsr(saved_);
  }
  KeepDenormals(const KeepDenormals&) = delete;
  KeepDenormals& operator=(const KeepDenormals&) = delete;

 private:
  static constexpr unsigned kFlush = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

VectorWidth vector_width() {
#ifdef __x86_64__
  static const VectorWidth widest = [] {
    if (!__builtin_cpu_supports("avx2")) return VectorWidth::kPortable;  // Every CPU with AVX2 has F16C.
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? VectorWidth::kAvx512 : VectorWidth::kAvx2;
  }();
  return widest;
#else
  return VectorWidth::kPortable;
#endif
}

const char* name_of(VectorWidth width) {
  constexpr std::array kNames{"128-bit", "AVX2", "AVX-512"};
  return kNames.at(static_cast<size_t>(width));
}

void fold(const Fold& job, VectorWidth width) {
  const Kernel kernel = select(job.reduction, width);
  if (kernel == nullptr) throw std::logic_error("no kernel for this reduction");
  [[maybe_unused]] const KeepDenormals keep_denormals;
  Fold part = job;
  const auto reduce_next = [&](size_t bytes) {
    part.end = part.begin + bytes;
    if (bytes != 0) kernel(part);
    part.begin = part.end;
  };
  reduce_next(kStrands * strand_length(job.end - part.begin));
  reduce_next((job.end - part.begin) / kBlock * kBlock);
  part.end = job.end;
  if (part.begin < part.end) fold_tail(kernel, part);
}

}  // namespace myext::kernels

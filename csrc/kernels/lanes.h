#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/reduction.h"

#ifdef __x86_64__
#include <immintrin.h>
#define MYEXT_AVX2 __attribute__((target("avx2,f16c")))
#define MYEXT_AVX512 __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#endif

// A `Lanes` type loads kStoredBytes of elements into one `Vector` of accumulators, and stores them back.
// Vectors go by reference, so that no calling convention depends on the instruction set.
namespace myext::kernels {

constexpr size_t vector_bytes(VectorWidth width) { return size_t{16} << static_cast<int>(width); }

template <class T, size_t kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
};

// Elements that are their own accumulators.
template <class T, VectorWidth kWidth>
struct PlainLanes {
  using Scalar = T;
  using Vector = typename VectorOf<T, vector_bytes(kWidth)>::Type;
  static constexpr size_t kStoredBytes = sizeof(Vector);

  static void load(Vector& vector, const std::byte* from) { std::memcpy(&vector, from, kStoredBytes); }
  static void store(std::byte* to, const Vector& vector) { std::memcpy(to, &vector, kStoredBytes); }
};

// One element at a time through torch's conversions; the compiler may still vectorise the loop around it.
template <class Stored, class Wide, class Real = Wide>
struct ScalarLanes {
  using Scalar = Real;
  using Vector = Wide;
  static constexpr size_t kStoredBytes = sizeof(Stored);

  static void load(Vector& value, const std::byte* from) {
    Stored stored;
    std::memcpy(static_cast<void*>(&stored), from, kStoredBytes);
    value = static_cast<Wide>(stored);
  }
  static void store(std::byte* to, const Vector& value) {
    const auto stored = static_cast<Stored>(value);
    std::memcpy(to, &stored, kStoredBytes);
  }
};

// bfloat16 is the upper half of a float, so a vector of pairs splits into two of floats without a shuffle.
// This rounds as c10::BFloat16 does, which the compiler cannot vectorise as tightly.
template <VectorWidth kWidth>
struct BFloat16Lanes {
  using Scalar = float;
  using Floats = typename VectorOf<float, vector_bytes(kWidth)>::Type;
  using Words = typename VectorOf<uint32_t, vector_bytes(kWidth)>::Type;
  struct Vector {
    Floats even;
    Floats odd;
  };
  static constexpr size_t kStoredBytes = sizeof(Words);

  static void load(Vector& vector, const std::byte* from) {
    Words pairs;
    std::memcpy(&pairs, from, kStoredBytes);
    vector.even = reinterpret_cast<Floats>(pairs << 16);
    vector.odd = reinterpret_cast<Floats>(pairs & 0xffff0000U);
  }
  // A NaN needs no care: it comes from a bfloat16 or is the CPU's default one, so its lower half is zero.
  static void store(std::byte* to, const Vector& vector) {
    auto even = reinterpret_cast<Words>(vector.even);
    auto odd = reinterpret_cast<Words>(vector.odd);
    even += 0x7fffU + ((even >> 16) & 1U);
    odd += 0x7fffU + ((odd >> 16) & 1U);
    const Words pairs = (even >> 16) | (odd & 0xffff0000U);
    std::memcpy(to, &pairs, kStoredBytes);
  }
};

template <VectorWidth kWidth>
struct HalfLanes : ScalarLanes<c10::Half, float> {};

#ifdef __x86_64__
template <>
struct HalfLanes<VectorWidth::kAvx2> : PlainLanes<float, VectorWidth::kAvx2> {
  static constexpr size_t kStoredBytes = sizeof(__m128i);

  MYEXT_AVX2 static void load(Vector& vector, const std::byte* from) {
    vector = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  MYEXT_AVX2 static void store(std::byte* to, const Vector& vector) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct HalfLanes<VectorWidth::kAvx512> : PlainLanes<float, VectorWidth::kAvx512> {
  static constexpr size_t kStoredBytes = sizeof(__m256i);
  static constexpr __mmask16 kAll = 0xffff;

  MYEXT_AVX512 static void load(Vector& vector, const std::byte* from) {
    vector = _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
  MYEXT_AVX512 static void store(std::byte* to, const Vector& vector) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_maskz_cvtps_ph(kAll, vector, _MM_FROUND_TO_NEAREST_INT));
  }
};
#elif defined(__aarch64__)
template <>
struct HalfLanes<VectorWidth::kPortable> : PlainLanes<float, VectorWidth::kPortable> {
  using Halves = VectorOf<__fp16, 8>::Type;
  static constexpr size_t kStoredBytes = sizeof(Halves);

  static void load(Vector& vector, const std::byte* from) {
    Halves halves;
    std::memcpy(&halves, from, kStoredBytes);
    vector = __builtin_convertvector(halves, Vector);
  }
  static void store(std::byte* to, const Vector& vector) {
    const auto halves = __builtin_convertvector(vector, Halves);
    std::memcpy(to, &halves, kStoredBytes);
  }
};
#endif

}  // namespace myext::kernels

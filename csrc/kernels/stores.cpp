#include "kernels/stores.h"

#include <cstdint>
#include <cstring>

#include "kernels/strands.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace myext::kernels {
namespace {

#ifdef __x86_64__
// There memcpy overwrites whole lines without fetching them, which gains more than strands do.
bool memcpy_is_quicker() { return __builtin_cpu_is("intel"); }

// `to` is the start of a cache line.
template <bool kUncached>
__attribute__((target("avx2"))) void copy_strands(std::byte* to, const std::byte* from, size_t length) {
  for (size_t step = 0; step < length; step += kCacheLine) {
#pragma GCC unroll 8
    for (size_t half = 0; half < 2 * kStrands; ++half) {
      const size_t offset = half / 2 * length + step + half % 2 * sizeof(__m256i);
      const __m256i vector = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + offset));
      if constexpr (kUncached) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(to + offset), vector);
      } else {
        _mm256_store_si256(reinterpret_cast<__m256i*>(to + offset), vector);
      }
    }
  }
  if constexpr (kUncached) _mm_sfence();
}

// Four buffers make streams enough with two strands each.
__attribute__((target("avx2"))) void trade_halves(std::byte* slot, std::byte* got, const std::byte* next,
                                                  std::byte* kept, size_t half) {
  for (size_t step = 0; step < half; step += kCacheLine) {
#pragma GCC unroll 4
    for (size_t offset : {step, step + sizeof(__m256i), half + step, half + step + sizeof(__m256i)}) {
      const __m256i theirs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(slot + offset));
      const __m256i ours = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(next + offset));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(got + offset), theirs);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(slot + offset), ours);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(kept + offset), ours);
    }
  }
}
#endif

}  // namespace

void copy(std::byte* to, const std::byte* from, size_t bytes, [[maybe_unused]] bool uncached) {
  size_t done = 0;
#ifdef __x86_64__
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  const size_t length = strand_length(bytes - head);
  if (length != 0 && __builtin_cpu_supports("avx2") && (uncached || !memcpy_is_quicker())) {
    std::memcpy(to, from, head);
    (uncached ? copy_strands<true> : copy_strands<false>)(to + head, from + head, length);
    done = head + kStrands * length;
  }
#endif
  std::copy_n(from + done, bytes - done, to + done);
}

void trade(std::byte* slot, std::byte* got, const std::byte* next, std::byte* kept, size_t bytes) {
  size_t done = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && !memcpy_is_quicker()) {
    done = kStrands * strand_length(bytes);
    trade_halves(slot, got, next, kept, done / 2);
  }
#endif
  constexpr size_t kBlock = 16 * kKiB;  // Still in the first-level cache when it is used again.
  for (; done < bytes; done += kBlock) {
    const size_t block = std::min(kBlock, bytes - done);
    std::copy_n(slot + done, block, got + done);
    std::copy_n(next + done, block, slot + done);
    std::copy_n(next + done, block, kept + done);
  }
}

}  // namespace myext::kernels

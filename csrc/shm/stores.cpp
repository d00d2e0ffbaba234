#include "shm/stores.h"

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace myext::shm {

void copy_uncached(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#ifdef __x86_64__
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (const size_t end = done + round_down_to_line(bytes - done); done < end; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace myext::shm

#include "kernels/stores.h"

#include <vector>

#include "harness.h"

namespace myext::testing {
namespace {

TEST(copies_of_any_alignment_write_their_range_and_no_more) {
  for (size_t bytes : {size_t{0}, size_t{63}, 12 * kKiB, 12 * kKiB + 63, 20 * kKiB - 1, 64 * kKiB + 1}) {
    for (size_t shift : {0, 1, 16, 63}) {
      for (bool uncached : {false, true}) {
        context = std::to_string(bytes) + " bytes at " + std::to_string(shift);
        std::vector<std::byte> from(bytes);
        for (size_t index = 0; index < bytes; ++index) from[index] = std::byte(1 + index % 251);
        std::vector<std::byte> expected(shift + bytes + kCacheLine);
        std::vector<std::byte> to = expected;
        std::ranges::copy(from, expected.data() + shift);
        kernels::copy(to.data() + shift, from.data(), bytes, uncached);
        CHECK(to == expected);
      }
    }
  }
}

}  // namespace
}  // namespace myext::testing

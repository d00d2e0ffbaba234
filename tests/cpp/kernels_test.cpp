// Every kernel at every vector width, against scalar arithmetic on torch's types.

#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/complex.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "common/bytes.h"
#include "harness.h"
#include "kernels/lanes.h"

namespace myext::testing {
namespace {

using Buffer = std::vector<std::byte>;
using enum ReduceKind;

constexpr std::array kWeights{0.3, -2.0, 1.7, 1e-3, 5.0};

template <class T>
T element(const Buffer& buffer, size_t index) {
  T value;
  std::memcpy(static_cast<void*>(&value), buffer.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class Wide>
Wide real_step(ReduceKind kind, Wide a, Wide b) {
  if (kind == kProduct) return a * b;
  if (kind != kMin && kind != kMax) return a + b;
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return (kind == kMin ? a < b : a > b) ? a : b;
}

// These tell whether element `index` of `out` is right.
template <class T, class Wide>
bool check_real(const kernels::Reduction& reduction, const std::vector<Buffer>& sources, const Buffer& out,
                size_t index) {
  Wide total = 0;
  for (size_t source = 0; source < sources.size(); ++source) {
    auto term = static_cast<Wide>(element<T>(sources[source], index));
    if (reduction.kind == kPremulSum) term *= static_cast<Wide>(kWeights[source]);
    total = source == 0 ? term : real_step(reduction.kind, total, term);
  }
  const auto expected = static_cast<T>(total / static_cast<Wide>(reduction.divisor));
  const T actual = element<T>(out, index);
  // Which NaN comes out depends on the order of operands, which the compiler picks.
  if (std::isnan(static_cast<Wide>(expected))) return std::isnan(static_cast<Wide>(actual));
  return std::memcmp(&actual, &expected, sizeof(T)) == 0;
}

template <class T, class Wide>
bool check_complex(const kernels::Reduction& reduction, const std::vector<Buffer>& sources, const Buffer& out,
                   size_t index) {
  if (reduction.kind != kProduct) {
    return check_real<T, Wide>(reduction, sources, out, 2 * index) &&
           check_real<T, Wide>(reduction, sources, out, 2 * index + 1);
  }
  const auto load = [&](const Buffer& buffer) {
    return c10::complex<Wide>(element<T>(buffer, 2 * index), element<T>(buffer, 2 * index + 1));
  };
  c10::complex<Wide> total = load(sources[0]);
  for (size_t source = 1; source < sources.size(); ++source) total *= load(sources[source]);
  const auto same = [](Wide actual, T expected) {
    return actual == static_cast<Wide>(expected) || (std::isnan(actual) && std::isnan(Wide(expected)));
  };
  return same(load(out).real(), total.real()) && same(load(out).imag(), total.imag());
}

template <class T>
bool check_integer(const kernels::Reduction& reduction, const std::vector<Buffer>& sources, const Buffer& out,
                   size_t index) {
  T total = element<T>(sources[0], index);
  for (size_t source = 1; source < sources.size(); ++source) {
    const T next = element<T>(sources[source], index);
    const uint64_t a = total;
    const uint64_t b = next;
    // clang-format off
    switch (reduction.kind) {
      case kSum:     total = static_cast<T>(a + b); break;
      case kProduct: total = static_cast<T>(a * b); break;
      case kAnd:     total = static_cast<T>(a & b); break;
      case kOr:      total = static_cast<T>(a | b); break;
      case kXor:     total = static_cast<T>(a ^ b); break;
      case kMin:     total = std::min(total, next); break;
      default:       total = std::max(total, next);
    }
    // clang-format on
  }
  return element<T>(out, index) == total;
}

struct Subject {
  DType dtype;
  size_t width;
  decltype(&check_integer<int>) check;
};

const std::vector<Subject> kSubjects{
    {DType::Float, 4, check_real<float, float>},
    {DType::Double, 8, check_real<double, double>},
    {DType::Half, 2, check_real<c10::Half, float>},
    {DType::BFloat16, 2, check_real<c10::BFloat16, float>},
    {DType::Float8_e4m3fn, 1, check_real<c10::Float8_e4m3fn, float>},
    {DType::Float8_e5m2, 1, check_real<c10::Float8_e5m2, float>},
    {DType::Float8_e4m3fnuz, 1, check_real<c10::Float8_e4m3fnuz, float>},
    {DType::Float8_e5m2fnuz, 1, check_real<c10::Float8_e5m2fnuz, float>},
    {DType::Float8_e8m0fnu, 1, check_real<c10::Float8_e8m0fnu, float>},
    {DType::ComplexHalf, 4, check_complex<c10::Half, float>},
    {DType::ComplexFloat, 8, check_complex<float, float>},
    {DType::ComplexDouble, 16, check_complex<double, double>},
    {DType::Bool, 1, check_integer<bool>},
    {DType::Byte, 1, check_integer<uint8_t>},
    {DType::UInt16, 2, check_integer<uint16_t>},
    {DType::UInt32, 4, check_integer<uint32_t>},
    {DType::UInt64, 8, check_integer<uint64_t>},
    {DType::Char, 1, check_integer<int8_t>},
    {DType::Short, 2, check_integer<int16_t>},
    {DType::Int, 4, check_integer<int32_t>},
    {DType::Long, 8, check_integer<int64_t>},
};

// Reduces all but the first `skipped` elements, in place into the first source and into an echo.
void check_kernels(const Subject& subject, const std::vector<Buffer>& sources, size_t skipped = 0) {
  const size_t begin = skipped * subject.width;
  const size_t end = sources[0].size();
  for (ReduceKind kind : {kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor, kPremulSum}) {
    if (!can_reduce(subject.dtype, kind) || is_integer_mean(subject.dtype, kind)) continue;
    const kernels::Reduction reduction{kind, subject.dtype, kind == kPremulSum ? kWeights.data() : nullptr,
                                       kind == kAvg ? static_cast<double>(sources.size()) : 1};
    for (int number = 0; number <= static_cast<int>(kernels::vector_width()); ++number) {
      const auto width = static_cast<kernels::VectorWidth>(number);
      context = std::string(name_of(kind)) + " of " + std::to_string(sources.size()) + " " +
                name_of(subject.dtype) + " buffers of " + std::to_string(end) + " bytes, " +
                kernels::name_of(width);
      Buffer out = sources[0];
      Buffer echo = sources[0];
      std::vector<const std::byte*> pointers{out.data()};
      for (size_t source = 1; source < sources.size(); ++source) pointers.push_back(sources[source].data());
      kernels::fold({reduction, pointers, out.data(), echo.data(), begin, end}, width);
      CHECK(out == echo && std::equal(out.begin(), out.begin() + begin, sources[0].begin()));
      for (size_t index = skipped; index < end / subject.width; ++index) {
        CHECK(subject.check(reduction, sources, out, index));
      }
    }
  }
}

std::vector<Buffer> random_sources(const Subject& subject, size_t sources, size_t count) {
  static std::mt19937 generator(0);
  std::vector<Buffer> buffers(sources, Buffer(count * subject.width));
  for (Buffer& buffer : buffers) {
    for (std::byte& byte : buffer) byte = std::byte(generator() % (subject.dtype == DType::Bool ? 2 : 256));
  }
  return buffers;
}

TEST(kernels_match_scalar_arithmetic_on_random_bits) {
  for (const Subject& subject : kSubjects) {
    for (size_t sources : {1, 2, 3, 5}) check_kernels(subject, random_sources(subject, sources, 2003));
  }
}

TEST(kernels_handle_every_length_of_tail) {
  for (const Subject& subject : kSubjects) {
    for (size_t count = 0; count <= 520 / subject.width; ++count) {
      check_kernels(subject, random_sources(subject, 2 + count % 2, count), count % 3);
    }
  }
}

TEST(kernels_cover_ranges_that_are_cut_into_strands) {
  for (const Subject& subject : kSubjects) {
    if (subject.dtype != DType::Float && subject.dtype != DType::BFloat16 && subject.dtype != DType::Half)
      continue;
    for (size_t bytes : {12 * kKiB - 4, 12 * kKiB + 4, 20 * kKiB - 4}) {
      for (size_t sources : {2, 3, 4}) {
        check_kernels(subject, random_sources(subject, sources, bytes / subject.width), sources % 2);
      }
    }
  }
}

TEST(kernels_treat_every_16_bit_float_as_torch_does) {
  // Zeros, the least denormal, and 1, the largest value, infinities and NaNs of both formats.
  const std::vector<uint16_t> specials{0x0000, 0x8000, 0x0001, 0x3c00, 0x3f80, 0x7bff, 0x7f7f,
                                       0x7c00, 0xfc00, 0x7f80, 0xff80, 0x7c01, 0x7f81, 0xffff};
  std::array<std::vector<uint16_t>, 2> words;
  const auto pair = [&](uint16_t first, uint16_t second) {
    words[0].push_back(first);
    words[1].push_back(second);
  };
  for (uint32_t word = 0; word <= 0xffff; ++word) {
    pair(word, word + 1);  // The sum of neighbours is a tie.
    pair(specials[word % specials.size()], word);
  }
  for (uint16_t first : specials) {
    for (uint16_t second : specials) pair(first, second);
  }
  std::vector<Buffer> sources;
  for (const std::vector<uint16_t>& side : words) {
    const auto bytes = std::as_bytes(std::span(side));
    sources.emplace_back(bytes.begin(), bytes.end());
  }
  for (const Subject& subject : kSubjects) {
    if (subject.width == 2 && is_small_float(subject.dtype)) check_kernels(subject, sources);
  }
}

#ifdef __x86_64__
TEST(x86_kernels_keep_denormals_on_a_thread_that_flushes_them) {
  const uint32_t least = 1;
  uint32_t sum = 0;
  const auto* source = reinterpret_cast<const std::byte*>(&least);
  const unsigned flushing = _mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  _mm_setcsr(flushing);
  kernels::fold(
      {{kSum, DType::Float}, std::array{source, source}, reinterpret_cast<std::byte*>(&sum), nullptr, 0, 4});
  CHECK(sum == 2 && _mm_getcsr() == flushing);
}
#endif

}  // namespace
}  // namespace myext::testing

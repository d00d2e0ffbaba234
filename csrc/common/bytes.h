#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace myext {

using Bytes = std::span<std::byte>;

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
// A multiple of every element size, so a cut on a cache line never splits an element.
inline constexpr size_t kCacheLine = 64;

constexpr size_t ceil_div(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr size_t round_up_to_line(size_t bytes) { return ceil_div(bytes, kCacheLine) * kCacheLine; }
constexpr size_t round_down_to_line(size_t bytes) { return bytes / kCacheLine * kCacheLine; }

// The part of [offset, offset + length) that lies within `bytes`; possibly empty.
inline Bytes window(Bytes bytes, size_t offset, size_t length) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(length, bytes.size() - offset));
}

inline size_t longest(std::span<const Bytes> pieces) {
  size_t bytes = 0;
  for (Bytes piece : pieces) bytes = std::max(bytes, piece.size());
  return bytes;
}

template <class T>
Bytes bytes_of(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace myext

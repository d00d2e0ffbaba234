#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "common/bytes.h"

// What another process may rely on in a segment. torch_ext/_backend/segment.py reads the same bytes.
namespace myext {

// The segment's first bytes. In every version it begins with the same magic, and then the format.
struct SegmentHeader {
  std::array<char, 8> magic{'m', 'y', 'e', 'x', 't', 's', 'e', 'g'};
  uint32_t format = 1;
  uint32_t local_size = 0;
  uint64_t first_mailbox = 0;  // An offset in bytes.
  uint64_t mailbox_bytes = 0;
};

// Where `python -m torch_ext status` questions one rank. Both texts are JSON. Only the pages that they fill
// take memory.
struct Mailbox {
  enum Subject : uint8_t { kCounters, kWaits, kStacks, kDump, kSubjects };

  std::array<std::atomic<uint8_t>, kSubjects> wanted;  // Set from outside, and cleared by the rank.
  std::atomic<uint32_t> identity_length;
  std::atomic<uint32_t> version;  // A sequence lock on the answer: odd while that is written.
  std::atomic<uint32_t> answer_length;
  std::array<char, 4 * kKiB - 16> identity;
  std::array<char, 188 * kKiB> answer;

  void introduce(std::string_view text) { identity_length = text.copy(identity.data(), identity.size()); }
  void reply(std::string_view text) {
    ++version;
    answer_length = text.copy(answer.data(), answer.size());
    ++version;
  }
};
static_assert(sizeof(SegmentHeader) == 32 && offsetof(Mailbox, identity) == 16);

}  // namespace myext

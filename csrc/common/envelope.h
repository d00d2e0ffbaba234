#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace myext {

// The header of a message between two ranks, in shared memory and on the network alike.
struct Envelope {
  // A small message is eager. A large one is a request to send, its answer "clear to send", and the data.
  enum Type : uint8_t { kEager, kRts, kCts, kData };
  Type type = kEager;
  DType dtype = DType::Byte;
  uint8_t on_device = 0;
  int32_t tag = 0;
  uint64_t id = 0;
  uint64_t count = 0;
  uint64_t length = 0;  // Bytes that come with this envelope.
};

}  // namespace myext

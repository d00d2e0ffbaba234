#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

namespace myext::gpu {

enum class Route : uint8_t { kUndecided, kShared, kNccl, kHost };

// What torch offers only in Python: device identities, memory sharing between processes, and NCCL.
class Platform {
 public:
  virtual ~Platform() = default;

  // Where this rank's device really is, in a form for `choose_route`.
  virtual std::string locate(c10::Device device) = 0;
  virtual Route choose_route(const std::vector<std::string>& locations) = 0;

  // A byte tensor and a ticket for each rank to `open` it with. An undefined tensor if it cannot be shared.
  virtual std::pair<at::Tensor, std::vector<std::string>> allocate_shared(c10::Device device,
                                                                          size_t bytes) = 0;
  virtual at::Tensor open_shared(c10::Device device, const std::string& ticket) = 0;

  // Frees the shared memory that no rank uses any more.
  virtual void collect_shared() = 0;

  virtual c10::intrusive_ptr<c10d::Backend> create_nccl() = 0;
  virtual bool is_capturing(c10::Device device) = 0;
};

// Collectives on the host, for agreeing on things within a call that is already running.
class Council {
 public:
  virtual ~Council() = default;
  // Rank r gets `texts[r]` of every rank. A single text goes to all.
  virtual std::vector<std::string> exchange(const std::vector<std::string>& texts) = 0;
};

}  // namespace myext::gpu

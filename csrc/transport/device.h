#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

namespace myext {

// Where a rank's device really is. Two ranks have a name alike exactly if they share that thing.
struct DeviceLocation {
  std::string gpu;
  std::string card;
  bool has_nccl = false;
};

// What a transport asks of an accelerator, besides the streams and events of transport/streams.h, for which
// c10 has an interface already.
class DeviceApi {
 public:
  virtual ~DeviceApi() = default;

  virtual DeviceLocation locate(c10::Device device) = 0;
  virtual bool is_capturing(c10::Device device) = 0;

  // A byte tensor, and a ticket for each rank to open it with. Both throw if memory cannot be shared.
  virtual std::pair<at::Tensor, std::vector<std::string>> allocate_shared(c10::Device device,
                                                                          size_t bytes) = 0;
  virtual at::Tensor open_shared(c10::Device device, const std::string& ticket) = 0;
  // For a ticket that its rank cannot open, or has died with. The memory stays until each is given up.
  virtual void release_shared(const std::string& ticket) = 0;
  // Frees the shared memory that no rank uses any more.
  virtual void collect_shared() = 0;

  // Of these ranks of the group, and not yet connected. `part` tells it from the group's others.
  virtual c10::intrusive_ptr<c10d::Backend> create_nccl(c10::Device device, const std::vector<int>& ranks,
                                                        const std::string& part) = 0;
  // Tells the user that the device serves less well than it should.
  virtual void warn(const std::string& message) = 0;
};

}  // namespace myext

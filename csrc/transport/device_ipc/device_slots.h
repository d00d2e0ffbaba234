#pragma once

#include "algorithms/slots.h"
#include "transport/fold.h"
#include "transport/streams.h"

namespace myext {

// Slots in device memory. Copies and folds are enqueued on the current stream.
class DeviceSlots final : public algorithms::Slots {
 public:
  DeviceSlots(Rounds& rounds, const Topology& topology, c10::Device device)
      : Slots(rounds, topology.local_rank(), topology.local_size()), device_(device) {}

  using Slots::assign;

  void fold(const kernels::Fold& job) override {
    const size_t bytes = job.end - job.begin;
    const auto view = [&](const std::byte* data) {
      return view_memory(data + job.begin, bytes, job.reduction.dtype, device_);
    };
    std::vector<at::Tensor> sources;
    sources.reserve(job.sources.size());
    for (const std::byte* source : job.sources) sources.push_back(view(source));
    fold_tensors(job.reduction, sources, view(job.out));
    if (job.echo != nullptr) copy_in(job.echo + job.begin, job.out + job.begin, bytes);
  }

 private:
  void copy_in(std::byte* to, const std::byte* from, size_t bytes) override {
    copy_memory(to, from, bytes, device_);
  }
  void copy_out(std::byte* to, const std::byte* from, size_t bytes) override { copy_in(to, from, bytes); }
  void flush() override { synchronize_current_stream(device_); }

  c10::Device device_;
};

}  // namespace myext

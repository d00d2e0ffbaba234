#pragma once

#include "transport/host_transport.h"
#include "transport/streams.h"

namespace myext {

// Posts sends and recvs of GPU tensors to the host's progress engine, whose threads know nothing of the
// caller's stream.
class DeviceMessages {
 public:
  explicit DeviceMessages(HostTransport& host) : host_(host) {}

  // The data travels through `buffer`, which is on `via`; without one, through the host.
  p2p::MessagePtr post(Op& op, Transport::OnEnd on_end, c10::Device via = c10::kCPU,
                       p2p::BounceBuffer* buffer = nullptr) {
    Staging staging(op, via, Aliasing::kSameStart, host_.topology().rank());
    synchronize_current_stream(op.device);
    if (buffer != nullptr && via != op.device) synchronize_current_stream(via);
    if (staging.has_outputs()) {
      auto write_back = [staging = std::move(staging), stream = stream_.on(op.device)] {
        const c10::StreamGuard aside(stream);
        staging.write_back();
        stream.synchronize();
      };
      on_end = HostTransport::after(std::move(write_back), std::move(on_end));
    }
    return host_.post_contiguous(op, buffer, std::move(on_end));
  }

 private:
  HostTransport& host_;
  SideStream stream_;
};

}  // namespace myext

#include "transport/host_transport.h"

#include <ATen/Parallel.h>

#include "transport/sparse.h"
#include "transport/streams.h"

namespace myext {
namespace {

void on_intra_op_threads(int tasks, const std::function<void(int)>& body) {
  at::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(static_cast<int>(task));
  });
}

algorithms::Tuning tuning_for(HostLoad load) {
  using algorithms::Tuning;
  return (load.cores_per_rank() == 1 ? Tuning::for_host : Tuning::for_costly_rounds)(Layout::kSlotBytes);
}

}  // namespace

HostTransport::HostTransport(const TransportContext& context, Aliasing aliasing)
    : topology_(context.control().topology),
      progress_(context.control().progress),
      load_(context.resources.load),
      aliasing_(aliasing),
      rounds_(topology_, context.control().layout, context.control().failure, context.control().detector),
      slots_(rounds_, topology_, context.control().layout.slots(), tuning_for(load_), on_intra_op_threads),
      messages_(topology_, context.control().layout, context.control().failure, context.control().liveness,
                context.control().detector) {}

void HostTransport::run(Op& op, const WaitPolicy& policy) {
  if (op.signature.kind == Kind::kSparseAllReduce) {
    sparse_all_reduce(*this, op, policy);
  } else {
    run_dense(op, policy);
  }
  // A copy to a GPU may end with a kernel, which a barrier or a call from another stream would overtake.
  if (op.signature.on_gpu) synchronize_current_stream(op.device);
}

void HostTransport::run_dense(Op& op, const WaitPolicy& policy) {
  // Beside the user's computation, more threads would only take cores from it.
  const int own_cores = policy.on_caller ? load_.cores_per_rank() : 1;
  slots_.use_threads(own_cores > 1 ? std::min(at::get_num_threads(), own_cores) : 1);
  const Staging staging(op, c10::kCPU, aliasing_, topology_.rank());
  transfer(op.call(progress_.sequence()), op.parts, policy);
  staging.write_back();
}

p2p::MessagePtr HostTransport::post(Op& op, OnEnd on_end) {
  Staging staging(op, c10::kCPU, Aliasing::kSameStart, topology_.rank());
  if (!staging.has_outputs()) return post_contiguous(op, nullptr, std::move(on_end));
  return post_contiguous(op, nullptr,
                         after([staging = std::move(staging)] { staging.write_back(); }, std::move(on_end)));
}

p2p::MessagePtr HostTransport::post_contiguous(const Op& op, p2p::BounceBuffer* device_buffer, OnEnd on_end) {
  auto message = std::make_shared<p2p::Message>();
  message->signature = op.signature;
  message->tag = op.tag;
  message->device_buffer = device_buffer;
  const at::Tensor& tensor = op.parts.front().any_tensor();
  const void* data = message->sending() ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
  message->data = {static_cast<std::byte*>(const_cast<void*>(data)), tensor.nbytes()};
  // Holding the tensor keeps the data alive.
  message->on_end = [tensor, on_end = std::move(on_end)](const p2p::Message& ended,
                                                         std::exception_ptr error) {
    on_end(ended, std::move(error));
  };
  messages_.post(message);
  return message;
}

Transport::OnEnd HostTransport::after(std::function<void()> write_back, OnEnd on_end) {
  return [write_back = std::move(write_back), on_end = std::move(on_end)](const p2p::Message& ended,
                                                                          std::exception_ptr error) {
    try {
      if (!error) write_back();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    on_end(ended, std::move(error));
  };
}

}  // namespace myext

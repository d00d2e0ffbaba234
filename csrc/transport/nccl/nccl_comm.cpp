#include "transport/nccl/nccl_comm.h"

#include <ATen/ops/empty.h>

#include <future>
#include <thread>

#include "transport/streams.h"

namespace myext {

NcclComm::NcclComm(c10::intrusive_ptr<c10d::Backend> backend) { shared_->backend = std::move(backend); }

void NcclComm::connect(c10::Stream stream, Greeting greeting,
                       const std::function<void(Clock::time_point)>& check) {
  std::packaged_task<Event()> task([shared = shared_, stream, greeting = std::move(greeting)] {
    pthread_setname_np(pthread_self(), "myext-connect");
    const c10::StreamGuard guard(stream);
    // A byte, since TORCH_NCCL_NAN_CHECK looks at floats and filling one would load a kernel.
    std::vector<at::Tensor> token{at::empty({1}, at::dtype(at::kByte).device(stream.device()))};
    greeting(*shared->backend, token);
    Event end;
    end.record(stream.device());
    const std::scoped_lock lock(shared->ending);
    if (shared->ended) shared->backend->abort();  // It had no communicator to abort then.
    return end;
  });
  std::future<Event> enqueued = task.get_future();
  std::thread(std::move(task)).detach();
  const Clock::time_point start = Clock::now();
  while (enqueued.wait_for(kTick) != std::future_status::ready) check(start);
  Event end;
  try {
    end = enqueued.get();
  } catch (const std::exception&) {
    std::this_thread::sleep_for(2 * kTick);  // A death explains NCCL's error better.
    check(start);
    throw;
  }
  for (; !end.query(); std::this_thread::sleep_for(1ms)) check(start);
}

void NcclComm::end(bool abort) noexcept {
  try {
    const std::scoped_lock lock(shared_->ending);
    if (shared_->ended.exchange(true)) return;
    abort ? shared_->backend->abort() : shared_->backend->shutdown();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "myext: could not end NCCL: %s\n", error.what());
  }
}

}  // namespace myext

#include "gpu/shared_device.h"

#include <bit>

#include "gpu/fold.h"
#include "op/staging.h"

namespace myext::gpu {
namespace {

constexpr size_t kDeviceBudget = 256 * kMiB;
constexpr size_t kDeviceMail = 32 * kMiB;
constexpr size_t kSmallestSlot = 256 * kKiB;

class DeviceCourier final : public shm::Courier {
 public:
  DeviceCourier(const at::Tensor& memory, int seats)
      : Courier({static_cast<std::byte*>(memory.data_ptr()), memory.nbytes()}, seats),
        device_(memory.device()),
        stream_(pool_stream(device_)) {}

  void fill(std::byte* cell, Bytes from) override { copy(cell, from.data(), from.size()); }
  void empty(const std::byte* cell, Bytes to) override { copy(to.data(), cell, to.size()); }

 private:
  void copy(std::byte* to, const std::byte* from, size_t bytes) {
    const PlainTensorOps plain;
    const c10::OptionalStreamGuard on_own_stream(stream_);
    copy_memory(to, from, bytes, device_);
    finish_current_stream(device_);
  }

  c10::Device device_;
  std::optional<c10::Stream> stream_;
};

}  // namespace

std::unique_ptr<SharedDevice> SharedDevice::create(shm::Rounds& rounds, const Roster& roster,
                                                   c10::Device device, Platform& platform, Council& council) {
  std::unique_ptr<SharedDevice> engine(new SharedDevice(rounds, roster, device, platform));
  engine->limit_ = round_down_to_line((kDeviceBudget - kDeviceMail) / 2 / roster.seats());
  engine->mail_ = engine->share(kDeviceMail, council);
  if (!engine->mail_.defined()) return nullptr;
  engine->courier_ = std::make_unique<DeviceCourier>(engine->mail_, roster.seats());
  return engine;
}

// Seat 0 allocates and the others open. Undefined on every rank unless all succeed.
at::Tensor SharedDevice::share(size_t bytes, Council& council) {
  at::Tensor memory;
  std::vector<std::string> tickets(seats());
  if (seat() == 0) std::tie(memory, tickets) = platform_.allocate_shared(device_, bytes);
  // The allocator may have handed out memory that earlier work on this stream still uses.
  finish_current_stream(device_);
  const std::string ticket = council.exchange(tickets).front();
  if (seat() != 0 && !ticket.empty()) memory = platform_.open_shared(device_, ticket);
  const bool usable = memory.defined() && memory.nbytes() == bytes;
  const std::vector<std::string> outcomes = council.exchange({usable ? "" : "failed"});
  return std::ranges::all_of(outcomes, &std::string::empty) ? memory : at::Tensor();
}

bool SharedDevice::reserve(const Signature& tally, Council& council) {
  const bool sliced =
      tally.kind == Kind::kReduceScatter || tally.kind == Kind::kAllToAll || tally.kind == Kind::kScatter;
  const size_t need = round_up_to_line(tally.longest_piece) * (sliced ? seats() : 1);
  size_t capacity = std::min(limit_, std::bit_ceil(std::max(need, kSmallestSlot)));
  if (memory_.defined() && capacity <= tuning().capacity) return true;
  // Everybody finishes with the old buffer, and the peers let go of it before its owner does.
  finish();
  if (seat() != 0) memory_.reset();
  council.exchange({""});
  memory_.reset();
  for (; capacity >= kSmallestSlot; limit_ = capacity = round_down_to_line(capacity / 2)) {
    memory_ = share(2 * capacity * seats(), council);
    if (memory_.defined()) {
      assign(static_cast<std::byte*>(memory_.data_ptr()), cpu::Tuning::for_device(capacity));
      return true;
    }
  }
  limit_ = kSmallestSlot;  // This call goes through the host, and the next one tries again.
  return false;
}

void SharedDevice::run(Op& op, const double* factors) {
  const PlainTensorOps plain;
  last_use_.hold_current_stream(device_);  // The call before may have come from another stream.
  const Staging staging(op, device_, Aliasing::kSameStart, seat());
  for (const Part& part : op.parts) cpu::run(*this, steps_.build(op.signature, part, seats(), factors));
  staging.write_back();
  last_use_.set(device_);
}

void SharedDevice::finish() const {
  last_use_.hold_current_stream(device_);
  finish_current_stream(device_);
}

void SharedDevice::release() {
  finish();
  memory_.reset();
  mail_.reset();
  platform_.collect_shared();
}

void SharedDevice::fold(const cpu::Fold& job) {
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

}  // namespace myext::gpu

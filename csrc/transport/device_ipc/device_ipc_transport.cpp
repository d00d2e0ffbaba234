#include "transport/device_ipc/device_ipc_transport.h"

#include <bit>
#include <thread>

namespace myext {
namespace {

constexpr size_t kDeviceBudget = 256 * kMiB;
constexpr size_t kDeviceBounceBytes = 32 * kMiB;
constexpr size_t kSmallestSlot = 256 * kKiB;

class DeviceBounceBuffer final : public p2p::BounceBuffer {
 public:
  DeviceBounceBuffer(const at::Tensor& memory, int local_size)
      : BounceBuffer({static_cast<std::byte*>(memory.data_ptr()), memory.nbytes()}, local_size),
        stream_(pool_stream(memory.device())) {}

  void write(std::byte* cell, Bytes from) override { copy(cell, from.data(), from.size()); }
  void read(const std::byte* cell, Bytes to) override { copy(to.data(), cell, to.size()); }

 private:
  void copy(std::byte* to, const std::byte* from, size_t bytes) {
    const PlainTensorOps plain;
    const c10::StreamGuard on_own_stream(stream_);
    copy_memory(to, from, bytes, stream_.device());
    stream_.synchronize();
  }

  c10::Stream stream_;
};

// The first line of what `body` throws; empty if it does not.
template <class Body>
std::string trouble_in(const Body& body) {
  constexpr size_t kLongest = 500;
  try {
    body();
    return "";
  } catch (const std::runtime_error& error) {
    const std::string text = error.what();
    return text.empty() ? "unknown error" : text.substr(0, std::min(text.find('\n', 1), kLongest));
  }
}

}  // namespace

void DeviceIpcTransport::require(const Placement& placement) {
  if (!suits(placement)) throw std::invalid_argument("needs all ranks of the group on one GPU of one host");
}

DeviceIpcTransport::DeviceIpcTransport(const TransportContext& context)
    : host_(*context.host),
      topology_(host_.topology()),
      liveness_(context.control().liveness),
      api_(*context.resources.device_api),
      device_(context.device),
      slots_(host_.rounds(), topology_, device_),
      messages_(host_),
      bounce_memory_(share(kDeviceBounceBytes, *context.channel)),
      bounce_buffer_(std::make_unique<DeviceBounceBuffer>(bounce_memory_, topology_.size())),
      slot_limit_(round_down_to_line((kDeviceBudget - kDeviceBounceBytes) / 2 / topology_.size())) {}

// Rank 0 allocates and the others open.
at::Tensor DeviceIpcTransport::share(size_t bytes, BootstrapChannel& channel) {
  at::Tensor memory;
  std::vector<std::string> tickets(topology_.size());
  std::string trouble;
  if (topology_.rank() == 0) {
    trouble = trouble_in([&] { std::tie(memory, tickets) = api_.allocate_shared(device_, bytes); });
    // The allocator may have handed out memory that earlier work on this stream still uses.
    synchronize_current_stream(device_);
    if (memory.defined()) tickets_.push_back(tickets);
  }
  const std::string ticket = channel.all_to_all(tickets).front();
  if (topology_.rank() != 0 && !ticket.empty()) {
    trouble = trouble_in([&] { memory = api_.open_shared(device_, ticket); });
    if (!memory.defined()) api_.release_shared(ticket);
  }
  if (memory.defined() && memory.nbytes() != bytes) trouble = "it has the wrong size";
  const std::vector<std::string> troubles = channel.all_gather(trouble);
  const auto first = std::ranges::find_if_not(troubles, &std::string::empty);
  if (first == troubles.end()) return memory;
  if (topology_.rank() == 0 && memory.defined()) tickets_.pop_back();
  throw Unavailable(topology_.spell(static_cast<int>(first - troubles.begin())) +
                    " cannot share device memory: " + *first);
}

bool DeviceIpcTransport::reserve(const Signature& merged, BootstrapChannel& channel) {
  const bool sliced =
      merged.kind == Kind::kReduceScatter || merged.kind == Kind::kAllToAll || merged.kind == Kind::kScatter;
  const size_t need = round_up_to_line(merged.longest_piece) * (sliced ? topology_.size() : 1);
  size_t capacity = std::min(slot_limit_, std::bit_ceil(std::max(need, kSmallestSlot)));
  if (slot_memory_.defined() && capacity <= slots_.tuning().capacity) return true;
  // Everybody finishes with the old buffer, and the peers let go of it before its owner does.
  finish();
  if (topology_.rank() != 0) slot_memory_.reset();
  channel.barrier();
  slot_memory_.reset();
  if (topology_.rank() == 0) tickets_.resize(1);
  std::string cause;
  for (; capacity >= kSmallestSlot; slot_limit_ = capacity = round_down_to_line(capacity / 2)) {
    try {
      slot_memory_ = share(2 * capacity * topology_.size(), channel);
      slots_.assign(static_cast<std::byte*>(slot_memory_.data_ptr()),
                    algorithms::Tuning::for_device(capacity));
      return true;
    } catch (const Unavailable& error) {
      cause = error.what();
    }
  }
  slot_limit_ = kSmallestSlot;  // This call goes through the host, and the next one tries again.
  if (topology_.rank() == 0 && !std::exchange(warned_, true)) {
    api_.warn("myext: " + topology_.title() + " takes the slower \"host\" route for now, because " + cause);
  }
  return false;
}

void DeviceIpcTransport::run(Op& op, const WaitPolicy& policy) {
  host_.compare(op, policy);
  // Growing the buffer takes further calls, after which the rounds no longer know this one.
  const Signature merged = host_.rounds().merged_signature();
  const std::vector<double> factors(host_.rounds().factors(), host_.rounds().factors() + topology_.size());
  BootstrapChannel channel(host_, policy);
  if (!reserve(merged, channel)) return host_.run(op, policy);
  if (is_pairwise(op.signature.kind)) host_.compare(op, policy);  // It reads the merged signature there.

  const PlainTensorOps plain;
  last_use_.block(device_);  // The call before may have come from another stream.
  const Staging staging(op, device_, Aliasing::kSameStart, topology_.rank());
  for (const Part& part : op.parts) {
    algorithms::run(slots_, steps_.build(op.signature, part, topology_.size(), factors.data()));
  }
  staging.write_back();
  const std::scoped_lock lock(mutex_);
  last_use_.record(device_);
}

Backlog DeviceIpcTransport::backlog() {
  const std::scoped_lock lock(mutex_);
  return {.collectives = !last_use_.query()};
}

void DeviceIpcTransport::finish() {
  last_use_.block(device_);
  synchronize_current_stream(device_);
}

// Peers that stay on are waited for once, not once for each group.
void DeviceIpcTransport::await_departure_of_peers() {
  constexpr Duration kLongestWait = 2s;
  static std::atomic<Clock::time_point> gave_up{};
  const auto gone = [this](int rank) { return liveness_.status(rank).gone(); };
  const Clock::time_point start = Clock::now();
  const Duration limit = since(gave_up) < kLongestWait ? kTick : kLongestWait;
  for (; !std::ranges::all_of(topology_.local_members(), gone); std::this_thread::sleep_for(1ms)) {
    if (since(start) >= limit) return gave_up.store(Clock::now());
  }
}

// The peers let go of the memory before they leave, and its owner after they have left. Otherwise torch keeps
// it until it next looks for some to free.
void DeviceIpcTransport::close() {
  host_.messages().close();
  if (topology_.rank() == 0) {
    liveness_.leave();
    await_departure_of_peers();
    for (int rank = 1; rank < topology_.size(); ++rank) {
      if (liveness_.status(rank).presence != Presence::kDied) continue;
      for (const std::vector<std::string>& tickets : tickets_) api_.release_shared(tickets[rank]);
    }
  }
  finish();
  slot_memory_.reset();
  bounce_memory_.reset();
  api_.collect_shared();
}

}  // namespace myext

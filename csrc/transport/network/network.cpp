#include "transport/network/network.h"

#include "transport/network/bulk.h"

namespace myext {
namespace {

// The tags before these are the channels of collectives.
int bulk_tag(uint64_t id) { return 2 + static_cast<int>(id % (1 << 30)); }

}  // namespace

class Network::EngineBatch final : public Batch {
 public:
  EngineBatch(Network& network, Channel channel) : network_(network), tag_(static_cast<int>(channel)) {}
  ~EngineBatch() override { std::ranges::move(pending_, std::back_inserter(network_.abandoned_)); }
  EngineBatch(const EngineBatch&) = delete;
  EngineBatch& operator=(const EngineBatch&) = delete;

  void send(int peer, Bytes data) override { add(Way::kSend, peer, data); }
  void receive(int peer, Bytes data) override { add(Way::kReceive, peer, data); }
  void wait(const WaitPolicy& policy) override {
    for (const Pending& pending : pending_) network_.wait(pending, policy);
    pending_.clear();
    last_source_ = kNoRank;
  }

 private:
  void add(Way way, int peer, Bytes data) {
    if (data.empty()) return;
    if (way == Way::kReceive) last_source_ = peer;
    const bool two_way = peer == last_source_;
    pending_.push_back({peer, network_.engine_.begin({way, peer, tag_, data, two_way})});
  }

  Network& network_;
  const int tag_;
  int last_source_ = kNoRank;
  std::vector<Pending> pending_;
};

Network::Network(ControlBlock& control, p2p::Protocol& protocol, NetworkEngine& engine, bool hosts_meet)
    : topology_(control.topology),
      control_(control),
      engine_(engine),
      supervisor_(control, protocol, engine, hosts_meet) {}

void Network::start() {
  supervisor_.start([this] { check_blocked(); });
}

std::unique_ptr<Network::Batch> Network::begin_batch(Channel channel) {
  return std::make_unique<EngineBatch>(*this, channel);
}

void Network::abandon_transfers() {
  if (abandoned_.empty()) return;
  supervisor_.hang_up();
  abandoned_.clear();
}

void Network::note_progress() {
  ++progress_;
  supervisor_.note_data_moved();
}

void Network::wait(const Pending& pending, const WaitPolicy& policy) {
  const Blocked blocked{Clock::now(), policy};
  if (!engine_.polls()) set_blocked(blocked);
  const bool completed = pending.transfer->wait(policy.spin, [this, &blocked] { check(blocked); });
  if (!engine_.polls()) set_blocked(std::nullopt);
  if (completed) return note_progress();
  supervisor_.await_reason(pending.peer);
  throw control_.failure.record(departure(topology_, control_.progress.activity(), pending.peer,
                                          control_.liveness.status(pending.peer)));
}

void Network::check(const Blocked& blocked) {
  control_.failure.check();
  control_.detector.check_members();
  if (!blocked.policy.expired(blocked.start)) return;
  throw control_.failure.record(control_.detector.time_out_collective(blocked.policy.timeout));
}

void Network::set_blocked(std::optional<Blocked> blocked) {
  const std::scoped_lock lock(mutex_);
  blocked_ = blocked;
}

// For a wait inside an engine that does not poll. A failure makes the watchdog cut the engine.
void Network::check_blocked() {
  std::unique_lock lock(mutex_);
  const std::optional<Blocked> blocked = blocked_;
  lock.unlock();
  try {
    if (blocked) check(*blocked);
  } catch (const Interrupted&) {
    control_.failure.record(interruption(topology_, control_.progress.activity().signature.kind));
  } catch (const Failure& failure) {
    control_.failure.record(failure);
  }
}

void Network::post(int peer, const Envelope& envelope, Bytes payload, Done done) {
  supervisor_.post(peer, envelope, payload, [this, done = std::move(done)](bool succeeded) {
    note_progress();
    if (done) done(succeeded);
  });
}

void Network::move(Way way, const Bulk& bulk, Done done) {
  const auto on_piece = [this, &moved = bulk.moved](size_t bytes) {
    moved += bytes;
    note_progress();
  };
  move_in_pieces(engine_, {way, bulk.peer, bulk_tag(bulk.id), bulk.data}, on_piece, std::move(done));
}

}  // namespace myext

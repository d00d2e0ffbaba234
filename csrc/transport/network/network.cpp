#include "transport/network/network.h"

#include <cstring>
#include <limits>

namespace myext {
namespace {

constexpr int kNoticeTag = 0;
constexpr int kCollectiveTag = 1;
constexpr size_t kMaxNoticePayload = 48 * kKiB;
// How long a notice may take: we wait this long for our own to leave, and for the reason behind a closed
// connection to come in.
constexpr Duration kNoticeDelay = 300ms;
constexpr Duration kSurveyDelay = 600ms;

int bulk_tag(uint64_t id) { return 2 + static_cast<int>(id % (1 << 30)); }

}  // namespace

Network::Network(ControlBlock& control, p2p::Protocol& protocol, c10::intrusive_ptr<c10d::Backend> gloo,
                 bool hosts_meet)
    : topology_(control.topology),
      failure_(control.failure),
      progress_(control.progress),
      liveness_(control.liveness),
      detector_(control.detector),
      protocol_(protocol),
      hosts_meet_(hosts_meet),
      wire_(std::move(gloo)) {
  static_assert(kMaxPayload <= kMaxNoticePayload && kMaxRanksPerHost * sizeof(Report) <= kMaxNoticePayload);
}

void Network::start() {
  listener_.start("myext-listen", {}, [this] { listen(); });
  watchdog_.start("myext-watch", 2 * kTick, [this] { watch(); });
}

class Network::WireBatch final : public Batch {
 public:
  explicit WireBatch(Network& network) : network_(network) {}
  ~WireBatch() override {
    // Abandoning a transfer jams its connection, so the cause must get out first.
    if (!transfers_.empty()) network_.flush_notices();
  }
  WireBatch(const WireBatch&) = delete;
  WireBatch& operator=(const WireBatch&) = delete;

  void send(int peer, Bytes data) override {
    if (!data.empty()) transfers_.push_back(network_.wire_.send(peer, kCollectiveTag, data));
  }
  void receive(int peer, Bytes data) override {
    if (!data.empty()) transfers_.push_back(network_.wire_.receive(peer, kCollectiveTag, data));
  }
  void wait(const WaitPolicy& policy) override {
    for (const Wire::Transfer& transfer : transfers_) network_.wait(transfer, policy);
    transfers_.clear();
  }

 private:
  Network& network_;
  std::vector<Wire::Transfer> transfers_;
};

std::unique_ptr<Network::Batch> Network::begin_batch() { return std::make_unique<WireBatch>(*this); }

void Network::wait(const Wire::Transfer& transfer, const WaitPolicy& policy) {
  set_blocked(Blocked{Clock::now(), policy});
  const bool completed = wire_.wait(transfer);
  set_blocked(std::nullopt);
  if (completed) return;
  note_lost(transfer.peer);
  throw failure_.record(
      departure(topology_, progress_.activity(), transfer.peer, liveness_.status(transfer.peer)));
}

void Network::set_blocked(std::optional<Blocked> blocked) {
  const std::scoped_lock lock(mutex_);
  blocked_ = blocked;
}

// The connection to `peer` broke. Its last notices may still be in the listener's hands.
void Network::note_lost(int peer) {
  const auto explained = [&] {
    return failure_.happened() || liveness_.status(peer).gone() || wire_.is_cut();
  };
  std::unique_lock lock(mutex_);
  if (heard_.wait_for(lock, kNoticeDelay, explained)) return;
  // How far it came is unknown, but it cannot have finished a collective that it had to meet this host for.
  constexpr uint64_t kUnknown = std::numeric_limits<uint64_t>::max();
  const Presence fate = exiting_.contains(peer) ? Presence::kExited : Presence::kDied;
  liveness_.record_remote_departure(peer, {.presence = fate,
                                           .finished = hosts_meet_ ? entered_by_whole_host() : kUnknown,
                                           .delegated = kUnknown});
}

uint64_t Network::entered_by_whole_host() const {
  uint64_t least = progress_.sequence();
  for (int rank : topology_.local_members()) least = std::min(least, liveness_.status(rank).entered);
  return least;
}

void Network::track(Wire::Transfer transfer, Done done) {
  const int peer = transfer.peer;
  completions_.add(std::move(transfer), [this, peer, done = std::move(done)](bool succeeded) {
    if (!succeeded) note_lost(peer);
    if (done) done(succeeded);
  });
}

void Network::notify(int peer, Header header, std::span<const std::byte> payload, Done done) {
  header.length = std::min(payload.size(), kMaxNoticePayload);
  auto notice = std::make_shared<std::vector<std::byte>>(sizeof(Header) + header.length);
  std::memcpy(notice->data(), &header, sizeof(Header));
  std::copy_n(payload.data(), header.length, notice->data() + sizeof(Header));
  track(wire_.send(peer, kNoticeTag, *notice), [notice, done = std::move(done)](bool succeeded) {
    if (done) done(succeeded);
  });
}

void Network::notify_all(Header header, std::span<const std::byte> payload) {
  for (int rank = 0; rank < topology_.size() && !wire_.is_cut(); ++rank) {
    if (!topology_.is_local(rank) && !liveness_.status(rank).gone()) notify(rank, header, payload);
  }
}

// Every rank does this before it hangs up, so that no closed connection is taken for a death.
void Network::announce(const Failure& failure) {
  std::call_once(announced_, [&] {
    notify_all({Subject::kFailure, failure.cause()},
               std::as_bytes(std::span(std::string_view(failure.what()))));
  });
}

void Network::flush_notices() {
  if (failure_.happened()) announce(failure_.get());
  completions_.flush(kNoticeDelay);
}

void Network::announce_exit() {
  if (!failure_.happened() && !exit_announced_.exchange(true)) notify_all({Subject::kExit}, {});
  flush_notices();
  if (failure_.happened()) hang_up();  // Rather now than on the watchdog while Python finalises.
}

void Network::announce_departure() {
  Report report{topology_.rank(), liveness_.status(topology_.rank())};
  if (!failure_.happened()) notify_all({Subject::kDeparture}, bytes_of(report));
}

void Network::post(int peer, const Envelope& envelope, Bytes payload, Done done) {
  notify(peer, {.subject = Subject::kMessage, .envelope = envelope}, payload, std::move(done));
}

void Network::send_bulk(int peer, uint64_t id, Bytes data, Done done) {
  track(wire_.send(peer, bulk_tag(id), data), std::move(done));
}

void Network::receive_bulk(int peer, uint64_t id, Bytes data, Done done) {
  track(wire_.receive(peer, bulk_tag(id), data), std::move(done));
}

void Network::probe(int peer) {
  if (liveness_.status(peer).gone() || wire_.is_cut()) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!probed_.insert(peer).second) return;
  }
  notify(peer, {Subject::kProbe}, {}, [this, peer](bool /*succeeded*/) {
    const std::scoped_lock lock(mutex_);
    probed_.erase(peer);
  });
}

RankStatuses Network::survey() {
  const std::scoped_lock one_survey(survey_mutex_);
  std::unique_lock lock(mutex_);
  replies_.clear();
  lock.unlock();
  for (int host = 0; host < topology_.hosts(); ++host) {
    if (host != topology_.host()) notify(topology_.leader(host), {Subject::kQuery}, {});
  }
  lock.lock();
  heard_.wait_for(lock, kSurveyDelay, [&] {
    return failure_.happened() || std::cmp_equal(replies_.size() + 1, topology_.hosts());
  });
  RankStatuses statuses;
  for (int host = 0; host < topology_.hosts(); ++host) {
    if (host == topology_.host()) continue;
    if (!replies_.contains(host))
      statuses.emplace_back(topology_.leader(host), RankStatus{Presence::kUnreachable});
    for (const Report& report : replies_[host]) statuses.emplace_back(report.rank, report.status);
  }
  return statuses;
}

void Network::listen() {
  take_notices(kNoRank);
  // A peer has gone in the middle of a notice, and from now on Gloo would pick it for every any-source
  // receive.
  try {
    for (int rank = 0; rank < topology_.size() && !wire_.is_cut(); ++rank) {
      if (topology_.is_local(rank)) continue;
      peer_listeners_.emplace_back().start("myext-listen", {}, [this, rank] {
        take_notices(rank);
        note_lost(rank);
      });
    }
  } catch (const std::system_error& error) {
    failure_.record(abandonment(topology_, "lost a peer and could not go on listening", error.what()));
  }
}

// Returns when a connection breaks.
void Network::take_notices(int peer) {
  std::vector<std::byte> notice(sizeof(Header) + kMaxNoticePayload);
  while (true) {
    const Wire::Transfer transfer = wire_.receive(peer, kNoticeTag, notice);
    if (!wire_.wait(transfer)) return;
    Header header{};
    std::memcpy(&header, notice.data(), sizeof(Header));
    try {
      handle(transfer.work->sourceRank(), header, window(notice, sizeof(Header), header.length));
    } catch (const std::exception& error) {
      failure_.record(abandonment(topology_, "failed to take a message", error.what()));
    }
    const std::scoped_lock lock(mutex_);
    heard_.notify_all();
  }
}

void Network::handle(int peer, const Header& header, Bytes payload) {
  const auto reports = [&] {
    std::vector<Report> all(payload.size() / sizeof(Report));
    std::ranges::copy(payload.first(all.size() * sizeof(Report)), reinterpret_cast<std::byte*>(all.data()));
    std::erase_if(all, [&](const Report& report) { return !topology_.contains(report.rank); });
    return all;
  };
  switch (header.subject) {
    case Subject::kMessage:
      return protocol_.deliver(peer, header.envelope, payload);
    case Subject::kFailure:
      failure_.adopt({header.cause, {reinterpret_cast<const char*>(payload.data()), payload.size()}});
      return;
    case Subject::kQuery: {
      std::vector<Report> answer;
      for (int rank : topology_.local_members()) answer.push_back({rank, liveness_.status(rank)});
      return notify(peer, {Subject::kStatuses}, std::as_bytes(std::span(answer)));
    }
    case Subject::kStatuses: {
      const std::scoped_lock lock(mutex_);
      replies_[topology_.host_of(peer)] = reports();
      return;
    }
    case Subject::kDeparture:
      for (const Report& report : reports()) liveness_.record_remote_departure(report.rank, report.status);
      return;
    case Subject::kExit: {
      const std::scoped_lock lock(mutex_);
      exiting_.insert(peer);
      return;
    }
    case Subject::kProbe:
      return;
  }
}

void Network::watch() {
  if (wire_.is_cut()) return;
  report_local_departures();
  probe_while_held_up();
  std::unique_lock lock(mutex_);
  const std::optional<Blocked> blocked = blocked_;
  lock.unlock();
  if (blocked && !failure_.happened()) {
    const auto& [start, policy] = *blocked;
    try {
      detector_.check_members();
      if (policy.expired(start)) failure_.record(detector_.time_out_collective(policy.timeout));
    } catch (const Interrupted&) {
      failure_.record(interruption(topology_, progress_.activity().signature.kind));
    } catch (const Failure& failure) {
      failure_.record(failure);
    }
  }
  if (failure_.happened()) hang_up();
}

// A rank that destroys the group says so itself. For one whose process ends, the first rank left on its host
// does.
void Network::report_local_departures() {
  for (int rank : topology_.local_members()) {
    Report report{rank, liveness_.status(rank)};
    if (!report.status.gone()) {
      if (rank < topology_.rank()) return;
    } else if (report.status.presence != Presence::kDestroyed && reported_.insert(rank).second) {
      notify_all({Subject::kDeparture}, bytes_of(report));
    }
  }
}

// While a local rank is late, nobody on this host waits inside Gloo, where the loss of a whole host would
// show.
void Network::probe_while_held_up() {
  constexpr int kHostsPerTick = 16;
  const uint64_t sequence = progress_.sequence();
  if (std::exchange(watched_sequence_, sequence) != sequence || entered_by_whole_host() == sequence) return;
  for (int count = 0; count < std::min(kHostsPerTick, topology_.hosts()); ++count) {
    const int host = (topology_.host() + ++probes_) % topology_.hosts();
    if (host != topology_.host()) probe(topology_.leader(host));
  }
}

void Network::hang_up() {
  flush_notices();
  wire_.cut();
  const std::scoped_lock lock(mutex_);
  heard_.notify_all();
}

void Network::close() {
  watchdog_.stop();
  hang_up();
  listener_.join();
  peer_listeners_.clear();
  completions_.stop();
}

}  // namespace myext

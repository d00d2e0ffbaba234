#include "net/network.h"

#include <cstring>
#include <limits>

namespace myext::net {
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

Network::Network(shm::Health& health, shm::Postbox& postbox, c10::intrusive_ptr<c10d::Backend> gloo,
                 bool hosts_meet)
    : health_(health),
      roster_(health.roster()),
      postbox_(postbox),
      hosts_meet_(hosts_meet),
      wire_(std::move(gloo)) {
  static_assert(kMaxPayload <= kMaxNoticePayload && kMaxRanksPerHost * sizeof(Report) <= kMaxNoticePayload);
}

void Network::start() {
  listener_.start("myext-listen", {}, [this] { listen(); });
  watchdog_.start("myext-watch", 2 * kTick, [this] { watch(); });
}

Network::Batch::~Batch() {
  // Abandoning a transfer jams its connection, so the cause must get out first.
  if (!transfers_.empty()) network_.flush_notices();
}

void Network::Batch::send(int peer, Bytes data) {
  if (!data.empty()) transfers_.push_back(network_.wire_.send(peer, kCollectiveTag, data));
}

void Network::Batch::receive(int peer, Bytes data) {
  if (!data.empty()) transfers_.push_back(network_.wire_.receive(peer, kCollectiveTag, data));
}

void Network::Batch::wait(const shm::Patience& patience) {
  shm::Health& health = network_.health_;
  for (const Wire::Transfer& transfer : transfers_) {
    network_.set_blocked(Blocked{Clock::now(), patience});
    const bool completed = network_.wire_.wait(transfer);
    network_.set_blocked(std::nullopt);
    if (completed) continue;
    network_.note_lost(transfer.peer);
    throw health.fail(
        departure(health.roster(), health.activity(), transfer.peer, health.standing(transfer.peer)));
  }
  transfers_.clear();
}

void Network::set_blocked(std::optional<Blocked> blocked) {
  const std::scoped_lock lock(mutex_);
  blocked_ = blocked;
}

// The connection to `peer` broke. Its last notices may still be in the listener's hands.
void Network::note_lost(int peer) {
  const auto explained = [&] { return health_.failed() || health_.standing(peer).gone() || wire_.is_cut(); };
  std::unique_lock lock(mutex_);
  if (heard_.wait_for(lock, kNoticeDelay, explained)) return;
  // How far it came is unknown, but it cannot have finished a collective that it had to meet this host for.
  constexpr uint64_t kUnknown = std::numeric_limits<uint64_t>::max();
  const Presence fate = exiting_.contains(peer) ? Presence::kExited : Presence::kDied;
  health_.record_departure(peer, {.presence = fate,
                                  .finished = hosts_meet_ ? entered_by_all_neighbours() : kUnknown,
                                  .delegated = kUnknown});
}

uint64_t Network::entered_by_all_neighbours() const {
  uint64_t least = health_.sequence();
  for (int rank : roster_.neighbours()) least = std::min(least, health_.standing(rank).entered);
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
  for (int rank = 0; rank < roster_.size() && !wire_.is_cut(); ++rank) {
    if (!roster_.is_neighbour(rank) && !health_.standing(rank).gone()) notify(rank, header, payload);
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
  if (health_.failed()) announce(health_.first_failure());
  completions_.flush(kNoticeDelay);
}

void Network::announce_exit() {
  if (!health_.failed() && !exit_announced_.exchange(true)) notify_all({Subject::kExit}, {});
  flush_notices();
  if (health_.failed()) hang_up();  // Rather now than on the watchdog while Python finalises.
}

void Network::announce_departure() {
  Report report{roster_.rank(), health_.standing(roster_.rank())};
  if (!health_.failed()) notify_all({Subject::kDeparture}, bytes_of(report));
}

void Network::post(int peer, const shm::Envelope& envelope, Bytes payload, Done done) {
  notify(peer, {.subject = Subject::kMail, .envelope = envelope}, payload, std::move(done));
}

void Network::send_bulk(int peer, uint64_t id, Bytes data, Done done) {
  track(wire_.send(peer, bulk_tag(id), data), std::move(done));
}

void Network::receive_bulk(int peer, uint64_t id, Bytes data, Done done) {
  track(wire_.receive(peer, bulk_tag(id), data), std::move(done));
}

void Network::probe(int peer) {
  if (health_.standing(peer).gone() || wire_.is_cut()) return;
  {
    const std::scoped_lock lock(mutex_);
    if (!probed_.insert(peer).second) return;
  }
  notify(peer, {Subject::kProbe}, {}, [this, peer](bool /*succeeded*/) {
    const std::scoped_lock lock(mutex_);
    probed_.erase(peer);
  });
}

Standings Network::survey() {
  const std::scoped_lock one_survey(survey_mutex_);
  std::unique_lock lock(mutex_);
  replies_.clear();
  lock.unlock();
  for (int host = 0; host < roster_.hosts(); ++host) {
    if (host != roster_.host()) notify(roster_.leader(host), {Subject::kQuery}, {});
  }
  lock.lock();
  heard_.wait_for(lock, kSurveyDelay,
                  [&] { return health_.failed() || std::cmp_equal(replies_.size() + 1, roster_.hosts()); });
  Standings standings;
  for (int host = 0; host < roster_.hosts(); ++host) {
    if (host == roster_.host()) continue;
    if (!replies_.contains(host))
      standings.emplace_back(roster_.leader(host), Standing{Presence::kUnreachable});
    for (const Report& report : replies_[host]) standings.emplace_back(report.rank, report.standing);
  }
  return standings;
}

void Network::listen() {
  take_notices(kNoRank);
  // A peer has gone in the middle of a notice, and from now on Gloo would pick it for every any-source
  // receive.
  try {
    for (int rank = 0; rank < roster_.size() && !wire_.is_cut(); ++rank) {
      if (roster_.is_neighbour(rank)) continue;
      peer_listeners_.emplace_back().start("myext-listen", {}, [this, rank] {
        take_notices(rank);
        note_lost(rank);
      });
    }
  } catch (const std::system_error& error) {
    health_.fail(abandonment(roster_, "lost a peer and could not go on listening", error.what()));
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
      health_.fail(abandonment(roster_, "failed to take a message", error.what()));
    }
    const std::scoped_lock lock(mutex_);
    heard_.notify_all();
  }
}

void Network::handle(int peer, const Header& header, Bytes payload) {
  const auto reports = [&] {
    std::vector<Report> all(payload.size() / sizeof(Report));
    std::ranges::copy(payload.first(all.size() * sizeof(Report)), reinterpret_cast<std::byte*>(all.data()));
    std::erase_if(all, [&](const Report& report) { return !roster_.contains(report.rank); });
    return all;
  };
  switch (header.subject) {
    case Subject::kMail:
      return postbox_.deliver(peer, header.envelope, payload);
    case Subject::kFailure:
      health_.adopt({header.cause, {reinterpret_cast<const char*>(payload.data()), payload.size()}});
      return;
    case Subject::kQuery: {
      std::vector<Report> answer;
      for (int rank : roster_.neighbours()) answer.push_back({rank, health_.standing(rank)});
      return notify(peer, {Subject::kStandings}, std::as_bytes(std::span(answer)));
    }
    case Subject::kStandings: {
      const std::scoped_lock lock(mutex_);
      replies_[roster_.host_of(peer)] = reports();
      return;
    }
    case Subject::kDeparture:
      for (const Report& report : reports()) health_.record_departure(report.rank, report.standing);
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
  report_departed_neighbours();
  probe_while_held_up();
  std::unique_lock lock(mutex_);
  const std::optional<Blocked> blocked = blocked_;
  lock.unlock();
  if (blocked && !health_.failed()) {
    const auto& [start, patience] = *blocked;
    try {
      health_.check_members();
      if (patience.check_interrupt != nullptr) patience.check_interrupt(start);
      if (since(start) >= patience.timeout) health_.time_out_collective(patience.timeout);
    } catch (const Interrupted&) {
      health_.fail(interruption(roster_, health_.activity().signature.kind));
    } catch (const Failure& failure) {
      health_.fail(failure);
    }
  }
  if (health_.failed()) hang_up();
}

// A rank that destroys the group says so itself. For one whose process ends, the first neighbour left does.
void Network::report_departed_neighbours() {
  for (int rank : roster_.neighbours()) {
    Report report{rank, health_.standing(rank)};
    if (!report.standing.gone()) {
      if (rank < roster_.rank()) return;
    } else if (report.standing.presence != Presence::kDestroyed && reported_.insert(rank).second) {
      notify_all({Subject::kDeparture}, bytes_of(report));
    }
  }
}

// While a neighbour is late, nobody on this host waits inside Gloo, where the loss of a whole host would
// show.
void Network::probe_while_held_up() {
  constexpr int kHostsPerTick = 16;
  const uint64_t sequence = health_.sequence();
  if (std::exchange(watched_sequence_, sequence) != sequence || entered_by_all_neighbours() == sequence)
    return;
  for (int count = 0; count < std::min(kHostsPerTick, roster_.hosts()); ++count) {
    const int host = (roster_.host() + ++probes_) % roster_.hosts();
    if (host != roster_.host()) probe(roster_.leader(host));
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

}  // namespace myext::net

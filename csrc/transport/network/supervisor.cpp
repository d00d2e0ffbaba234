#include "transport/network/supervisor.h"

#include <cstring>
#include <limits>

namespace myext {
namespace {

constexpr size_t kMaxNoticePayload = 48 * kKiB;
// How long a notice may take: we wait this long for our own to leave, and for the reason behind a closed
// connection to come in.
constexpr Duration kNoticeDelay = 300ms;
constexpr Duration kSurveyDelay = 600ms;
// How long after its last send a rank that leaves waits for the peers to have the data. Closing a socket can
// discard what it still holds.
constexpr Duration kLinger = 2s;
// The watchdog of a process that runs is never this late.
constexpr Duration kShortestPause = 1s;
// In a larger group a rank that leaves tells only those that it is connected to, or else the end of a job
// would connect all pairs.
constexpr int kLargestGroupToldInFull = 64;

}  // namespace

Supervisor::Supervisor(ControlBlock& control, p2p::Protocol& protocol, NetworkEngine& engine, bool hosts_meet)
    : topology_(control.topology),
      failure_(control.failure),
      progress_(control.progress),
      liveness_(control.liveness),
      protocol_(protocol),
      engine_(engine),
      timeout_(control.timeout),
      hosts_meet_(hosts_meet) {
  static_assert(p2p::RemoteChannel::kMaxPayload <= kMaxNoticePayload &&
                kMaxRanksPerHost * sizeof(Report) <= kMaxNoticePayload &&
                sizeof(Header) + kMaxNoticePayload <= NetworkEngine::kMaxNoticeBytes);
}

void Supervisor::start(std::function<void()> on_patrol) {
  engine_.start(topology_, *this);
  watchdog_.start("myext-watch", 2 * kTick, [this, on_patrol = std::move(on_patrol)] {
    if (hung_up_) return;
    patrol();
    on_patrol();
    if (failure_.happened()) hang_up();
  });
}

bool Supervisor::is_remote_and_here(int rank) const {
  return !topology_.is_local(rank) && !liveness_.status(rank).gone();
}

void Supervisor::notify(int peer, Header header, std::span<const std::byte> payload,
                        NetworkEngine::Done done) {
  header.length = std::min(payload.size(), kMaxNoticePayload);
  std::vector<std::byte> notice(sizeof(Header) + header.length);
  std::memcpy(notice.data(), &header, sizeof(Header));
  std::copy_n(payload.data(), header.length, notice.data() + sizeof(Header));
  engine_.notify(peer, std::move(notice), std::move(done));
}

void Supervisor::post(int peer, const Envelope& envelope, Bytes payload, NetworkEngine::Done done) {
  notify(peer, {.subject = Subject::kMessage, .envelope = envelope}, payload, std::move(done));
}

void Supervisor::probe(int peer) {
  if (is_remote_and_here(peer) && !hung_up_) engine_.probe(peer);
}

void Supervisor::tell_of_failure(int peer, const Failure& failure) {
  std::string payload(reinterpret_cast<const char*>(failure.lost().data()), failure.lost().size_bytes());
  payload += failure.what();
  notify(peer, {Subject::kFailure, failure.cause(), static_cast<uint16_t>(failure.lost().size())},
         std::as_bytes(std::span(payload)));
}

// One rank of a host is enough, since they share the failure. But one that is late may be stopped.
void Supervisor::announce(const Failure& failure) {
  for (int host = 0; host < topology_.hosts() && !hung_up_; ++host) {
    for (int rank : topology_.members(host)) {
      if (!is_remote_and_here(rank)) continue;
      tell_of_failure(rank, failure);
      if (std::ranges::count(failure.lost(), topology_.global_ranks()[rank], &LostRank::global_rank) == 0)
        break;
    }
  }
}

void Supervisor::tell_of_departure(Header header, std::span<const std::byte> payload, bool everybody) {
  everybody = everybody || topology_.size() <= kLargestGroupToldInFull;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    if (is_remote_and_here(rank) && (everybody || engine_.is_connected(rank))) notify(rank, header, payload);
  }
}

void Supervisor::announce_exit() {
  if (failure_.happened()) return hang_up();  // Rather now than on the watchdog while Python finalises.
  if (!leaving_.exchange(true)) tell_of_departure({Subject::kExit}, {});
  flush();
}

void Supervisor::announce_departure() {
  leaving_ = true;
  Report report{topology_.rank(), liveness_.status(topology_.rank())};
  if (!failure_.happened()) tell_of_departure({Subject::kDeparture}, bytes_of(report));
}

void Supervisor::flush() {
  const Duration linger = failure_.happened() ? 0s : kLinger - since(data_moved_at_);
  engine_.flush(std::max(kNoticeDelay, linger));
}

void Supervisor::hang_up() {
  std::call_once(hanging_up_, [this] {
    // So that no closed connection is taken for a death.
    for (int rank = 0; rank < topology_.size() && failure_.happened(); ++rank) {
      if (is_remote_and_here(rank) && engine_.is_connected(rank)) tell_of_failure(rank, failure_.get());
    }
    flush();
    hung_up_ = true;
    engine_.cut();
    const std::scoped_lock lock(mutex_);
    heard_.notify_all();
  });
}

void Supervisor::close() {
  watchdog_.stop();
  hang_up();
  engine_.stop();
}

void Supervisor::note_running() {
  const Duration gap = since(ran_at_.exchange(Clock::now()));
  if (gap < std::max(kShortestPause, timeout_.load() / 2)) return;
  pause_ = gap;
  progress_.note_resumed();
}

// A stopped process gets no notices, so it would take the ranks that gave up on it for dead. Call it after a
// survey, which finds the connections that they have closed.
void Supervisor::check_after_pause() {
  note_running();
  const Duration pause = pause_.exchange({});
  std::unique_lock lock(mutex_);
  const auto is_unexplained = [this](const auto& loss) {
    return is_remote_and_here(loss.first) && !exiting_.contains(loss.first);
  };
  if (pause == Duration::zero() || std::ranges::none_of(losses_, is_unexplained)) return;
  lock.unlock();
  std::vector<int> stopped = topology_.local_members();
  std::erase_if(stopped, [this](int rank) {
    const RankStatus status = liveness_.status(rank);
    return rank != topology_.rank() && status.silent == 0 && status.resumed == 0;
  });
  failure_.record(left_behind(topology_, pause, stopped));
}

// Asks the hosts whose leaders have not replied: those leaders, or else the other ranks there.
void Supervisor::ask_for_statuses(std::unique_lock<std::mutex>& lock, bool leaders) {
  const auto is_awaited = [this](int rank) {
    return !topology_.is_local(rank) && !replies_.contains(topology_.leader(topology_.host_of(rank)));
  };
  std::vector<int> asked;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    if (is_awaited(rank) && (topology_.local_rank_of(rank) == 0) == leaders) asked.push_back(rank);
  }
  lock.unlock();
  for (int rank : asked) notify(rank, {Subject::kQuery}, {});
  lock.lock();
  heard_.wait_for(lock, kSurveyDelay / 2, [&] {
    for (int host = 0; host < topology_.hosts() && !failure_.happened(); ++host) {
      if (is_awaited(topology_.leader(host))) return false;
    }
    return true;
  });
}

RankStatuses Supervisor::survey() {
  const std::scoped_lock one_survey(survey_mutex_);
  note_running();
  engine_.stand_by();
  std::unique_lock lock(mutex_);
  replies_.clear();
  ask_for_statuses(lock, true);
  if (!failure_.happened()) ask_for_statuses(lock, false);
  RankStatuses statuses;
  for (int host = 0; host < topology_.hosts(); ++host) {
    if (host == topology_.host()) continue;
    const int leader = topology_.leader(host);
    if (!replies_.contains(leader)) {
      const bool silent =
          std::ranges::none_of(topology_.members(host), [this](int rank) { return replies_.contains(rank); });
      statuses.emplace_back(leader, RankStatus{.presence = Presence::kUnreachable, .silent = silent});
    }
    for (const Report& report : replies_[leader]) statuses.emplace_back(report.rank, report.status);
  }
  lock.unlock();
  check_after_pause();
  return statuses;
}

void Supervisor::on_notice(int peer, Bytes notice) {
  Header header{};
  std::ranges::copy(window(notice, 0, sizeof(Header)), bytes_of(header).begin());
  try {
    handle(peer, header, window(notice, sizeof(Header), header.length));
  } catch (const std::exception& error) {
    failure_.record(abandonment(topology_, "failed to take a message", error.what()));
  }
  const std::scoped_lock lock(mutex_);
  heard_.notify_all();
}

void Supervisor::handle(int peer, const Header& header, Bytes payload) {
  const auto reports = [&] {
    std::vector<Report> all(payload.size() / sizeof(Report));
    std::ranges::copy(payload.first(all.size() * sizeof(Report)), reinterpret_cast<std::byte*>(all.data()));
    std::erase_if(all, [&](const Report& report) { return !topology_.contains(report.rank); });
    return all;
  };
  switch (header.subject) {
    case Subject::kMessage:
      return protocol_.deliver(peer, header.envelope, payload);
    case Subject::kFailure: {
      std::vector<LostRank> lost(header.lost_count);
      const Bytes list = window(payload, 0, lost.size() * sizeof(LostRank));
      std::ranges::copy(list, reinterpret_cast<std::byte*>(lost.data()));
      const Bytes text = payload.subspan(list.size());
      return failure_.adopt(
          {header.cause, {reinterpret_cast<const char*>(text.data()), text.size()}, std::move(lost)});
    }
    case Subject::kQuery: {
      std::vector<Report> answer;
      for (int rank : topology_.local_members()) answer.push_back({rank, liveness_.status(rank)});
      return notify(peer, {Subject::kStatuses}, std::as_bytes(std::span(answer)));
    }
    case Subject::kStatuses: {
      const std::scoped_lock lock(mutex_);
      replies_[peer] = reports();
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
  }
}

void Supervisor::on_error(const std::string& what, int peer, const std::string& details) {
  if (leaving_) return;
  const Failure own = abandonment(topology_, what + " " + topology_.spell(peer), details);
  // The fault may lie at either end, so each lacks the other.
  failure_.record(
      {own.cause(), own.what(), {own.lost().front(), {topology_.global_ranks()[peer], Fate::kGaveUp}}});
}

void Supervisor::on_connection_lost(int peer) {
  // How far it came is unknown, but it cannot have finished a collective that it had to meet this host for.
  const Loss loss{Clock::now(), hosts_meet_ ? entered_by_whole_host() : std::numeric_limits<uint64_t>::max()};
  const std::scoped_lock lock(mutex_);
  losses_.try_emplace(peer, loss);
}

void Supervisor::on_transfer_stuck(int peer) {
  const RankStatus status = liveness_.status(peer);
  if (leaving_ || !status.gone()) return;
  Activity activity = progress_.activity();
  for (const p2p::Protocol::OpenMessage& message : protocol_.sample()) {
    if (message.on_wire && message.signature.root == peer) activity = {message.signature};
  }
  failure_.record(departure(topology_, activity, peer, status));
}

void Supervisor::await_reason(int peer) {
  on_connection_lost(peer);
  engine_.stand_by();
  std::unique_lock lock(mutex_);
  heard_.wait(lock, [&] { return failure_.happened() || liveness_.status(peer).gone() || hung_up_; });
}

void Supervisor::patrol() {
  engine_.patrol();
  note_running();
  if (pause_.load() != Duration::zero()) survey();
  take_losses_for_departures();
  report_local_departures();
  probe_while_held_up();
}

void Supervisor::take_losses_for_departures() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(losses_, [&](const auto& entry) {
    const auto& [peer, loss] = entry;
    if (failure_.happened() || liveness_.status(peer).gone()) return true;
    if (since(loss.time) < kNoticeDelay) return false;
    const bool would_have_told = topology_.size() <= kLargestGroupToldInFull || engine_.has_answered(peer);
    const Presence fate = would_have_told && !exiting_.contains(peer) ? Presence::kDied : Presence::kExited;
    liveness_.record_remote_departure(
        peer,
        {.presence = fate, .finished = loss.finished, .delegated = std::numeric_limits<uint64_t>::max()});
    return true;
  });
  heard_.notify_all();
}

uint64_t Supervisor::entered_by_whole_host() const {
  uint64_t least = progress_.sequence();
  for (int rank : topology_.local_members()) least = std::min(least, liveness_.status(rank).entered);
  return least;
}

// A rank that destroys the group says so itself. For one whose process ends, the first rank left on its host
// does.
void Supervisor::report_local_departures() {
  for (int rank : topology_.local_members()) {
    Report report{rank, liveness_.status(rank)};
    if (!report.status.gone()) {
      if (rank < topology_.rank()) return;
    } else if (report.status.presence != Presence::kDestroyed && reported_.insert(rank).second) {
      tell_of_departure({Subject::kDeparture}, bytes_of(report), report.status.presence == Presence::kDied);
    }
  }
}

// While a local rank is late, nobody on this host waits on the network, where the loss of a whole host would
// show.
void Supervisor::probe_while_held_up() {
  constexpr int kHostsPerTick = 16;
  const uint64_t sequence = progress_.sequence();
  if (std::exchange(watched_sequence_, sequence) != sequence || entered_by_whole_host() == sequence) return;
  for (int count = 0; count < std::min(kHostsPerTick, topology_.hosts()); ++count) {
    probe(topology_.leader((topology_.host() + ++probes_) % topology_.hosts()));
  }
}

}  // namespace myext

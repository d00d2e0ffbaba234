#include "transport/network/ucx/worker.h"

#include <cstring>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace myext::ucx {
namespace {

constexpr unsigned kNoticeId = 0;
constexpr size_t kMostUnconfirmedBytes = 2 * kMiB;
// What a lost peer sent last may come after the news of the loss.
constexpr Duration kLastWordsDelay = kTick;

uint64_t tag_of(int sender, int tag) {
  return static_cast<uint64_t>(sender) << 32 | static_cast<uint32_t>(tag);
}

}  // namespace

Worker::Worker(const Api& api, const Settings& settings, std::deque<Report>& reports)
    : api_(api),
      reports_(reports),
      context_(nullptr, api.ucp_cleanup),
      handle_(nullptr, api.ucp_worker_destroy) {
  const LogCapture log;
  const auto check = [&](Status status) {
    if (status != Status::kOk) throw std::runtime_error(log.explain(api, status));
  };
  Config* config = nullptr;
  check(api.ucp_config_read(nullptr, nullptr, &config));
  const std::unique_ptr<Config, void (*)(Config*)> config_owner(config, api.ucp_config_release);
  for (const auto& [name, value] : settings)
    check(api.ucp_config_modify(config, name.c_str(), value.c_str()));

  const ContextParams context_params;
  Context* context = nullptr;
  check(api.ucp_init_version(1, kOldestMinorVersion, &context_params, config, &context));
  context_.reset(context);
  const WorkerParams worker_params;
  WorkerHandle* handle = nullptr;
  check(api.ucp_worker_create(context, &worker_params, &handle));
  handle_.reset(handle);
  check(api.ucp_worker_get_efd(handle, &event_descriptor_));
  const MessageHandler handler{.id = kNoticeId, .callback = on_notice, .argument = this};
  check(api.ucp_worker_set_am_recv_handler(handle, &handler));
}

Worker::~Worker() {
  const LogCapture log;
  for (auto& [rank, peer] : peers_) close(peer);
  for (const auto& [operation, ticket] : open_) {
    if (ticket.status == Status::kInProgress) api_.ucp_request_cancel(handle_.get(), operation->request);
  }
  progress_while_busy();
  for (const auto& [operation, ticket] : open_) api_.ucp_request_free(operation->request);
  handle_.reset();
  context_.reset();
  for (const auto& [operation, ticket] : open_) end(*ticket.operation, Status::kCanceled);
}

std::string Worker::address() const {
  const LogCapture log;
  void* address = nullptr;
  size_t length = 0;
  const Status status = api_.ucp_worker_get_address(handle_.get(), &address, &length);
  if (status != Status::kOk) throw std::runtime_error(log.explain(api_, status));
  std::string copy(static_cast<const char*>(address), length);
  api_.ucp_worker_release_address(handle_.get(), address);
  return copy;
}

// UCX tells them only in a report for people, at the end of lines such as "# resource 0 : md 0 ... tcp/eth0".
std::vector<std::string> Worker::devices() const {
  std::string report(64 * kKiB, '\0');
  if (FILE* const stream = fmemopen(report.data(), report.size(), "w")) {
    api_.ucp_context_print_info(context_.get(), stream);
    std::fclose(stream);
  }
  std::vector<std::string> devices;
  std::istringstream lines(report);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") != std::string::npos) devices.push_back(line.substr(line.rfind(' ') + 1));
  }
  return devices;
}

void Worker::introduce(int rank, std::vector<std::string> addresses) {
  rank_ = rank;
  addresses_ = std::move(addresses);
}

Endpoint* Worker::endpoint_of(int peer, bool needed) {
  Peer& known = peers_[peer];
  if (known.lost_at) return nullptr;
  if (known.endpoint != nullptr) return known.endpoint;
  const LogCapture log;
  const EndpointParams params{
      .address = addresses_.at(peer).data(), .on_error = on_endpoint_error, .argument = this};
  // This does not wait for the peer, so its errors are this side's.
  Endpoint* endpoint = nullptr;
  const Status status = api_.ucp_ep_create(handle_.get(), &params, &endpoint);
  if (status == Status::kOk) return known.endpoint = endpoint;
  if (!needed) return nullptr;
  known.lost_at = Clock::now();
  known.why_lost = log.explain(api_, status);
  reports_.emplace_back([peer, details = known.why_lost](NetworkEngine::Listener& listener) {
    listener.on_error("could not connect to", peer, details);
  });
  return nullptr;
}

void Worker::on_endpoint_error(void* worker, Endpoint* endpoint, Status status) {
  Worker& self = *static_cast<Worker*>(worker);
  for (const auto& [rank, peer] : self.peers_) {
    if (peer.endpoint == endpoint) self.lose(rank, status);
  }
}

void Worker::lose(int peer, Status status) {
  Peer& known = peers_.at(peer);
  if (known.lost_at) return;
  known.lost_at = Clock::now();
  known.why_lost = api_.ucs_status_string(status);
  reports_.emplace_back([peer](NetworkEngine::Listener& listener) { listener.on_connection_lost(peer); });
}

void Worker::close(Peer& peer) {
  if (peer.endpoint == nullptr) return;
  const RequestParams params{.field_mask = RequestParams::kFlags, .flags = RequestParams::kCloseByForce};
  void* const result = api_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &params);
  if (status_of(result) == Status::kInProgress) api_.ucp_request_free(result);
}

// UCX ends the sends, but a receive belongs to no connection. One that has matched cannot be cancelled, and
// UCX may write the rest of it at any time.
bool Worker::end_operations_of_lost_peers() {
  const auto long_lost = [](const Peer& peer) {
    return peer.lost_at && since(*peer.lost_at) >= kLastWordsDelay;
  };
  if (std::ranges::none_of(peers_, [&](const auto& entry) { return long_lost(entry.second); })) return false;
  progress_while_busy();
  for (auto& [rank, peer] : peers_) {
    if (long_lost(peer)) close(peer);
  }
  for (const auto& [operation, ticket] : open_) {
    if (ticket.status != Status::kInProgress || !long_lost(peers_.at(operation->peer))) continue;
    api_.ucp_request_cancel(handle_.get(), operation->request);
    if (ticket.status != Status::kInProgress) continue;
    reports_.emplace_back(
        [peer = operation->peer](NetworkEngine::Listener& listener) { listener.on_transfer_stuck(peer); });
  }
  retire_completed();
  return true;
}

// `start(params)` returns what UCX does.
template <class Start>
void Worker::start(const OperationPtr& operation, const Start& start) {
  RequestParams params;
  params.field_mask |= RequestParams::kCallback | RequestParams::kUserData;
  params.callback.sent = on_complete;
  params.user_data = &open_.emplace(operation.get(), Ticket{this, operation}).first->second;
  void* const result = start(params);
  if (const Status status = status_of(result); status == Status::kInProgress) {
    operation->request = result;
  } else {
    on_complete(nullptr, status, params.user_data);
  }
  retire_completed();
}

void Worker::on_complete(void* /*request*/, Status status, void* ticket) {
  Ticket& own = *static_cast<Ticket*>(ticket);
  if (std::exchange(own.status, status) == Status::kInProgress) {
    own.worker->completed_.push_back(own.operation.get());
  }
}

// Apart from the callback, which may run before the call that it belongs to has returned the request.
void Worker::retire_completed() {
  for (const Operation* operation : completed_) {
    const auto node = open_.extract(operation);
    const Status status = node.mapped().status;
    if (operation->request != nullptr) api_.ucp_request_free(operation->request);
    if (status == Status::kOk) {
      peers_.at(operation->peer).answered = true;
    } else if (status != Status::kMessageTruncated) {
      lose(operation->peer, status);
    }
    end(*node.mapped().operation, status);
  }
  completed_.clear();
}

void Worker::end(Operation& operation, Status status) {
  if (operation.ended()) return;
  operation.status = status;
  if (!operation.done) return;
  reports_.emplace_back([done = std::exchange(operation.done, nullptr), status](NetworkEngine::Listener&) {
    done(status == Status::kOk);
  });
}

void Worker::transfer(const OperationPtr& operation, const NetworkEngine::Request& request) {
  Endpoint* const endpoint = endpoint_of(request.peer);  // A receive needs it to hear of the sender's death.
  const Bytes data = request.data;
  if (request.way == NetworkEngine::Way::kReceive) {
    return start(operation, [&](RequestParams& params) {
      params.callback.received = [](void* handle, Status status, const void* /*info*/, void* ticket) {
        on_complete(handle, status, ticket);
      };
      return api_.ucp_tag_recv_nbx(handle_.get(), data.data(), data.size(), tag_of(request.peer, request.tag),
                                   ~uint64_t{0}, &params);
    });
  }
  if (endpoint == nullptr) return end(*operation, Status::kCanceled);
  // Otherwise a whole tensor could pile up at a receiver that is busy. UCX copies what it sends that way, so
  // few sends do.
  size_t& unconfirmed = peers_.at(request.peer).unconfirmed_bytes;
  if (!request.two_way) unconfirmed += data.size();
  const bool awaits_receiver = unconfirmed > kMostUnconfirmedBytes;
  if (awaits_receiver) unconfirmed = 0;
  const auto send = awaits_receiver ? api_.ucp_tag_send_sync_nbx : api_.ucp_tag_send_nbx;
  start(operation, [&](const RequestParams& params) {
    return send(endpoint, data.data(), data.size(), tag_of(rank_, request.tag), &params);
  });
}

// As an eager active message, which UCX hands over whole or not at all.
void Worker::notify(const OperationPtr& operation) {
  Endpoint* const endpoint = endpoint_of(operation->peer, /*needed=*/operation->done != nullptr);
  if (endpoint == nullptr) return end(*operation, Status::kCanceled);
  start(operation, [&](RequestParams& params) {
    params.field_mask |= RequestParams::kFlags;
    params.flags = RequestParams::kSendEagerly;
    return api_.ucp_am_send_nbx(endpoint, kNoticeId, &rank_, sizeof(rank_), operation->notice.data(),
                                operation->notice.size(), &params);
  });
}

Status Worker::on_notice(void* worker, const void* header, size_t header_length, void* data, size_t length,
                         const void* /*params*/) {
  Worker& self = *static_cast<Worker*>(worker);
  int peer = -1;
  if (header_length == sizeof(peer)) std::memcpy(&peer, header, sizeof(peer));
  if (peer < 0 || std::cmp_greater_equal(peer, self.addresses_.size())) return Status::kOk;
  self.peers_[peer].answered = true;
  if (length == 0) return Status::kOk;  // A probe.
  const auto* const bytes = static_cast<const std::byte*>(data);
  self.reports_.emplace_back(
      [peer, notice = std::vector(bytes, bytes + length)](NetworkEngine::Listener& listener) mutable {
        listener.on_notice(peer, notice);
      });
  return Status::kOk;
}

void Worker::flush(const OperationPtr& operation) {
  Endpoint* const endpoint = endpoint_of(operation->peer);
  if (endpoint == nullptr) return end(*operation, Status::kCanceled);
  start(operation, [&](const RequestParams& params) { return api_.ucp_ep_flush_nbx(endpoint, &params); });
}

// On RDMA only traffic reveals a death in time.
void Worker::probe(int peer) {
  OperationPtr& probe = peers_[peer].probe;
  if (probe && !probe->ended()) return;
  const auto next = std::make_shared<Operation>(peer);
  probe = next;
  notify(next);
}

std::vector<int> Worker::connected_peers() const {
  std::vector<int> ranks;
  for (const auto& [rank, peer] : peers_) {
    if (peer.endpoint != nullptr && !peer.lost_at) ranks.push_back(rank);
  }
  return ranks;
}

bool Worker::progress() {
  const bool moved = api_.ucp_worker_progress(handle_.get()) != 0 || !completed_.empty();
  retire_completed();
  return moved;
}

void Worker::progress_while_busy() {
  constexpr int kMostTurns = 64;  // Peers that go on sending must not keep us here.
  for (int turn = 0; turn < kMostTurns && progress();) ++turn;
}

int Worker::arm() { return api_.ucp_worker_arm(handle_.get()) == Status::kBusy ? -1 : event_descriptor_; }

}  // namespace myext::ucx

#include "p2p/protocol.h"

#include <algorithm>
#include <utility>

namespace myext::p2p {
namespace {

Envelope envelope_for(Envelope::Type type, const Message& message, size_t length) {
  return {.type = type,
          .dtype = message.signature.dtype,
          .on_device = static_cast<uint8_t>(message.device_buffer != nullptr),
          .tag = message.tag,
          .id = message.id,
          .count = message.signature.count,
          .length = length};
}

}  // namespace

Protocol::Protocol(const Topology& topology, const Layout& layout, FirstFailure& failure)
    : topology_(topology),
      layout_(layout),
      failure_(failure),
      host_buffer_(layout.bounce_buffers(), topology.local_size()),
      endpoints_(topology.local_size()) {}

BounceBuffer& Protocol::buffer_of(const Message& message) {
  return message.device_buffer != nullptr ? *message.device_buffer : host_buffer_;
}

void Protocol::post(const MessagePtr& message) {
  const std::scoped_lock lock(mutex_);
  message->peer = message->signature.root;
  message->serial = posts_++;
  open_.emplace(Key{message->peer, message->serial}, message);
  if (message->sending()) {
    message->id = message->serial;
    const size_t limit =
        topology_.is_local(message->peer) ? host_buffer_.cell_bytes() : RemoteChannel::kMaxPayload;
    const bool eager = message->device_buffer == nullptr && message->data.size() <= limit;
    if (!eager) awaiting_cts_.emplace(Key{message->peer, message->id}, message);
    enqueue(eager ? Envelope::kEager : Envelope::kRts, message);
  } else if (const auto arrival = matcher_.take_unexpected(message->tag, message->peer)) {
    match(message, arrival->peer, arrival->envelope, arrival->payload.data());
  } else {
    matcher_.add_posted(message);
  }
}

void Protocol::enqueue(Envelope::Type type, const MessagePtr& message) {
  const int peer = message->peer;
  if (topology_.is_local(peer)) {
    std::deque<Outgoing>& outbox = endpoints_[topology_.local_rank_of(peer)].outbox;
    // A CTS jumps the queue, so that two ranks can stream to each other at once.
    outbox.insert(type == Envelope::kCts ? outbox.begin() : outbox.end(), {type, message});
  } else if (type == Envelope::kEager) {
    message->met.store(true, std::memory_order_relaxed);
    remote_->post(peer, envelope_for(type, *message, message->data.size()), message->data,
                  ending_on_wire(message));
  } else if (type == Envelope::kData) {
    remote_->send_bulk({peer, message->id, message->data, message->moved}, ending_on_wire(message));
  } else {
    remote_->post(peer, envelope_for(type, *message, 0), {}, nullptr);
  }
}

// A message that the network drops stays open: the progress engine ends it when it learns why.
RemoteChannel::Done Protocol::ending_on_wire(const MessagePtr& message) {
  message->on_wire = true;
  return [this, message](bool succeeded) {
    {
      const std::scoped_lock lock(mutex_);
      message->on_wire = false;
      if (succeeded) end(message);
    }
    bell().ring();
  };
}

void Protocol::deliver(int peer, const Envelope& envelope, Bytes payload) {
  {
    const std::scoped_lock lock(mutex_);
    if (failure_.happened()) return;
    if (envelope.length > payload.size() || envelope.type == Envelope::kData) corrupt(peer);
    receive(peer, envelope, payload.data(), 0);
  }
  bell().ring();
}

bool Protocol::advance() {
  const std::scoped_lock lock(mutex_);
  bool moved = false;
  for (int local_rank = 0; local_rank < topology_.local_size() && !failure_.happened(); ++local_rank) {
    const bool drained = drain(local_rank);
    const bool flushed = flush(local_rank);
    if (drained || flushed) moved = true;
  }
  return moved;
}

bool Protocol::flush(int local_rank) {
  Endpoint& endpoint = endpoints_[local_rank];
  Ring& ring = layout_.ring(topology_.local_rank(), local_rank);
  const uint64_t before = endpoint.filled;
  // One lap at most, so that incoming cells get their turn.
  while (!endpoint.outbox.empty() && endpoint.filled - before < kCellsPerRing) {
    if (endpoint.filled - endpoint.freed >= kCellsPerRing) endpoint.freed = ring.taken.load();
    if (endpoint.filled - endpoint.freed >= kCellsPerRing) break;
    const auto [type, message] = endpoint.outbox.front();
    const bool has_payload = type == Envelope::kEager || type == Envelope::kData;
    BounceBuffer& buffer = buffer_of(*message);
    const Bytes payload = has_payload ? window(message->data, message->moved, buffer.cell_bytes()) : Bytes{};
    if (!payload.empty()) {
      buffer.write(buffer.cell(topology_.local_rank(), local_rank, endpoint.filled), payload);
      message->moved += payload.size();
    }
    Cell& cell = ring.cells[endpoint.filled % kCellsPerRing];
    cell.envelope = envelope_for(type, *message, payload.size());
    cell.stamp.store(++endpoint.filled);
    bell_of(local_rank).ring();
    if (has_payload && message->moved < message->data.size()) continue;
    endpoint.outbox.pop_front();
    if (has_payload) end(message);
  }
  return endpoint.filled != before;
}

bool Protocol::drain(int local_rank) {
  uint64_t& taken = endpoints_[local_rank].taken;
  Ring& ring = layout_.ring(local_rank, topology_.local_rank());
  const int peer = topology_.local_members()[local_rank];
  const uint64_t before = taken;
  while (taken - before < kCellsPerRing && ring.cells[taken % kCellsPerRing].stamp.load() == taken + 1) {
    const Envelope envelope = ring.cells[taken % kCellsPerRing].envelope;
    if (envelope.type != Envelope::kData && envelope.length > host_buffer_.cell_bytes()) corrupt(peer);
    receive(peer, envelope, host_buffer_.cell(local_rank, topology_.local_rank(), taken), taken);
    ring.taken.store(++taken);
    bell_of(local_rank).ring();
  }
  return taken != before;
}

void Protocol::receive(int peer, const Envelope& envelope, const std::byte* payload, uint64_t cell) {
  if (envelope.type == Envelope::kCts) {
    if (const MessagePtr message = known(awaiting_cts_, peer, envelope.id)) {
      awaiting_cts_.erase({peer, envelope.id});
      message->met.store(true, std::memory_order_relaxed);
      enqueue(Envelope::kData, message);
    }
  } else if (envelope.type == Envelope::kData) {
    const MessagePtr message = known(awaiting_data_, peer, envelope.id);
    if (!message) return;
    BounceBuffer& buffer = buffer_of(*message);
    const Bytes target = window(message->data, message->moved, buffer.cell_bytes());
    if (envelope.length != target.size()) corrupt(peer);
    buffer.read(buffer.cell(topology_.local_rank_of(peer), topology_.local_rank(), cell), target);
    message->moved += target.size();
    if (message->moved < message->data.size()) return;
    awaiting_data_.erase({peer, envelope.id});
    end(message);
  } else if (const MessagePtr message = matcher_.take_posted(envelope.tag, peer)) {
    match(message, peer, envelope, payload);
  } else {
    matcher_.add_unexpected({peer, envelope, {payload, payload + envelope.length}});
  }
}

void Protocol::match(const MessagePtr& message, int peer, const Envelope& envelope,
                     const std::byte* payload) {
  message->peer = peer;
  message->id = envelope.id;
  message->met.store(true, std::memory_order_relaxed);
  Signature expected = message->signature;
  expected.root = peer;
  const bool on_device = message->device_buffer != nullptr;
  if (envelope.dtype != expected.dtype || envelope.count != expected.count ||
      (envelope.on_device != 0) != on_device) {
    Signature sent{
        .kind = Kind::kSend, .dtype = envelope.dtype, .root = topology_.rank(), .count = envelope.count};
    sent.on_gpu = envelope.on_device != 0 || is_reserved(envelope.tag) ? 1 : 0;
    end(message, std::make_exception_ptr(
                     failure_.record(wrong_receive(topology_, sent, expected, users_tag(envelope.tag)))));
  } else if (envelope.type == Envelope::kEager) {
    if (on_device || envelope.length != message->data.size()) corrupt(peer);
    kernels::copy(message->data.data(), payload, envelope.length, false);
    end(message);
  } else {
    if (topology_.is_local(peer)) {
      awaiting_data_.emplace(Key{peer, envelope.id}, message);
    } else {
      remote_->receive_bulk({peer, envelope.id, message->data, message->moved}, ending_on_wire(message));
    }
    enqueue(Envelope::kCts, message);
  }
}

// Null for a message that has been cancelled.
MessagePtr Protocol::known(std::map<Key, MessagePtr>& messages, int peer, uint64_t id) {
  const auto found = messages.find({peer, id});
  return found == messages.end() ? nullptr : found->second;
}

void Protocol::end(const MessagePtr& message, std::exception_ptr error) {
  if (message->state != Message::State::kOpen) return;
  message->error = std::move(error);
  message->state = Message::State::kEnded;
  ended_.push_back(message);
  has_ended_ = true;
  if (const auto deadline = message->deadline) timers_.erase({*deadline, message->serial});
  if (message->waited_for) waited_for_.erase({message->signature.root, message->serial});
  open_.erase({message->signature.root, message->serial});
}

void Protocol::corrupt(int peer) {
  throw failure_.record(abandonment(topology_, "got a malformed message from " + topology_.spell(peer)));
}

void Protocol::cancel(const std::exception_ptr& error, bool sends_too) {
  {
    const std::scoped_lock lock(mutex_);
    const size_t open_before = open_.size();
    for (const MessagePtr& message : matcher_.take_all_posted()) end(message, error);
    if (sends_too) {
      for (const auto& [key, message] : std::map(open_)) {
        if (!message->on_wire) end(message, error);
      }
      for (Endpoint& endpoint : endpoints_) endpoint.outbox.clear();
      awaiting_cts_.clear();
      awaiting_data_.clear();
    }
    if (open_.size() == open_before) return;
  }
  bell().ring();
}

MessagePtr Protocol::take_ended(bool newest) {
  if (!has_ended_) return nullptr;
  const std::scoped_lock lock(mutex_);
  if (ended_.empty()) return nullptr;
  MessagePtr message = std::move(newest ? ended_.back() : ended_.front());
  newest ? ended_.pop_back() : ended_.pop_front();
  has_ended_ = !ended_.empty();
  return message;
}

void Protocol::discard_reported() {
  const std::scoped_lock lock(mutex_);
  while (!ended_.empty() && ended_.front()->state != Message::State::kEnded) ended_.pop_front();
  has_ended_ = !ended_.empty();
}

void Protocol::start_timer(Message& message, const WaitPolicy& policy) {
  const std::scoped_lock lock(mutex_);
  if (message.state == Message::State::kOpen && !message.deadline) add_timer(message, policy);
}

void Protocol::add_timer(Message& message, const WaitPolicy& policy) {
  const Duration deadline = since({}) + policy.timeout;
  message.deadline = deadline;
  timers_.emplace(std::pair(deadline, message.serial),
                  TimedMessage{{message.signature, Clock::now(), policy}, &message, message.moved});
}

std::optional<Protocol::Timer> Protocol::first_timer() {
  const std::scoped_lock lock(mutex_);
  if (timers_.empty()) return std::nullopt;
  const auto [timer, message, moved] = timers_.begin()->second;
  if (message->moved == moved) return timer;
  timers_.erase(timers_.begin());
  add_timer(*message, timer.policy);
  return std::nullopt;
}

std::vector<int> Protocol::awaited_peers() const {
  const std::scoped_lock lock(mutex_);
  std::vector<int> peers;
  for (auto next = open_.begin(); next != open_.end(); next = open_.lower_bound({peers.back() + 1, 0})) {
    peers.push_back(next->first.first);
  }
  return peers;
}

std::optional<Signature> Protocol::stalled_on(int peer) const {
  const std::scoped_lock lock(mutex_);
  for (auto next = open_.lower_bound({peer, 0}); next != open_.end() && next->first.first == peer; ++next) {
    if (!next->second->on_wire) return next->second->signature;
  }
  return std::nullopt;
}

void Protocol::note_waited_for(Message& message) {
  const std::scoped_lock lock(mutex_);
  if (message.state != Message::State::kOpen) return;
  message.waited_for = true;
  waited_for_.emplace(message.signature.root, message.serial);
}

std::vector<Protocol::OpenMessage> Protocol::sample() const {
  const std::vector<int> peers = awaited_peers();
  const std::scoped_lock lock(mutex_);
  std::set<Key> keys = waited_for_;
  if (const auto timer = timers_.begin(); timer != timers_.end()) {
    keys.emplace(timer->second.timer.signature.root, timer->first.second);
  }
  for (int peer : peers) {
    if (const auto oldest = open_.lower_bound({peer, 0}); oldest != open_.end()) keys.insert(oldest->first);
  }
  std::vector<OpenMessage> sample;
  for (const Key& key : keys) {
    const Message& message = *open_.at(key);
    sample.push_back({message.signature, users_tag(message.tag), message.serial, message.moved,
                      message.on_wire, message.waited_for, message.deadline.has_value(),
                      message.sleepers.foremost()});
  }
  return sample;
}

bool Protocol::idle() const {
  const std::scoped_lock lock(mutex_);
  return open_.empty() && ended_.empty();
}

}  // namespace myext::p2p

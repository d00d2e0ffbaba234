#include "shm/postbox.h"

#include <algorithm>
#include <utility>

namespace myext::shm {
namespace {

bool wants(const Message& receive, int peer, const Envelope& envelope) {
  return receive.tag == envelope.tag && (receive.peer == peer || receive.peer == kNoRank);
}

Envelope envelope_for(Envelope::Type type, const Message& message, size_t length) {
  return {.type = type,
          .dtype = message.signature.dtype,
          .on_device = static_cast<uint8_t>(message.device_courier != nullptr),
          .tag = message.tag,
          .id = message.id,
          .count = message.signature.count,
          .length = length};
}

}  // namespace

Postbox::Postbox(Health& health)
    : health_(health),
      roster_(health.roster()),
      host_courier_(health.layout().mail(), roster_.seats()),
      neighbours_(roster_.seats()) {}

Courier& Postbox::courier_of(const Message& message) {
  return message.device_courier != nullptr ? *message.device_courier : host_courier_;
}

void Postbox::post(const MessagePtr& message) {
  const std::scoped_lock lock(mutex_);
  message->peer = message->signature.root;
  open_.emplace(message.get(), message);
  if (message->sending()) {
    message->id = next_id_++;
    const size_t limit =
        roster_.is_neighbour(message->peer) ? host_courier_.cell_bytes() : FarMail::kMaxPayload;
    const bool whole = message->device_courier == nullptr && message->data.size() <= limit;
    if (!whole) offered_.emplace(Key{message->peer, message->id}, message);
    enqueue(whole ? Envelope::kWhole : Envelope::kOffer, message);
    return;
  }
  const auto early = std::ranges::find_if(
      early_, [&](const Early& mail) { return wants(*message, mail.peer, mail.envelope); });
  if (early == early_.end()) {
    unmatched_.push_back(message);
  } else {
    match(message, early->peer, early->envelope, early->payload.data());
    early_.erase(early);
  }
}

void Postbox::enqueue(Envelope::Type type, const MessagePtr& message) {
  const int peer = message->peer;
  if (roster_.is_neighbour(peer)) {
    std::deque<Outgoing>& outbox = neighbours_[roster_.seat_of(peer)].outbox;
    // An acceptance jumps the queue, so that two ranks can stream to each other at once.
    outbox.insert(type == Envelope::kAccept ? outbox.begin() : outbox.end(), {type, message});
  } else if (type == Envelope::kWhole) {
    far_mail_->post(peer, envelope_for(type, *message, message->data.size()), message->data,
                    ending_on_wire(message));
  } else if (type == Envelope::kData) {
    far_mail_->send_bulk(peer, message->id, message->data, ending_on_wire(message));
  } else {
    far_mail_->post(peer, envelope_for(type, *message, 0), {}, nullptr);
  }
}

// A message that the network drops stays open: the mailbox ends it when it learns why.
FarMail::Done Postbox::ending_on_wire(const MessagePtr& message) {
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

void Postbox::deliver(int peer, const Envelope& envelope, Bytes payload) {
  {
    const std::scoped_lock lock(mutex_);
    if (health_.failed()) return;
    if (envelope.length > payload.size() || envelope.type == Envelope::kData) corrupt(peer);
    receive(peer, envelope, payload.data(), 0);
  }
  bell().ring();
}

bool Postbox::advance(std::vector<Ending>& endings) {
  const std::scoped_lock lock(mutex_);
  bool moved = false;
  for (int seat = 0; seat < roster_.seats() && !health_.failed(); ++seat) {
    const bool drained = drain(seat);
    const bool flushed = flush(seat);
    if (drained || flushed) moved = true;
  }
  std::swap(endings, endings_);
  return moved || !endings.empty();
}

bool Postbox::flush(int seat) {
  Neighbour& neighbour = neighbours_[seat];
  Ring& ring = health_.layout().ring(roster_.seat(), seat);
  const uint64_t before = neighbour.filled;
  // One lap at most, so that incoming cells get their turn.
  while (!neighbour.outbox.empty() && neighbour.filled - before < kCellsPerRing) {
    if (neighbour.filled - neighbour.freed >= kCellsPerRing) neighbour.freed = ring.taken.load();
    if (neighbour.filled - neighbour.freed >= kCellsPerRing) break;
    const auto [type, message] = neighbour.outbox.front();
    const bool has_payload = type == Envelope::kWhole || type == Envelope::kData;
    Courier& courier = courier_of(*message);
    const Bytes payload = has_payload ? window(message->data, message->moved, courier.cell_bytes()) : Bytes{};
    if (!payload.empty()) {
      courier.fill(courier.cell(roster_.seat(), seat, neighbour.filled), payload);
      message->moved += payload.size();
    }
    Cell& cell = ring.cells[neighbour.filled % kCellsPerRing];
    cell.envelope = envelope_for(type, *message, payload.size());
    cell.stamp.store(++neighbour.filled);
    bell_of(seat).ring();
    if (has_payload && message->moved < message->data.size()) continue;
    neighbour.outbox.pop_front();
    if (has_payload) end(message);
  }
  return neighbour.filled != before;
}

bool Postbox::drain(int seat) {
  uint64_t& taken = neighbours_[seat].taken;
  Ring& ring = health_.layout().ring(seat, roster_.seat());
  const int peer = roster_.neighbours()[seat];
  const uint64_t before = taken;
  while (taken - before < kCellsPerRing && ring.cells[taken % kCellsPerRing].stamp.load() == taken + 1) {
    const Envelope envelope = ring.cells[taken % kCellsPerRing].envelope;
    if (envelope.type != Envelope::kData && envelope.length > host_courier_.cell_bytes()) corrupt(peer);
    receive(peer, envelope, host_courier_.cell(seat, roster_.seat(), taken), taken);
    ring.taken.store(++taken);
    bell_of(seat).ring();
  }
  return taken != before;
}

void Postbox::receive(int peer, const Envelope& envelope, const std::byte* payload, uint64_t cell) {
  if (envelope.type == Envelope::kAccept) {
    if (const MessagePtr message = known(offered_, peer, envelope.id)) {
      offered_.erase({peer, envelope.id});
      enqueue(Envelope::kData, message);
    }
  } else if (envelope.type == Envelope::kData) {
    const MessagePtr message = known(accepted_, peer, envelope.id);
    if (!message) return;
    Courier& courier = courier_of(*message);
    const Bytes target = window(message->data, message->moved, courier.cell_bytes());
    if (envelope.length != target.size()) corrupt(peer);
    courier.empty(courier.cell(roster_.seat_of(peer), roster_.seat(), cell), target);
    message->moved += target.size();
    if (message->moved < message->data.size()) return;
    accepted_.erase({peer, envelope.id});
    end(message);
  } else if (const auto waiting = std::ranges::find_if(
                 unmatched_, [&](const MessagePtr& message) { return wants(*message, peer, envelope); });
             waiting != unmatched_.end()) {
    const MessagePtr message = std::move(*waiting);
    unmatched_.erase(waiting);
    match(message, peer, envelope, payload);
  } else {
    early_.push_back({peer, envelope, {payload, payload + envelope.length}});
  }
}

void Postbox::match(const MessagePtr& message, int peer, const Envelope& envelope, const std::byte* payload) {
  message->peer = peer;
  message->id = envelope.id;
  Signature expected = message->signature;
  expected.root = peer;
  const bool on_device = message->device_courier != nullptr;
  if (envelope.dtype != expected.dtype || envelope.count != expected.count ||
      (envelope.on_device != 0) != on_device) {
    Signature sent{
        .kind = Kind::kSend, .dtype = envelope.dtype, .root = roster_.rank(), .count = envelope.count};
    sent.on_gpu = envelope.on_device != 0 ? 1 : 0;
    end(message, std::make_exception_ptr(health_.fail(wrong_receive(roster_, sent, expected, envelope.tag))));
  } else if (envelope.type == Envelope::kWhole) {
    if (on_device || envelope.length != message->data.size()) corrupt(peer);
    copy(message->data.data(), payload, envelope.length, false);
    end(message);
  } else {
    if (roster_.is_neighbour(peer)) {
      accepted_.emplace(Key{peer, envelope.id}, message);
    } else {
      far_mail_->receive_bulk(peer, envelope.id, message->data, ending_on_wire(message));
    }
    enqueue(Envelope::kAccept, message);
  }
}

// Null for a message that has been cancelled.
MessagePtr Postbox::known(std::map<Key, MessagePtr>& messages, int peer, uint64_t id) {
  const auto found = messages.find({peer, id});
  return found == messages.end() ? nullptr : found->second;
}

void Postbox::end(const MessagePtr& message, std::exception_ptr error) {
  if (open_.erase(message.get()) != 0) endings_.push_back({message, std::move(error)});
}

void Postbox::corrupt(int peer) {
  throw health_.fail(abandonment(roster_, "got a malformed message from " + roster_.spell(peer)));
}

void Postbox::cancel(const std::exception_ptr& error, bool sends_too) {
  {
    const std::scoped_lock lock(mutex_);
    for (const MessagePtr& message : std::exchange(unmatched_, {})) end(message, error);
    if (sends_too) {
      for (const auto& [address, message] : std::map(open_)) {
        if (!message->on_wire) end(message, error);
      }
      for (Neighbour& neighbour : neighbours_) neighbour.outbox.clear();
      offered_.clear();
      accepted_.clear();
    }
    if (endings_.empty()) return;
  }
  bell().ring();
}

std::vector<MessagePtr> Postbox::open_messages() const {
  const std::scoped_lock lock(mutex_);
  std::vector<MessagePtr> messages;
  messages.reserve(open_.size());
  for (const auto& [address, message] : open_) messages.push_back(message);
  return messages;
}

bool Postbox::is_stalled(const Message& message) const {
  const std::scoped_lock lock(mutex_);
  return open_.contains(&message) && !message.on_wire;
}

bool Postbox::idle() const {
  const std::scoped_lock lock(mutex_);
  return open_.empty() && endings_.empty();
}

}  // namespace myext::shm

#include "transport/nccl/link.h"

#include "transport/nccl/nccl_calls.h"

namespace myext {
namespace {

// Of a fixed size, and all zeros from a rank that has no NCCL or declines.
struct Hello {
  std::array<char, 128> gpu{};
  std::array<char, 128> card{};
};

p2p::MessagePtr hello_message(Kind kind, int peer, bool from_sender, Hello& hello) {
  auto message = std::make_shared<p2p::Message>();
  message->signature = {.kind = kind, .root = peer, .count = sizeof(Hello)};
  message->tag = from_sender ? p2p::kSenderHelloTag : p2p::kReceiverHelloTag;
  message->data = std::as_writable_bytes(std::span(&hello, 1));
  return message;
}

DeviceLocation location_in(const Hello& hello) {
  const auto text = [](const auto& letters) {
    return std::string(letters.data(), strnlen(letters.data(), letters.size()));
  };
  return {text(hello.gpu), text(hello.card), hello.gpu.front() != 0};
}

}  // namespace

void Link::say_hello(const DeviceLocation& own) {
  const auto hello = std::make_shared<Hello>();
  if (own.has_nccl) {
    own.gpu.copy(hello->gpu.data(), hello->gpu.size());
    own.card.copy(hello->card.data(), hello->card.size());
  }
  const p2p::MessagePtr message = hello_message(Kind::kSend, peer(), sends(), *hello);
  message->on_end = [hello](const p2p::Message&, const std::exception_ptr&) {};
  context_.host.messages().post(message);
}

std::shared_future<DeviceLocation> Link::await_hello() {
  const auto hello = std::make_shared<Hello>();
  const auto arrival = std::make_shared<std::promise<DeviceLocation>>();
  const p2p::MessagePtr message = hello_message(Kind::kRecv, peer(), !sends(), *hello);
  message->on_end = [hello, arrival](const p2p::Message&, const std::exception_ptr& error) {
    error ? arrival->set_exception(error) : arrival->set_value(location_in(*hello));
  };
  std::shared_future<DeviceLocation> theirs = arrival->get_future();
  context_.host.messages().post(message);
  return theirs;
}

void Link::open(Rule rule) {
  const DeviceLocation own = context_.api.locate(device_);
  say_hello(own);
  thread_.start("myext-link", weak_from_this(),
                [this, own, theirs = await_hello(), rule] { serve(own, theirs, rule); });
}

void Link::decline() {
  say_hello({});
  const std::scoped_lock lock(mutex_);
  opened_ = true;
  state_ = State::kOnHost;
}

void Link::check() const {
  context_.control.failure.check();
  if (stopping_) throw abandonment(context_.topology, "ended with a message pending");
}

void Link::serve(const DeviceLocation& own, const std::shared_future<DeviceLocation>& theirs, Rule rule) {
  try {
    while (theirs.wait_for(kTick) != std::future_status::ready) check();
    answered_ = true;
    const DeviceLocation& other = theirs.get();
    if (own.has_nccl && other.has_nccl && rule(own, other)) connect();
  } catch (const Failure&) {  // It has failed the group already, or concerns these messages alone.
    error_ = std::current_exception();
  } catch (const std::exception& error) {
    error_ = std::make_exception_ptr(
        context_.control.failure.record(failure_from(error, context_.topology, first_call_.kind)));
  }
  std::unique_lock lock(mutex_);
  opened_ = true;
  start_parked(lock);
}

// The sender is rank 0 of the two.
void Link::connect() {
  const int own = context_.topology.rank();
  const std::vector<int> ranks{sends() ? own : peer(), sends() ? peer() : own};
  auto comm = context_.create_comm(device_, ranks, c10::str(ranks[0], "-to-", ranks[1]));
  const Duration limit = context_.timeout;
  comm->connect(
      lane_.stream(device_),
      [sending = sends()](c10d::Backend& nccl, std::vector<at::Tensor>& token) {
        nccl.eagerConnectSingleDevice(token.front().device());  // Or the message would make a second one.
        join(sending ? nccl.send(token, 1, 0) : nccl.recv(token, 0, 0));
      },
      [&](Clock::time_point start) {
        check();
        if (since(start) < limit) return;
        throw context_.control.failure.record(context_.control.detector.time_out(limit, first_call_));
      });
  const std::scoped_lock lock(mutex_);
  comm_ = std::move(comm);
}

void Link::start_parked(std::unique_lock<std::mutex>& lock) {
  const std::thread::id outer = std::exchange(starter_, std::this_thread::get_id());
  while (!parked_.empty()) {
    std::shared_ptr<Parked> next = std::move(parked_.front());
    parked_.pop_front();
    lock.unlock();
    start(std::exchange(next, nullptr));  // Dropping a tensor may take the GIL.
    lock.lock();
  }
  if (!error_) state_ = comm_ ? State::kOnNccl : State::kOnHost;
  starter_ = outer;
}

void Link::start(const std::shared_ptr<Parked>& parked) {
  if (error_ || stopping_) return parked->launch->end(error_ ? error_ : std::make_exception_ptr(destroyed()));
  try {
    if (comm_) {
      parked->hold.release();
      return enqueue(parked->op, *parked->launch);
    }
    parked->launch->start_on_host(lane_, [&] {
      context_.post_on_host(parked->op, [parked](const p2p::Message&, const std::exception_ptr& error) {
        parked->hold.release();
        parked->launch->end(error);
      });
    });
  } catch (const std::exception& error) {
    parked->launch->end(std::make_exception_ptr(
        context_.control.failure.record(failure_from(error, context_.topology, first_call_.kind))));
  }
}

void Link::enqueue(Op& op, StreamLaunch& launch) {
  if (!group_is_on_nccl_) context_.announce(op, true, launch);
  launch.enqueue(lane_, [&] { context_.enqueue(*comm_->backend(), device_, {&op, 1}, sends() ? 1 : 0); });
}

LaunchPtr Link::launch(Op& op, bool capturing) {
  auto launch = std::make_shared<StreamLaunch>(std::span(&op, 1), device_, capturing);
  // At once, since the link never opens if the peer has its end in a batch.
  if (group_is_on_nccl_) context_.announce(op, true, *launch);
  std::unique_lock lock(mutex_);
  last_call_ = op.signature;
  if (state_ == State::kOnNccl) {
    lock.unlock();
    enqueue(op, *launch);
    return launch;
  }
  parked_.push_back(std::make_shared<Parked>(Op(op), launch));
  // The thread is done, or this is a callback that it runs and that may wait for the message.
  if (opened_ && (starter_ == std::thread::id() || starter_ == std::this_thread::get_id()))
    start_parked(lock);
  return launch;
}

bool Link::finishes_opening() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (starter_ == std::thread::id() || starter_ == std::this_thread::get_id())
      return state_ != State::kOpening;
    lock.unlock();
    std::this_thread::sleep_for(1ms);
  }
}

std::optional<Signature> Link::pending() {
  const std::scoped_lock lock(mutex_);
  return !parked_.empty() || starter_ != std::thread::id() || !lane_.idle() ? std::optional(last_call_)
                                                                            : std::nullopt;
}

std::shared_ptr<NcclComm> Link::comm() {
  const std::scoped_lock lock(mutex_);
  return comm_;
}

void Link::stop() {
  stopping_ = true;
  thread_.join();
}

}  // namespace myext

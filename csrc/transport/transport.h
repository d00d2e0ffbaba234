#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <stdexcept>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "control/wait.h"
#include "op/op.h"
#include "p2p/message.h"

namespace myext {

// Where a group's ranks have the tensors of a call.
struct Placement {
  int ranks = 0;
  int hosts = 0;
  bool on_gpu = false;
  int gpus = 0;
  int cards = 0;  // MIG slices are GPUs of their own, on one card.
  bool has_nccl = false;
};

// What a transport has enqueued on streams, and has yet to finish.
struct Backlog {
  bool collectives = false;
  bool sends = false;
  bool receives = false;
  bool unanswered_sends = false;  // They cannot be enqueued before their peer has come.
};

// A call that ends on a stream.
class Launch {
 public:
  virtual ~Launch() = default;
  // False while a message waits for its two ranks to connect.
  virtual bool enqueued() = 0;
  virtual bool done() = 0;
  // Once it is enqueued: puts the current stream after it. The host does not wait.
  virtual void order_current_stream() = 0;
  virtual c10::intrusive_ptr<c10::ivalue::Future> future() = 0;
};
using LaunchPtr = std::shared_ptr<Launch>;

// The side of a transport that enqueues calls on the caller's thread, apart from the group's queue. The host
// never waits for a peer there, so CUDA graphs can capture them.
class Launcher {
 public:
  virtual ~Launcher() = default;
  // Otherwise the message is posted.
  virtual bool accepts_message(const Op& op, bool batched) = 0;
  // Whether the user wants every wait to hold the host.
  virtual bool waits_block() const = 0;
  // A blocking call goes on the current stream, and then needs no handle unless waits block.
  virtual LaunchPtr launch_collective(Op& op, bool capturing) = 0;
  // One send or recv, or a batch of them.
  virtual LaunchPtr launch_messages(std::span<Op> ops, bool batched, bool capturing) = 0;
};

// One way of moving a group's data. The runtime picks one for a call and knows no more about it.
//
// For the table in runtime/routes.cpp, a transport also has
//   static bool suits(const Placement&);       whether to take it unasked,
//   static void require(const Placement&);     which throws if it cannot serve although it is asked for, and
//   a constructor from a TransportContext, which all ranks call together.
class Transport {
 public:
  using OnEnd = decltype(p2p::Message::on_end);

  virtual ~Transport() = default;
  static void require(const Placement& /*placement*/) {}

  // Runs a collective, with the queue's turn. On a GPU its end may only be enqueued on the current stream. A
  // transport that launches its collectives only compares the ranks' calls here.
  virtual void run(Op& op, const WaitPolicy& policy) = 0;
  // Starts a send or a recv. When `on_end` runs, any stream may use the data.
  virtual p2p::MessagePtr post(Op& op, OnEnd on_end) = 0;
  virtual Launcher* launcher() { return nullptr; }
  virtual Backlog backlog() { return {}; }
  // Whether an error has cut work short, which the group's failure will soon say.
  virtual bool troubled() { return false; }
  // torch's backend that it hands its collectives to, if any.
  virtual c10::intrusive_ptr<c10d::Backend> nccl() const { return nullptr; }
  // The device memory that it keeps.
  virtual size_t device_bytes() const { return 0; }

  virtual void set_timeout(Duration /*timeout*/) {}
  virtual void prepare_for_exit() {}
  virtual void close() {}
};

// An exception's message, without the C++ backtrace that torch adds to its own.
inline std::string words_of(const std::exception& error) {
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  return of_torch != nullptr ? of_torch->what_without_backtrace() : error.what();
}

// From a transport's constructor, on every rank: the next transport has to serve.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What an error in a call of that kind means for the group.
inline Failure failure_from(const std::exception& error, const Topology& topology, Kind kind) {
  if (const auto* const failure = dynamic_cast<const Failure*>(&error)) return *failure;
  if (dynamic_cast<const Interrupted*>(&error) != nullptr) return interruption(topology, kind);
  return abandonment(topology, std::string("failed during ") + name_of(kind), words_of(error));
}

}  // namespace myext

#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "transport/network/ucx/api.h"
#include "transport/network_engine.h"

namespace myext::ucx {

using Settings = std::map<std::string, std::string>;

// A send, a receive or a flush that UCX has been given.
struct Operation {
  int peer = 0;
  NetworkEngine::Done done;
  std::vector<std::byte> notice;
  void* request = nullptr;
  std::atomic<Status> status{Status::kInProgress};

  bool ended() const { return status != Status::kInProgress; }
};
using OperationPtr = std::shared_ptr<Operation>;

// What is to be told to the layer above, once no lock is held.
using Report = std::function<void(NetworkEngine::Listener&)>;

// A UCX worker, its connections and its operations. One thread at a time uses it, under a `LogCapture`.
class Worker {
 public:
  Worker(const Api& api, const Settings& settings, std::deque<Report>& reports);
  // Ends what is open.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  std::string address() const;
  // Such as "tcp/eth0".
  std::vector<std::string> devices() const;
  void introduce(int rank, std::vector<std::string> addresses);

  // Each connects to the operation's peer if there is no connection yet.
  void transfer(const OperationPtr& operation, const NetworkEngine::Request& request);
  void notify(const OperationPtr& operation);
  void flush(const OperationPtr& operation);
  void probe(int peer);

  // Those that this rank has connected to, unless they are lost.
  std::vector<int> connected_peers() const;
  bool is_connected(int peer) const { return peers_.contains(peer); }
  bool has_answered(int peer) const { return is_connected(peer) && peers_.at(peer).answered; }
  const std::string& why_lost(int peer) const { return peers_.at(peer).why_lost; }

  bool progress();
  // Returns a descriptor that becomes readable when there is progress to make, or -1 if there is some now.
  int arm();
  // Returns false if no peer is lost.
  bool end_operations_of_lost_peers();

 private:
  struct Peer {
    Endpoint* endpoint = nullptr;
    bool answered = false;
    std::optional<Clock::time_point> lost_at;
    std::string why_lost;
    size_t unconfirmed_bytes = 0;  // Sent one way since the last send that awaited its receive.
    OperationPtr probe;
  };
  // What UCX's callbacks are given.
  struct Ticket {
    Worker* worker;
    OperationPtr operation;
    Status status = Status::kInProgress;
  };

  static void on_complete(void* request, Status status, void* ticket);
  static void on_endpoint_error(void* worker, Endpoint* endpoint, Status status);
  static Status on_notice(void* worker, const void* header, size_t header_length, void* data, size_t length,
                          const void* params);

  // Null if the peer is lost, or no connection can be made. That is an error if it is `needed`.
  Endpoint* endpoint_of(int peer, bool needed = true);
  void lose(int peer, Status status);
  void close(Peer& peer);
  template <class Start>
  void start(const OperationPtr& operation, const Start& start);
  void progress_while_busy();
  void retire_completed();
  void end(Operation& operation, Status status);

  const Api& api_;
  std::deque<Report>& reports_;
  std::unique_ptr<Context, void (*)(Context*)> context_;
  std::unique_ptr<WorkerHandle, void (*)(WorkerHandle*)> handle_;
  int event_descriptor_ = -1;

  int rank_ = 0;
  std::vector<std::string> addresses_;
  std::unordered_map<int, Peer> peers_;
  std::unordered_map<const Operation*, Ticket> open_;
  std::vector<const Operation*> completed_;
};

}  // namespace myext::ucx

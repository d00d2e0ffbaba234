#pragma once

#include <list>

#include "transport/network/gloo/completions.h"
#include "transport/network/gloo/wire.h"
#include "transport/network_engine.h"

namespace myext {

// The engine that every torch has. All pairs of ranks are connected beforehand, and Gloo's thread moves the
// data.
class GlooEngine final : public NetworkEngine {
 public:
  GlooEngine(c10::intrusive_ptr<c10d::Backend> gloo, std::vector<std::string> devices);
  ~GlooEngine() override { stop(); }
  GlooEngine(const GlooEngine&) = delete;
  GlooEngine& operator=(const GlooEngine&) = delete;

  std::string name() const override { return "gloo"; }
  bool polls() const override { return false; }
  void start(const Topology& topology, Listener& listener) override;

  std::shared_ptr<Transfer> begin(const Request& request) override;
  void begin(const Request& request, Done done) override { track(post(request), std::move(done)); }
  void notify(int peer, std::vector<std::byte> notice, Done done) override;

  bool is_connected(int /*peer*/) const override { return true; }
  bool has_answered(int /*peer*/) const override { return true; }
  void probe(int peer) override;
  void patrol() override { wire_.end_waits_for_lost_peers(); }

  // A send ends only after its receiver has answered, which it does after reading all that came before.
  void flush(Duration limit) override { completions_.flush(limit); }
  void cut() override { wire_.cut(); }
  void stop() override;

 private:
  class Awaited;

  Wire::Transfer post(const Request& request);
  void track(Wire::Transfer transfer, Done done);
  bool report_unless(bool succeeded, int peer);
  void listen(const Topology& topology);
  void take_notices(int peer);

  Wire wire_;
  Completions completions_{wire_};
  Listener* listener_ = nullptr;
  os::Service listening_;
  std::list<os::Service> listening_by_peer_;
};

}  // namespace myext

#include "transport/network/gloo/gloo_engine.h"

#include "common/signature.h"

namespace myext {
namespace {

constexpr int kNoticeTag = Wire::kFirstTag;
constexpr int kFirstDataTag = kNoticeTag + 1;

}  // namespace

class GlooEngine::Awaited final : public Transfer {
 public:
  Awaited(GlooEngine& engine, Wire::Transfer transfer) : engine_(engine), transfer_(std::move(transfer)) {}

  bool wait(Spin /*spin*/, const std::function<void()>& /*on_tick*/) override {
    return engine_.report_unless(engine_.wire_.wait(transfer_), transfer_.peer);
  }

 private:
  GlooEngine& engine_;
  const Wire::Transfer transfer_;
};

GlooEngine::GlooEngine(c10::intrusive_ptr<c10d::Backend> gloo, std::vector<std::string> devices)
    : wire_(std::move(gloo)) {
  devices_ = std::move(devices);
}

void GlooEngine::start(const Topology& topology, Listener& listener) {
  listener_ = &listener;
  listening_.start("myext-listen", {}, [this, &topology] { listen(topology); });
}

Wire::Transfer GlooEngine::post(const Request& request) {
  const int tag = kFirstDataTag + request.tag;
  return request.way == Way::kSend ? wire_.send(request.peer, tag, request.data)
                                   : wire_.receive(request.peer, tag, request.data);
}

std::shared_ptr<NetworkEngine::Transfer> GlooEngine::begin(const Request& request) {
  return std::make_shared<Awaited>(*this, post(request));
}

void GlooEngine::track(Wire::Transfer transfer, Done done) {
  const int peer = transfer.peer;
  completions_.add(std::move(transfer), [this, peer, done = std::move(done)](bool succeeded) {
    report_unless(succeeded, peer);
    if (done) done(succeeded);
  });
}

void GlooEngine::notify(int peer, std::vector<std::byte> notice, Done done) {
  const auto kept = std::make_shared<std::vector<std::byte>>(std::move(notice));
  track(wire_.send(peer, kNoticeTag, *kept), [kept, done = std::move(done)](bool succeeded) {
    if (done) done(succeeded);
  });
}

bool GlooEngine::report_unless(bool succeeded, int peer) {
  if (!succeeded && !wire_.is_cut()) listener_->on_connection_lost(peer);
  return succeeded;
}

void GlooEngine::probe(int peer) { report_unless(wire_.reaches(peer), peer); }

void GlooEngine::listen(const Topology& topology) {
  take_notices(kNoRank);
  // A peer has gone in the middle of a notice, and from now on Gloo would pick it for every any-source
  // receive.
  for (int rank = 0; rank < topology.size() && !wire_.is_cut(); ++rank) {
    if (topology.is_local(rank)) continue;
    try {
      listening_by_peer_.emplace_back().start("myext-listen", {}, [this, rank] {
        take_notices(rank);
        report_unless(false, rank);
      });
    } catch (const std::system_error& error) {
      return listener_->on_error("could not go on listening to", rank, error.what());
    }
  }
}

// Returns when a connection breaks.
void GlooEngine::take_notices(int peer) {
  std::vector<std::byte> notice(kMaxNoticeBytes);
  while (true) {
    const Wire::Transfer transfer = wire_.receive(peer, kNoticeTag, notice);
    if (!wire_.wait(transfer)) return;
    listener_->on_notice(transfer.work->sourceRank(), notice);
  }
}

void GlooEngine::stop() {
  wire_.cut();
  listening_.join();
  listening_by_peer_.clear();
  completions_.stop();
}

}  // namespace myext

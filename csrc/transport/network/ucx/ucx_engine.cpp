#include "transport/network/ucx/ucx_engine.h"

#include <stdexcept>
#include <thread>
#include <utility>

#include "os/process.h"

namespace myext {
namespace {

constexpr Duration kDoze = 1ms;

// UCX runs one thread for all of a process's workers. A forked child believes that it has that thread too.
std::shared_ptr<void> claim_process() {
  static std::mutex mutex;
  static std::weak_ptr<os::ForkDetector> latest;
  const std::scoped_lock lock(mutex);
  auto claim = latest.lock();
  if (!claim) latest = claim = std::make_shared<os::ForkDetector>();
  if (claim->forked()) throw std::runtime_error("this process was forked from one that was using UCX");
  return claim;
}

}  // namespace

class UcxEngine::Awaited final : public Transfer, public ucx::Operation {
 public:
  Awaited(UcxEngine& engine, int peer) : Operation{peer}, engine_(engine) {}

  bool wait(Spin spin, const std::function<void()>& on_tick) override {
    if (!ended()) poll_until_ended(spin, on_tick);
    if (status == ucx::Status::kMessageTruncated) {
      throw std::runtime_error("another host sent more than this one expected, so their calls differ");
    }
    return status == ucx::Status::kOk;
  }

  // What `await` needs of a bell.
  static uint32_t arm() { return 0; }
  void sleep(uint32_t /*ticket*/, Duration limit) {
    engine_.sleep(engine_.waiter_, limit, [this] { return ended(); });
  }

 private:
  // The spinning starts anew whenever data has moved.
  void poll_until_ended(Spin spin, const std::function<void()>& on_tick) {
    Clock::time_point last_tick = Clock::now();
    const auto check = [&](Clock::time_point /*start*/) {
      if (ended() || since(last_tick) < kTick) return;
      last_tick = Clock::now();
      engine_.probe(peer);
      on_tick();
    };
    while (!ended()) {
      await(*this, spin, [this] { return engine_.poll() || ended(); }, check);
      check({});
    }
  }

  UcxEngine& engine_;
};

UcxEngine::UcxEngine(const std::string& library, const ucx::Settings& settings)
    : process_claim_(claim_process()) {
  worker_.emplace(ucx::Api::load(library), settings, reports_);
  address_ = worker_->address();
  devices_ = worker_->devices();
}

template <class Use>
bool UcxEngine::with_worker(const Use& use) {
  const std::scoped_lock lock(mutex_);
  if (!worker_) return false;
  const ucx::LogCapture log;
  if (!use(*worker_)) return false;
  has_reports_ = !reports_.empty();
  // This may have taken the event that a sleeper waits for, or have left work that raises none.
  for (Sleeper* sleeper : {&waiter_, &background_}) {
    if (std::exchange(sleeper->asleep, false)) sleeper->event.signal();
  }
  return true;
}

template <class Start>
void UcxEngine::launch(const ucx::OperationPtr& operation, const Start& start) {
  const bool launched = with_worker([&](ucx::Worker& worker) {
    start(worker);
    return true;
  });
  if (launched) return;
  operation->status = ucx::Status::kCanceled;
  if (!operation->done) return;
  const std::scoped_lock lock(mutex_);
  reports_.emplace_back([operation](Listener& /*listener*/) { operation->done(false); });
  has_reports_ = true;
  background_.event.signal();
}

void UcxEngine::introduce(int rank, std::vector<std::string> addresses) {
  with_worker([&](ucx::Worker& worker) {
    worker.introduce(rank, std::move(addresses));
    return false;
  });
  thread_.start("myext-ucx", {}, [this] { serve(); });
}

bool UcxEngine::greet(int peer, Duration limit) {
  if (!greeting_) {
    greeting_ = std::make_shared<ucx::Operation>(peer);
    launch(greeting_, [&](ucx::Worker& worker) {
      worker.probe(peer);
      worker.flush(greeting_);
    });
  }
  if (!poll_until([this] { return greeting_->ended(); }, limit)) return false;
  if (greeting_->status == ucx::Status::kOk) return true;
  const std::scoped_lock lock(mutex_);
  throw std::runtime_error(worker_ ? worker_->why_lost(peer) : "");
}

void UcxEngine::start(const Topology& /*topology*/, Listener& listener) {
  const std::scoped_lock lock(mutex_);
  listener_ = &listener;
  background_.event.signal();
}

std::shared_ptr<NetworkEngine::Transfer> UcxEngine::begin(const Request& request) {
  const auto operation = std::make_shared<Awaited>(*this, request.peer);
  polled_.store(true, std::memory_order_relaxed);
  launch(operation, [&](ucx::Worker& worker) { worker.transfer(operation, request); });
  return operation;
}

void UcxEngine::begin(const Request& request, Done done) {
  const auto operation = std::make_shared<ucx::Operation>(request.peer, std::move(done));
  launch(operation, [&](ucx::Worker& worker) { worker.transfer(operation, request); });
}

void UcxEngine::notify(int peer, std::vector<std::byte> notice, Done done) {
  const auto operation = std::make_shared<ucx::Operation>(peer, std::move(done), std::move(notice));
  launch(operation, [&](ucx::Worker& worker) { worker.notify(operation); });
}

bool UcxEngine::is_connected(int peer) const {
  const std::scoped_lock lock(mutex_);
  return worker_ && worker_->is_connected(peer);
}

bool UcxEngine::has_answered(int peer) const {
  const std::scoped_lock lock(mutex_);
  return worker_ && worker_->has_answered(peer);
}

void UcxEngine::probe(int peer) {
  with_worker([&](ucx::Worker& worker) {
    worker.probe(peer);
    return true;
  });
}

void UcxEngine::patrol() {
  with_worker([](ucx::Worker& worker) { return worker.end_operations_of_lost_peers(); });
}

bool UcxEngine::progress() {
  const bool moved = with_worker([](ucx::Worker& worker) { return worker.progress(); });
  return deliver_reports() || moved;
}

// One thread at a time, which keeps the notices in order.
bool UcxEngine::deliver_reports() {
  if (!has_reports_) return false;
  std::unique_lock lock(mutex_);
  Listener* const listener = listener_;
  if (listener == nullptr || std::exchange(delivering_, true)) return false;
  while (!reports_.empty()) {
    ucx::Report report = std::move(reports_.front());
    reports_.pop_front();
    lock.unlock();
    std::exchange(report, nullptr)(*listener);
    lock.lock();
  }
  has_reports_ = delivering_ = false;
  return true;
}

bool UcxEngine::poll() {
  polled_.store(true, std::memory_order_relaxed);
  return progress();
}

void UcxEngine::stand_by() {
  polled_ = false;
  if (dozing_) background_.event.signal();
}

void UcxEngine::sleep(Sleeper& sleeper, Duration limit, const std::function<bool()>& ready) {
  std::unique_lock lock(mutex_);
  if (ready() || (listener_ != nullptr && !delivering_ && !reports_.empty())) return;
  int descriptor = -1;
  if (worker_) {
    const ucx::LogCapture log;
    descriptor = worker_->arm();
    if (descriptor < 0) return;
  }
  sleeper.asleep = true;
  lock.unlock();
  sleeper.event.wait(descriptor, limit);
  lock.lock();
  sleeper.asleep = false;
}

void UcxEngine::serve() {
  while (!stopping_) {
    dozing_ = true;
    if (polled_.exchange(false)) {
      background_.event.wait(-1, kDoze);
      continue;
    }
    dozing_ = false;
    if (!progress()) sleep(background_, 2 * kTick, [this] { return stopping_.load(); });
  }
}

bool UcxEngine::poll_until(const std::function<bool()>& done, Duration limit) {
  for (const Clock::time_point start = Clock::now(); !done();) {
    if (since(start) > limit) return false;
    if (!progress()) std::this_thread::sleep_for(50us);
  }
  return true;
}

void UcxEngine::flush(Duration limit) {
  std::vector<ucx::OperationPtr> flushes;
  with_worker([&](ucx::Worker& worker) {
    for (int peer : worker.connected_peers()) {
      worker.flush(flushes.emplace_back(std::make_shared<ucx::Operation>(peer)));
    }
    return true;
  });
  poll_until([&] { return std::ranges::all_of(flushes, &ucx::Operation::ended); }, limit);
}

void UcxEngine::cut() {
  with_worker([this](ucx::Worker& /*worker*/) {
    worker_.reset();
    process_claim_.reset();
    return true;
  });
  deliver_reports();
}

void UcxEngine::stop() {
  cut();
  stopping_ = true;
  background_.event.signal();
  thread_.join();
  deliver_reports();
  const std::scoped_lock lock(mutex_);
  listener_ = nullptr;
}

}  // namespace myext

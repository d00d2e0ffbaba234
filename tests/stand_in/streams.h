#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>

namespace stand_in {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
constexpr int kPoolStreams = 32;  // For each of two priorities, as in CUDA's pools.

inline std::atomic<unsigned> seed{0};
inline std::atomic<Clock::duration> stall{};  // On top of each task's random delay.
inline std::atomic<bool> capturing{false};

// A stream's work. A task runs when somebody waits for it, or else after a random delay. So a wait is quick,
// and whatever it does not cover is still undone when it returns.
class Queue {
 public:
  // A task that throws ends the process.
  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    if (pushed_++ == 0) std::thread([this] { drain(); }).detach();
    const std::chrono::microseconds delay(std::uniform_int_distribution(500, 3000)(random_));
    tasks_.push_back({std::move(task), Clock::now() + delay + stall.load()});
    if (tasks_.size() == 1) wake_.notify_one();
  }

  uint64_t pushed() const { return pushed_; }
  uint64_t done() const { return done_; }

  void await(uint64_t count) {
    std::unique_lock lock(mutex_);
    if (done_ >= count) return;
    wanted_ = std::max(wanted_, count);
    wake_.notify_one();
    progress_.wait(lock, [&] { return done_ >= count; });
  }

 private:
  struct Task {
    std::function<void()> run;
    Clock::time_point due;
  };

  [[noreturn]] void drain() {
    const c10::InferenceMode may_write_any_tensor;
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [this] { return !tasks_.empty(); });
      wake_.wait_until(lock, tasks_.front().due, [this] { return wanted_ > done_; });
      std::function<void()> task = std::move(tasks_.front().run);
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      ++done_;
      progress_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, progress_;
  std::deque<Task> tasks_;
  std::atomic<uint64_t> pushed_{0}, done_{0};
  uint64_t wanted_ = 0;
  std::minstd_rand random_{++seed};
};

// Stream 0 is the default one, and the two pools follow.
using DeviceQueues = std::array<Queue, 1 + 2 * kPoolStreams>;

inline DeviceQueues& queues_of(c10::DeviceIndex device) {
  static auto* const queues = new std::array<DeviceQueues, kDevices>;  // Their threads outlive statics.
  return queues->at(device);
}

inline Queue& queue_of(c10::Stream stream) { return queues_of(stream.device_index()).at(stream.id()); }

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDevices> current_streams{};

inline c10::Stream stream_of(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, device.has_index() ? device.index() : current_device}, id);
}

inline c10::Stream current_stream(c10::Device device = kType) {
  return stream_of(device, current_streams.at(stream_of(device, 0).device_index()));
}

inline c10::Stream pool_stream(c10::Device device, bool high_priority) {
  static std::array<std::atomic<int>, 2> taken{};
  return stream_of(device, 1 + (high_priority ? kPoolStreams : 0) + taken.at(high_priority)++ % kPoolStreams);
}

// The end of the work that a stream has when this is made.
class Event {
 public:
  explicit Event(c10::Stream stream) : queue_(&queue_of(stream)), count_(queue_->pushed()) {}

  bool query() const { return queue_->done() >= count_; }
  void synchronize() const { queue_->await(count_); }
  void block(c10::Stream stream) const {
    if (!query()) queue_of(stream).push([*this] { synchronize(); });
  }

 private:
  Queue* queue_;
  uint64_t count_;
};

// Holds up the current stream until it is opened, whoever waits.
class Gate {
 public:
  Gate() {
    queue_of(current_stream()).push([is_open = is_open_] { is_open->wait(false); });
  }
  void open() const {
    *is_open_ = true;
    is_open_->notify_all();
  }

 private:
  std::shared_ptr<std::atomic<bool>> is_open_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace stand_in

#include "runtime/queue.h"

#include <future>
#include <numeric>
#include <random>

#include "common/failure.h"
#include "harness.h"

namespace myext::testing {
namespace {

// Behaves as torch's does, with python/futures.cpp installed.
class Future : public Completion, public std::enable_shared_from_this<Future> {
 public:
  std::shared_ptr<Future> then(std::function<void()> body) {
    if (CallbackScheduler* scheduler = CallbackScheduler::current()) scheduler->catch_up();
    auto next = std::make_shared<Future>();
    auto callback = std::make_shared<Callback>(1, [body = std::move(body), next] {
      body();
      next->complete(nullptr);
    });
    observe([callback = std::move(callback)]() mutable { CallbackScheduler::submit(std::move(callback)); });
    return next;
  }

  void wait(std::optional<Duration> /*timeout*/ = {}) override {
    if (CallbackScheduler* scheduler = CallbackScheduler::current())
      scheduler->catch_up([this] { return done(); });
    CHECK(sleep(60s));
  }
};
using FuturePtr = std::shared_ptr<Future>;

// A group whose collectives only note that they ran.
class Group {
 public:
  struct Call {
    std::shared_ptr<Job> job;
    FuturePtr future;
  };

  ~Group() { queue.close(); }

  Call call(int label, std::function<void()> delay = nullptr, Queue::Start start = Queue::Start::kNow) {
    const auto job = std::make_shared<Noting>(*this, label, std::move(delay));
    queue.push(job, start);
    const auto future = std::make_shared<Future>();
    job->observe([future, job = job.get()] { future->complete(job->error()); });
    return {job, future};
  }
  void blocking_call(int label) {
    if (queue.try_run([&](const Provenance& provenance) { note(label, provenance); })) return;
    call(label, nullptr, Queue::Start::kNever).job->wait({});
  }
  void finish() {
    while (!queue.idle()) std::this_thread::sleep_for(100us);
  }

  // Only the turn guards these, which ThreadSanitizer checks.
  std::vector<int> order;
  std::vector<int> contested;
  Founder latest;
  Queue queue;

 private:
  struct Noting final : Job {
    Noting(Group& group, int label, std::function<void()> delay)
        : group(group), label(label), delay(std::move(delay)) {}
    Outcome run(const Provenance& provenance, bool /*on_caller*/) override {
      if (delay) delay();
      group.note(label, provenance);
      return {};
    }
    // Without the ticks of the real wait, so a lost wake-up shows.
    void wait(std::optional<Duration> /*timeout*/) override {
      group.queue.help(*this);
      CHECK(sleep(60s));
    }

    Group& group;
    int label;
    std::function<void()> delay;
  };

  void note(int label, const Provenance& provenance) {
    order.push_back(label);
    if (provenance.origin(latest).contested) contested.push_back(label);
  }
};

std::vector<int> up_to(int count) {
  std::vector<int> labels(count);
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

// Its calls are numbered in the order in which they would be made if every future were complete at once.
struct Statement {
  enum Type : uint8_t { kCall, kBlockingCall, kThen, kWaitForWork, kWaitForFuture, kTypes };
  Type type;
  int label;
  uint32_t choice;  // Which of the earlier calls or futures it refers to.
  std::vector<Statement> callback;
};

std::vector<Statement> random_program(std::mt19937& random, int& calls, int depth) {
  std::vector<Statement> program;
  for (auto left = depth == 0 ? 14 : random() % 4; left > 0; --left) {
    const uint32_t draw = random() % 10;
    const auto type =
        draw >= 7 ? Statement::kThen : static_cast<Statement::Type>(draw % Statement::kTypes * (draw < 5));
    const bool is_call = type == Statement::kCall || type == Statement::kBlockingCall;
    program.push_back({type, is_call ? calls++ : 0, static_cast<uint32_t>(random())});
    if (type == Statement::kThen && depth < 3)
      program.back().callback = random_program(random, calls, depth + 1);
  }
  return program;
}

// A callback sees the calls and futures that were made before it was attached.
void run_program(Group& group, const std::vector<Statement>& program, std::vector<Group::Call> visible,
                 uint64_t seed) {
  for (const Statement& statement : program) {
    seed = mix(seed, statement.choice);
    const auto pause = [bits = seed] { std::this_thread::sleep_for(bits % 3 == 0 ? 300us : 0us); };
    if (seed % 7 == 0) std::this_thread::sleep_for(200us);
    const Group::Call earlier =
        visible[visible.size() - 1 - statement.choice % std::min<size_t>(visible.size(), 4)];
    if (statement.type == Statement::kCall) {
      visible.push_back(
          group.call(statement.label, pause, seed % 5 < 2 ? Queue::Start::kSoon : Queue::Start::kNow));
    } else if (statement.type == Statement::kBlockingCall) {
      group.blocking_call(statement.label);
    } else if (statement.type == Statement::kThen) {
      const auto callback = [&group, &statement, visible, seed] {
        run_program(group, statement.callback, visible, seed);
      };
      visible.push_back({earlier.job, earlier.future->then(callback)});
    } else if (statement.type == Statement::kWaitForWork) {
      earlier.job->wait({});
    } else {
      earlier.future->wait();
    }
  }
}

TEST(calls_in_callbacks_run_in_one_order_whatever_the_timing) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    context = "seed " + std::to_string(seed);
    std::mt19937 random(seed / 2);
    int calls = 1;
    const std::vector<Statement> program = random_program(random, calls, 0);
    Group group;
    run_program(group, program, {group.call(0, [] { std::this_thread::sleep_for(300us); })}, seed);
    group.finish();
    CHECK(group.order == up_to(calls));
    CHECK(group.contested.empty());
  }
}

TEST(a_callback_that_calls_nothing_does_not_wait_for_later_calls) {
  Group group;
  std::promise<void> attached;
  const auto first = group.call(0, [&] { attached.get_future().wait(); });
  const auto called_back = std::make_shared<Future>();
  group.call(1, [&] { CHECK(called_back->done()); });
  first.future->then([&] { called_back->complete(nullptr); });
  attached.set_value();
  group.finish();
  CHECK(group.order == up_to(2));
}

TEST(a_long_chain_of_callbacks_keeps_the_stack_shallow_and_its_place) {
  constexpr int kLinks = 20'000;
  Group group;
  std::promise<void> attached;
  int depth = 0;
  const std::function<void(int)> link = [&](int label) {
    CHECK(++depth < 20);
    if (label < kLinks) group.call(label).future->then([&link, label] { link(label + 1); });
    --depth;
  };
  group.call(0, [&] { attached.get_future().wait(); }).future->then([&] { link(1); });
  group.call(kLinks);
  attached.set_value();
  group.finish();
  CHECK(group.order == up_to(kLinks + 1));
}

TEST(a_callback_that_was_put_off_still_comes_before_the_later_calls_of_its_parent) {
  constexpr int kDepth = 60;
  Group group;
  const std::function<void(int)> nest = [&](int level) {
    if (level == kDepth) return;
    group.call(level).future->then([&nest, level] { nest(level + 1); });
    CallbackScheduler::current()->run_postponed();
    group.blocking_call(2 * kDepth - 1 - level);
  };
  const auto start = std::make_shared<Future>();
  start->complete(nullptr);
  start->then([&] { nest(0); });
  group.finish();
  CHECK(group.order == up_to(2 * kDepth));
}

TEST(a_call_is_contested_while_a_callback_on_a_foreign_future_may_overtake_it) {
  Group group;
  const auto foreign = std::make_shared<Future>();
  group.blocking_call(0);
  foreign->then([&] { group.blocking_call(2); });
  group.blocking_call(1);
  std::jthread([&] { foreign->complete(nullptr); }).join();
  group.blocking_call(3);
  CHECK(group.order == up_to(4) && group.contested == std::vector{1});
}

TEST(calls_from_many_threads_all_run) {
  Group group;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&group, thread] {
      for (int turn = 0; turn < 300; ++turn) {
        if (thread == 0) group.blocking_call(thread);
        if (thread == 1) group.call(thread, nullptr, Queue::Start::kSoon).job->wait({});
        if (thread == 2) group.call(thread, nullptr, Queue::Start::kSoon).future->wait();
        if (thread == 3) group.call(thread).future->then([] {})->wait();
      }
    });
  }
  threads.clear();
  group.finish();
  CHECK(group.order.size() == 1200);
}

TEST(abandoning_completes_the_calls_that_have_not_started) {
  Group group;
  std::promise<void> started;
  std::promise<void> abandoned;
  const auto running = group.call(0, [&] {
    started.set_value();
    abandoned.get_future().wait();
  });
  const auto queued = group.call(1);
  started.get_future().wait();
  group.queue.abandon(std::make_exception_ptr(destroyed()));
  abandoned.set_value();
  group.finish();
  CHECK(queued.future->error() && !running.future->error() && group.order == up_to(1));
}

}  // namespace
}  // namespace myext::testing

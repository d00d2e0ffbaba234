#include "host.h"

namespace myext::testing {
namespace {

// A message that is posted when it is made. `callback` runs in its report, as a future's would.
class Transfer {
 public:
  Transfer(Rank& self, Kind kind, int peer, int tag, Values data, std::function<void()> callback = nullptr)
      : self_(self), values_(std::move(data)) {
    message_->signature = {.kind = kind, .dtype = DType::UInt32, .root = peer, .count = values_.size()};
    message_->tag = tag;
    message_->data = memory_of(values_);
    message_->on_end = [this, callback = std::move(callback)](const p2p::Message&, std::exception_ptr error) {
      error_ = std::move(error);
      if (callback) callback();
    };
    self.messages.post(message_);
  }

  bool ended() const { return message_->reported(); }
  const p2p::Message& message() const { return *message_; }
  const Values& wait() {
    if (!self_.messages.wait(*message_, self_.policy)) {
      throw self_.detector.time_out(self_.policy.timeout, message_->signature);
    }
    if (error_) std::rethrow_exception(error_);
    return values_;
  }
  // As a thread does that blocks on a future.
  void wait_without_helping() const {
    while (!ended()) std::this_thread::sleep_for(100us);
  }

 private:
  Rank& self_;
  Values values_;
  std::exception_ptr error_;
  p2p::MessagePtr message_ = std::make_shared<p2p::Message>();
};

// Nothing, around one cell, and beyond a lap of the ring.
constexpr std::array<size_t, 6> kCounts{0, 1, 8191, 8192, 8193, 70'001};

TEST(messages_from_several_threads_beside_collectives) {
  forbid_lost_wake_ups();
  Host(3).run([](Rank& self) {
    on_threads(4, [&](int tag) {
      for (int turn = 0; turn < 36; ++turn) {
        if (tag == 0) {
          Values ones(1000, 1);
          self.all_reduce(ones);
          CHECK(ones == Values(1000, 3));
          continue;
        }
        // Tag 3 goes to the rank itself.
        const int from = (self.rank + self.size - tag) % self.size;
        const size_t count = kCounts[(turn + tag) % kCounts.size()];
        Transfer send(self, Kind::kSend, (self.rank + tag) % self.size, tag,
                      values_of(count, self.rank + turn));
        Transfer recv(self, Kind::kRecv, turn % 2 == 0 ? from : kNoRank, tag, Values(count));
        CHECK(recv.wait() == values_of(count, from + turn));
        CHECK(recv.message().peer == from);
        send.wait();
      }
    });
  });
}

TEST(messages_move_in_any_order_of_tags_while_nobody_waits) {
  forbid_lost_wake_ups();
  Host(2).run([](Rank& self) {
    std::deque<Transfer> sends;
    std::deque<Transfer> recvs;
    constexpr int kTags = 30;
    const auto values = [](int tag) { return values_of(kCounts[tag % kCounts.size()], tag); };
    for (int tag = 0; tag < kTags; ++tag)
      sends.emplace_back(self, Kind::kSend, 1 - self.rank, tag, values(tag));
    for (int tag = kTags - 1; tag >= 0; --tag) {
      recvs.emplace_front(self, Kind::kRecv, 1 - self.rank, tag, Values(values(tag).size()));
    }
    for (int tag = 0; tag < kTags; ++tag) {
      sends[tag].wait_without_helping();
      recvs[tag].wait_without_helping();
      CHECK(recvs[tag].wait() == values(tag));
    }
  });
}

// The pauses lie around the time after which the helper parks.
TEST(the_helper_is_woken_for_a_message_posted_at_any_time) {
  forbid_lost_wake_ups();
  Host(2).run([](Rank& self) {
    for (Duration pause : {0ms, 1ms, 100ms, 106ms, 112ms, 118ms, 200ms}) {
      std::this_thread::sleep_for(pause);
      Transfer transfer(self, self.rank == 0 ? Kind::kSend : Kind::kRecv, 1 - self.rank, 0, Values(300'000));
      transfer.wait_without_helping();
    }
  });
}

TEST(the_helper_takes_over_when_a_long_wait_ends) {
  forbid_lost_wake_ups();
  Host(2).run([](Rank& self) {
    if (self.rank == 0) {
      Transfer later(self, Kind::kRecv, 1, 1, Values(300'000));
      Transfer(self, Kind::kRecv, 1, 0, Values(1)).wait();
      return later.wait_without_helping();
    }
    std::this_thread::sleep_for(400ms);
    Transfer(self, Kind::kSend, 0, 0, Values(1)).wait();
    std::this_thread::sleep_for(20ms);
    Transfer(self, Kind::kSend, 0, 1, Values(300'000)).wait();
  });
}

TEST(a_callback_waits_for_a_message_that_ended_with_its_own) {
  forbid_lost_wake_ups();
  for (bool through_its_future : {false, true}) {
    Host(1).run([&](Rank& self) {
      for (int turn = 0; turn < 20; ++turn) {
        Transfer second(self, Kind::kRecv, 0, 2, Values(1));
        Transfer first(self, Kind::kRecv, 0, 1, Values(1), [&] {
          if (through_its_future) p2p::ProgressEngine::help_until([&] { return second.ended(); });
          CHECK(second.wait() == Values{2});
        });
        for (uint32_t tag : {1, 2}) {
          Values value{tag};
          const Envelope envelope{
              .dtype = DType::UInt32, .tag = static_cast<int>(tag), .count = 1, .length = 4};
          self.messages.protocol().deliver(0, envelope, memory_of(value));
        }
        turn % 2 == 0 ? first.wait_without_helping() : void(first.wait());
      }
    });
  }
}

TEST(posting_and_waiting_run_no_callback_of_another_message) {
  forbid_lost_wake_ups();
  Host(1).run([](Rank& self) {
    std::atomic<bool> gone_on = false;
    Transfer first(self, Kind::kRecv, 0, 1, Values(1), [&] { gone_on.wait(false); });
    Transfer(self, Kind::kSend, 0, 1, Values(1)).wait();
    Transfer second(self, Kind::kRecv, 0, 2, Values(1));
    Transfer(self, Kind::kSend, 0, 2, Values(1)).wait();
    second.wait();
    gone_on = true;
    gone_on.notify_all();
    first.wait();
  });
}

TEST(callbacks_that_send_do_not_nest) {
  Host(2).run([](Rank& self) {
    constexpr int kCount = 300;
    std::deque<Transfer> transfers;
    std::atomic<int> running = 0;
    for (int tag = 0; tag < kCount && self.rank == 0; ++tag) {
      transfers.emplace_back(self, Kind::kRecv, 1, tag, Values(1), [&] {
        CHECK(++running == 1);
        Transfer(self, Kind::kSend, 0, kCount, Values(1)).wait();
        --running;
      });
    }
    self.barrier();
    for (int tag = 0; tag < kCount && self.rank == 1; ++tag)
      transfers.emplace_back(self, Kind::kSend, 0, tag, Values(1));
    for (const Transfer& transfer : transfers) transfer.wait_without_helping();
  });
}

TEST(an_engine_is_idle_to_the_callback_that_is_all_it_runs) {
  Host(1).run([](Rank& self) {
    Transfer(self, Kind::kSend, 0, 0, Values(1)).wait();
    Transfer(self, Kind::kRecv, 0, 0, Values(1), [&] {
      while (!self.messages.idle()) self.messages.cancel_receives(destroyed());
      std::jthread([&] { CHECK(!self.messages.idle()); }).join();
    }).wait();
  });
}

TEST(a_recv_of_the_wrong_size_fails_both_sides) {
  Host(2).run([](Rank& self) {
    Transfer transfer(self, self.rank == 0 ? Kind::kSend : Kind::kRecv, 1 - self.rank, 0,
                      Values(50'000 - self.rank));
    check_fails(Cause::kMismatch, "does not fit", [&] { transfer.wait(); });
  });
}

TEST(a_recv_times_out_and_may_be_waited_for_again) {
  Host(2).run([](Rank& self) {
    if (self.rank == 1) {
      self.barrier();
      return void(Transfer(self, Kind::kSend, 0, 0, Values{7}).wait());
    }
    Transfer recv(self, Kind::kRecv, 1, 0, Values(1));
    self.policy.timeout = 100ms;
    check_fails(Cause::kTimeout, "rank 1 did not arrive", [&] { recv.wait(); });
    self.policy = kLongWait;
    self.barrier();
    CHECK(recv.wait() == Values{7});
  });
}

TEST(what_a_rank_sent_before_it_died_still_arrives) {
  for (int source : {1, kNoRank}) {
    Host host(3);
    host.run([&](Rank& self) {
      if (self.rank == 1) {
        Transfer(self, Kind::kSend, 0, 0, values_of(9, 1)).wait();
        host.kill(self);
      } else if (self.rank == 0) {
        CHECK(Transfer(self, Kind::kRecv, source, 0, Values(9)).wait() == values_of(9, 1));
        check_fails(Cause::kPeerGone, "rank 1 died",
                    [&] { Transfer(self, Kind::kRecv, source, 0, Values(9)).wait(); });
      }
    });
  }
}

// Rank 1 writes the cells itself, in place of its progress engine.
void check_refused(size_t count, const std::vector<Envelope>& envelopes) {
  Host(2).run([&](Rank& self) {
    if (self.rank == 0) {
      return check_fails(Cause::kAborted, "malformed message from rank 1",
                         [&] { Transfer(self, Kind::kRecv, 1, 0, Values(count)).wait(); });
    }
    Ring& ring = self.layout.ring(1, 0);
    for (size_t index = 0; index < envelopes.size(); ++index) {
      // Data follows only once the RTS has been answered.
      while (index > 0 && self.layout.ring(0, 1).cells[0].stamp == 0) std::this_thread::yield();
      ring.cells[index].envelope = envelopes[index];
      ring.cells[index].stamp = index + 1;
    }
  });
}

TEST(garbage_sizes_in_a_ring_are_refused) {
  using enum Envelope::Type;
  const auto envelope = [](Envelope::Type type, uint64_t count, uint64_t length, int tag = 0) {
    return Envelope{.type = type, .dtype = DType::UInt32, .tag = tag, .count = count, .length = length};
  };
  for (uint64_t length : {uint64_t{12}, uint64_t{20}, uint64_t{1} << 40, ~uint64_t{0}}) {
    check_refused(4, {envelope(kEager, 4, length)});
    check_refused(50'000, {envelope(kRts, 50'000, 0), envelope(kData, 50'000, length)});
  }
  check_refused(4, {envelope(kEager, 4, uint64_t{1} << 40, /*tag=*/1)});
  check_refused(50'000, {envelope(kEager, 50'000, 200'000)});
}

}  // namespace
}  // namespace myext::testing

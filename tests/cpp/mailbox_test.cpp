#include "host.h"

namespace myext::testing {
namespace {

// A message that is posted when it is made.
class Transfer {
 public:
  Transfer(Rank& self, Kind kind, int peer, int tag, Values data) : self_(self), values_(std::move(data)) {
    message_->signature = {.kind = kind, .dtype = DType::UInt32, .root = peer, .count = values_.size()};
    message_->tag = tag;
    message_->data = memory_of(values_);
    message_->on_end = [this](const shm::Message&, std::exception_ptr error) { error_ = std::move(error); };
    self.mailbox.post(message_);
  }

  bool ended() const { return message_->ended; }
  const shm::Message& message() const { return *message_; }
  const Values& wait() {
    self_.mailbox.wait(*message_, self_.patience);
    if (error_) std::rethrow_exception(error_);
    return values_;
  }

 private:
  Rank& self_;
  Values values_;
  std::exception_ptr error_;
  shm::MessagePtr message_ = std::make_shared<shm::Message>();
};

// Nothing, around one cell, and beyond a lap of the ring.
constexpr std::array<size_t, 6> kCounts{0, 1, 8191, 8192, 8193, 70'001};

TEST(mail_from_several_threads_beside_collectives) {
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

TEST(mail_moves_in_any_order_of_tags_while_nobody_waits) {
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
      while (!sends[tag].ended() || !recvs[tag].ended()) std::this_thread::sleep_for(1ms);
      CHECK(recvs[tag].wait() == values(tag));
    }
  });
}

TEST(a_recv_of_the_wrong_size_fails_both_sides) {
  Host(2).run([](Rank& self) {
    Transfer transfer(self, self.rank == 0 ? Kind::kSend : Kind::kRecv, 1 - self.rank, 0,
                      Values(50'000 - self.rank));
    check_fails(Cause::kMismatch, "does not fit", [&] { transfer.wait(); });
  });
}

TEST(a_recv_times_out) {
  Host(2).run([](Rank& self) {
    self.patience.timeout = 100ms;
    if (self.rank == 1) return;
    check_fails(Cause::kTimeout, "rank 1 did not arrive",
                [&] { Transfer(self, Kind::kRecv, 1, 0, Values(1)).wait(); });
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

// Rank 1 writes the cells itself, in place of its mailbox.
void check_refused(size_t count, const std::vector<shm::Envelope>& envelopes) {
  Host(2).run([&](Rank& self) {
    if (self.rank == 0) {
      return check_fails(Cause::kAborted, "malformed message from rank 1",
                         [&] { Transfer(self, Kind::kRecv, 1, 0, Values(count)).wait(); });
    }
    shm::Ring& ring = self.health.layout().ring(1, 0);
    for (size_t index = 0; index < envelopes.size(); ++index) {
      // Data follows only once the offer has been accepted.
      while (index > 0 && self.health.layout().ring(0, 1).cells[0].stamp == 0) std::this_thread::yield();
      ring.cells[index].envelope = envelopes[index];
      ring.cells[index].stamp = index + 1;
    }
  });
}

TEST(garbage_sizes_in_a_ring_are_refused) {
  using enum shm::Envelope::Type;
  const auto envelope = [](shm::Envelope::Type type, uint64_t count, uint64_t length, int tag = 0) {
    return shm::Envelope{.type = type, .dtype = DType::UInt32, .tag = tag, .count = count, .length = length};
  };
  for (uint64_t length : {uint64_t{12}, uint64_t{20}, uint64_t{1} << 40, ~uint64_t{0}}) {
    check_refused(4, {envelope(kWhole, 4, length)});
    check_refused(50'000, {envelope(kOffer, 50'000, 0), envelope(kData, 50'000, length)});
  }
  check_refused(4, {envelope(kWhole, 4, uint64_t{1} << 40, /*tag=*/1)});
  check_refused(50'000, {envelope(kWhole, 50'000, 200'000)});
}

}  // namespace
}  // namespace myext::testing

#include "host.h"

namespace myext::testing {
namespace {

TEST(a_mismatch_fails_every_rank_before_any_output_is_written) {
  // The odd rank also picks another algorithm, or has nothing to move.
  for (size_t odd_count : {0, 9, 500'000}) {
    Host(3).run([&](Rank& self) {
      const Values original = values_of(self.rank == 2 ? odd_count : 8, 1);
      Values values = original;
      check_fails(Cause::kMismatch, "rank 2 disagrees on collective 1", [&] { self.all_reduce(values); });
      CHECK(values == original);
    });
  }
}

TEST(transfers_that_do_not_pair_up_are_a_mismatch) {
  Host(2).run([](Rank& self) {
    const Signature signature{.kind = Kind::kAllToAll, .balance = static_cast<uint64_t>(self.rank)};
    check_fails(Cause::kMismatch, "disagree", [&] { self.run(signature); });
  });
}

TEST(calls_from_different_code_are_a_mismatch_only_if_a_race_may_have_paired_them) {
  Host(3).run([](Rank& self) {
    Signature signature{.kind = Kind::kBarrier};
    signature.origin.line = self.rank == 1 ? 7 : 0;
    self.run(signature);
    signature.origin.contested = self.rank == 2 ? 1 : 0;
    check_fails(Cause::kMismatch, "rank 1:     barrier, in the callback at line 7",
                [&] { self.run(signature); });
  });
}

TEST(a_timeout_names_the_rank_that_is_missing) {
  Host(3).run([](Rank& self) {
    self.barrier();
    self.policy.timeout = self.rank == 0 ? 500ms : 60s;
    if (self.rank == 1) return;
    check_fails(Cause::kTimeout, "rank 1 did not arrive", [&] { self.barrier(); });
  });
}

TEST(a_death_ends_the_wait_of_all_others) {
  Host host(4);
  host.run([&](Rank& self) {
    Values values(100'000);
    self.all_reduce(values);
    if (self.rank == 2) return host.kill(self);
    check_fails(Cause::kPeerGone, "rank 2 died, and is needed for collective 2",
                [&] { self.all_reduce(values); });
  });
}

TEST(a_rank_that_leaves_after_its_last_collective_harms_nobody) {
  for (int turn = 0; turn < 30; ++turn) {
    Host(3).run([](Rank& self) {
      Values values(20'000, 1);
      self.all_reduce(values);
      self.liveness.leave();
      self.detector.check_members();
      CHECK(values == Values(20'000, 3));
    });
  }
}

TEST(ranks_that_fail_at_once_each_get_a_whole_message) {
  for (int turn = 0; turn < 30; ++turn) {
    Host(4).run([](Rank& self) {
      self.barrier();
      check_fails(Cause::kAborted, "gave up in group \"default\" (ranks 0-3)", [&] {
        if (self.rank != 0) throw self.failure.record(abandonment(self.topology, "gave up"));
        self.barrier();
      });
    });
  }
}

}  // namespace
}  // namespace myext::testing

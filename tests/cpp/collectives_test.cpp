#include "host.h"

namespace myext::testing {
namespace {

// One rank's part in a collective, with the outputs that it must get.
struct Plan {
  std::vector<Values> inputs;
  std::vector<Values> expected;
};

Plan plan(Kind kind, const Rank& self, int root, size_t count) {
  const int me = self.rank;
  const bool has_list = root == algorithms::kEveryone || root == me;
  const auto uneven = [&](int turn) { return turn % 3 == 2 ? 0 : count / (1 + turn % 3); };
  const auto piece = [&](int from, int to, size_t length) { return values_of(length, 1 + from * 16 + to); };
  const auto each = [&](const auto& make) {
    std::vector<Values> pieces;
    for (int rank = 0; rank < self.size && has_list; ++rank) pieces.push_back(make(rank));
    return pieces;
  };
  const auto sum = [&](int to, size_t length) {
    std::vector<Values> total(has_list ? 1 : 0, Values(length));
    for (const Values& term : each([&](int from) { return piece(from, to, length); })) {
      std::ranges::transform(total[0], term, total[0].begin(), std::plus());
    }
    return total;
  };
  switch (kind) {
    case Kind::kAllReduce:
    case Kind::kReduce:
      return {{piece(me, 0, count)}, sum(0, count)};
    case Kind::kReduceScatter:
      return {each([&](int to) { return piece(me, to, uneven(to)); }), sum(me, uneven(me))};
    case Kind::kBroadcast:
      return has_list ? Plan{{piece(root, 0, count)}, {}} : Plan{{}, {piece(root, 0, count)}};
    case Kind::kAllGather:
    case Kind::kGather:
      return {{piece(me, 0, uneven(me))}, each([&](int from) { return piece(from, 0, uneven(from)); })};
    case Kind::kScatter:
      return {each([&](int to) { return piece(root, to, uneven(to)); }), {piece(root, me, uneven(me))}};
    default:
      return {each([&](int to) { return piece(me, to, uneven(me + 2 * to)); }),
              each([&](int from) { return piece(from, me, uneven(from + 2 * me)); })};
  }
}

// Each piece is an allocation of its own, so AddressSanitizer sees any access beyond it.
void check_collective(Rank& self, Kind kind, int root, size_t count) {
  context = std::string(name_of(kind)) + " of " + std::to_string(count) + " on " + std::to_string(self.size);
  auto [inputs, expected] = plan(kind, self, root, count);
  const std::vector<Values> original = inputs;
  std::vector<Values> outputs;
  for (const Values& piece : expected) outputs.emplace_back(piece.size());
  std::vector<Bytes> in;
  std::vector<Bytes> out;
  std::ranges::transform(inputs, std::back_inserter(in), memory_of);
  std::ranges::transform(outputs, std::back_inserter(out), memory_of);
  self.run({.kind = kind, .root = root, .longest_piece = std::max(longest(in), longest(out))},
           {kind, root, {ReduceKind::kSum, DType::UInt32}, in, out});
  CHECK(outputs == expected);
  CHECK(inputs == original);
}

void check_collectives(Rank& self, const std::vector<size_t>& counts) {
  using enum Kind;
  int turn = 0;
  for (size_t count : counts) {
    for (Kind kind : {kAllReduce, kReduceScatter, kAllGather, kAllToAll}) {
      check_collective(self, kind, algorithms::kEveryone, count);
    }
    for (Kind kind : {kReduce, kBroadcast, kGather, kScatter}) {
      check_collective(self, kind, turn++ / 3 % self.size, count);
    }
  }
}

void check_tuning(const algorithms::Tuning& tuning) {
  const size_t chunk = tuning.chunk / sizeof(uint32_t);
  for (int size : {1, 2, 3, 5}) {
    Host(size, tuning).run([&](Rank& self) {
      check_collectives(self, {0, 1, 4099, (size == 2 ? 4 : 1) * chunk + 17});
    });
  }
}

TEST(collectives_with_chunks_that_stay_in_cache) { check_tuning(kHostTuning); }

TEST(collectives_with_costly_rounds) { check_tuning(algorithms::Tuning::for_costly_rounds(512 * kKiB)); }

TEST(collectives_with_the_tuning_of_a_device) { check_tuning(algorithms::Tuning::for_device(64 * kKiB)); }

// Tiny chunks put every size near a boundary, and make thousands of rounds.
TEST(collectives_of_every_size_with_every_way_to_wait) {
  const std::array spins{Spin::none(), Spin::crowded(), Spin::foreground(), Spin::background()};
  for (int size : {2, 3, 5}) {
    std::vector<size_t> counts;
    for (size_t count = 0; count < 300; count += size) counts.push_back(count);
    Host(size, {.capacity = 512, .chunk = 256, .pipeline_chunk = 64, .direct_limit = 256})
        .run([&](Rank& self) {
          self.policy.spin = spins[self.rank % spins.size()];
          check_collectives(self, counts);
        });
  }
}

TEST(a_rank_does_not_spin_for_a_peer_on_its_own_core) {
  cpu_set_t one_core;
  CPU_ZERO(&one_core);
  CPU_SET(sched_getcpu(), &one_core);
  CHECK(sched_setaffinity(0, sizeof(one_core), &one_core) == 0);
  constexpr Spin kUsual = Spin::foreground();
  Host(2).run([&](Rank& self) {
    if (self.rank == 1) return;
    CHECK(SpinPolicy(self.layout, self.rank).for_peer(1, kUsual).busy ==
          kUsual.busy);  // It has not run anywhere yet.
  });
  Host(2).run([&](Rank& self) {
    self.barrier();
    CHECK(SpinPolicy(self.layout, self.rank).for_peer(1 - self.rank, kUsual).busy == 0us);
  });
}

TEST(collectives_with_several_threads_per_rank) {
  Host(3, algorithms::Tuning::for_costly_rounds(Layout::kSlotBytes)).run([](Rank& self) {
    self.slots.use_threads(2 + self.rank);
    check_collectives(self, {32'769, 300'001});
  });
}

TEST(collectives_on_many_ranks) {
  Host(37).run([](Rank& self) {
    for (size_t count : {1, 20'000}) {
      Values values(count, self.rank);
      self.all_reduce(values);
      CHECK(values == Values(count, self.size * (self.size - 1) / 2));
    }
    check_collective(self, Kind::kAllToAll, algorithms::kEveryone, 5);
  });
}

}  // namespace
}  // namespace myext::testing

// Three ways for a team's blocks to pass each other a turn's results, as 16-byte vectors. One role sends, and then
// calls sent(); the other receives.
//
// An Inbox describes what one block receives in a turn: VECTORS places, of which it fills PER_ROW for each sequence.
// COMMON means that all blocks receive the same. Each tile has buffers of its own.
#pragma once
#include "messages.cuh"
#include "team.cuh"

template <class Inbox, int VECTORS> DEVICE void clear(uint4 (&inbox)[VECTORS]) {
  // Padding meets zero weights, so it must be finite.
  if (Inbox::COMMON)
#pragma unroll 1
    for (int i = threadIdx.x; i < VECTORS; i += THREADS) inbox[i] = {};
}

// Holds the receivers until their own block has sent. With several tiles, a meeting of the roles has done that.
struct OwnBlockFirst {
  const Thread& me;
  DEVICE void sent() const {
    if (me.batch.tiles == 1) pass<AFTER_SENDING>(me.busy_threads);
  }
  DEVICE void wait_for_own_block() const {
    if (me.batch.tiles == 1) wait_at<AFTER_SENDING>(me.busy_threads);
  }
};

// A team of one block.
template <class Inbox> struct Local : OwnBlockFirst {
  static constexpr bool POLLS = false;
  struct Shared {};
  struct Tile {
    uint4 inbox[Inbox::VECTORS];
  };

  DEVICE static void prepare(Shared&, Tile& tile) { clear<Inbox>(tile.inbox); }
  DEVICE static void start() { __syncthreads(); }
  DEVICE static void finish() {}

  DEVICE Local(Shared&, uint4*, const Thread& me) : OwnBlockFirst{me} {}
  DEVICE void send(bool wanted, Tile& tile, Turn, int to, int i, uint4 v) {
    if (wanted) tile.inbox[i] = v;
  }
  DEVICE const uint4* receive(Tile& tile, Turn) {
    wait_for_own_block();
    return tile.inbox;
  }
};

template <class Inbox> struct Cluster {
  static constexpr bool POLLS = false;
  struct Shared {};
  using Tile = ClusterInbox<Inbox::VECTORS>;
  const Thread& me;

  DEVICE static void prepare(Shared&, Tile& tile) {
    clear<Inbox>(tile.inbox[0]);
    clear<Inbox>(tile.inbox[1]);
    tile.prepare();
  }
  DEVICE static void start() { cluster_sync(); }
  // A block's shared memory must outlive the messages to and from it.
  DEVICE static void finish() { cluster_sync_unordered(); }

  DEVICE Cluster(Shared&, uint4*, const Thread& me) : me(me) {}
  DEVICE void send(bool wanted, Tile& tile, Turn turn, int to, int i, uint4 v) { tile.send(wanted, turn.step, to, i, v); }
  DEVICE void sent() const {}
  DEVICE const uint4* receive(Tile& tile, Turn turn) {
    return tile.receive(turn.step, me.id == 0, me.batch.rows * Inbox::PER_ROW);
  }
};

template <class Inbox> struct Mailbox : OwnBlockFirst {
  static constexpr bool POLLS = true;
  static constexpr int READERS = Inbox::COMMON ? 1 : BLOCKS;
  struct Shared {
    uint4 inbox[Inbox::COMMON ? Inbox::VECTORS : 1];
  };
  struct Tile {};
  Shared& shared;
  uint4* boxes;  // [tiles, 2, READERS, VECTORS]

  DEVICE static void prepare(Shared& shared, Tile&) { clear<Inbox>(shared.inbox); }
  DEVICE static void start() { __syncthreads(); }
  DEVICE static void finish() {}

  DEVICE Mailbox(Shared& shared, uint4* of_teams, const Thread& me)
      : OwnBlockFirst{me}, shared(shared),
        boxes(opaque(of_teams + (i64)me.team * me.batch.tiles * 2 * READERS * Inbox::VECTORS)) {}

  DEVICE uint4* at(Turn turn, int reader, int i) const {
    const int box = (turn.tile * 2 + (turn.step & 1)) * READERS + (Inbox::COMMON ? 0 : reader);
    return boxes + (u32)(box * Inbox::VECTORS + i);
  }

  DEVICE void send(bool wanted, Tile&, Turn turn, int to, int i, uint4 v) {
    mail::send(wanted, turn.step, at(turn, to, i), v);
  }

  // From j to the address of place first_place + j·STRIDE. One that is not sent reads place 0.
  template <int STRIDE, class Test> DEVICE auto places(Turn turn, int first_place, Test is_sent) const {
    const uint4 *zeroth = at(turn, me.rank, 0), *own = opaque(at(turn, me.rank, first_place));
    return [=](int j) { return is_sent(j) ? own + j * STRIDE : zeroth; };
  }

  DEVICE void wait_for_own_stores() const {
    wait_for_own_block();
    if (me.batch.tiles == 1) pause(mail::STORE_CYCLES);
  }

  // For multipliers, which copy a common message to shared memory.
  DEVICE const uint4* receive(Tile&, Turn turn) {
    const auto is_sent = [&](int j) {
      return Inbox::has_units((j + 1) * MULTIPLIERS - 1) || Inbox::has_units(me.id + j * MULTIPLIERS);
    };
    const auto address = places<MULTIPLIERS>(turn, Inbox::in_a_real_row(me.id, me.batch.rows), is_sent);
    wait_for_own_stores();
    mail::poll<divide_up(Inbox::VECTORS, MULTIPLIERS), POLLS_AT_ONCE>(turn.step, address, [&](int j, uint4 v) {
      if (is_sent(j)) shared.inbox[me.id + j * MULTIPLIERS] = v;
    });
    wait_at<AMONG_MULTIPLIERS>(MULTIPLIERS);
    return shared.inbox;
  }
};

template <class Exchange, class Shared, class Tile, class Arguments, class Cells, class Multiply>
DEVICE void run_roles(const Arguments& a, Cells cells, Multiply multiply) {
  Shared& shared = *(Shared*)shared_memory();
  Tile* const tiles = (Tile*)(&shared + 1);
#pragma unroll 1
  for (int t = 0; t < a.batch.tiles; ++t) Exchange::prepare(shared.exchange, tiles[t].exchange);
  Exchange::start();
  take_role(
      a.batch, [&](const CellThread& me) { cells(me, a, shared, tiles); },
      [&](const Thread& me) { multiply(me, a, shared, tiles); });
  Exchange::finish();
}

// A kernel that goes through time. Its Shared is followed in memory by a Tile for each tile.
// A role that is passed as a pointer is optimised alone before it is inlined, and so keeps its wide loads and its
// addresses. Blackwell's compiler would leave the call.
template <class Exchange, class Shared, class Tile, auto cells, auto multiply, class Arguments>
DEVICE void run_team(const Arguments& a) {
#if __CUDA_ARCH__ < 1000
  run_roles<Exchange, Shared, Tile>(a, cells, multiply);
#else
  run_roles<Exchange, Shared, Tile>(a, [](auto&... x) { cells(x...); }, [](auto&... x) { multiply(x...); });
#endif
}

#if CLUSTERED
#define TEAM_KERNEL KERNEL(THREADS) IN_CLUSTERS(BLOCKS)
#else
#define TEAM_KERNEL KERNEL(THREADS)
#endif

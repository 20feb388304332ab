// Three ways for a team's blocks to pass each other a turn's results, as 16-byte vectors. One role sends, and then
// calls sent(); the other receives.
//
// An Inbox describes what one block receives in a turn: VECTORS places, of which it fills PER_ROW for each sequence.
// COMMON means that all blocks receive the same.
//
// Two buffers a tile are enough. A block sends for step s + 2 only after it has everyone's message for s + 1, and
// each of those was sent after its sender had finished with s.
#pragma once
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

// A cluster, whose blocks write into each other's shared memory. The hardware runs them all at once.
template <class Inbox> struct Cluster {
  static constexpr bool POLLS = false;
  struct Shared {};
  struct Tile {
    uint4 inbox[2][Inbox::VECTORS];
    u64 arrived[2];
  };
  const Thread& me;

  DEVICE static void prepare(Shared&, Tile& tile) {
    clear<Inbox>(tile.inbox[0]);
    clear<Inbox>(tile.inbox[1]);
    if (threadIdx.x < 2) barrier_init(&tile.arrived[threadIdx.x]);
  }
  DEVICE static void start() { cluster_sync(); }
  // A block's shared memory must outlive the messages to and from it.
  DEVICE static void finish() { cluster_sync_unordered(); }

  DEVICE Cluster(Shared&, uint4*, const Thread& me) : me(me) {}
  DEVICE void send(bool wanted, Tile& tile, Turn turn, int to, int i, uint4 v) {
    store_in_block(wanted, to, &tile.inbox[turn.step & 1][i], v, &tile.arrived[turn.step & 1]);
  }
  DEVICE void sent() const {}
  DEVICE const uint4* receive(Tile& tile, Turn turn) {
    u64* arrived = &tile.arrived[turn.step & 1];
    if (me.id == 0) barrier_expect(arrived, me.batch.rows * Inbox::PER_ROW * 16);
    barrier_wait(arrived, turn.step >> 1 & 1);
    return tile.inbox[turn.step & 1];
  }
};

// Any blocks of a cooperative launch, which poll zeroed global memory. Bit 0 of a vector's last word tells it from
// the one that it replaces, so data and flag arrive in one trip through L2 and no value can be mistaken for a flag.
template <class Inbox> struct Mailbox : OwnBlockFirst {
  static constexpr bool POLLS = true;
  static constexpr int READERS = Inbox::COMMON ? 1 : BLOCKS;
  // Tens of seconds. Only a fault could get here, and an error is better than a hung GPU.
  static constexpr int PATIENCE = 1 << 26;
  // About what a store takes to reach L2. A poll that gets there first costs a second trip.
  static constexpr int STORE_CYCLES = 280;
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
  DEVICE static u32 flag(Turn turn) { return ~turn.step >> 1 & 1; }

  DEVICE void send(bool wanted, Tile&, Turn turn, int to, int i, uint4 v) {
    store_whole(wanted, at(turn, to, i), {v.x, v.y, v.z, (v.w & ~1u) | flag(turn)});
  }

  // Calls use(j, vector) with the vector at first_place + j·STRIDE, for each j below COUNT that is_sent. Loads
  // under a condition would wait for one another, so the others read place 0.
  template <int COUNT, int STRIDE, class Test, class Use>
  DEVICE void poll(Turn turn, int first_place, Test is_sent, Use use) const {
    const uint4 *zeroth = at(turn, me.rank, 0), *own = opaque(at(turn, me.rank, first_place));
    wait_for_own_block();
    if (me.batch.tiles == 1) pause(STORE_CYCLES);
#pragma unroll
    for (int first = 0; first < COUNT; first += POLLS_AT_ONCE) {
      uint4 v[POLLS_AT_ONCE];
#pragma unroll 1
      for (int tries = 0;; ++tries) {
        u32 stale = 0;
#pragma unroll
        for (int j = 0; j < POLLS_AT_ONCE; ++j)
          if (first + j < COUNT) v[j] = load_whole(is_sent(first + j) ? own + (first + j) * STRIDE : zeroth);
#pragma unroll
        for (int j = 0; j < POLLS_AT_ONCE; ++j)
          if (first + j < COUNT) stale |= v[j].w ^ flag(turn);
        if (!warp_any(stale & 1)) break;  // Lanes that left at different times would stay apart.
        if (tries == PATIENCE) fault();
      }
#pragma unroll
      for (int j = 0; j < POLLS_AT_ONCE; ++j)
        if (first + j < COUNT && is_sent(first + j)) use(first + j, uint4{v[j].x, v[j].y, v[j].z, v[j].w & ~1u});
    }
  }

  // For multipliers, which copy a common message to shared memory.
  DEVICE const uint4* receive(Tile&, Turn turn) {
    poll<divide_up(Inbox::VECTORS, MULTIPLIERS), MULTIPLIERS>(
        turn, Inbox::in_a_real_row(me.id, me.batch.rows),
        [&](int j) { return Inbox::has_units((j + 1) * MULTIPLIERS - 1) || Inbox::has_units(me.id + j * MULTIPLIERS); },
        [&](int j, uint4 v) { shared.inbox[me.id + j * MULTIPLIERS] = v; });
    wait_at<AMONG_MULTIPLIERS>(MULTIPLIERS);
    return shared.inbox;
  }
};

// A kernel that goes through time. Its Shared is followed in memory by a Tile for each tile.
template <class Exchange, class Shared, class Tile, class Arguments, class Cells, class Multiply>
DEVICE void run_team(const Arguments& a, Cells cells, Multiply multiply) {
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

#if CLUSTERED
#define TEAM_KERNEL KERNEL(THREADS) IN_CLUSTERS(BLOCKS)
#else
#define TEAM_KERNEL KERNEL(THREADS)
#endif

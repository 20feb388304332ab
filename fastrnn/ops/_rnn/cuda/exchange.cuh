// Three ways for a team's blocks to pass each other a turn's results, as 16-byte vectors.
//
// An Inbox describes what one block receives in a turn: VECTORS places, of which it fills those where holds(i, rows),
// PER_ROW for each sequence. COMMON means that all blocks receive the same.
//
// Two buffers a tile are enough. A block sends for step s + 2 only after it has everyone's message for s + 1, and
// each of those was sent after its sender had finished with s.
#pragma once
#include "team.cuh"

template <class Inbox> DEVICE void clear(uint4 (&inbox)[Inbox::VECTORS]) {
  // Padding meets zero weights, so it must be finite.
  if (Inbox::COMMON)
    for (int i = threadIdx.x; i < Inbox::VECTORS; i += THREADS) inbox[i] = {};
}

// A team of one block.
template <class Inbox> struct Local {
  static constexpr bool TAKES_A_BIT = false;
  struct Shared {};
  struct Tile {
    uint4 inbox[Inbox::VECTORS];
  };

  DEVICE Local(Shared&, uint4*, const Thread&) {}
  DEVICE void prepare(Tile& tile) { clear<Inbox>(tile.inbox); }
  DEVICE void synchronize() { __syncthreads(); }
  DEVICE void send(Tile& tile, Turn, int to, int i, uint4 v) { tile.inbox[i] = v; }
  DEVICE const uint4* receive(Tile& tile, Turn) {
    __syncthreads();
    return tile.inbox;
  }
};

// A cluster, whose blocks write into each other's shared memory. The hardware runs them all at once.
template <class Inbox> struct Cluster {
  static constexpr bool TAKES_A_BIT = false;
  struct Shared {};
  struct Tile {
    uint4 inbox[2][Inbox::VECTORS];
    u64 arrived[2];
  };
  const Thread& me;

  DEVICE Cluster(Shared&, uint4*, const Thread& me) : me(me) {}
  DEVICE void prepare(Tile& tile) {
    clear<Inbox>(tile.inbox[0]);
    clear<Inbox>(tile.inbox[1]);
    if (me.id < 2) barrier_init(&tile.arrived[me.id]);
  }
  DEVICE void synchronize() { cluster_sync(); }
  DEVICE void send(Tile& tile, Turn turn, int to, int i, uint4 v) {
    store_in_block(to, &tile.inbox[turn.step & 1][i], v, &tile.arrived[turn.step & 1]);
  }
  DEVICE const uint4* receive(Tile& tile, Turn turn) {
    u64* arrived = &tile.arrived[turn.step & 1];
    if (me.id == THREADS - 1) barrier_expect(arrived, me.batch.rows * Inbox::PER_ROW * 16);
    barrier_wait(arrived, turn.step >> 1 & 1);
    return tile.inbox[turn.step & 1];
  }
};

// Any blocks of a cooperative launch, which poll zeroed global memory. Bit 0 of a vector's last word tells it from
// the one that it replaces, so data and flag arrive in one trip through L2 and no value can be mistaken for a flag.
template <class Inbox> struct Mailbox {
  static constexpr bool TAKES_A_BIT = true;
  static constexpr int READERS = Inbox::COMMON ? 1 : BLOCKS;
  static constexpr int EACH = divide_up(Inbox::VECTORS, THREADS), AT_ONCE = EACH < 4 ? EACH : 4;
  // Tens of seconds. Only a fault could get here, and an error is better than a hung GPU.
  static constexpr int PATIENCE = 1 << 26;
  struct Shared {
    uint4 inbox[Inbox::VECTORS];
  };
  struct Tile {};
  Shared& shared;
  uint4* boxes;  // [tiles, 2, READERS, VECTORS]
  const Thread& me;

  DEVICE Mailbox(Shared& shared, uint4* of_teams, const Thread& me)
      : shared(shared), boxes(of_teams + (i64)me.team * me.batch.tiles * 2 * READERS * Inbox::VECTORS), me(me) {
    clear<Inbox>(shared.inbox);
  }
  DEVICE void prepare(Tile&) {}
  DEVICE void synchronize() { __syncthreads(); }

  DEVICE uint4* box(Turn turn, int reader) const {
    return boxes + ((turn.tile * 2 + (turn.step & 1)) * READERS + (Inbox::COMMON ? 0 : reader)) * Inbox::VECTORS;
  }
  DEVICE static u32 flag(Turn turn) { return ~turn.step >> 1 & 1; }

  DEVICE void send(Tile&, Turn turn, int to, int i, uint4 v) {
    store_whole(box(turn, to) + i, {v.x, v.y, v.z, (v.w & ~1u) | flag(turn)});
  }

  DEVICE const uint4* receive(Tile&, Turn turn) {
    const uint4* mine = box(turn, me.rank);
#pragma unroll
    for (int first = 0; first < EACH; first += AT_ONCE) {
      uint4 v[AT_ONCE];
      bool missing[AT_ONCE];
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) missing[j] = expects(me.id + (first + j) * THREADS);
      for (int tries = 0;; ++tries) {
#pragma unroll
        for (int j = 0; j < AT_ONCE; ++j)
          if (missing[j]) v[j] = load_whole(mine + me.id + (first + j) * THREADS);
        bool waiting = false;
#pragma unroll
        for (int j = 0; j < AT_ONCE; ++j) waiting |= missing[j] = missing[j] && (v[j].w & 1) != flag(turn);
        if (!waiting) break;
        if (tries == PATIENCE) abort_kernel();
      }
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) {
        const int i = me.id + (first + j) * THREADS;
        if (expects(i)) shared.inbox[i] = {v[j].x, v[j].y, v[j].z, v[j].w & ~1u};
      }
    }
    __syncthreads();
    return shared.inbox;
  }
  DEVICE bool expects(int i) const { return i < Inbox::VECTORS && Inbox::holds(i, me.batch.rows); }
};

#if CLUSTERED
#define TEAM_KERNEL KERNEL(THREADS) IN_CLUSTERS(BLOCKS)
#else
#define TEAM_KERNEL KERNEL(THREADS)
#endif

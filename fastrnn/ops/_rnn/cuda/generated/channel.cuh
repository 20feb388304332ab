// Takes one stage's messages among SPAN neighbouring blocks, its members. A receiver gets PER_ROW vectors for each
// sequence, and finds them in shared memory in rows STRIDE apart. COMMON means that all receivers get the same.
//
// All threads of a block call receive(), or none.
#pragma once
#include "grid.cuh"
#include "messages.cuh"

enum class Route { local, cluster, mailbox };
DEVICE constexpr Route route_among(int span) {
  return span == 1 ? Route::local : CLUSTERED ? Route::cluster : Route::mailbox;
}

template <int SPAN, int PER_ROW, int STRIDE, bool COMMON, Route = route_among(SPAN)> struct Channel;

template <int SPAN, int PER_ROW, int STRIDE, bool COMMON> struct Channel<SPAN, PER_ROW, STRIDE, COMMON, Route::local> {
  struct Shared {
    uint4 inbox[2][ROWS * STRIDE];
    DEVICE void prepare() {}
  };
  Shared& shared;
  int turn = 0;

  DEVICE Channel(const Thread&, Shared& shared, uint4*) : shared(shared) {}
  DEVICE uint4* row(int row) const { return &shared.inbox[turn & 1][row * STRIDE]; }
  DEVICE void send(bool wanted, int, int to_row, int i, uint4 v) const {
    if (wanted) row(to_row)[i] = v;
  }
  DEVICE const uint4* receive() {
    __syncthreads();
    return shared.inbox[turn++ & 1];
  }
};

template <int SPAN, int PER_ROW, int STRIDE, bool COMMON>
struct Channel<SPAN, PER_ROW, STRIDE, COMMON, Route::cluster> {
  using Shared = ClusterInbox<ROWS * STRIDE>;
  const Thread& me;
  Shared& shared;
  int turn = 0;

  DEVICE Channel(const Thread& me, Shared& shared, uint4*) : me(me), shared(shared) {}
  DEVICE void send(bool wanted, int to, int row, int i, uint4 v) const {
    shared.send(wanted, turn, (u32)blockIdx.x % TEAM / SPAN * SPAN + to, row * STRIDE + i, v);
  }
  DEVICE const uint4* receive() { return shared.receive(turn++, me.id == 0, me.batch.rows * PER_ROW); }
};

template <int SPAN, int PER_ROW, int STRIDE, bool COMMON>
struct Channel<SPAN, PER_ROW, STRIDE, COMMON, Route::mailbox> {
  static constexpr int READERS = COMMON ? 1 : SPAN, BOX = ROWS * PER_ROW, MOST_POLLS = 8;
  struct Shared {
    uint4 inbox[ROWS * STRIDE];
    DEVICE void prepare() {}
  };
  const Thread& me;
  Shared& shared;
  uint4* boxes;  // [2, READERS, BOX]
  int turn = 0;

  DEVICE Channel(const Thread& me, Shared& shared, uint4* of_grid)
      : me(me), shared(shared), boxes(of_grid + (u64)((u32)blockIdx.x / SPAN) * (2 * READERS * BOX)) {}
  DEVICE uint4* box(int reader) const { return boxes + (u32)(((turn & 1) * READERS + (COMMON ? 0 : reader)) * BOX); }
  DEVICE void send(bool wanted, int to, int row, int i, uint4 v) const {
    mail::send(wanted, turn, box(to) + (u32)(row * PER_ROW + i), v);
  }

  DEVICE const uint4* receive() {
    constexpr int POLLS = divide_up(BOX, THREADS) < MOST_POLLS ? divide_up(BOX, THREADS) : MOST_POLLS;
    const int live = me.batch.rows * PER_ROW;
    return collect<POLLS * THREADS, BOX>(live, [&](const uint4* own, int first) {
      mail::poll<POLLS, POLLS>(
          turn, [&](int j) { return own + (u32)min(first + j * THREADS, live - 1); },
          [&](int j, uint4 v) {
            const u32 i = first + j * THREADS;
            if (i < live) shared.inbox[i / PER_ROW * STRIDE + i % PER_ROW] = v;
          });
    });
  }

  // Where a row is [terms, WIDTH] vectors of floats, adds the terms up until WAYS are left.
  template <int WIDTH, int WAYS> DEVICE const uint4* receive_sums() {
    constexpr int TERMS = PER_ROW / WIDTH, POLLS = divide_up(TERMS, WAYS);
    const int live = me.batch.rows * WAYS * WIDTH;
    return collect<THREADS, ROWS * WAYS * WIDTH>(live, [&](const uint4* own, int first) {
      const u32 task = min(first, live - 1), row = task / (WAYS * WIDTH), i = task % (WAYS * WIDTH);
      const auto is_sent = [&](int j) { return (j + 1) * WAYS <= TERMS || j * WAYS + i / WIDTH < TERMS; };
      const uint4* first_term = own + (row * PER_ROW + i);
      float sums[4] = {};
      mail::poll<POLLS, (POLLS < MOST_POLLS ? POLLS : MOST_POLLS)>(
          turn, [&](int j) { return first_term + (is_sent(j) ? j * WAYS * WIDTH : 0); },
          [&](int j, uint4 v) {
            const u32 words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
            for (int e = 0; e < 4; ++e) sums[e] += is_sent(j) ? __uint_as_float(words[e]) : 0.f;
          });
      if (first < live) shared.inbox[row * STRIDE + i] = as_vector(sums);
    });
  }

 private:
  // A round gives the block AT_ONCE of the tasks. Whole warps poll, so those past the last task repeat it.
  template <int AT_ONCE, int MOST, class Poll> DEVICE const uint4* collect(int tasks, Poll poll) {
    __syncthreads();
    const uint4* own = box((u32)blockIdx.x % SPAN);
    if constexpr (MOST <= AT_ONCE) {
      if (me.warp * 32 < tasks) poll(own, me.id);
    } else {
#pragma unroll 1
      for (int first = 0; first + me.warp * 32 < tasks; first += AT_ONCE) poll(own, first + me.id);
    }
    __syncthreads();
    ++turn;
    return shared.inbox;
  }
};

// Who does what in a generated kernel, whose source defines HEADS, BLOCKS, TEAM, CLUSTERED, WARPS, LANES and ROWS.
//
// A head's units are dealt to BLOCKS blocks, which take up to ROWS sequences through time, and then the next ones. In a
// block, LANES threads share a sequence. TEAM blocks exchange results: those of a head, or of all heads.
#pragma once
#include "functions.cuh"
#include "runs.cuh"

#define INLINE __attribute__((always_inline))

constexpr int THREADS = WARPS * 32;
// A segment is the threads of one sequence in one warp.
constexpr int SEGMENT = LANES < 32 ? LANES : 32, SEGMENTS = LANES / SEGMENT;
// Steps by which L2 prefetches run ahead: more than a trip to DRAM.
constexpr int AHEAD = 3;

struct Batch {
  int steps, sequences;
  int rows;      // sequences that a block has at once
  int reversed;  // bit 0 for the even heads, and bit 1 for the odd
};

struct Thread {
  const Batch& batch;
  const int id = threadIdx.x, lane = (u32)id % 32, warp = (u32)id / 32;
  const int row = (u32)id / LANES, place = (u32)id % LANES;
  const int rank = (u32)blockIdx.x % BLOCKS, head = (u32)blockIdx.x / BLOCKS % HEADS;
  const bool has_row = row < batch.rows;
  // Threads without a sequence compute all the same, on whatever they find.
  const int safe_row = ROWS * LANES == THREADS ? row : min(row, ROWS - 1);

  DEVICE explicit Thread(const Batch& batch) : batch(batch) {}
  DEVICE int first_sequence() const { return (u32)blockIdx.x / (HEADS * BLOCKS) * batch.rows; }
  DEVICE int sequences_at_once() const { return (u32)gridDim.x / (HEADS * BLOCKS) * batch.rows; }
  // Of the threads that hold a value of the whole sequence, this one stores it.
  DEVICE bool leads() const { return rank == 0 && place == 0; }
};

struct Sequence {
  const Thread& me;
  const int index;
  const bool is_real = me.has_row && index < me.batch.sequences;

  DEVICE Sequence(const Thread& me, int first) : me(me), index(first + me.row) {}
  DEVICE bool has(int step) const { return is_real && step < me.batch.steps; }
  DEVICE int time(int step) const { return me.batch.reversed >> me.head % 2 & 1 ? me.batch.steps - 1 - step : step; }
  DEVICE int token(int step) const { return time(step) * me.batch.sequences + index; }
};

// COUNT units in each head, of which a block has IN_BLOCK and a thread EACH, in runs of NEIGHBOURS. Units are numbered
// across the heads.
template <int COUNT, int IN_BLOCK, int NEIGHBOURS = 1> struct Space {
  static constexpr int UNITS = IN_BLOCK, EACH = divide_up(UNITS, LANES), RUN = NEIGHBOURS;
  static_assert(RUN == 1 || (SEGMENTS == 1 && UNITS % (RUN * LANES) == 0), "runs must fill a block");
  DEVICE static constexpr int offset(int u) { return u / RUN * RUN * LANES + u % RUN; }
  DEVICE static int local(const Thread& me, int u) { return me.place * RUN + offset(u); }
  DEVICE static bool is_local(const Thread& me, int u) { return (u + 1) * LANES <= UNITS || local(me, u) < UNITS; }
  DEVICE static bool has(const Thread& me, int u) {
    return is_local(me, u) && (COUNT == BLOCKS * UNITS || me.rank * UNITS + local(me, u) < COUNT);
  }
  DEVICE static int unit(const Thread& me, int u) { return me.head * COUNT + me.rank * UNITS + local(me, u); }
  DEVICE static int in_segment(const Thread& me) {
    if (RUN > 1) return max(0, min(UNITS, COUNT - me.rank * UNITS));
    int count = 0;
#pragma unroll
    for (int u = 0; u < EACH; ++u) {
      const int left = min(UNITS, COUNT - me.rank * UNITS) - u * LANES - me.place / SEGMENT * SEGMENT;
      count += COUNT == BLOCKS * UNITS && UNITS % LANES == 0 ? SEGMENT : max(0, min(left, SEGMENT));
    }
    return count;
  }
  // For any block of the grid; -1 for padding.
  DEVICE static int unit_of(u32 block, int local) {
    const int in_head = block % BLOCKS * UNITS + local;
    return in_head < COUNT ? (int)(block / BLOCKS % HEADS) * COUNT + in_head : -1;
  }
};

#define FOR_UNITS(space) _Pragma("unroll") for (int u = 0; u < space::EACH; ++u)
#define FOR_RUNS(space) _Pragma("unroll") for (int u = 0; u < space::EACH; u += space::RUN)
#define PER_UNIT(space, type, name, ...) \
  type name[space::EACH];                \
  FOR_UNITS(space) name[u] = __VA_ARGS__

// Contiguous rows: one for each token, time or sequence, or just one.
template <class Element, int WIDTH> struct Array {
  Element* first;
  DEVICE Element* operator()(u32 row, int at) const { return first + ((u64)row * WIDTH + (u32)at); }
};

// Combines a value among WIDTH neighbouring lanes. Each gets the same bits.
template <int WIDTH, class Combine> DEVICE float across_lanes(float x, Combine combine) {
#pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2) x = combine(x, from_lane(x, threadIdx.x % 32 ^ distance));
  return x;
}

DEVICE void start_team() {
  if constexpr (CLUSTERED) cluster_sync();
  else __syncthreads();
}
// A block's shared memory must outlive the messages to and from it.
DEVICE void finish_team() {
  if constexpr (CLUSTERED) cluster_sync_unordered();
}

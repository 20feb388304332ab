// Who does what. A team of blocks holds all of W_hh between them, UNITS hidden units a block. It takes its sequences
// through time in tiles of up to 8, the width of an mma; a turn is one step of one tile.
//
// A block's threads have two roles. Multipliers hold the weights. Each cell thread has one unit of one sequence, and
// does its loads and stores while the multipliers work. The roles meet once a turn, so with several tiles each works
// on a different one.
#pragma once
#include "numbers.cuh"

constexpr int MULTIPLIERS = WARPS * 32, CELL_THREADS = CELL_WARPS * 32, THREADS = CELL_THREADS + MULTIPLIERS;
constexpr int BLOCKS = divide_up(HIDDEN, UNITS);
constexpr int ROWS = CELL_THREADS / UNITS < 8 ? CELL_THREADS / UNITS : 8;
// Steps by which L2 prefetches run ahead: more than a trip to DRAM.
constexpr int AHEAD = 4;

enum BarrierId { EACH_TURN = 1, AFTER_SENDING, AMONG_MULTIPLIERS };

struct Batch {
  const int* lengths;  // [sequences], longest first. Only if PACKED, like the next two
  const int* offsets;  // [steps]: the first token of each time
  const i64* order;    // each sequence's place in the states, or null
  int tokens, steps, sequences, directions;
  int rows, tiles;  // sequences in a tile, and tiles in a team
};

struct Turn {
  int step, tile;
  DEVICE Turn next(int tiles) const { return tile + 1 < tiles ? Turn{step, tile + 1} : Turn{step + 1, 0}; }
};

struct Thread {
  const Batch& batch;
  const int id;  // within its role
  const int lane = (u32)id % 32, warp = (u32)id / 32;
  const int rank = blockIdx.x % BLOCKS, team = blockIdx.x / BLOCKS;
  const int direction = team % batch.directions;
  const int first_sequence = team / batch.directions * batch.tiles * batch.rows;
  // Cell warps past the last row take no part.
  const int busy_cell_threads = divide_up(batch.rows * UNITS, 32) * 32, busy_threads = busy_cell_threads + MULTIPLIERS;

  DEVICE Thread(const Batch& batch, u32 id) : batch(batch), id(id) {}

  DEVICE int length_of(int sequence) const { return PACKED ? batch.lengths[sequence] : batch.steps; }
  DEVICE int team_steps() const { return length_of(first_sequence); }
  DEVICE void meet_other_role() const { wait_at<EACH_TURN>(busy_threads); }
};

struct CellThread : Thread {
  const int row = id / UNITS, local_unit = id % UNITS, unit = rank * UNITS + local_unit;
  const bool has_row = row < batch.rows, has_unit = has_row && unit < HIDDEN;

  DEVICE explicit CellThread(const Batch& batch) : Thread(batch, threadIdx.x) {}

  DEVICE int sequence(int tile) const { return first_sequence + tile * batch.rows + row; }
  DEVICE bool has_sequence(int tile) const { return has_row && sequence(tile) < batch.sequences; }
  // 0 where this thread is padding.
  DEVICE int length(int tile) const { return has_unit && has_sequence(tile) ? length_of(sequence(tile)) : 0; }

  // Every sequence starts at step 0, from whichever of its own ends.
  DEVICE int token(int tile, int step, int length, bool from_end) const {
    const int t = from_end ? (PACKED ? length : batch.steps) - 1 - step : step;
    return (PACKED ? batch.offsets[t] : t * batch.sequences) + sequence(tile);
  }
  // The offset of a sequence in [directions, sequences, HIDDEN].
  DEVICE i64 state_row(int tile) const {
    const i64 place = PACKED && batch.order ? batch.order[sequence(tile)] : sequence(tile);
    if (PACKED && (place < 0 || place >= batch.sequences)) abort_kernel();
    return ((i64)direction * batch.sequences + place) * HIDDEN;
  }
};

// A cell thread's place in each token's row of an array.
template <class Value> struct Column {
  Value* first;
  u32 row_bytes;
  DEVICE Value* operator[](u32 token) const { return (Value*)((char*)first + (u64)token * row_bytes); }

  // Of [directions, tokens, width], and of [tokens, directions, HIDDEN].
  DEVICE static Column by_direction(const CellThread& me, Value* array, int tokens, int width) {
    return {opaque(array + (i64)me.direction * tokens * width + me.unit), width * (u32)sizeof(Value)};
  }
  DEVICE static Column by_token(const CellThread& me, Value* array) {
    return {opaque(array + me.direction * HIDDEN + me.unit), me.batch.directions * HIDDEN * (u32)sizeof(Value)};
  }
};

// Gives x back in a way that the compiler cannot repeat, so it keeps x in a register.
DEVICE int pinned(int x) { return __float_as_uint(from_lane(__uint_as_float(x), threadIdx.x % 32)); }

// A thread's place in two buffers that take turns. Carried from turn to turn, it cannot be worked out afresh after
// each barrier, where a few instructions are a tenth of a short step.
template <class Value> struct Alternating {
  Value* now;
  int to_other;  // bytes
  DEVICE void swap() {
    now = (Value*)((char*)now + to_other);
    to_other = -to_other;
  }
};

// Where LENDS, registers move from the cell threads to the multipliers.
template <class Cells, class Multiply> DEVICE void take_role(const Batch& batch, Cells cells, Multiply multiply) {
  if (threadIdx.x < CELL_THREADS) {
    if constexpr (LENDS) lend_registers<CELL_REGISTERS>();
    if (const CellThread me(batch); me.id < me.busy_cell_threads) cells(me);
  } else {
    if constexpr (LENDS) take_registers<MULTIPLIER_REGISTERS>();
    multiply(Thread(batch, threadIdx.x - CELL_THREADS));
  }
}

// The maximum over cell threads that have the same sequence and the same 16 units, or more of them.
DEVICE u32 group_max(u32 x) {
  if (UNITS % 32 == 0) return warp_max(x);
  const bool upper = threadIdx.x & 16;
  const u32 of_lower = warp_max(upper ? 0 : x), of_upper = warp_max(upper ? x : 0);
  return upper ? of_upper : of_lower;
}

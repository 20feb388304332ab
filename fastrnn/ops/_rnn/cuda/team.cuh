// Who does what. A team of blocks holds all of W_hh between them, UNITS hidden units a block. It takes its sequences
// through time in tiles of up to 8, the width of an mma; a turn is one step of one tile. In the elementwise part of
// a turn, each thread has one unit of one sequence.
#pragma once
#include "hardware.cuh"

DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

constexpr int THREADS = WARPS * 32;
constexpr int BLOCKS = divide_up(HIDDEN, UNITS);
constexpr int ROWS = THREADS / UNITS < 8 ? THREADS / UNITS : 8;
// Steps by which L2 prefetches run ahead: more than a trip to DRAM.
constexpr int AHEAD = 4;

struct Batch {
  const int* lengths;  // [sequences], longest first. Only if PACKED, like the next two
  const int* offsets;  // [steps]: the first token of each time
  const i64* order;    // each sequence's place in the states, or null
  i64 tokens;
  int steps, sequences, directions;
  int rows, tiles;  // sequences in a tile, and tiles in a team
};

struct Thread {
  const Batch& batch;
  const int id = threadIdx.x, lane = id % 32, warp = id / 32;
  const int rank = blockIdx.x % BLOCKS, team = blockIdx.x / BLOCKS;
  const int direction = team % batch.directions;
  const int first_sequence = team / batch.directions * batch.tiles * batch.rows;
  const int row = id / UNITS, local_unit = id % UNITS, unit = rank * UNITS + local_unit;
  const bool has_row = row < batch.rows, has_unit = has_row && unit < HIDDEN;
  const bool warp_has_rows = warp * 32 < batch.rows * UNITS;

  DEVICE explicit Thread(const Batch& batch) : batch(batch) {}

  DEVICE int sequence(int tile) const { return first_sequence + tile * batch.rows + row; }
  DEVICE bool has_sequence(int tile) const { return has_row && sequence(tile) < batch.sequences; }
  DEVICE int length_of(int sequence) const { return PACKED ? batch.lengths[sequence] : batch.steps; }
  DEVICE int team_steps() const { return length_of(first_sequence); }
  // 0 where this thread is padding.
  DEVICE int length(int tile) const { return has_unit && has_sequence(tile) ? length_of(sequence(tile)) : 0; }

  // Every sequence starts at step 0, from whichever of its own ends.
  DEVICE i64 token(int tile, int step, int length, bool from_end) const {
    const int t = from_end ? length - 1 - step : step;
    return (PACKED ? batch.offsets[t] : (i64)t * batch.sequences) + sequence(tile);
  }
  // Offsets into [directions, tokens, gates, HIDDEN], [tokens, directions, HIDDEN] and [directions, sequences, HIDDEN].
  DEVICE i64 in_saved(i64 token, int gates = 1) const {
    return (direction * batch.tokens + token) * (gates * HIDDEN) + unit;
  }
  DEVICE i64 in_output(i64 token) const { return (token * batch.directions + direction) * HIDDEN + unit; }
  DEVICE i64 state_row(int tile) const {
    const i64 place = PACKED && batch.order ? batch.order[sequence(tile)] : sequence(tile);
    if (PACKED && (place < 0 || place >= batch.sequences)) abort_kernel();
    return ((i64)direction * batch.sequences + place) * HIDDEN;
  }
};

struct Turn {
  int step, tile;
  DEVICE Turn next(int tiles) const { return tile + 1 < tiles ? Turn{step, tile + 1} : Turn{step + 1, 0}; }
};

// The maximum over threads that have the same sequence and the same 16 units, or more of them.
DEVICE u32 group_max(u32 x) {
  if (UNITS % 32 == 0) return warp_max(x);
  const bool upper = threadIdx.x & 16;
  const u32 of_lower = warp_max(upper ? 0 : x), of_upper = warp_max(upper ? x : 0);
  return upper ? of_upper : of_lower;
}

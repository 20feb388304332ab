// W_hh as mma operands. A fragment is one 16×16 tile, spread over a warp as 16 bytes a lane. A short kernel gathers
// each warp's FRAGMENTS, so that the long one loads them with no masks and at any alignment. It also empties the
// mailboxes.
#pragma once
#include "numbers.cuh"
#include "team.cuh"

// The weight that a lane holds at some place in a fragment. Padding has a unit or a column past HIDDEN.
struct WeightPlace {
  int gate, unit, column, part;
};

struct WeightBuffer {
  uint4* fragments;  // [directions, BLOCKS, WARPS, FRAGMENTS, 32]
  Scale* scales;     // [directions, BLOCKS, WARPS]
};

struct GatherArguments {
  const Stored* w_hh[2];
  WeightBuffer out;
  uint4* mailboxes;
  i64 mailbox_vectors;
};

constexpr int GATHER_WARPS = 8, GATHER_THREADS = 32 * GATHER_WARPS;

// One block serves one warp of multipliers. locate(rank, warp, fragment, lane, lower, k) takes a lane's values as
// k = 0..3 in the upper and the lower half of the tile.
template <class Locate> DEVICE void gather_weights(const GatherArguments& a, Locate locate) {
  constexpr int EACH = divide_up(FRAGMENTS, GATHER_WARPS);
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32;
  const int warp = blockIdx.x % WARPS, rank = blockIdx.x / WARPS % BLOCKS;
  const Stored* w_hh = blockIdx.x < WARPS * BLOCKS ? a.w_hh[0] : a.w_hh[1];
  for (i64 i = blockIdx.x * GATHER_THREADS + threadIdx.x; i < a.mailbox_vectors; i += gridDim.x * GATHER_THREADS)
    a.mailboxes[i] = {};

  float values[EACH][8];
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i)
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int fragment = first + i * GATHER_WARPS;
      const WeightPlace at = locate(rank, warp, fragment, lane, e / 2 % 2, e / 4 * 2 + e % 2);
      const bool real = fragment < FRAGMENTS && at.unit < HIDDEN && at.column < HIDDEN;
      values[i][e] = real ? widen(w_hh[(at.gate * HIDDEN + at.unit) * HIDDEN + at.column]) : 0.f;
      largest = max(largest, magnitude(values[i][e]));
    }
  if (SCALED) {
    u32* of_warp = (u32*)shared_memory();
    of_warp[first] = warp_max(largest);
    __syncthreads();
    largest = warp_max(of_warp[lane % GATHER_WARPS]);
  }
  const Scale scale = Scale::to_fit(largest);
  if (threadIdx.x == 0) a.out.scales[blockIdx.x] = scale;

#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int fragment = first + i * GATHER_WARPS;
    const bool second = locate(rank, warp, fragment, lane, 0, 0).part;
    u16 v[8];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float x = values[i][e] * scale.up();
      v[e] = narrow(second ? second_part(x) : x);
    }
    if (fragment < FRAGMENTS)
      a.out.fragments[(blockIdx.x * FRAGMENTS + fragment) * 32 + lane] =
          {pair(v[0], v[1]), pair(v[2], v[3]), pair(v[4], v[5]), pair(v[6], v[7])};
  }
}

// A warp's fragments for the whole sequence: IN_REGISTERS of them there, and the others in shared memory. The two
// kinds alternate, so that loads overlap products.
class Weights {
  static constexpr int IN_SHARED = FRAGMENTS - IN_REGISTERS;
  DEVICE static constexpr int held_before(int fragment) { return fragment * IN_REGISTERS / FRAGMENTS; }
  DEVICE static constexpr bool is_held(int fragment) { return held_before(fragment + 1) > held_before(fragment); }

  uint4 held[IN_REGISTERS];
  uint4* overflow;

 public:
  struct Shared {
    uint4 fragments[IN_SHARED ? IN_SHARED * MULTIPLIERS : 1];
  };
  float unscale;

  DEVICE Weights(const WeightBuffer& buffer, Shared& shared, const Thread& me) : overflow(shared.fragments + me.id) {
    const int owner = (me.direction * BLOCKS + me.rank) * WARPS + me.warp;
    unscale = buffer.scales[owner].down();
#pragma unroll
    for (int f = 0; f < FRAGMENTS; ++f)
      (is_held(f) ? held[held_before(f)] : overflow[(f - held_before(f)) * MULTIPLIERS]) =
          buffer.fragments[(owner * FRAGMENTS + f) * 32 + me.lane];
  }

  // f must be known at compile time, or the registers would move to local memory.
  DEVICE uint4 operator[](int f) const {
    if (is_held(f)) return held[held_before(f)];
    return overflow[(f - held_before(f)) * MULTIPLIERS];
  }
};

// A warp's fragments as wgmma's left operand: the first HELD in registers, and the others in shared memory.
#pragma once
#include "fragments.cuh"
#include "grid.cuh"

template <int COUNT, int HELD> class WarpgroupWeights {
  uint4 held[HELD ? HELD : 1];
  u64 stored;

 public:
  struct Shared {
    uint4 tiles[WARPS / 4][COUNT > HELD ? COUNT - HELD : 1][2][64];
  };
  float unscale;

  DEVICE WarpgroupWeights(const WeightBuffer& buffer, Shared& shared, int owner, const Thread& me) {
    // After a shuffle the compiler knows that the lanes agree.
    const u32 group = __float_as_uint(from_lane(__uint_as_float(me.warp / 4), 0));
    stored = describe(shared.tiles[group][0][0], 64);
    unscale = buffer.scales[owner].down();
#pragma unroll
    for (int f = 0; f < COUNT; ++f) {
      const uint4 v = buffer.fragments[(owner * COUNT + f) * 32 + me.lane];
      if (f < HELD) held[f] = v;
      else
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ((u32*)&shared.tiles[group][f - HELD][i / 2][me.warp % 4 * 16 + i % 2 * 8])[me.lane] = element<u32>(v, i);
    }
  }

  // f must be known at compile time.
  template <int SUMS> DEVICE void multiply(float (&sums)[SUMS], int f, u64 right) const {
    if (f < HELD) wgmma<BF16>(sums, held[f], right);
    else wgmma<BF16>(sums, stored + (f - HELD) * 128, right);
  }
};

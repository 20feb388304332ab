// W_hh as fragments. Each warp of multipliers has FRAGMENTS, in the order [directions, BLOCKS, WARPS].
#pragma once
#include "fragments.cuh"
#include "team.cuh"

// The weight that a lane holds at some place in a fragment. Padding has a unit or a column past HIDDEN.
struct WeightPlace {
  int gate, unit, column, part;
};

struct GatherArguments {
  const Stored* w_hh[2];
  WeightBuffer out;
  uint4* mailboxes;
  i64 mailbox_vectors;
};

// locate(rank, warp, fragment, lane, lower, k) gives a WeightPlace.
template <class Locate> DEVICE void gather_weights(const GatherArguments& a, Locate locate) {
  const int warp = blockIdx.x % WARPS, rank = blockIdx.x / WARPS % BLOCKS;
  const Stored* w_hh = blockIdx.x < WARPS * BLOCKS ? a.w_hh[0] : a.w_hh[1];
  empty_mailboxes(a.mailboxes, a.mailbox_vectors);
  gather_fragments<FRAGMENTS>(
      a.out, blockIdx.x,
      [&](int fragment, int lane, int lower, int k) {
        const WeightPlace at = locate(rank, warp, fragment, lane, lower, k);
        const bool real = fragment < FRAGMENTS && at.unit < HIDDEN && at.column < HIDDEN;
        return real ? widen(w_hh[(at.gate * HIDDEN + at.unit) * HIDDEN + at.column]) : 0.f;
      },
      [&](int fragment, int lane) { return locate(rank, warp, fragment, lane, 0, 0).part; });
}

struct Weights : Fragments<FRAGMENTS, IN_REGISTERS, MULTIPLIERS> {
  DEVICE Weights(const WeightBuffer& buffer, Shared& shared, const Thread& me)
      : Fragments(buffer, shared, (me.direction * BLOCKS + me.rank) * WARPS + me.warp, me.id) {}
};

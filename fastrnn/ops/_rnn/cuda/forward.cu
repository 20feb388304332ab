// The recurrence. In a turn a block multiplies its rows of W_hh by the whole of h, applies the cell to its own units,
// and sends their new h to every block.
#include "cells.cuh"
#include "exchange.cuh"
#include "weights.cuh"

// The block's rows of W_hh, ordered [unit, gate], are dealt to the warps in M_TILES tiles each. Their columns are dealt
// in SPLITS ranges, so that a warp reads only that share of h. A slice of h is 64 bytes of each sequence.
constexpr int M_WARPS = WARPS / SPLITS, M_TILES = GATES * UNITS / 16 / M_WARPS;
constexpr int PER_VECTOR = 8 / PARTS, OWN_VECTORS = UNITS / PER_VECTOR;
constexpr int SLICES = divide_up(BLOCKS * OWN_VECTORS, 4 * SPLITS);
static_assert(M_WARPS * SPLITS == WARPS && M_TILES * M_WARPS * 16 == GATES * UNITS, "the warps must share evenly");
static_assert(FRAGMENTS == SLICES * 2 * M_TILES, "tiling.py disagrees");

// h, as [slice, 8 sequences, 4 vectors]: one load gives a lane its part of two products.
struct Inbox {
  static constexpr int VECTORS = SPLITS * SLICES * 32, PER_ROW = BLOCKS * OWN_VECTORS;
  static constexpr bool COMMON = true;
  DEVICE static int place(int row, int vector) { return vector / 4 * 32 + row * 4 + vector % 4; }
  DEVICE static bool holds(int i, int rows) { return i / 4 % 8 < rows && i / 32 * 4 + i % 4 < PER_ROW; }
};
using Exchange = EXCHANGE<Inbox>;

struct alignas(16) State {
  float h, c;
  Scale scale;  // of the h that was sent
};

using Products = float[SPLITS][ROWS][GATES * UNITS + 4];  // The 4 spreads a warp's stores over the banks.

struct Shared {
  Weights::Shared weights;
  Exchange::Shared exchange;
  uint4 outbox[ROWS * OWN_VECTORS];
  // A cluster receives with no block-wide barrier, so quick warps fill one while slow ones still read the other.
  alignas(16) Products products[CLUSTERED ? 2 : 1];
};
struct Tile {
  Exchange::Tile exchange;
  State states[THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Tile) <= TILE_BYTES, "tiling.py disagrees");

struct Arguments {
  Batch batch;
  WeightBuffer weights;
  uint4* mailboxes;
  const Stored *b_ih[2], *b_hh[2], *h0, *c0;  // each may be null
  Stored* gates;                              // comes as the input product, and leaves as the sums z if saving
  Stored *y, *h_n, *c_n;
  Stored *extra, *old_h;  // null unless saving for backward
};

KERNEL(GATHER_WARPS * 32) gather(const GatherArguments a) {
  gather_weights(a, [](int rank, int warp, int fragment, int lane, int lower, int k) {
    const int tile = fragment % M_TILES, half = fragment / M_TILES % 2, slice = fragment / M_TILES / 2;
    const int row = (warp % M_WARPS * M_TILES + tile) * 16 + lane / 4 * 2 + lower;
    const int vector = (warp / M_WARPS * SLICES + slice) * 4 + lane % 4;
    return WeightPlace{row % GATES, rank * UNITS + row / GATES, vector * PER_VECTOR + (EXACT ? 0 : half * 4) + k,
                       EXACT && half};
  });
}

DEVICE void multiply(const Thread& me, const Weights& w, const uint4* h, Products& products) {
  constexpr bool TWO_CHAINS = M_TILES < 4;  // It takes four independent sums to hide an mma's latency.
  const int split = me.warp / M_WARPS;
  float first[M_TILES][4] = {}, second[M_TILES][4] = {};
#pragma unroll
  for (int s = 0; s < SLICES; ++s) {
    const uint4 v = h[(split * SLICES + s) * 32 + me.lane];
    const uint2 front{v.x, v.y}, back{v.z, v.w};
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) {
      const uint4 a = w[s * 2 * M_TILES + m], b = w[(s * 2 + 1) * M_TILES + m];
      if (EXACT) {
        // Tensor cores round toward zero, and a long chain of their sums would be biased.
        float term[4] = {};
        mma(term, a, front);
        for (int j = 0; j < 4; ++j) first[m][j] += term[j];
        mma(second[m], a, back);
        mma(second[m], b, front);
      } else {
        mma(first[m], a, front);
        mma(TWO_CHAINS ? second[m] : first[m], b, back);
      }
    }
  }
#pragma unroll
  for (int m = 0; m < M_TILES; ++m)
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const auto total = [&](int j) {
        const float rest = EXACT ? second[m][j] / SECOND_PART_SCALE : TWO_CHAINS ? second[m][j] : -0.f;
        return (first[m][j] + rest) * w.unscale;
      };
      const int row = me.lane % 4 * 2 + n, at = (me.warp % M_WARPS * M_TILES + m) * 16 + me.lane / 4 * 2;
      if (row < me.batch.rows) *(float2*)&products[split][row][at] = {total(n), total(n + 2)};
    }
}

// Sends this warp's h for the given turn.
DEVICE void publish(const Thread& me, Exchange& exchange, Shared& shared, Tile& tile, Turn turn, float h) {
  const int vector = me.local_unit / PER_VECTOR, element = me.local_unit % PER_VECTOR;
  if (me.has_row) {
    uint4* place = &shared.outbox[me.row * OWN_VECTORS + vector];
    if (BLOCKS == 1) place = (uint4*)&tile.exchange + Inbox::place(me.row, vector);
    const auto put = [&](int at, float x) {
      ((u16*)place)[at] = narrow(Exchange::TAKES_A_BIT && at == 6 ? one_bit_shorter(x) : x);
    };
    put(element, h);
    if (EXACT) put(element + 4, second_part(h));
  }
  if (BLOCKS == 1) return;

  __syncwarp();
  constexpr int PIECES = 32 / PER_VECTOR, RECEIVERS = CLUSTERED ? BLOCKS : 1;
  const int piece = me.warp * PIECES + me.lane % PIECES, row = piece / OWN_VECTORS;
  if (row >= me.batch.rows) return;
  const uint4 v = shared.outbox[piece];
#pragma unroll
  for (int first = 0; first < RECEIVERS; first += 32 / PIECES)
    if (const int i = first + me.lane / PIECES; i < RECEIVERS)  // Each block starts with another receiver.
      exchange.send(tile.exchange, turn, (me.rank + 1 + i) % BLOCKS,
                    Inbox::place(row, me.rank * OWN_VECTORS + piece % OWN_VECTORS), v);
}

// The scale for any h that a step can produce from an h0 of at most `largest`.
DEVICE Scale scale_after_a_step(Scale of_h0) {
  const Scale of_one = Scale::to_fit(magnitude(1.f));
  return Cell::KEEPS_H && of_h0.exponent > of_one.exponent ? of_h0 : of_one;
}

DEVICE State initial_state(const Thread& me, const Arguments& a, int tile) {
  State state{};
  u32 largest = 0;
  if (me.has_sequence(tile)) {
    const i64 row = me.state_row(tile);
    if (me.has_unit) state = {load_or_zero(a.h0, row + me.unit), load_or_zero(a.c0, row + me.unit)};
    if (SCALED && a.h0)
#pragma unroll 16
      for (int j = me.id % 16; j < HIDDEN; j += 16) largest = max(largest, magnitude(widen(a.h0[row + j])));
  }
  state.scale = Scale::to_fit(SCALED ? group_max(largest) : 0);
  return state;
}

// What a turn reads from global memory, fetched during the turn before.
struct Input {
  int length;
  i64 token;
  Stored from_x[GATES];
};

DEVICE Input fetch(const Thread& me, const Arguments& a, Turn turn) {
  Input in{me.length(turn.tile)};
  if (turn.step < in.length) {
    in.token = me.token(turn.tile, turn.step, in.length, me.direction);
    const Stored* gates = a.gates + me.in_saved(in.token, GATES);
#pragma unroll
    for (int g = 0; g < GATES; ++g) in.from_x[g] = gates[g * HIDDEN];
  }
  if (turn.step < in.length - AHEAD) {
    const i64 later = me.token(turn.tile, turn.step + AHEAD, in.length, me.direction);
    prefetch(a.gates + me.in_saved(later, GATES) + me.lane % GATES * HIDDEN);
  }
  return in;
}

TEAM_KERNEL recur(const Arguments a) {
  const Thread me(a.batch);
  Shared& shared = *(Shared*)shared_memory();
  Tile* const tiles = (Tile*)(&shared + 1);
  const Weights w(a.weights, shared.weights, me);
  Exchange exchange(shared.exchange, a.mailboxes, me);
  for (int t = 0; t < a.batch.tiles; ++t) exchange.prepare(tiles[t].exchange);

  float bias[4] = {};
  if (me.has_unit)
#pragma unroll
    for (int g = 0; g < GATES; ++g) {
      bias[g] += load_or_zero(me.direction ? a.b_ih[1] : a.b_ih[0], g * HIDDEN + me.unit);
      bias[Cell::hidden_sum(g)] += load_or_zero(me.direction ? a.b_hh[1] : a.b_hh[0], g * HIDDEN + me.unit);
    }
  Input coming = fetch(me, a, {0, 0});
  exchange.synchronize();

  for (int t = 0; t < a.batch.tiles; ++t) {
    const State state = tiles[t].states[me.id] = initial_state(me, a, t);
    publish(me, exchange, shared, tiles[t], {0, t}, state.h * state.scale.up());
    __syncthreads();
  }

  const int steps = me.team_steps();
  int filling = 0;
  for (Turn turn{0, 0}; turn.step < steps; turn = turn.next(a.batch.tiles), filling ^= CLUSTERED) {
    Tile& tile = tiles[turn.tile];
    Products& products = shared.products[filling];
    const Input in = coming;
    float z[4] = {bias[0], bias[1], bias[2], bias[3]};
    State old{};
    if (me.warp_has_rows) {
#pragma unroll
      for (int g = 0; g < GATES; ++g) compute_now(z[g] += widen(in.from_x[g]));
      old = tile.states[me.id];
      coming = fetch(me, a, turn.next(a.batch.tiles));
    }

    multiply(me, w, exchange.receive(tile.exchange, turn), products);
    __syncthreads();

    const bool running = turn.step < in.length;
    State state{0, old.c, scale_after_a_step(old.scale)};
    if (running) {
#pragma unroll
      for (int g = 0; g < GATES; ++g) {
        float from_h = products[0][me.row][me.local_unit * GATES + g];
#pragma unroll
        for (int s = 1; s < SPLITS; ++s) from_h += products[s][me.row][me.local_unit * GATES + g];
        z[Cell::hidden_sum(g)] += from_h * old.scale.down();
      }
      state.h = old.h;
      Cell::step(z, state.h, state.c);
    }
    if (turn.step + 1 < steps)
      publish(me, exchange, shared, tile, {turn.step + 1, turn.tile}, state.h * state.scale.up());

    if (running) {
      tile.states[me.id] = state;
      store(a.y[me.in_output(in.token)], state.h);
      if (a.extra) {
        Stored* gates = a.gates + me.in_saved(in.token, GATES);
#pragma unroll
        for (int g = 0; g < GATES; ++g) store(gates[g * HIDDEN], z[g]);
        store(a.extra[me.in_saved(in.token)], Cell::extra(z, old.c));
        store(a.old_h[me.in_saved(in.token)], old.h);
      }
      if (turn.step + 1 == in.length) {
        const i64 at = me.state_row(turn.tile) + me.unit;
        store(a.h_n[at], state.h);
        if (a.c_n) store(a.c_n[at], state.c);
      }
    }
  }
  exchange.synchronize();  // A block's shared memory must outlive the messages to and from it.
}

// The recurrence run back. In a turn a block finds dz for its own units, multiplies that by its rows of W_hh, and
// sends each block its share of the dh that results. That moves less than sending all of dz to every block would,
// and lets each block scale its own dz.
#include "cells.cuh"
#include "exchange.cuh"
#include "weights.cuh"

// A chunk is as many columns of W_hh as leave each lane a whole vector of dh for a sequence. A job is one chunk times
// one of SPLITS ranges of the block's units, which come in groups of 16. Jobs are dealt to the warps in turn.
constexpr int PER_VECTOR = 16 / sizeof(Stored), M_TILES = PER_VECTOR / 2, CHUNK = 8 * PER_VECTOR;
constexpr int CHUNKS = divide_up(BLOCKS * UNITS, CHUNK), JOBS = CHUNKS * SPLITS, JOBS_EACH = divide_up(JOBS, WARPS);
constexpr int GROUPS = UNITS / 16 / SPLITS, OWN_VECTORS = UNITS / PER_VECTOR, SHARES = BLOCKS * SPLITS;
static_assert(GROUPS * SPLITS * 16 == UNITS, "the splits must be even");
static_assert(FRAGMENTS == JOBS_EACH * GROUPS * GATES * PARTS * M_TILES, "tiling.py disagrees");

// Terms of dh, as Stored[SHARES, ROWS, UNITS].
struct Inbox {
  static constexpr int VECTORS = SHARES * ROWS * OWN_VECTORS, PER_ROW = SHARES * OWN_VECTORS;
  static constexpr bool COMMON = false;
  DEVICE static bool holds(int i, int rows) { return i / OWN_VECTORS % ROWS < rows; }
};
using Exchange = EXCHANGE<Inbox>;

struct alignas(8) State {
  float dh, dc;
};

// dz as the right operand. Lane 4g + c ends up with columns 2c and 2c + 1, which hold sequences c and c + 4, so
// that each of its two sends is contiguous across the warp.
struct alignas(16) Operand {
  static constexpr int WIDTH = GATES == 4 ? 80 : 48;  // [unit, gate], padded to spread loads over the banks
  u16 dz[UNITS / 16][PARTS][8][WIDTH];
  float2 unscale[UNITS / 16][4];
  DEVICE static int column(int row) { return row % 4 * 2 + row / 4; }
};

struct Shared {
  Weights::Shared weights;
  Exchange::Shared exchange;
  Operand operands[2];  // One is filled while slower warps still read the other.
};
struct alignas(16) Tile {
  Exchange::Tile exchange;
  State states[THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Tile) <= TILE_BYTES, "tiling.py disagrees");

struct Arguments {
  Batch batch;
  WeightBuffer weights;
  uint4* mailboxes;
  const Stored *gates, *extra, *old_h;
  const Stored *dy, *dh_n, *dc_n;  // each may be null
  Stored* dz;                      // [directions, tokens, 4, HIDDEN]
  Stored *dh0, *dc0;               // each may be null
  float* d_biases;                 // [teams, rows, 2, GATES, HIDDEN]: terms of b_ih's and b_hh's gradients, or null
};

KERNEL(GATHER_WARPS * 32) gather(const GatherArguments a) {
  gather_weights(a, [](int rank, int warp, int fragment, int lane, int lower, int k) {
    const int tile = fragment % M_TILES, part = fragment / M_TILES % PARTS, slice = fragment / M_TILES / PARTS;
    const int job = slice / GATES / GROUPS * WARPS + warp, group = job / CHUNKS * GROUPS + slice / GATES % GROUPS;
    const int at = slice % GATES * 16 + lane % 4 * 4 + k;
    const int unit = job < JOBS ? rank * UNITS + group * 16 + at / GATES : HIDDEN;
    return WeightPlace{at % GATES, unit, job % CHUNKS * CHUNK + lane / 4 * PER_VECTOR + tile * 2 + lower, part};
  });
}

// Gradients span far more than fp16 does, so each turn, sequence and group has a scale of its own.
DEVICE void fill(const Thread& me, Operand& operand, const float (&dz)[4]) {
  u32 largest = 0;
#pragma unroll
  for (int g = 0; g < GATES; ++g) largest = max(largest, magnitude(dz[Cell::hidden_sum(g)]));
  const Scale scale = Scale::to_fit(SCALED ? group_max(largest) : 0);
  if (!me.has_row) return;

  const int group = me.local_unit / 16, column = Operand::column(me.row);
  if (SCALED && me.id % 16 == 0) ((float*)operand.unscale[group])[column] = scale.down();
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    u16 v[4];
#pragma unroll
    for (int g = 0; g < GATES; ++g) {
      const float x = dz[Cell::hidden_sum(g)] * scale.up();
      v[g] = narrow(part ? second_part(x) : x);
    }
    u16* place = &operand.dz[group][part][column][me.id % 16 * GATES];
    if (GATES == 4) *(uint2*)place = {pair(v[0], v[1]), pair(v[2], v[3])};
    else for (int g = 0; g < GATES; ++g) place[g] = v[g];
  }
}

DEVICE uint4 as_vector(const float (&x)[4]) {
  return {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])};
}
DEVICE uint4 as_vector(const float (&x)[8]) {
  const float before_last = Exchange::TAKES_A_BIT ? one_bit_shorter(x[6]) : x[6];
  const auto two = [](float low, float high) { return pair(narrow(low), narrow(high)); };
  return {two(x[0], x[1]), two(x[2], x[3]), two(x[4], x[5]), two(before_last, x[7])};
}

DEVICE void multiply_and_send(const Thread& me, const Weights& w, const Operand& operand, Exchange& exchange,
                              Tile& tile, Turn turn) {
#pragma unroll
  for (int i = 0; i < JOBS_EACH; ++i) {
    const int job = i * WARPS + me.warp, split = SPLITS == 1 ? 0 : job / CHUNKS;
    if ((i + 1) * WARPS > JOBS && job >= JOBS) break;

    float total[M_TILES][4] = {};
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
      const int group = split * GROUPS + j;
      float first[M_TILES][4] = {}, second[M_TILES][4] = {};
#pragma unroll
      for (int s = 0; s < GATES; ++s) {
        const auto dz = [&](int part) {
          return *(const uint2*)&operand.dz[group][part][me.lane / 4][s * 16 + me.lane % 4 * 4];
        };
        const uint2 front = dz(0), back = dz(PARTS - 1);
#pragma unroll
        for (int m = 0; m < M_TILES; ++m) {
          const int fragment = ((i * GROUPS + j) * GATES + s) * PARTS * M_TILES + m;
          const uint4 a = w[fragment];
          mma(SCALED ? first[m] : total[m], a, front);
          if (EXACT) {
            mma(second[m], a, back);
            mma(second[m], w[fragment + M_TILES], front);
          }
        }
      }
      if (SCALED) {
        const float2 unscale = operand.unscale[group][me.lane % 4];
#pragma unroll
        for (int e = 0; e < M_TILES * 4; ++e) {
          const float sum = first[e / 4][e % 4] + (EXACT ? second[e / 4][e % 4] / SECOND_PART_SCALE : -0.f);
          total[e / 4][e % 4] += sum * w.unscale * (e % 2 ? unscale.y : unscale.x);
        }
      }
    }

    const int vector = job % CHUNKS * 8 + me.lane / 4, to = vector / OWN_VECTORS;
#pragma unroll
    for (int n = 0; n < (ROWS > 4 ? 2 : 1); ++n) {
      float dh[PER_VECTOR];
#pragma unroll
      for (int e = 0; e < PER_VECTOR; ++e) dh[e] = total[e / 2][e % 2 * 2 + n];
      const int row = me.lane % 4 + 4 * n, share = me.rank * SPLITS + split;
      if (row < me.batch.rows && to < BLOCKS)
        exchange.send(tile.exchange, turn, to, (share * ROWS + row) * OWN_VECTORS + vector % OWN_VECTORS,
                      as_vector(dh));
    }
  }
}

DEVICE float sum_of_shares(const Thread& me, const uint4* inbox) {
  float sums[4] = {-0.f, -0.f, -0.f, -0.f};  // Unlike +0, adding these costs nothing.
#pragma unroll
  for (int s = 0; s < SHARES; ++s) sums[s % 4] += widen(((const Stored*)inbox)[s * ROWS * UNITS + me.id]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// What a turn reads from global memory, fetched during the turn before.
struct Input {
  int length;
  i64 token;
  Stored z[GATES], extra, old_h, dy;
};

DEVICE Input fetch(const Thread& me, const Arguments& a, Turn turn) {
  Input in{me.length(turn.tile)};
  if (turn.step < in.length) {
    in.token = me.token(turn.tile, turn.step, in.length, !me.direction);
    const Stored* gates = a.gates + me.in_saved(in.token, GATES);
#pragma unroll
    for (int g = 0; g < GATES; ++g) in.z[g] = gates[g * HIDDEN];
    in.extra = a.extra[me.in_saved(in.token)];
    if (Cell::KEEPS_H) in.old_h = a.old_h[me.in_saved(in.token)];
    if (a.dy) in.dy = a.dy[me.in_output(in.token)];
  }
  if (turn.step < in.length - AHEAD) {
    const i64 later = me.token(turn.tile, turn.step + AHEAD, in.length, !me.direction);
    prefetch(a.gates + me.in_saved(later, GATES) + me.lane % GATES * HIDDEN);
    prefetch(a.extra + me.in_saved(later));
    if (Cell::KEEPS_H) prefetch(a.old_h + me.in_saved(later));
    if (a.dy) prefetch(a.dy + me.in_output(later));
  }
  return in;
}

TEAM_KERNEL recur(const Arguments a) {
  const Thread me(a.batch);
  Shared& shared = *(Shared*)shared_memory();
  Tile* const tiles = (Tile*)(&shared + 1);
  const Weights w(a.weights, shared.weights, me);
  Exchange exchange(shared.exchange, a.mailboxes, me);
  for (int t = 0; t < a.batch.tiles; ++t) {
    exchange.prepare(tiles[t].exchange);
    State state{};
    if (me.length(t)) {
      const i64 at = me.state_row(t) + me.unit;
      state = {load_or_zero(a.dh_n, at), load_or_zero(a.dc_n, at)};
    }
    tiles[t].states[me.id] = state;
  }
  Input coming = fetch(me, a, {0, 0});
  exchange.synchronize();

  float d_bias[4] = {};
  int filling = 0;
  // A sequence's last products give dh0, which arrives one step past its end.
  const int steps = me.team_steps();
  for (Turn turn{0, 0}; turn.step <= steps; turn = turn.next(a.batch.tiles), filling ^= 1) {
    Tile& tile = tiles[turn.tile];
    const Input in = coming;
    float slopes[Cell::SLOPES] = {}, dz[4] = {};
    State state{};
    if (me.warp_has_rows) {
      float z[GATES];
#pragma unroll
      for (int g = 0; g < GATES; ++g) z[g] = widen(in.z[g]);
      Cell::slopes(z, widen(in.extra), widen(in.old_h), slopes);
#pragma unroll
      for (float& slope : slopes) compute_now(slope);
      state = tile.states[me.id];
      compute_now(state.dh += widen(in.dy));
      coming = fetch(me, a, turn.next(a.batch.tiles));
    }

    if (turn.step > 0) {
      const uint4* inbox = exchange.receive(tile.exchange, {turn.step - 1, turn.tile});
      if (me.has_row) state.dh += sum_of_shares(me, inbox);
    }
    const bool running = turn.step < in.length;
    if (running) Cell::step_back(slopes, state.dh, state.dc, dz);
    if (me.warp_has_rows) fill(me, shared.operands[filling], dz);
    __syncthreads();
    if (turn.step < steps) multiply_and_send(me, w, shared.operands[filling], exchange, tile, turn);

    if (running) {
      tile.states[me.id] = state;
      Stored* out = a.dz + me.in_saved(in.token, 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        store(out[j * HIDDEN], dz[j]);
        d_bias[j] += dz[j];
      }
    } else if (turn.step == in.length && in.length && a.dh0) {
      const i64 at = me.state_row(turn.tile) + me.unit;
      store(a.dh0[at], state.dh);
      if (a.dc0) store(a.dc0[at], state.dc);
    }
  }

  if (me.has_unit && a.d_biases) {
    float* out = a.d_biases + ((i64)me.team * a.batch.rows + me.row) * 2 * GATES * HIDDEN + me.unit;
#pragma unroll
    for (int g = 0; g < GATES; ++g) {
      out[g * HIDDEN] = d_bias[g];
      out[(GATES + g) * HIDDEN] = d_bias[Cell::hidden_sum(g)];
    }
  }
  exchange.synchronize();  // A block's shared memory must outlive the messages to and from it.
}

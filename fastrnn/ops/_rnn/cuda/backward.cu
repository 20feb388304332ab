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
  Operand operands[2];  // The cell threads fill one while the multipliers read the other.
};
struct alignas(16) Tile {
  Exchange::Tile exchange;
  State states[CELL_THREADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Tile) <= TILE_BYTES, "tiling.py disagrees");

struct Arguments {
  Batch batch;
  Weights::Source weights;
  uint4* mailboxes;
  const Stored* saved;             // [directions, tokens, row]
  const Stored *dy, *dh_n, *dc_n;  // each may be null
  Stored* dz;                      // [directions, dz_rows, 4, HIDDEN]
  Stored *dh0, *dc0;               // each may be null
  float* bias_terms;               // [teams of a direction, rows, directions, 4, HIDDEN]: sums of dz, or null
  int row, dz_rows;
};

DEVICE WeightPlace locate(int rank, int warp, int fragment, int lane, int lower, int k) {
  const int tile = fragment % M_TILES, part = fragment / M_TILES % PARTS, slice = fragment / M_TILES / PARTS;
  const int job = slice / GATES / GROUPS * WARPS + warp, group = job / CHUNKS * GROUPS + slice / GATES % GROUPS;
  const int at = slice % GATES * 16 + lane % 4 * 4 + k;
  const int unit = job < JOBS ? rank * UNITS + group * 16 + at / GATES : HIDDEN;
  return {at % GATES, unit, job % CHUNKS * CHUNK + lane / 4 * PER_VECTOR + tile * 2 + lower, part};
}

// Gradients span far more than fp16 does, so each turn, sequence and group has a scale of its own.
DEVICE void fill(const CellThread& me, u16* place, float* unscale, const float (&dz)[4]) {
  u32 largest = 0;
#pragma unroll
  for (int g = 0; g < GATES; ++g) largest = max(largest, magnitude(dz[Cell::hidden_sum(g)]));
  const Scale scale = Scale::to_fit(SCALED ? group_max(largest) : 0);
  if (SCALED) *unscale = scale.down();
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    u16 v[4];
#pragma unroll
    for (int g = 0; g < GATES; ++g) {
      const float x = dz[Cell::hidden_sum(g)] * scale.up();
      v[g] = narrow(part ? second_part(x) : x);
    }
    u16* of_part = place + part * 8 * Operand::WIDTH;
    if (GATES == 4) *(uint2*)of_part = {pair(v[0], v[1]), pair(v[2], v[3])};
    else for (int g = 0; g < GATES; ++g) of_part[g] = v[g];
  }
}

DEVICE uint4 as_vector(const float (&x)[8]) {
  const float before_last = Exchange::POLLS ? one_bit_shorter(x[6]) : x[6];
  return {narrow(x[0], x[1]), narrow(x[2], x[3]), narrow(x[4], x[5]), narrow(before_last, x[7])};
}

// Groups that group_max() gives one scale share their sums, except where long chains of them would be biased.
constexpr int SPAN = !SCALED ? GROUPS : !EXACT && UNITS % 32 == 0 && GROUPS % 2 == 0 ? 2 : 1;
// Jobs done together. It takes four independent sums to hide an mma's latency.
constexpr int TOGETHER = M_TILES < 4 && !EXACT && SPAN == GROUPS && JOBS_EACH % 2 == 0 ? 2 : 1;
constexpr int SUMS = TOGETHER * M_TILES;

DEVICE int split_of(int job) { return SPLITS == 1 ? 0 : min(job / CHUNKS, SPLITS - 1); }

// This warp's jobs from the i-th on. own_dz and own_unscale are the lane's places in an Operand.
DEVICE void multiply(const Thread& me, const Weights& w, const u16* own_dz, const float2* own_unscale, int i,
                     float (&total)[SUMS][4]) {
  const auto group = [&](int sum, int j) { return split_of((i + sum / M_TILES) * WARPS + me.warp) * GROUPS + j; };
#pragma unroll
  for (int start = 0; start < GROUPS; start += SPAN) {
    float first[SUMS][4] = {}, second[SUMS][4] = {};
#pragma unroll
    for (int slice = start * GATES; slice < (start + SPAN) * GATES; ++slice)
#pragma unroll
      for (int m = 0; m < SUMS; ++m) {
        const u16* dz = own_dz + group(m, slice / GATES) * PARTS * 8 * Operand::WIDTH + slice % GATES * 16;
        const int fragment = ((i + m / M_TILES) * GROUPS * GATES + slice) * PARTS * M_TILES + m % M_TILES;
        const uint4 a = w[fragment];
        mma(first[m], a, *(const uint2*)dz);
        if (EXACT) {
          mma(second[m], a, *(const uint2*)(dz + 8 * Operand::WIDTH));
          mma(second[m], w[fragment + M_TILES], *(const uint2*)dz);
        }
      }
#pragma unroll
    for (int e = 0; e < SUMS * 4; ++e) {
      float sum = first[e / 4][e % 4] + (EXACT ? second[e / 4][e % 4] / SECOND_PART_SCALE : -0.f);
      if (SCALED) {
        const float2 unscale = own_unscale[group(e / 4, start) * 4];
        sum = sum * w.unscale * (e % 2 ? unscale.y : unscale.x);
      }
      total[e / 4][e % 4] = start ? total[e / 4][e % 4] + sum : sum;
    }
  }
}

DEVICE void multiply_and_send(const Thread& me, const Weights& w, const u16* own_dz, const float2* own_unscale,
                              Exchange& exchange, Tile& tile, Turn turn) {
#pragma unroll
  for (int i = 0; i < JOBS_EACH; i += TOGETHER) {
    if ((i + 1) * WARPS > JOBS && i * WARPS + me.warp >= JOBS) break;
    float total[SUMS][4];
    multiply(me, w, own_dz, own_unscale, i, total);
#pragma unroll
    for (int k = 0; k < TOGETHER; ++k) {
      const int job = (i + k) * WARPS + me.warp, share = me.rank * SPLITS + split_of(job);
      const int vector = job % CHUNKS * 8 + me.lane / 4, to = vector / OWN_VECTORS;
      const bool real = ((i + k + 1) * WARPS <= JOBS || job < JOBS) && to < BLOCKS;
#pragma unroll
      for (int n = 0; n < (ROWS > 4 ? 2 : 1); ++n) {
        float dh[PER_VECTOR];
#pragma unroll
        for (int e = 0; e < PER_VECTOR; ++e) dh[e] = total[k * M_TILES + e / 2][e % 2 * 2 + n];
        const int row = me.lane % 4 + 4 * n;
        exchange.send(real && row < me.batch.rows, tile.exchange, turn, to,
                      (share * ROWS + row) * OWN_VECTORS + vector % OWN_VECTORS, as_vector(dh));
      }
    }
  }
  exchange.sent();
}

// A sequence's last products give dh0, which arrives one step past its end, so both roles take that step too.
DEVICE void multipliers(const Thread& me, const Arguments& a, Shared& shared, Tile* tiles) {
  const Weights w(a.weights, shared.weights, me);
  Exchange exchange(shared.exchange, a.mailboxes, me);
  const int steps = me.team_steps();
  Alternating<const u16> dz{&shared.operands[0].dz[0][0][me.lane / 4][me.lane % 4 * 4], sizeof(Operand)};
  Alternating<const float2> unscale{&shared.operands[0].unscale[0][me.lane % 4], sizeof(Operand)};
  for (Turn turn{0, 0}; turn.step <= steps; turn = turn.next(a.batch.tiles), dz.swap(), unscale.swap()) {
    me.meet_other_role();
    if (turn.step < steps) multiply_and_send(me, w, dz.now, unscale.now, exchange, tiles[turn.tile], turn);
  }
}

// The terms of a cell thread's dh, which the blocks sent in a turn. Other work fits between ask() and sum().
template <class InShared, bool EARLY> struct Shares {
  const CellThread& me;
  InShared& exchange;

  DEVICE Shares(const CellThread& me, InShared& exchange) : me(me), exchange(exchange) {}
  DEVICE void ask(Turn) {}
  DEVICE float sum(Tile& tile, Turn turn) {
    const Stored* terms = (const Stored*)exchange.receive(tile.exchange, turn) + (me.has_row ? me.id : 0);
    float sums[4] = {-0.f, -0.f, -0.f, -0.f};  // Unlike +0, adding these costs nothing.
#pragma unroll
    for (int s = 0; s < SHARES; ++s) sums[s % 4] += widen(terms[s * ROWS * UNITS]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

// A warp polls for its own units alone, which are PIECES vectors of each share. Lanes with the same piece add up
// different shares, and then halve their vectors between them until each has one value.
template <bool EARLY> struct Shares<Mailbox<Inbox>, EARLY> {
  static constexpr int PIECES = 32 / PER_VECTOR;
  const CellThread& me;
  Mailbox<Inbox>& mailbox;
  mail::Poll<divide_up(SHARES, PER_VECTOR), POLLS_AT_ONCE> poll;

  DEVICE Shares(const CellThread& me, Mailbox<Inbox>& mailbox) : me(me), mailbox(mailbox) {}
  DEVICE bool is_sent(int j) const {
    return (j + 1) * PER_VECTOR <= SHARES || j * PER_VECTOR + me.lane / PIECES < SHARES;
  }
  DEVICE auto places(Turn turn) const {
    const int piece = min(me.warp * PIECES + me.lane % PIECES, me.batch.rows * OWN_VECTORS - 1);
    const int first = me.lane / PIECES * ROWS * OWN_VECTORS + piece;
    return mailbox.places<PER_VECTOR * ROWS * OWN_VECTORS>(turn, first, [this](int j) { return is_sent(j); });
  }

  DEVICE void ask(Turn turn) {
    if (EARLY) poll.start(places(turn));
  }
  DEVICE float sum(Tile&, Turn turn) {
    const auto address = places(turn);
    // The second test always holds. Without its branch, ptxas may put off the last load until the others are back.
    if (!EARLY && me.batch.tiles == 1) {
      mailbox.wait_for_own_stores();
      poll.start(address);
    }
    float sums[PER_VECTOR] = {};
    poll.finish(turn.step, address, [&](int j, uint4 v) {
      if (!is_sent(j)) return;
      const u32 words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int e = 0; e < PER_VECTOR; ++e) sums[e] += from_bits(SCALED ? words[e] : words[e / 2] >> e % 2 * 16);
    });
#pragma unroll
    for (int half = PER_VECTOR / 2; half > 0; half /= 2)
#pragma unroll
      for (int e = 0; e < half; ++e) {
        const bool upper = me.lane & half * PIECES;
        const float kept = upper ? sums[e + half] : sums[e], given = upper ? sums[e] : sums[e + half];
        sums[e] = kept + from_lane(given, me.lane ^ half * PIECES);
      }
    return from_lane(sums[0], me.lane % PER_VECTOR * PIECES + me.lane / PER_VECTOR);
  }
};

// What a turn reads from global memory, fetched during the turn before.
struct Input {
  static constexpr int PARTS_READ = Cell::KEEPS_H ? SAVED_PARTS : OLD_H_PART;
  int length, token;
  u32 parts[SAVED_PARTS], dy;

  DEVICE void fetch(const CellThread& me, Column<const Stored> saved, Column<const Stored> dys, bool has_dy,
                    Turn turn) {
    length = me.length(turn.tile);
    if (turn.step < length) {
      token = me.token(turn.tile, turn.step, length, !me.direction);
#pragma unroll
      for (int p = 0; p < PARTS_READ; ++p) parts[p] = load_bits(saved[token] + p * HIDDEN);
      if (has_dy) dy = load_bits(dys[token]);
    }
    if (turn.step < length - AHEAD) {
      const int later = me.token(turn.tile, turn.step + AHEAD, length, !me.direction);
      prefetch(saved[later] + me.lane % PARTS_READ * HIDDEN);
      if (has_dy) prefetch(dys[later]);
    }
  }
};

template <bool EARLY> DEVICE void run_cells(const CellThread& me, const Arguments& a, Shared& shared, Tile* tiles) {
  Exchange exchange(shared.exchange, a.mailboxes, me);
  Shares<Exchange, EARLY> shares(me, exchange);
  const auto saved = Column<const Stored>::by_direction(me, a.saved, a.batch.tokens, a.row);
  const auto dy = Column<const Stored>::by_token(me, a.dy ? a.dy : a.saved);
  const auto dz_out = Column<Stored>::by_direction(me, a.dz, a.dz_rows, 4 * HIDDEN);
  Input coming{};
  coming.fetch(me, saved, dy, a.dy, {0, 0});
#pragma unroll 1
  for (int t = 0; t < a.batch.tiles; ++t) {
    State state{};
    if (me.length(t)) {
      const i64 at = me.state_row(t) + me.unit;
      state = {load_or_zero(a.dh_n, at), load_or_zero(a.dc_n, at)};
    }
    tiles[t].states[me.id] = state;
  }

  float d_bias[4] = {};
  const int steps = me.team_steps();
  const int group = me.local_unit / 16, column = Operand::column(me.row);
  Alternating<u16> operand{&shared.operands[0].dz[group][0][column][me.id % 16 * GATES], sizeof(Operand)};
  Alternating<float> unscale{(float*)shared.operands[0].unscale[group] + column, sizeof(Operand)};
  for (Turn turn{0, 0}; turn.step <= steps; turn = turn.next(a.batch.tiles), operand.swap(), unscale.swap()) {
    Tile& tile = tiles[turn.tile];
    const int length = coming.length, token = coming.token;
    const bool running = turn.step < length;
    float z[GATES], slopes[Cell::SLOPES], dz[4] = {};
#pragma unroll
    for (int g = 0; g < GATES; ++g) z[g] = from_bits(coming.parts[g]);
    Cell::slopes(z, from_bits(coming.parts[EXTRA_PART]), from_bits(coming.parts[OLD_H_PART]), slopes);
#pragma unroll
    for (float& slope : slopes) compute_now(slope);
    State state = tile.states[me.id];
    compute_now(state.dh += running ? from_bits(coming.dy) : 0.f);
    const Turn sent{turn.step - 1, turn.tile};
    shares.ask(sent);
    coming.fetch(me, saved, dy, a.dy, turn.next(a.batch.tiles));

    if (turn.step > 0) state.dh += shares.sum(tile, sent);
    if (running) Cell::step_back(slopes, state.dh, state.dc, dz);
    fill(me, operand.now, unscale.now, dz);
    me.meet_other_role();

    if (running) {
      tile.states[me.id] = state;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        store(dz_out[token][j * HIDDEN], dz[j]);
        d_bias[j] += dz[j];
      }
    } else if (turn.step == length && length && a.dh0) {
      const i64 at = me.state_row(turn.tile) + me.unit;
      store(a.dh0[at], state.dh);
      if (a.dc0) store(a.dc0[at], state.dc);
    }
  }

  if (me.has_unit && a.bias_terms) {
    const int term = me.team / a.batch.directions * a.batch.rows + me.row;
    float* out = a.bias_terms + ((i64)term * a.batch.directions + me.direction) * 4 * HIDDEN + me.unit;
#pragma unroll
    for (int j = 0; j < 4; ++j) out[j * HIDDEN] = d_bias[j];
  }
}

// With several tiles the shares were sent a turn ago, and a late poll would queue behind the next tile's stores.
// In a common loop, one tile's poll would share a scoreboard with the fetch, and wait for it.
DEVICE void cell_threads(const CellThread& me, const Arguments& a, Shared& shared, Tile* tiles) {
  if (Exchange::POLLS && a.batch.tiles > 1) run_cells<true>(me, a, shared, tiles);
  else run_cells<false>(me, a, shared, tiles);
}

TEAM_KERNEL recur(const Arguments a) { run_team<Exchange, Shared, Tile, cell_threads, multipliers>(a); }

struct BiasArguments {
  const float* terms;  // [count, directions, 4, HIDDEN]
  Stored *db_ih[2], *db_hh[2];
  int count, directions;
};

// A block has 32 units of one of the four sums, and its warps share the terms.
KERNEL(GATHER_THREADS) sum_biases(const BiasArguments a) {
  constexpr int PIECES = divide_up(HIDDEN, 32);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int unit = blockIdx.x % PIECES * 32 + lane, sum = blockIdx.x / PIECES % 4, direction = blockIdx.x / PIECES / 4;
  float total = 0;
  if (unit < HIDDEN)
#pragma unroll 8
    for (int term = warp; term < a.count; term += GATHER_WARPS)
      total += a.terms[(((i64)term * a.directions + direction) * 4 + sum) * HIDDEN + unit];
  float* totals = (float*)shared_memory();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (warp > 0 || unit >= HIDDEN) return;

  for (int other = 1; other < GATHER_WARPS; ++other) total += totals[other * 32 + lane];
  for (int g = 0; g < GATES; ++g) {
    if (sum == g) store((direction ? a.db_ih[1] : a.db_ih[0])[g * HIDDEN + unit], total);
    if (sum == Cell::hidden_sum(g)) store((direction ? a.db_hh[1] : a.db_hh[0])[g * HIDDEN + unit], total);
  }
}

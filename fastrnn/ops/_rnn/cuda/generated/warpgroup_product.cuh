// product.cuh's Product for wide batches, on Hopper's wgmma. A warpgroup multiplies 64 results by all ROWS sequences at
// once, and reads the operand from shared memory only once for them. The blocks of a head are one, or a cluster.
#pragma once
#include "channel.cuh"
#include "matrix.cuh"
#include "warpgroup_weights.cuh"

template <class P> class Product {
  using In = typename P::In;
  using Out = typename P::Out;
  static constexpr bool SCATTERS = P::SCATTERS, GATHERS = !SCATTERS && BLOCKS > 1;

  // A piece is a block's operands, as [operand, unit] in vectors of 8, each for all sequences; then their scales.
  static constexpr int DEPTH = P::OPERANDS * In::UNITS / 8, PIECE = DEPTH * ROWS + SCALED * 16;
  // A block numbers the pieces from its own back, the order in which they come, and multiplies each as it does.
  static constexpr int PIECES = GATHERS ? BLOCKS : 1, SLICES = PIECES * DEPTH / 2;
  // A block's results lie in slots, as [result, unit]. A term has them for all sequences. Warps take 16 slots in turn.
  static constexpr int SLOTS = P::RESULTS * Out::UNITS, TERM = SLOTS * ROWS / 4, TERMS = SCATTERS ? BLOCKS : 1;
  static constexpr int TILES = divide_up(TERMS * SLOTS, 16 * WARPS), TOGETHER = ROWS > 40 ? 1 : 2;
  static constexpr int FRAGMENTS = TILES * SLICES, MESSAGE = SCATTERS ? BLOCKS * TERM : GATHERS ? PIECE : 1;
  // A block's own piece needs a copy only if its scale may change.
  static constexpr int FIRST_SENT = !(GATHERS && SCALED), INBOXES = GATHERS ? BLOCKS - FIRST_SENT : 1;
  struct alignas(128) Inbox : ClusterInbox<MESSAGE> {};
  static_assert(FRAGMENTS == P::FRAGMENTS && !EXACT && SEGMENTS == 1 && ROWS % 8 == 0, "tiling.py disagrees");
  using Weights = WarpgroupWeights<FRAGMENTS, P::HELD>;

 public:
  struct alignas(128) Shared {
    typename Weights::Shared weights;
    // A copy may still be reading the last step's piece.
    uint4 own[GATHERS ? 2 : 1][PIECE];
    uint4 term[SCATTERS ? 8 : TERM];
    Inbox inboxes[INBOXES];
    DEVICE void prepare() {
      if (BLOCKS > 1)
        for (Inbox& inbox : inboxes) inbox.prepare();
    }
  };
  float results[Out::EACH][P::RESULTS];

  DEVICE Product(const Thread& me, Shared& shared, const WeightBuffer& buffer, uint4*)
      : me(me), shared(shared),
        weights(buffer, shared.weights, (u32)blockIdx.x % (HEADS * BLOCKS) * WARPS + me.warp, me) {}

  template <class OfUnit> DEVICE void send(OfUnit of_unit) {
    uint4* own = shared.own[GATHERS ? turn & 1 : 0];
    stage(of_unit, own);
    show_to_async();
    __syncthreads();
    if constexpr (GATHERS)
      if (me.id < INBOXES) shared.inboxes[me.id].copy(turn, (me.rank + FIRST_SENT + me.id) % BLOCKS, own);
  }

  DEVICE void receive() {
    const uint4* terms = shared.term;
    if constexpr (GATHERS && SCALED) agree_on_scales();
    multiply();
    __syncthreads();  // For the terms, and since other warps may still be reading the piece.
    if constexpr (SCATTERS) terms = wait_for(0);
    ++turn;
    const u32 row = me.safe_row;
    FOR_UNITS(Out) if (u % 2 == 0)
#pragma unroll
      for (int r = 0; r < P::RESULTS; ++r) {
        const uint4* first = terms + row / 8 * (2 * SLOTS) + place(r * Out::UNITS + Out::local(me, u), row % 8 / 2);
        float2 sum = {-0.f, -0.f};  // Unlike +0, adding these costs nothing.
#pragma unroll
        for (int t = 0; t < TERMS; ++t) {
          const float2 term = ((const float2*)(first + t * TERM))[row % 2];
          sum = {sum.x + term.x, sum.y + term.y};
        }
        results[u][r] = SCATTERS ? sum.x : sum.x * scale.down();
        results[u + 1][r] = SCATTERS ? sum.y : sum.y * scale.down();
      }
  }

  DEVICE static void gather(const Matrix& matrix, u32 owner) {
    const u32 block = owner / WARPS, first_member = block / BLOCKS * BLOCKS;
    const Stored* first = matrix.first + P::matrix(block / BLOCKS) * matrix.strides[0];
    const auto weight = [&](u32 fragment, u32 lane, int lower, int k) {
      const u32 slot = (fragment / SLICES * WARPS + owner % WARPS) * 16 + lane / 4 * 2 + lower;
      const u32 at = fragment % SLICES * 16 + k / 2 * 8 + lane % 4 * 2 + k % 2;
      const u32 sender = first_member + (block + BLOCKS - at / (8 * DEPTH) % BLOCKS) % BLOCKS;
      const int from = In::unit_of(sender, at % In::UNITS);
      const int to = Out::unit_of(SCATTERS ? first_member + slot / SLOTS : block, slot % Out::UNITS);
      const bool is_real = fragment < FRAGMENTS && slot < TERMS * SLOTS && from >= 0 && to >= 0;
      const i64 row = P::row(at % (8 * DEPTH) / In::UNITS, from), column = P::column(slot % SLOTS / Out::UNITS, to);
      return from_bits(load_if(is_real, first + row * matrix.strides[1] + column * matrix.strides[2]));
    };
    gather_fragments<FRAGMENTS>(matrix.buffer, owner, weight, [](int, int) { return false; });
  }

 private:
  const Thread& me;
  Shared& shared;
  const Weights weights;
  int turn = 0;
  Scale scale;  // of this thread's sequence

  // Of two slots of two sequences, among those of eight. Writers and readers both spread over the banks.
  DEVICE static u32 place(u32 slot, u32 pair) { return (slot * 2 + pair) ^ slot / 4 % 8; }
  DEVICE static Scale* scales(const uint4* piece) { return (Scale*)(piece + DEPTH * ROWS); }

  DEVICE const uint4* wait_for(int inbox) { return shared.inboxes[inbox].receive(turn, me.id == 0, MESSAGE); }
  DEVICE uint4* piece(int i) {
    return i < FIRST_SENT ? shared.own[GATHERS ? turn & 1 : 0] : shared.inboxes[i - FIRST_SENT].inbox[turn & 1];
  }

  template <class OfUnit> DEVICE void stage(OfUnit of_unit, uint4* piece) {
    float x[In::EACH][P::OPERANDS];
    u32 largest = 0;
    FOR_UNITS(In) {
#pragma unroll
      for (int j = 0; j < P::OPERANDS; ++j) {
        x[u][j] = In::has(me, u) ? of_unit(u).of[j] : 0.f;
        largest = max(largest, magnitude(x[u][j]));
      }
    }
    scale = Scale::to_fit(SCALED ? segment_max(largest) : 0);
    // In steps of four, so that the blocks mostly agree. One step reaches from 1/16 to 1.
    if (GATHERS) scale.exponent = (scale.exponent + 1 | 3) - 1;
    if (me.row >= ROWS) return;
    if (SCALED && BLOCKS > 1 && me.place == 0) scales(piece)[me.row] = scale;
    FOR_RUNS(In)
#pragma unroll
      for (int j = 0; j < P::OPERANDS; ++j) {
        const u32 at = j * In::UNITS + In::local(me, u);
        *(Run<u16, In::RUN>*)((u16*)&piece[at / 8 * ROWS + me.row] + at % 8) =
            joined<u16, In::RUN>(u, [&](int u) { return Half<BF16>{x[u][j] * scale.up()}; });
      }
  }

  // One sum runs over all the pieces, so each sequence's take the largest of their scales.
  DEVICE void agree_on_scales() {
    u32 least = ~0u;
#pragma unroll
    for (int from = 0; from < BLOCKS; ++from) {
      const u32 exponent = scales(wait_for(from))[me.safe_row].exponent;
      least = min(least, exponent), scale.exponent = max(scale.exponent, exponent);
    }
    if (me.has_row && least < scale.exponent) {
#pragma unroll 1
      for (u32 i = me.place; i < BLOCKS * DEPTH; i += LANES) {
        const float factor = scales(piece(i / DEPTH))[me.row].down() * scale.up();
        uint4& vector = piece(i / DEPTH)[i % DEPTH * ROWS + me.row];
        const uint4 old = vector;
        vector = joined<u16, 8>(0, [&](int e) { return Half<false>{from_fp16(element<u16>(old, e)) * factor}; });
      }
      show_to_async();
    }
    __syncthreads();
  }

  DEVICE void multiply() {
#pragma unroll
    for (int first = 0; first < TILES; first += TOGETHER) {
      float sums[TOGETHER][ROWS / 2] = {};
      const auto pin = [&]() INLINE {
#pragma unroll
        for (int i = 0; i < TOGETHER * ROWS / 2; ++i)
          if (first + i / (ROWS / 2) < TILES) compute_now(sums[i / (ROWS / 2)][i % (ROWS / 2)]);
      };
      pin();
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        const bool waits = !SCALED && first == 0 && i > 0;
        if (waits) wait_for(i - FIRST_SENT);
        const u64 operand = describe(piece(i), ROWS);
        if (waits || i == 0) start_products();
#pragma unroll
        for (int s = 0; s < DEPTH / 2; ++s)
#pragma unroll
          for (int t = first; t < minimum(first + TOGETHER, TILES); ++t)
            weights.multiply(sums[t - first], t * SLICES + i * DEPTH / 2 + s, operand + 2 * s * ROWS);
      }
      finish_products();
      pin();
#pragma unroll
      for (int t = first; t < minimum(first + TOGETHER, TILES); ++t) deliver(sums[t - first], t);
    }
  }

  DEVICE void deliver(const float (&sums)[ROWS / 2], int tile) {
    const u32 slot = (tile * WARPS + me.warp) * 16 + me.lane / 4 * 2, at = place(slot % SLOTS, me.lane % 4);
    const bool is_real = (tile + 1) * WARPS * 16 <= TERMS * SLOTS || slot < TERMS * SLOTS;
#pragma unroll
    for (int n = 0; n < ROWS / 8; ++n) {
      float x[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        x[e] = sums[4 * n + e / 2 + e % 2 * 2];
        if (SCALED) x[e] *= weights.unscale;
        if (SCALED && SCATTERS) x[e] *= scales(shared.own[0])[8 * n + me.lane % 4 * 2 + e / 2].down();
      }
      const u32 i = n * (2 * SLOTS) + at;
      if constexpr (SCATTERS) shared.inboxes[0].send(is_real, turn, slot / SLOTS, me.rank * TERM + i, as_vector(x));
      else if (is_real) shared.term[i] = as_vector(x);
    }
  }
};

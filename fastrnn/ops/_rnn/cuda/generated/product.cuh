// A product of OPERANDS values of each unit of In with a constant matrix, which gives RESULTS for each unit of Out.
//
// It takes one of two forms. A block gathers the whole operand and multiplies it by the columns of its own results; or
// it multiplies its own operands by their rows, and scatters terms of the results to their owners. Which moves less
// depends on which side is wider.
#pragma once
#include "channel.cuh"
#include "matrix.cuh"

// P gives those names; SPAN, SENDERS and RECEIVERS, the blocks that take part; SCATTERS, SPLITS and HELD; and where the
// weights are: matrix(head), row(operand, unit) and column(result, unit).
template <class P> class Product {
  using In = typename P::In;
  using Out = typename P::Out;
  static constexpr Route ROUTE = route_among(P::SPAN);
  static constexpr bool SCATTERS = P::SCATTERS, IS_STAGED = SCATTERS || ROUTE == Route::local;

  // A group is a segment's operands, in slices of 16. It has a scale of its own, since nothing bounds a user's state.
  static constexpr int GROUP = P::OPERANDS * In::UNITS / SEGMENTS, SLICES = GROUP / 16;
  static constexpr int GROUP_VECTORS = GROUP * PARTS / 8 + SCALED, GROUPS = (SCATTERS ? 1 : P::SENDERS) * SEGMENTS;
  // A lane loads a whole vector where it can. Rows are padded to spread those loads over the banks.
  static constexpr bool IN_PAIRS = !EXACT && SLICES % 2 == 0;
  DEVICE static constexpr int padded(int n, int rest) { return n + (rest + 8 - n % 8) % 8; }
  static constexpr int OPERAND_STRIDE = padded(GROUPS * GROUP_VECTORS, EXACT || IN_PAIRS ? 4 : 2);

  // A block's results lie in slots, as [unit, result]. A job is 32 slots, of which a lane ends up with a vector.
  static constexpr int SLOTS = P::RESULTS * Out::UNITS, ALL_SLOTS = (SCATTERS ? P::RECEIVERS : 1) * SLOTS;
  static constexpr int JOB_WARPS = WARPS / P::SPLITS, JOBS = divide_up(ALL_SLOTS, 32 * JOB_WARPS);
  static constexpr int OWN_GROUPS = divide_up(GROUPS, P::SPLITS), ROW_TILES = divide_up(ROWS, 8);
  // It takes four independent sums to hide an mma's latency.
  static constexpr int TOGETHER = ROW_TILES == 1 && !EXACT && JOBS % 2 == 0 ? 2 : 1, TILES = 2 * TOGETHER;
  static constexpr int FRAGMENTS = JOBS * 2 * OWN_GROUPS * SLICES * PARTS;
  static_assert(FRAGMENTS == P::FRAGMENTS && SLICES * 16 * SEGMENTS == P::OPERANDS * In::UNITS, "tiling.py disagrees");

  // The terms of the results: one from each split, each sender or, from a mailbox, each of the threads that share those.
  static constexpr int SHARERS = THREADS * 4 / (ROWS * SLOTS);
  static constexpr int TERMS = !SCATTERS                                           ? P::SPLITS
                               : ROUTE != Route::mailbox || SHARERS >= P::SENDERS ? P::SENDERS
                                                                                   : maximum(SHARERS, 1);
  static constexpr int TERM_STRIDE = padded(TERMS * SLOTS / 4, SCATTERS ? 4 : 1);

  using Operands = Channel<IS_STAGED ? 1 : P::SPAN, GROUPS * GROUP_VECTORS, OPERAND_STRIDE, true>;
  using Terms = Channel<SCATTERS ? P::SPAN : 1, P::SENDERS * SLOTS / 4, TERM_STRIDE, false>;
  using Weights = Fragments<FRAGMENTS, P::HELD, THREADS>;

 public:
  struct Shared {
    typename Weights::Shared weights;
    typename Operands::Shared operands;
    typename Terms::Shared terms;
    uint4 outbox[IS_STAGED ? 1 : ROWS * SEGMENTS * GROUP_VECTORS];
    DEVICE void prepare() { operands.prepare(), terms.prepare(); }
  };
  float results[Out::EACH][P::RESULTS];

  DEVICE Product(const Thread& me, Shared& shared, const WeightBuffer& buffer, uint4* mailboxes)
      : me(me), weights(buffer, shared.weights, (u32)blockIdx.x % (HEADS * BLOCKS) * WARPS + me.warp, me.id),
        operands(me, shared.operands, mailboxes), terms(me, shared.terms, mailboxes), outbox(shared.outbox) {}

  // of_unit(u) gives the operands.
  template <class OfUnit> DEVICE void send(OfUnit of_unit) {
    if (P::SENDERS < P::SPAN && member() >= P::SENDERS) return;
    if constexpr (IS_STAGED) {
      stage(of_unit, operands.row(me.safe_row) + me.place / SEGMENT * GROUP_VECTORS);
      if constexpr (SCATTERS) multiply(operands.receive());
    } else {
      stage(of_unit, outbox + (me.safe_row * SEGMENTS + me.place / SEGMENT) * GROUP_VECTORS);
      __syncwarp();
      publish();
    }
  }

  DEVICE void receive() {
    if (P::RECEIVERS < P::SPAN && member() >= P::RECEIVERS) {
      ++(SCATTERS ? terms.turn : operands.turn);
      __syncthreads();
      FOR_UNITS(Out) for (float& result : results[u]) result = 0;
      return;
    }
    if constexpr (!SCATTERS) multiply(operands.receive());
    const uint4* found;
    if constexpr (SCATTERS && ROUTE == Route::mailbox) found = terms.template receive_sums<SLOTS / 4, TERMS>();
    else found = terms.receive();
    FOR_UNITS(Out) {
      const int local = Out::is_local(me, u) ? Out::local(me, u) : 0;
      const float* own = (const float*)(found + me.safe_row * TERM_STRIDE) + local * P::RESULTS;
      own = (const float*)__builtin_assume_aligned(own, P::RESULTS % 4 == 0 ? 16 : P::RESULTS % 2 == 0 ? 8 : 4);
#pragma unroll
      for (int r = 0; r < P::RESULTS; ++r) {
        float sums[4] = {-0.f, -0.f, -0.f, -0.f};  // Unlike +0, adding these costs nothing.
#pragma unroll
        for (int t = 0; t < TERMS; ++t) sums[t % 4] += own[t * SLOTS + r];
        results[u][r] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
  }

  // For the short kernel. `owner` counts the warps of all heads.
  DEVICE static void gather(const Matrix& matrix, u32 owner) {
    const u32 block = owner / WARPS, warp = owner % WARPS, first_member = block / P::SPAN * P::SPAN;
    const Stored* first = matrix.first + P::matrix(block / BLOCKS) * matrix.strides[0];
    const auto weight = [&](u32 fragment, u32 lane, int lower, int k) {
      const u32 tile = fragment / PARTS % TILES, slice = fragment / PARTS / TILES % SLICES;
      const u32 run = fragment / PARTS / TILES / SLICES, job = run / OWN_GROUPS * TOGETHER + tile / 2;
      const u32 group = warp / JOB_WARPS * OWN_GROUPS + run % OWN_GROUPS;
      const u32 at = IN_PAIRS ? slice / 2 * 32 + lane % 4 * 8 + slice % 2 * 4 + k : slice * 16 + lane % 4 * 4 + k;
      const u32 i = at / P::OPERANDS, local = SEGMENTS == 1 ? i : i / 32 * LANES + group % SEGMENTS * 32 + i % 32;
      const u32 slot = (job * JOB_WARPS + warp % JOB_WARPS) * 32 + lane / 4 * 4 + tile % 2 * 2 + lower;
      const int from = In::unit_of(SCATTERS ? block : first_member + group / SEGMENTS, local);
      const int to = Out::unit_of(SCATTERS ? first_member + slot / SLOTS : block, slot % SLOTS / P::RESULTS);
      const bool is_real = fragment < FRAGMENTS && group < GROUPS && slot < ALL_SLOTS && from >= 0 && to >= 0;
      const i64 row = P::row(at % P::OPERANDS, from), column = P::column(slot % P::RESULTS, to);
      return from_bits(load_if(is_real, first + row * matrix.strides[1] + column * matrix.strides[2]));
    };
    gather_fragments<FRAGMENTS>(matrix.buffer, owner, weight, [](int fragment, int) { return fragment % PARTS; });
  }

 private:
  const Thread& me;
  const Weights weights;
  Operands operands;
  Terms terms;
  uint4* const outbox;

  DEVICE static int member() { return (u32)blockIdx.x % P::SPAN; }

  template <class OfUnit> DEVICE void stage(OfUnit of_unit, uint4* group) const {
    constexpr bool IS_FLAGGED = !IS_STAGED && ROUTE == Route::mailbox;
    float x[In::EACH][P::OPERANDS];
    u32 largest = 0;
    FOR_UNITS(In) {
#pragma unroll
      for (int j = 0; j < P::OPERANDS; ++j) {
        x[u][j] = In::has(me, u) ? of_unit(u).of[j] : 0.f;
        largest = max(largest, magnitude(x[u][j]));
      }
    }
    const Scale scale = Scale::to_fit(SCALED ? segment_max(largest) : 0);
    if (!me.has_row) return;
    if (SCALED && me.lane % SEGMENT == 0) *(float*)&group[GROUP_VECTORS - 1] = scale.down();
    FOR_UNITS(In) if (In::is_local(me, u)) {
      const auto put = [&](int at, float value) {
        ((u16*)group)[at] = narrow(IS_FLAGGED ? one_bit_shorter(value, at % 8 == 6) : value);
      };
#pragma unroll
      for (int j = 0; j < P::OPERANDS; ++j) {
        const u32 at = (u * SEGMENT + me.lane % SEGMENT) * P::OPERANDS + j;
        put(EXACT ? at / 4 * 8 + at % 4 : at, x[u][j] * scale.up());
        if (EXACT) put(at / 4 * 8 + at % 4 + 4, second_part(x[u][j] * scale.up()));
      }
    }
  }

  // Each lane takes a vector of its warp's groups, and sends it to some of the receivers.
  DEVICE void publish() const {
    constexpr int VECTORS = 32 / SEGMENT * GROUP_VECTORS, PASSES = divide_up(VECTORS, 32);
    constexpr int WIDTH = divide_up(VECTORS, PASSES), WAYS = 32 / WIDTH, ROW = SEGMENTS * GROUP_VECTORS;
    constexpr int COPIES = ROUTE == Route::cluster ? P::RECEIVERS : 1;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 piece = pass * WIDTH + (u32)me.lane % WIDTH, way = (u32)me.lane / WIDTH, i = me.warp * VECTORS + piece;
      const bool is_real = piece < VECTORS && way < WAYS && i / ROW < me.batch.rows;
      const uint4 v = is_real ? outbox[i] : uint4{};
#pragma unroll
      for (int first = 0; first < COPIES; first += WAYS) {
        const u32 to = (member() + 1 + first + way) % COPIES;  // Each block starts with another receiver.
        operands.send(is_real && first + way < COPIES, to, i / ROW, member() * ROW + i % ROW, v);
      }
    }
  }

  DEVICE void multiply(const uint4* operand) {
#pragma unroll
    for (int job = 0; job < JOBS; job += TOGETHER) {
      float total[TILES][ROW_TILES][4] = {};
#pragma unroll
      for (int g = 0; g < OWN_GROUPS; ++g) {
        // The weights of a group past the last are zero.
        const int group = me.warp / JOB_WARPS * OWN_GROUPS + g;
        const uint4* own = operand + (GROUPS % P::SPLITS ? min(group, GROUPS - 1) : group) * GROUP_VECTORS;
        multiply_group(own, (job / TOGETHER * OWN_GROUPS + g) * SLICES, total);
      }
#pragma unroll
      for (int k = 0; k < TOGETHER; ++k) {
        const u32 slot = ((job + k) * JOB_WARPS + (u32)me.warp % JOB_WARPS) * 32 + me.lane / 4 * 4;
        const int term = SCATTERS ? member() : me.warp / JOB_WARPS;
#pragma unroll
        for (int n = 0; n < ROW_TILES * (ROWS > 1 ? 2 : 1); ++n) {
          const int row = n / 2 * 8 + me.lane % 4 * 2 + n % 2;
          const float* first = total[2 * k][n / 2] + n % 2;
          const float* second = total[2 * k + 1][n / 2] + n % 2;
          const float x[4] = {first[0], first[2], second[0], second[2]};
          const bool is_real = (ALL_SLOTS % (32 * JOB_WARPS) == 0 || slot < ALL_SLOTS) && row < me.batch.rows;
          terms.send(is_real, slot / SLOTS % P::SPAN, row, (term * SLOTS + slot % SLOTS) / 4, as_vector(x));
        }
      }
    }
  }

  DEVICE void multiply_group(const uint4* group, int first_slice, float (&total)[TILES][ROW_TILES][4]) const {
    const auto of_row = [&](int row) { return group + (ROWS % 8 ? min(row, ROWS - 1) : row) * OPERAND_STRIDE; };
    float first[TILES][ROW_TILES][4] = {}, second[TILES][ROW_TILES][4] = {};
    uint4 v[ROW_TILES];
#pragma unroll
    for (int s = 0; s < SLICES; ++s) {
#pragma unroll
      for (int n = 0; n < ROW_TILES; ++n) {
        const uint4* own = of_row(n * 8 + me.lane / 4);
        if (EXACT || (IN_PAIRS && s % 2 == 0)) v[n] = own[(EXACT ? s : s / 2) * 4 + me.lane % 4];
        else if (IN_PAIRS) v[n] = {v[n].z, v[n].w};
        else v[n] = {((const uint2*)own)[s * 4 + me.lane % 4].x, ((const uint2*)own)[s * 4 + me.lane % 4].y};
      }
#pragma unroll
      for (int m = 0; m < TILES; ++m) {
        const int fragment = ((first_slice + s) * TILES + m) * PARTS;
        const uint4 a = weights[fragment], rest = weights[fragment + PARTS - 1];
#pragma unroll
        for (int n = 0; n < ROW_TILES; ++n) {
          const uint2 front{v[n].x, v[n].y}, back{v[n].z, v[n].w};
          if (EXACT) {
            // Tensor cores round toward zero, and a long chain of their sums would be biased.
            float term[4] = {};
            mma(term, a, front);
            for (int e = 0; e < 4; ++e) first[m][n][e] += term[e];
            mma(second[m][n], a, back);
            mma(second[m][n], rest, front);
          } else {
            mma(SCALED ? first[m][n] : total[m][n], a, front);
          }
        }
      }
    }
    if (SCALED)
#pragma unroll
      for (int n = 0; n < ROW_TILES * (ROWS > 1 ? 2 : 1); ++n) {
        const float down = *(const float*)&of_row(n / 2 * 8 + me.lane % 4 * 2 + n % 2)[GROUP_VECTORS - 1];
#pragma unroll
        for (int i = 0; i < TILES * 2; ++i) {
          const int m = i / 2, e = i % 2 * 2 + n % 2;
          const float sum = first[m][n / 2][e] + (EXACT ? second[m][n / 2][e] / SECOND_PART_SCALE : -0.f);
          total[m][n / 2][e] += sum * (down * weights.unscale);
        }
      }
  }
};

// Sums, maxima and moments across units. Each segment sends its share of them, FLOATS values, to all SPAN blocks.
#pragma once
#include "channel.cuh"

struct Moments {
  float mean, spread;  // The spread is the sum of squared distances from the mean.
};

template <int SPAN, int FLOATS> class Reduction {
  static constexpr int VECTORS = divide_up(FLOATS, 4), SHARES = SPAN * SEGMENTS;
  // WAYS lanes divide the shares, since a shuffle takes as long as several loads.
  DEVICE static constexpr int ways(int n) { return n * 4 >= SHARES || n == SEGMENT ? n : ways(2 * n); }
  static constexpr int WAYS = ways(1), EACH = divide_up(SHARES, WAYS);
  static constexpr int COPIES = route_among(SPAN) == Route::cluster ? SPAN : 1;
  using Post = Channel<SPAN, SHARES * VECTORS, SHARES * VECTORS, true>;

  const Thread& me;
  Post channel;
  float own[VECTORS][4] = {};
  const float* shares;

  DEVICE void give(int at, float x) { own[at / 4][at % 4] = x; }

  template <class Units, class Term, class Combine> DEVICE float of_segment(float none, Term term, Combine combine) {
    float x = Units::has(me, 0) ? term(0) : none;
#pragma unroll
    for (int u = 1; u < Units::EACH; ++u) x = combine(x, Units::has(me, u) ? term(u) : none);
    return across_lanes<SEGMENT>(x, combine);
  }
  // term(share) takes the share's floats.
  template <class Term, class Combine> DEVICE float of_shares(float none, Term term, Combine combine) const {
    float x;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const int share = i * WAYS + me.lane % WAYS;
      const bool is_real = (i + 1) * WAYS <= SHARES || share < SHARES;
      const float found = term((const float*)__builtin_assume_aligned(shares + (is_real ? share : 0) * VECTORS * 4, 16));
      x = i ? combine(x, is_real ? found : none) : is_real ? found : none;
    }
    return across_lanes<WAYS>(x, combine);
  }

 public:
  using Shared = typename Post::Shared;
  DEVICE Reduction(const Thread& me, Shared& shared, uint4* mailboxes) : me(me), channel(me, shared, mailboxes) {}

  // Each takes term(u), and fills the floats from `at` on: one, or three for moments.
  template <class Units, class Term> DEVICE void give_sum(int at, Term term) {
    give(at, of_segment<Units>(0.f, term, [](float a, float b) { return a + b; }));
  }
  template <class Units, class Term> DEVICE void give_max(int at, Term term) {
    give(at, of_segment<Units>(-infinity(), term, [](float a, float b) { return maximum(a, b); }));
  }
  // Distances are taken from one of the values, so that a large mean does not swamp the spread.
  template <class Units, int TERMS, class Terms> DEVICE void give_moments(int at, Terms terms) {
    const float pivot = from_lane(Units::has(me, 0) ? terms(0).of[0] : 0.f, me.lane / SEGMENT * SEGMENT);
    const auto total = [&](auto of_distance) {
      const auto of_unit = [&](int u) {
        float x = of_distance(terms(u).of[0] - pivot);
#pragma unroll
        for (int j = 1; j < TERMS; ++j) x += of_distance(terms(u).of[j] - pivot);
        return x;
      };
      return of_segment<Units>(0.f, of_unit, [](float a, float b) { return a + b; });
    };
    const float first = total([](float d) { return d; }), second = total([](float d) { return d * d; });
    const float count = TERMS * Units::in_segment(me), shift = first * fast_reciprocal(maximum(count, 1.f));
    give(at, pivot + shift);
    give(at + 1, second - first * shift);
    give(at + 2, count);
  }

  DEVICE void send() {
    const int share = (u32)blockIdx.x % SPAN * SEGMENTS + me.place / SEGMENT;
#pragma unroll
    for (int first = 0; first < COPIES; first += SEGMENT) {
      const int to = first + me.lane % SEGMENT;
#pragma unroll
      for (int i = 0; i < VECTORS; ++i)
        channel.send(me.has_row && to < COPIES, to % SPAN, me.row, share * VECTORS + i, as_vector(own[i]));
    }
  }
  DEVICE void receive() {
    // Nobody waits for a warp that has no sequence, so it could fall a whole phase of the barrier behind.
    if (route_among(SPAN) == Route::cluster) __syncthreads();
    shares = (const float*)(channel.receive() + me.safe_row * SHARES * VECTORS);
  }

  DEVICE float sum(int at) const {
    return of_shares(0.f, [&](const float* x) { return x[at]; }, [](float a, float b) { return a + b; });
  }
  DEVICE float max(int at) const {
    return of_shares(-infinity(), [&](const float* x) { return x[at]; }, [](float a, float b) { return maximum(a, b); });
  }
  DEVICE Moments moments(int at, int count) const {
    const auto add = [](float a, float b) { return a + b; };
    const float pivot = shares[at];
    const float first = of_shares(0.f, [&](const float* x) { return x[at + 2] * (x[at] - pivot); }, add);
    const float second =
        of_shares(0.f, [&](const float* x) { return x[at + 1] + x[at + 2] * (x[at] - pivot) * (x[at] - pivot); }, add);
    const float shift = first * (1.f / count);
    return {pivot + shift, maximum(second - first * shift, 0.f)};
  }
};

// All the gradients that follow from dz, for a layer so small that a launch for each would take most of the time.
// A block sums 16×16 results in fp32. Its warps take 32 terms at a time, and each half of a warp 16 of those.
#include "cells.cuh"

struct Arguments {
  const Stored *dz[2], *old_h[2], *w_ih[2], *x;  // dz is [tokens, 4·hidden]
  Stored *dw_ih[2], *dw_hh[2], *db_ih[2], *db_hh[2], *dx;  // The weights' and the biases' may be null.
  int tokens, inputs, hidden, row, directions, weight_blocks;
};

constexpr int STRIDE = 36;  // It spreads the stores over the banks.
struct alignas(16) Four {
  float of[4];
};

// Of left(term, row) and right(term, column). LEFT_ALONG_TERMS if those of left lie side by side.
template <bool LEFT_ALONG_TERMS, class Left, class Right> DEVICE float product(int terms, Left left, Right right) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, half = lane / 16, place = lane % 16;
  float* const all = (float*)shared_memory();
  float* const own = all + warp * 32 * STRIDE;
  u32 lefts[16], rights[16];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      lefts[j] = LEFT_ALONG_TERMS ? left(first + lane, j) : left(first + 2 * j + half, place);
      rights[j] = right(first + 2 * j + half, place);
    }
  };
  float sums[4][4] = {};
  if (warp * 32 < terms) fetch(warp * 32);
#pragma unroll 1
  for (int first = warp * 32; first < terms; first += WARPS * 32) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      own[LEFT_ALONG_TERMS ? lane * STRIDE + j : (2 * j + half) * STRIDE + place] = from_bits(lefts[j]);
      own[(2 * j + half) * STRIDE + 16 + place] = from_bits(rights[j]);
    }
    __syncwarp();
    if (first + WARPS * 32 < terms) fetch(first + WARPS * 32);
#pragma unroll 4
    for (int j = 0; j < 16; ++j) {
      const Four* term = (const Four*)(own + (2 * j + half) * STRIDE);
      const Four a = term[place / 4], b = term[4 + place % 4];
#pragma unroll
      for (int e = 0; e < 16; ++e) sums[e / 4][e % 4] += a.of[e / 4] * b.of[e % 4];
    }
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    ((Four*)own)[half * 64 + (place / 4 * 4 + i) * 4 + place % 4] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  __syncthreads();
  float total = 0;
  if (threadIdx.x < 256)
#pragma unroll 8
    for (int i = 0; i < 2 * min(WARPS, divide_up(terms, 32)); ++i)
      total += all[i / 2 * 32 * STRIDE + i % 2 * 256 + threadIdx.x];
  return total;
}

// The columns are a 1 for the biases, and then x and the old h.
DEVICE void of_weights(const Arguments& a, int block) {
  const int sums = 4 * a.hidden, rows = divide_up(sums, 16), way = block / rows % a.directions;
  const int first_row = block % rows * 16, first_column = block / rows / a.directions * 16 - 1;
  const int row = first_row + threadIdx.x % 16, column = first_column + threadIdx.x % 16;
  const bool is_x = column < a.inputs, is_real = a.dw_ih[0] && column >= 0 && column < a.inputs + a.hidden;
  const Stored *dz = a.dz[way] + row, *factor = is_x ? a.x + column : a.old_h[way] + (column - a.inputs);
  const int stride = is_x ? a.inputs : a.row;
  const u32 one = column >= 0 ? 0 : SCALED ? __float_as_uint(1.f) : narrow(1.f);
  const float total = product<false>(
      a.tokens, [&](int t, int) { return load_if(t < a.tokens && row < sums, dz + t * sums); },
      [&](int t, int) { return is_real ? load_if(t < a.tokens, factor + t * stride) : one; });

  const int sum = (first_row + threadIdx.x / 16) / a.hidden, unit = (first_row + threadIdx.x / 16) % a.hidden;
  if (threadIdx.x >= 256) return;
#pragma unroll
  for (int g = 0; g < GATES; ++g) {
    const int at = g * a.hidden + unit;
    if (sum == g && column < 0 && a.db_ih[way]) store(a.db_ih[way][at], total);
    if (sum == Cell::hidden_sum(g) && column < 0 && a.db_hh[way]) store(a.db_hh[way][at], total);
    if (sum == g && is_real && is_x) store(a.dw_ih[way][at * a.inputs + column], total);
    if (sum == Cell::hidden_sum(g) && is_real && !is_x) store(a.dw_hh[way][at * a.hidden + column - a.inputs], total);
  }
}

DEVICE void of_x(const Arguments& a, int block) {
  const int columns = divide_up(a.inputs, 16), width = GATES * a.hidden, terms = a.directions * width;
  const int first_token = block / columns * 16, column = block % columns * 16 + threadIdx.x % 16;
  const float total = product<true>(
      terms,
      [&](int i, int t) {
        const Stored* dz = i < width ? a.dz[0] + i : a.dz[1] + (i - width);
        return load_if(i < terms && first_token + t < a.tokens, dz + (first_token + t) * 4 * a.hidden);
      },
      [&](int i, int) {
        const Stored* w = i < width ? a.w_ih[0] + i * a.inputs : a.w_ih[1] + (i - width) * a.inputs;
        return load_if(i < terms && column < a.inputs, w + column);
      });
  const int token = first_token + threadIdx.x / 16;
  if (threadIdx.x < 256 && token < a.tokens && column < a.inputs) store(a.dx[token * a.inputs + column], total);
}

KERNEL(32 * WARPS) gradients(const __grid_constant__ Arguments a) {
  if (blockIdx.x < a.weight_blocks) of_weights(a, blockIdx.x);
  else of_x(a, blockIdx.x - a.weight_blocks);
}

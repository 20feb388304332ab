// What both kinds of product start from.
#pragma once
#include "fragments.cuh"
#include "grid.cuh"

struct Matrix {
  const Stored* first;
  i64 strides[3];  // of [matrices, rows, columns]
  WeightBuffer buffer;
};

DEVICE u32 segment_max(u32 x) {
  if (SEGMENT == 32) return warp_max(x);
  const auto larger = [](float a, float b) { return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b))); };
  if (SEGMENT < 16) return __float_as_uint(across_lanes<SEGMENT>(__uint_as_float(x), larger));
  const bool is_lower = (u32)threadIdx.x % 32 < 16;
  const u32 of_lower = warp_max(is_lower ? x : 0), of_upper = warp_max(is_lower ? 0 : x);
  return is_lower ? of_lower : of_upper;
}

// Stands in for the kernels' hardware.cuh, and for the little of CUDA that they use.
#pragma once
#include <math.h>

#include <type_traits>

#include "threads.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };

#define DEVICE inline
#define KERNEL(threads) void
#define IN_CLUSTERS(blocks)
#define __grid_constant__

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline void __syncthreads() { meet(machine.block->barriers[0], machine.threads); }
inline void* shared_memory() { return machine.block->shared; }

inline u16 to_fp16(float x) {
  if (x != x) return 0x7fff;
  const u16 sign = signbit(x) ? 0x8000 : 0;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  const int exponent = max((int)(__float_as_uint(x) >> 23 & 255) - 127, -14);
  return sign | (((exponent + 14) << 10) + (int)nearbyintf(ldexpf(fabsf(x), 10 - exponent)));
}
inline u16 to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u32 to_fp16(float low, float high) { return to_fp16(low) | to_fp16(high) << 16; }
inline u32 to_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline float from_fp16(u16 x) {
  const u32 sign = (x & 0x8000u) << 16, rest = (x & 0x7fffu) << 13;
  return (x & 0x7c00) == 0x7c00 ? __uint_as_float(sign | rest | 0x7f800000) : __uint_as_float(sign | rest) * 0x1p112f;
}
inline float from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }

inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_divide(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float fast_tanh(float x) { return tanhf(x); }
inline void prefetch(const void*) {}
inline void pause(u32) {}
template <class T> T* opaque(T* address) { return address; }
inline u32 load_bits(const u16* address) { return *address; }
inline u32 load_bits(const float* address) { return __float_as_uint(*address); }
inline void abort_kernel() {
  machine.outcome = TRAPPED;
  yield();
}
template <class T> T* aligned(T* address) {
  if ((u64)address % sizeof(T)) abort_kernel();
  return address;
}
template <class T> auto load_if(bool wanted, const T* address) {
  std::conditional_t<std::is_class_v<T>, T, u64> bits = {};
  if (wanted) memcpy(&bits, aligned(address), sizeof(T));
  return bits;
}
template <class T, class Value> void store_if(bool wanted, T* address, Value value) {
  if (wanted) *aligned(address) = value;
}
inline void prefetch_if(bool, const void*) {}
template <int COUNT> void lend_registers() {}
template <int COUNT> void take_registers() {}
inline void compute_now(float&) {}
inline void fault() { abort_kernel(); }

// Every lane's words, once all have given theirs.
inline auto share(const u32 (&mine)[6]) {
  Warp& warp = machine.block->warps[threadIdx.x / 32];
  const auto all = warp.words[warp.barrier.phase % 2];
  memcpy(all[threadIdx.x % 32], mine, sizeof mine);
  meet(warp.barrier, 32);
  return all;
}
inline void __syncwarp() { share({}); }
template <int ID> void wait_at(int threads) {
  __syncwarp();
  meet(machine.block->barriers[ID], threads);
}
template <int ID> void pass(int threads) {
  __syncwarp();
  arrive(machine.block->barriers[ID], threads);
}
inline float from_lane(float x, int lane) { return __uint_as_float(share({__float_as_uint(x)})[lane][0]); }
inline u32 warp_max(u32 x) {
  const auto all = share({x});
  for (int lane = 0; lane < 32; ++lane) x = max(x, all[lane][0]);
  return x;
}
inline bool warp_any(bool x) { return warp_max(x); }

template <float (*widen)(u16)> void emulated_mma(float (&d)[4], uint4 a, uint2 b) {
  const auto all = share({a.x, a.y, a.z, a.w, b.x, b.y});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    double sum = d[i];
    for (int k = 0; k < 16; ++k) {
      const u32 left = all[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2], right = all[column * 4 + k % 8 / 2][4 + k / 8];
      sum += (double)widen(left >> k % 2 * 16) * widen(right >> k % 2 * 16);
    }
    d[i] = sum;
  }
}
constexpr auto mma_fp16 = emulated_mma<from_fp16>, mma_bf16 = emulated_mma<from_bf16>;

inline uint4 load_whole(const uint4* address) {
  machine.warp_polled = true;
  yield();
  return *address;
}
inline void store_whole(bool wanted, uint4* address, uint4 v) {
  if (!wanted) return;
  *address = v;
  ++machine.events;
}

inline void cluster_sync() { meet(machine.barrier, machine.blocks * machine.threads); }
inline void cluster_sync_unordered() { cluster_sync(); }

struct ByteBarrier {
  int missing;
  bool announced, parity;
  void add(int bytes) {
    ++machine.events;
    if ((missing += bytes) == 0 && announced) *this = {0, false, !parity};
  }
};
inline void barrier_init(u64* barrier) { *(ByteBarrier*)barrier = {}; }
inline void barrier_expect(u64* barrier, int bytes) {
  if (((ByteBarrier*)barrier)->announced) abort_kernel();
  ((ByteBarrier*)barrier)->announced = true;
  ((ByteBarrier*)barrier)->add(bytes);
}
inline void barrier_wait(u64* barrier, int parity) {
  while (((ByteBarrier*)barrier)->parity == parity) yield();
}
inline void store_in_block(bool wanted, int rank, uint4* address, uint4 v, u64* barrier) {
  if (!wanted) return;
  if (rank < 0 || rank >= machine.blocks) abort_kernel();
  const long shift = machine.team[rank].shared - machine.block->shared;
  *(uint4*)((char*)address + shift) = v;
  ((ByteBarrier*)((char*)barrier + shift))->add(-16);
}
inline void copy_to_block(int rank, uint4* address, const uint4* source, int bytes, u64* barrier) {
  for (int i = 0; i < bytes / 16; ++i) store_in_block(true, rank, address + i, source[i], barrier);
}

inline void show_to_async() {}
inline void start_products() {}
inline void finish_products() {}
inline u64 describe(const uint4* first, int rows) { return first - (uint4*)shared_memory() | (u64)rows << 16; }
inline u16 described(u64 operand, int row, int k) {
  return ((u16*)((uint4*)shared_memory() + (operand & 0x3fff) + k / 8 * (operand >> 16) + row))[k % 8];
}
template <bool IS_BF16, int COUNT, class Left> void emulated_wgmma(float (&d)[COUNT], Left left, u64 b) {
  const auto widen = IS_BF16 ? from_bf16 : from_fp16;
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < COUNT; ++i) {
    const int row = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
    double sum = d[i];
    for (int k = 0; k < 16; ++k) sum += (double)widen(left(row, k)) * widen(described(b, column, k));
    d[i] = sum;
  }
}
template <bool IS_BF16, int COUNT> void wgmma(float (&d)[COUNT], uint4 a, u64 b) {
  const auto all = share({a.x, a.y, a.z, a.w});
  const auto left = [&](int row, int k) { return all[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2] >> k % 2 * 16; };
  emulated_wgmma<IS_BF16>(d, left, b);
}
template <bool IS_BF16, int COUNT> void wgmma(float (&d)[COUNT], u64 a, u64 b) {
  emulated_wgmma<IS_BF16>(d, [&](int row, int k) { return described(a, threadIdx.x / 32 % 4 * 16 + row, k); }, b);
}

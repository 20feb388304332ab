// Neighbouring elements that move as one.
#pragma once
#include "hardware.cuh"

template <int BYTES> struct Bits;
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<4> { using Type = u32; };
template <> struct Bits<8> { using Type = u64; };
template <> struct Bits<16> { using Type = uint4; };
template <class T, int COUNT> using Run = typename Bits<COUNT * sizeof(T)>::Type;

DEVICE u32 word(u32 run, int) { return run; }
DEVICE u32 word(u64 run, int i) { return run >> 32 * i; }
DEVICE u32 word(uint4 run, int i) { return i == 0 ? run.x : i == 1 ? run.y : i == 2 ? run.z : run.w; }

// The bits of the i-th. T has at most four bytes.
template <class T, class Words> DEVICE u32 element(Words run, int i) {
  constexpr int BITS = 8 * sizeof(T);
  return word(run, i * BITS / 32) >> i * BITS % 32 & ~0u >> (32 - BITS);
}

DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
template <class T> DEVICE u32 bits_of(T x) { return x; }

// Of value(first) and those after it.
template <class T, int COUNT, class Value> DEVICE Run<T, COUNT> joined(int first, Value value) {
  constexpr int BITS = 8 * sizeof(T);
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) words[i * BITS / 32] |= bits_of((T)value(first + i)) << i * BITS % 32;
  if constexpr (COUNT * BITS == 128) return {words[0], words[1], words[2], words[3]};
  else return (u64)words[1] << 32 | words[0];
}

template <int COUNT, class T> DEVICE auto load_run_if(bool wanted, const T* address) {
  return load_if(wanted, (const Run<T, COUNT>*)address);
}
template <int COUNT, class T, class Value> DEVICE void store_run_if(bool wanted, T* address, int first, Value value) {
  store_if(wanted, (Run<T, COUNT>*)address, joined<T, COUNT>(first, value));
}
// As load_run_if gives it: in whole registers.
template <class T, int COUNT> using Loaded = typename Bits<(COUNT * sizeof(T) < 4 ? 4 : COUNT * sizeof(T))>::Type;

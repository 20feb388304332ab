// Neighbouring elements that move as one.
#pragma once
#include "hardware.cuh"

template <int BYTES> struct Bits;
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<4> { using Type = u32; };
template <> struct Bits<8> { using Type = uint2; };
template <> struct Bits<16> { using Type = uint4; };
template <class T, int COUNT> using Run = typename Bits<COUNT * sizeof(T)>::Type;

DEVICE u32 word(u32 run, int) { return run; }
DEVICE u32 word(uint2 run, int i) { return i ? run.y : run.x; }
DEVICE u32 word(uint4 run, int i) { return i == 0 ? run.x : i == 1 ? run.y : i == 2 ? run.z : run.w; }

// The bits of the i-th. T has at most four bytes.
template <class T, class Words> DEVICE u32 element(Words run, int i) {
  constexpr int BITS = 8 * sizeof(T);
  return word(run, i * BITS / 32) >> i * BITS % 32 & ~0u >> (32 - BITS);
}

// A float that is to be stored in 16 bits.
template <bool IS_BF16> struct Half {
  float x;
};

// Of two 16-bit elements, or of one that has another size.
template <bool IS_BF16> DEVICE u32 bits_of(Half<IS_BF16> low, Half<IS_BF16> high) {
  return IS_BF16 ? to_bf16(low.x, high.x) : to_fp16(low.x, high.x);
}
DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
template <class T> DEVICE u32 bits_of(T x) { return x; }

// Of value(first) and those after it.
template <class T, int COUNT, class Value> DEVICE Run<T, COUNT> joined(int first, Value value) {
  constexpr int BITS = 8 * sizeof(T);
  u32 words[4] = {};
#pragma unroll
  for (int i = 0; i < COUNT; i += BITS == 16 ? 2 : 1) {
    if constexpr (BITS == 16) words[i / 2] = bits_of(value(first + i), value(first + i + 1));
    else words[i * BITS / 32] |= bits_of((T)value(first + i)) << i * BITS % 32;
  }
  if constexpr (COUNT * BITS == 128) return {words[0], words[1], words[2], words[3]};
  else if constexpr (COUNT * BITS == 64) return {words[0], words[1]};
  else return words[0];
}

template <int COUNT, class T> DEVICE auto load_run_if(bool wanted, const T* address) {
  return load_if(wanted, (const Run<T, COUNT>*)address);
}
template <int COUNT, class T, class Value> DEVICE void store_run_if(bool wanted, T* address, int first, Value value) {
  store_if(wanted, (Run<T, COUNT>*)address, joined<T, COUNT>(first, value));
}
// As load_run_if gives it: in whole registers.
template <class T, int COUNT> using Loaded = typename Bits<(COUNT * sizeof(T) < 4 ? 4 : COUNT * sizeof(T))>::Type;

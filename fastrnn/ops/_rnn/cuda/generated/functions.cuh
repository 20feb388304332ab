// PyTorch's elementwise operations, where C++ has none or another. Floating values of any width are held as floats.
#pragma once
#include "numbers.cuh"

template <int COUNT> struct Floats {
  float of[COUNT];
};

DEVICE float infinity() { return __uint_as_float(0x7f800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffff); }
DEVICE float from_bf16_bits(u32 bits) { return __uint_as_float(bits << 16); }
DEVICE float as_fp16(float x) { return from_fp16(to_fp16(x)); }
DEVICE float as_bf16(float x) { return from_bf16_bits(to_bf16(x)); }

// These pass a NaN on.
template <class T> DEVICE constexpr T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE constexpr T minimum(T a, T b) { return a < b || a != a ? a : b; }

// Within an ulp, and exact where a float can be. `/` calls a slow routine for some operands, zeros among them.
DEVICE float divide(float a, float b) {
  const float rough = fast_divide(a, b), refined = fmaf(fmaf(-rough, b, a), fast_reciprocal(b), rough);
  return fabsf(refined) <= 3.4e38f && rough != 0 ? refined : rough;
}

// With the divisor's sign.
DEVICE float floored_remainder(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

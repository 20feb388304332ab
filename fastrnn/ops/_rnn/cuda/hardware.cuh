// Every instruction that plain C++ lacks. The tests swap this file for one that emulates them on a CPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

DEVICE void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

DEVICE u16 to_fp16(float x) { u16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }
DEVICE u16 to_bf16(float x) { u16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(x)); return r; }
DEVICE u32 to_fp16(float low, float high) {
  u32 r;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
  return r;
}
DEVICE u32 to_bf16(float low, float high) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
  return r;
}
DEVICE float from_fp16(u16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }

DEVICE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE float fast_divide(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float fast_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }

DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }
DEVICE bool warp_any(bool x) { return __any_sync(~0u, x); }
DEVICE float from_lane(float x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void pause(u32 cycles) { for (const u32 start = clock(); (u32)clock() - start < cycles;); }
DEVICE void abort_kernel() { asm volatile("trap;"); }
// Ends the kernel with an error a little later. A multiplier that could trap would not get to use lent registers.
DEVICE void fault() { asm volatile("st.relaxed.gpu.global.u32 [%0], 0;" ::"l"(0ull) : "memory"); }
// Keeps the compiler from putting off x's computation until its use.
DEVICE void compute_now(float& x) { asm volatile("" : "+f"(x)); }

// Keeps the compiler from computing an address again at each use.
template <class T> DEVICE T* opaque(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// One of the block's 16 barriers, for `threads` threads in whole warps. Those that only pass it do not wait.
template <int ID> DEVICE void wait_at(int threads) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"n"(ID), "r"(threads) : "memory");
}
template <int ID> DEVICE void pass(int threads) {
  __syncwarp();
  asm volatile("bar.arrive %0, %1;" ::"n"(ID), "r"(threads) : "memory");
}

// Fills a whole register. Two 16-bit values would be packed into one, which waits for both loads to end.
DEVICE u32 load_bits(const u16* address) {
  u32 r;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(r) : "l"(address));
  return r;
}
DEVICE u32 load_bits(const float* address) {
  u32 r;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(r) : "l"(address));
  return r;
}

// An element's bits, or 0. Behind a branch, loads would wait for one another.
template <class T> DEVICE auto load_if(bool wanted, const T* address) {
#define LOAD_IF(type, kind)                                                                               \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." type " %0, [%1]; }" : "+" kind(bits) \
               : "l"(address), "r"((u32)wanted) : "memory")
  if constexpr (sizeof(T) == 8) {
    u64 bits = 0;
    LOAD_IF("u64", "l");
    return bits;
  } else {
    u32 bits = 0;
    if constexpr (sizeof(T) == 4) LOAD_IF("u32", "r");
    if constexpr (sizeof(T) == 2) LOAD_IF("u16", "r");
    if constexpr (sizeof(T) == 1) LOAD_IF("u8", "r");
    return bits;
  }
}

// Behind a branch, each of these would compute its own address, one after another.
template <class T, class Value> DEVICE void store_if(bool wanted, T* address, Value value) {
#define STORE_IF(type, operand)                                                              \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type " [%1], %0; }" \
               ::operand, "l"(address), "r"((u32)wanted) : "memory")
  const T x = value;
  if constexpr (sizeof(T) == 8) STORE_IF("u64", "l"(x));
  if constexpr (sizeof(T) == 4) STORE_IF("u32", "r"(*(const u32*)&x));
  if constexpr (sizeof(T) == 2) STORE_IF("u16", "r"((u32)x));
  if constexpr (sizeof(T) == 1) STORE_IF("u8", "r"((u32)x));
}
// Vectors stay in 32-bit words. Where 16-bit values meet in a u64, CUDA 13.0's ptxas may put them in its wrong half.
DEVICE uint2 load_if(bool wanted, const uint2* address) {
  uint2 v = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2]; }"
               : "+r"(v.x), "+r"(v.y) : "l"(address), "r"((u32)wanted) : "memory");
  return v;
}
DEVICE uint4 load_if(bool wanted, const uint4* address) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(address), "r"((u32)wanted) : "memory");
  return v;
}
DEVICE void store_if(bool wanted, uint2* address, uint2 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%2], {%0,%1}; }"
               ::"r"(v.x), "r"(v.y), "l"(address), "r"((u32)wanted) : "memory");
}
DEVICE void store_if(bool wanted, uint4* address, uint4 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0,%1,%2,%3}; }"
               ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(address), "r"((u32)wanted) : "memory");
}
DEVICE void prefetch_if(bool wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address), "r"((u32)wanted));
}

// d += a·b, for a 16×16 tile a and a 16×8 tile b, in mma.sync's layouts.
#define MMA(type)                                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "    \
      "{%0,%1,%2,%3};"                                                                                         \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                         \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
DEVICE void mma_fp16(float (&d)[4], uint4 a, uint2 b) { MMA("f16"); }
DEVICE void mma_bf16(float (&d)[4], uint4 a, uint2 b) { MMA("bf16"); }

// As one b128 access, unlike a v4.u32, the 16 bytes are promised to move together.
DEVICE uint4 load_whole(const uint4* address) {
  u64 low, high;
  asm volatile("{ .reg .b128 v; ld.relaxed.gpu.global.b128 v, [%2]; mov.b128 {%0, %1}, v; }"
               : "=l"(low), "=l"(high) : "l"(address) : "memory");
  return {(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)};
}
// The stores take their condition along. Behind a branch, their addresses could not be computed early.
DEVICE void store_whole(bool wanted, uint4* address, uint4 v) {
  asm volatile("{ .reg .pred p; .reg .b128 v; setp.ne.u32 p, %5, 0; mov.b128 v, {%0,%1,%2,%3};"
               "@p st.relaxed.gpu.global.b128 [%4], v; }"
               ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(address), "r"((u32)wanted) : "memory");
}

// The rest needs sm_90.
#define IN_CLUSTERS(blocks) __cluster_dims__(blocks, 1, 1)

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
DEVICE u32 address_in_block(const void* pointer, int rank) {
  u32 r;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(r) : "r"(shared_address(pointer)), "r"(rank));
  return r;
}
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE void cluster_sync_unordered() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A barrier's phase ends when the bytes that one thread has announced have all come.
DEVICE void barrier_init(u64* barrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(barrier)) : "memory");
}
DEVICE void barrier_expect(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
// Other blocks stored the data, so the wait acquires for the cluster. A fence for shared memory alone is slower.
DEVICE void barrier_wait(u64* barrier, int parity) {
  asm volatile("{ .reg .pred p; W: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra W; }"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}
// Both pointers are into this block's shared memory, and stand for the same places in block `rank`.
DEVICE void store_in_block(bool wanted, int rank, uint4* address, uint4 v, u64* barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0;"
               "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5]; }"
               ::"r"(address_in_block(address, rank)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w),
               "r"(address_in_block(barrier, rank)), "r"((u32)wanted) : "memory");
}
DEVICE void copy_to_block(int rank, uint4* address, const uint4* source, int bytes, u64* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address_in_block(address, rank)), "r"(shared_address(source)), "r"(bytes),
               "r"(address_in_block(barrier, rank)) : "memory");
}
// Such copies and wgmma see a thread's stores to shared memory only after this, and a barrier. It may wait for the
// thread's accesses to global memory.
DEVICE void show_to_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// These need sm_90a. Four warps together lower or raise each thread's number of registers.
template <int COUNT> DEVICE void lend_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A wgmma operand in shared memory, as [2 vectors of 8 terms][rows]. Adding to the result moves it by vectors.
DEVICE u64 describe(const uint4* first, int rows) {
  return (shared_address(first) & 0x3ffff) >> 4 | (u64)rows << 16 | (u64)8 << 32;
}
// Between these, the sums and operands belong to the tensor cores.
DEVICE void start_products() {
  __syncwarp();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void finish_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// d += a·b for four warps, with a 64×16 tile a and a 16×N tile b. Each 8 columns of d lie as in mma.sync. The inputs
// pass for outputs, so that their numbers do not depend on N.
#define SUMS_AT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16 SUMS_AT(0), SUMS_AT(4)
#define SUMS_24 SUMS_16, SUMS_AT(8)
#define SUMS_32 SUMS_24, SUMS_AT(12)
#define SUMS_40 SUMS_32, SUMS_AT(16)
#define SUMS_48 SUMS_40, SUMS_AT(20)
#define SUMS_56 SUMS_48, SUMS_AT(24)
#define SUMS_64 SUMS_56, SUMS_AT(28)
#define NAMES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define NAMES_24 NAMES_16 ",%14,%15,%16,%17"
#define NAMES_32 NAMES_24 ",%18,%19,%20,%21"
#define NAMES_40 NAMES_32 ",%22,%23,%24,%25"
#define NAMES_48 NAMES_40 ",%26,%27,%28,%29"
#define NAMES_56 NAMES_48 ",%30,%31,%32,%33"
#define NAMES_64 NAMES_56 ",%34,%35,%36,%37"
#define WGMMA(N, type, operands)                                                                                     \
  if constexpr (2 * COUNT == N)                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" NAMES_##N "}, " operands ";" \
                 : "+r"(held.x), "+r"(held.y), "+r"(held.z), "+r"(held.w), "+l"(stored), "+l"(b), SUMS_##N);
#define ANY_N(...)                                                                            \
  WGMMA(16, __VA_ARGS__) WGMMA(24, __VA_ARGS__) WGMMA(32, __VA_ARGS__) WGMMA(40, __VA_ARGS__) \
  WGMMA(48, __VA_ARGS__) WGMMA(56, __VA_ARGS__) WGMMA(64, __VA_ARGS__)
#define ANY_WGMMA(operands) if constexpr (IS_BF16) { ANY_N("bf16", operands) } else { ANY_N("f16", operands) }
template <bool IS_BF16, int COUNT> DEVICE void wgmma(float (&d)[COUNT], uint4 held, u64 b, u64 stored = 0) {
  ANY_WGMMA("{%0,%1,%2,%3}, %5, 1, 1, 1, 0")
}
template <bool IS_BF16, int COUNT> DEVICE void wgmma(float (&d)[COUNT], u64 stored, u64 b, uint4 held = {}) {
  ANY_WGMMA("%4, %5, 1, 1, 1, 0, 0")
}

// How a message of 16-byte vectors gets from one block to another, in hand-written and generated kernels alike.
//
// Two buffers are enough. A block sends for step s + 2 only after it has everyone's message for s + 1, and each of
// those was sent after its sender had finished with s.
#pragma once
#include "hardware.cuh"

// The blocks of a cluster write into each other's shared memory. The hardware runs them all at once.
template <int VECTORS> struct ClusterInbox {
  uint4 inbox[2][VECTORS];
  u64 arrived[2];

  DEVICE void prepare() {
    if (threadIdx.x < 2) barrier_init(&arrived[threadIdx.x]);
  }
  DEVICE void send(bool wanted, int step, int to, int i, uint4 v) {
    store_in_block(wanted, to, &inbox[step & 1][i], v, &arrived[step & 1]);
  }
  // From this block's shared memory, where the vectors must stay until the receiver has answered.
  DEVICE void copy(int step, int to, const uint4* all) {
    copy_to_block(to, inbox[step & 1], all, VECTORS * 16, &arrived[step & 1]);
  }
  // One thread announces how many vectors are to come.
  DEVICE const uint4* receive(int step, bool announces, int vectors) {
    u64* barrier = &arrived[step & 1];
    if (announces) barrier_expect(barrier, vectors * 16);
    barrier_wait(barrier, step >> 1 & 1);
    return inbox[step & 1];
  }
};

// Any blocks of a cooperative launch poll zeroed global memory. Bit 0 of a vector's last word tells it from the one
// that it replaces, so data and flag arrive in one trip through L2 and no value can be mistaken for a flag.
namespace mail {

// Tens of seconds. Only a fault could get here, and an error is better than a hung GPU.
constexpr int PATIENCE = 1 << 26;
// About what a store takes to reach L2. A poll that gets there first costs a second trip.
constexpr int STORE_CYCLES = 280;

DEVICE u32 flag(int step) { return ~step >> 1 & 1; }

DEVICE void send(bool wanted, int step, uint4* address, uint4 v) {
  store_whole(wanted, address, {v.x, v.y, v.z, (v.w & ~1u) | flag(step)});
}

// Waits for the vector at address(j), for each j below COUNT. Loads under a condition would wait for one another, so
// every address must be one that is sent to.
template <int COUNT, int AT_ONCE> struct Poll {
  uint4 v[AT_ONCE];

  template <class Address> DEVICE void start(Address address, int first = 0) {
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j)
      if (first + j < COUNT) v[j] = load_whole(address(first + j));
  }

  // Calls use(j, vector) for each.
  template <class Address, class Use> DEVICE void finish(int step, Address address, Use use) {
#pragma unroll
    for (int first = 0; first < COUNT; first += AT_ONCE) {
      if (first) start(address, first);
#pragma unroll 1
      for (int tries = 0;; ++tries) {
        u32 stale = 0;
#pragma unroll
        for (int j = 0; j < AT_ONCE; ++j)
          if (first + j < COUNT) stale |= v[j].w ^ flag(step);
        if (!warp_any(stale & 1)) break;  // Lanes that left at different times would stay apart.
        if (tries == PATIENCE) fault();
        start(address, first);
      }
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j)
        if (first + j < COUNT) use(first + j, uint4{v[j].x, v[j].y, v[j].z, v[j].w & ~1u});
    }
  }
};

template <int COUNT, int AT_ONCE, class Address, class Use> DEVICE void poll(int step, Address address, Use use) {
  Poll<COUNT, AT_ONCE> poll;
  poll.start(address);
  poll.finish(step, address, use);
}

}  // namespace mail

// Takes a sequence through time. A step has four parts, so that only `advance` stands between one state and the next:
// fetch(step) starts its loads, prepare(fetched) does what needs no state, and store(step, late) writes what it left.
#pragma once
#include "grid.cuh"

// The other parts fill the time in which messages are under way. advance calls its two last arguments then.
template <class Late, class Fetch, class Prepare, class Advance, class Store>
DEVICE void between_messages(int steps, Fetch fetch, Prepare prepare, Advance advance, Store store) {
  auto fetched = fetch(0);
  auto next = prepare(fetched);
  fetched = fetch(1);
  Late late = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto early = next;
    const auto store_last = [&]() INLINE { if (step) store(step - 1, late); };
    late = advance(early, store_last, [&]() INLINE { next = prepare(fetched), fetched = fetch(step + 2); });
  }
  store(steps - 1, late);
}

// With no messages, memory sets the pace. A warp cannot wait for just its oldest load, so it fetches whole runs.
template <int RUN, class Fetch, class Prepare, class Advance, class Store>
DEVICE void in_runs(int steps, Fetch fetch, Prepare prepare, Advance advance, Store store) {
  decltype(fetch(0)) fetched[RUN];
  decltype(prepare(fetched[0])) early[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i) fetched[i] = fetch(i);
#pragma unroll 1
  for (int first = 0; first < steps; first += RUN) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) early[i] = prepare(fetched[i]);
#pragma unroll
    for (int i = 0; i < RUN; ++i) fetched[i] = fetch(first + RUN + i);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (first + i < steps) store(first + i, advance(early[i]));
  }
}

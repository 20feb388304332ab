// A GPU's threads as coroutines. Warps run in a random order, each until it must wait, which exposes missing barriers.
#pragma once
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum Outcome { FINISHED, TRAPPED, DEADLOCK, WRONG_ARGUMENT_SIZE, SHARED_OVERRUN };

struct Barrier {
  int waiting;
  unsigned phase;
};
struct Warp {
  Barrier barrier;
  unsigned words[2][32][6];  // what the lanes show each other, in alternate phases
};
struct Block {
  Barrier barriers[16];
  Warp warps[32];
  char* shared;
};
struct Coroutine {
  jmp_buf resume;
  bool started, finished;
};

static struct { int x; } threadIdx, blockIdx, gridDim;
static struct {
  int threads, blocks;  // of a team
  Block *team, *block;
  Barrier barrier;
  Coroutine* running;
  jmp_buf scheduler;
  void (*body)();
  unsigned long events;  // that other warps could be waiting for
  bool warp_moved, warp_polled;
  Outcome outcome;
} machine;

static void yield() {
  if (!_setjmp(machine.running->resume)) _longjmp(machine.scheduler, 1);
}

static void arrive(Barrier& barrier, int count) {
  machine.warp_moved = true;
  machine.events += &barrier != &machine.block->warps[threadIdx.x / 32].barrier;
  if (++barrier.waiting == count) barrier = {0, barrier.phase + 1};
}

static void meet(Barrier& barrier, int count) {
  const unsigned phase = barrier.phase;
  arrive(barrier, count);
  while (barrier.phase == phase) yield();
}

static void start() {
  machine.body();
  machine.running->finished = true;
  ++machine.events;
  yield();
}

constexpr int STACK_BYTES = 1 << 16, GUARD_BYTES = 1 << 12;

// Contexts only start a coroutine: switching between them would cost a system call.
static void resume(Coroutine& coroutine, char* stack) {
  machine.running = &coroutine;
  if (_setjmp(machine.scheduler)) return;
  if (coroutine.started) _longjmp(coroutine.resume, 1);
  coroutine.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&context, start, 0);
  setcontext(&context);
}

static void run_team(int first_block, char* stacks) {
  const int count = machine.blocks * machine.threads, warps = count / 32;
  Coroutine* coroutines = (Coroutine*)calloc(count, sizeof(Coroutine));
  for (int left = count, idle = 0; left && machine.outcome == FINISHED; ++idle) {
    const int first = rand() % warps * 32;
    machine.block = machine.team + first / machine.threads;
    blockIdx.x = first_block + first / machine.threads;
    machine.warp_moved = true, machine.warp_polled = false;
    while (machine.warp_moved && !machine.warp_polled && machine.outcome == FINISHED) {
      const unsigned long before = machine.events;
      machine.warp_moved = false;
      for (int i = first; i < first + 32; ++i) {
        if (coroutines[i].finished) continue;
        threadIdx.x = i % machine.threads;
        resume(coroutines[i], stacks + (long)i * STACK_BYTES);
        left -= coroutines[i].finished;
      }
      if (before != machine.events) idle = 0, machine.warp_moved = true;
    }
    if (idle > 200 * warps) machine.outcome = DEADLOCK;
  }
  free(coroutines);
}

// Teams of `together` blocks run one after another.
template <class Arguments>
int launch(void (*kernel)(Arguments), void* values, int bytes, int blocks, int threads, int shared, int together) {
  if (bytes != sizeof(Arguments)) return WRONG_ARGUMENT_SIZE;
  static void (*function)(Arguments);
  static Arguments* arguments;
  function = kernel, arguments = (Arguments*)values;
  machine = {threads, together, (Block*)calloc(together, sizeof(Block))};
  gridDim.x = blocks;
  machine.body = [] { function(*arguments); };

  char* stacks = (char*)malloc((long)together * threads * STACK_BYTES);
  for (int first = 0; first < blocks; first += together) {
    // Memory that was never written reads as NaN.
    for (int b = 0; b < together; ++b)
      machine.team[b] = {{}, {}, (char*)memset(malloc(shared + GUARD_BYTES), 0xff, shared + GUARD_BYTES)};
    run_team(first, stacks);
    for (int b = 0; b < together; ++b) {
      for (int i = 0; i < GUARD_BYTES; ++i)
        if (machine.team[b].shared[shared + i] != (char)0xff) machine.outcome = SHARED_OVERRUN;
      free(machine.team[b].shared);
    }
  }
  free(stacks);
  free(machine.team);
  return machine.outcome;
}

// All that differs between an LSTM and a GRU.
//
// Both start from four sums z. Gate g's input product goes into z[g], and its hidden product into z[hidden_sum(g)].
// Backward is given the first GATES sums, which unlike activations stay accurate near saturation when rounded, and
// one extra value.
#pragma once
#include "numbers.cuh"

struct lstm {
  static constexpr int GATES = 4;
  static constexpr bool KEEPS_H = false;  // h is within ±1 after a step, and backward does not need the old one
  DEVICE static constexpr int hidden_sum(int gate) { return gate; }
  DEVICE static float extra(const float (&z)[4], float c) { return c; }

  DEVICE static void step(const float (&z)[4], float& h, float& c) {
    c = sigmoid(z[1]) * c + sigmoid(z[0]) * squash(z[2]);
    h = sigmoid(z[3]) * squash(c);
  }

  // All of backward that can be done before dh is known.
  static constexpr int SLOPES = 6;
  DEVICE static void slopes(const float (&z)[GATES], float old_c, float old_h, float (&k)[SLOPES]) {
    const float i = sigmoid(z[0]), f = sigmoid(z[1]), g = squash(z[2]), o = sigmoid(z[3]);
    const float squashed_c = squash(f * old_c + i * g);
    k[0] = g * i * (1 - i);
    k[1] = old_c * f * (1 - f);
    k[2] = i * (1 - g * g);
    k[3] = squashed_c * o * (1 - o);
    k[4] = o * (1 - squashed_c * squashed_c);
    k[5] = f;
  }
  // Leaves in dh and dc what reaches the old state without passing through W_hh.
  DEVICE static void step_back(const float (&k)[SLOPES], float& dh, float& dc, float (&dz)[4]) {
    dc += dh * k[4];
    dz[0] = dc * k[0];
    dz[1] = dc * k[1];
    dz[2] = dc * k[2];
    dz[3] = dh * k[3];
    dc *= k[5];
    dh = 0;
  }
};

struct gru {
  static constexpr int GATES = 3;
  static constexpr bool KEEPS_H = true;
  DEVICE static constexpr int hidden_sum(int gate) { return gate == 2 ? 3 : gate; }
  DEVICE static float extra(const float (&z)[4], float c) { return z[3]; }

  DEVICE static void step(const float (&z)[4], float& h, float& c) {
    const float n = squash(z[2] + sigmoid(z[0]) * z[3]);
    h = n + sigmoid(z[1]) * (h - n);
  }

  static constexpr int SLOPES = 5;
  DEVICE static void slopes(const float (&z)[GATES], float hidden_n, float old_h, float (&k)[SLOPES]) {
    const float r = sigmoid(z[0]), update = sigmoid(z[1]), n = squash(z[2] + r * hidden_n);
    k[2] = (1 - update) * (1 - n * n);
    k[3] = k[2] * r;
    k[0] = k[3] * (1 - r) * hidden_n;
    k[1] = (old_h - n) * update * (1 - update);
    k[4] = update;
  }
  DEVICE static void step_back(const float (&k)[SLOPES], float& dh, float& dc, float (&dz)[4]) {
    for (int j = 0; j < 4; ++j) dz[j] = dh * k[j];
    dh *= k[4];
  }
};

using Cell = CELL;
constexpr int GATES = Cell::GATES;
// What is saved for each token, in parts of HIDDEN values: the sums, the extra value, and h before the step.
constexpr int EXTRA_PART = GATES, OLD_H_PART = GATES + 1, SAVED_PARTS = GATES + 2;

// Copies up to COPIES matrices in one launch, from and to any alignment. Each may be transposed, and padded with zeros.
#include "numbers.cuh"

constexpr int THREADS = 256, ROWS_AT_ONCE = THREADS / TILE, EACH = TILE / ROWS_AT_ONCE;

// Sizes are the destination's. It is filled up to the padded ones.
struct Copy {
  const Stored* from;
  Stored* to;
  int from_stride, to_stride, rows, columns, padded_rows, padded_columns, transposes, first_block;
};

struct Arguments {
  Copy copies[COPIES];
};

KERNEL(THREADS) copy(const Arguments a) {
  Copy c = a.copies[0];
#pragma unroll
  for (int i = 1; i < COPIES; ++i)
    if (a.copies[i].to && blockIdx.x >= a.copies[i].first_block) c = a.copies[i];
  const int across = (c.padded_columns - 1) / TILE + 1, block = blockIdx.x - c.first_block;
  const i64 top = block / across * TILE, left = block % across * TILE;
  const int x = threadIdx.x % TILE, y = threadIdx.x / TILE;

  const i64 row = (c.transposes ? left : top) + y, column = (c.transposes ? top : left) + x;
  const int rows = c.transposes ? c.columns : c.rows, columns = c.transposes ? c.rows : c.columns;
  Stored values[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const i64 own = row + i * ROWS_AT_ONCE;
    values[i] = own < rows && column < columns ? c.from[own * c.from_stride + column] : Stored{};
  }
  if (c.transposes) {
    const auto tile = (Stored(*)[TILE + 1])shared_memory();  // The 1 spreads a column over the banks.
#pragma unroll
    for (int i = 0; i < EACH; ++i) tile[y + i * ROWS_AT_ONCE][x] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < EACH; ++i) values[i] = tile[x][y + i * ROWS_AT_ONCE];
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const i64 own = top + y + i * ROWS_AT_ONCE;
    if (own < c.padded_rows && left + x < c.padded_columns) c.to[own * c.to_stride + left + x] = values[i];
  }
}

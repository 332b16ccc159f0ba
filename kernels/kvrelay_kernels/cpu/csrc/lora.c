// Low-rank adapters. A task is one part of one tile.
#include <stdlib.h>

#include "ops.h"
#include "threads.h"

// lora.py has the first two as well.
enum { TILE_TOKENS = 16, BLOCK = 16, ROWS = 4, VECTORS = BLOCK / LANES };

typedef struct {
  const Lora *lora;
  const int32_t *tiles;
  const void *x;
  void *out;
} Job;

// Adds `a`, which is [rows, depth], times `b` to `c`. It rounds rows and columns up to its blocks.
static void add_matrix_product(int rows, int depth, int columns, const float *a, int a_stride,
                               const float *b, int b_stride, float *c, int c_stride) {
  for (int column = 0; column < columns; column += BLOCK)
    for (int row = 0; row < rows; row += ROWS) {
      Floats sums[ROWS][VECTORS] = {0};
      for (ptrdiff_t k = 0; k < depth; k++) {
        const Floats *weights = (const Floats *)(b + k * b_stride + column);
        __builtin_prefetch(b + k * b_stride + column + 8 * BLOCK);
        UNROLLED for (int i = 0; i < ROWS; i++) {
          Floats scalar = splat(a[(row + i) * a_stride + k]);
          UNROLLED for (int v = 0; v < VECTORS; v++) sums[i][v] =
              add_product(sums[i][v], scalar, weights[v]);
        }
      }
      UNROLLED for (int i = 0; i < ROWS; i++) {
        Floats *target = (Floats *)(c + (row + i) * c_stride + column);
        UNROLLED for (int v = 0; v < VECTORS; v++) target[v] += sums[i][v];
      }
    }
}

static void adapt_part(const void *data, int task) {
  const Job *job = data;
  const Lora *lora = job->lora;
  const int32_t *tile = job->tiles + task / lora->parts * (1 + TILE_TOKENS), *tokens = tile + 1;
  ptrdiff_t slot = tile[0], part = task % lora->parts, inputs = lora->inputs;
  int rank = slot < 0 ? 0 : lora->ranks[slot * lora->parts + part], rows = 0;
  if (!rank) return;
  while (rows < TILE_TOKENS && tokens[rows] >= 0) rows++;
  int first = lora->bounds[part], width = lora->bounds[part + 1] - first, most = lora->max_rank;
  // The inputs, and then the outputs, are held here. An odd number of lines spreads them in a
  // cache.
  int stride = PADDED(MAX(inputs, width)) | MAX_LANES, padded = CEIL_DIV(rows, ROWS) * ROWS;
  float *held = allocate(padded * stride * sizeof(float)), low[padded * most];
  memset(held + rows * stride, 0, (padded - rows) * stride * sizeof(float));
  memset(low, 0, sizeof low);

  for (int i = 0; i < rows; i++)
    load_row(held + i * stride, job->x, lora->dtype, tokens[i] * inputs, inputs);
  const float *down = lora->down + (slot * lora->parts + part) * inputs * most;
  add_matrix_product(rows, inputs, rank, held, stride, down, most, low, most);

  ptrdiff_t outputs = lora->outputs, up_stride = outputs + BLOCK;
  for (int i = 0; i < rows; i++)
    load_row(held + i * stride, job->out, lora->dtype, tokens[i] * outputs + first, width);
  const float *up = lora->up + slot * most * up_stride + first;
  add_matrix_product(rows, rank, width, low, most, up, up_stride, held, stride);
  for (int i = 0; i < rows; i++)
    store_row(held + i * stride, job->out, lora->dtype, tokens[i] * outputs + first, width);
  free(held);
}

void add_lora(int threads, const Lora *lora, int count, const int32_t *tiles, const void *x,
              void *out) {
  Job job = {lora, tiles, x, out};
  parallel_for(threads, count * lora->parts, adapt_part, &job);
}

// Products of rows with a matrix that is laid out in panels.
//
// An output is the sum, in order, of its spans of inputs, and a span is one chain of multiply-adds.
// The matrix alone decides the spans, so any number of rows or threads gives the same bits.
#include "matmul.h"

#include <stdlib.h>

#include "threads.h"

enum {
  BLOCK = 256,  // inputs: the longest span, whose weights for one panel fit in the L1 cache
  SLAB = 16 * TILE_ROWS,  // rows that one task multiplies by one panel
  PANEL_VECTORS = PANEL / LANES,
  PREFETCH_WORDS = 1024,
  ROWS_PER_PACKING_TASK = 8,
};

// A weight's format, or this one: pairs of bfloat16 for the CPU's own dot instruction.
enum { BFLOAT16_PAIRS = FP4 + 1 };

typedef struct {
  int expert, first, rows;
} Slab;

typedef struct {
  Product product;
  int kind;  // a Format, or BFLOAT16_PAIRS
  int rows, span, panels;
  float *packed;     // [blocks, rows, BLOCK]: `x`, as `multiply_tile` reads it
  float *span_sums;  // [spans, rows]: of `x`, by which int4's zero points are multiplied
  Slab *slabs;
} Job;

// One span of one panel, for some rows.
typedef struct {
  int length;
  const uint32_t *words;
  const uint32_t *upcoming;  // words that will be needed soon
  const float *x, *x_sums;
  const float *scales, *negated_zeros;  // [PANEL], or NULL
  float (*totals)[PANEL];
} Span;

INLINE int inputs_per_word(int kind) { return kind == BFLOAT16_PAIRS ? 2 : 32 / bits_of(kind); }

// An int4 code is masked and not shifted down, so its input is packed smaller by the same factor.
static const float INT4_FACTORS[8] = {1, 0x1p-4, 0x1p-8, 0x1p-12, 0x1p-16, 0x1p-20, 0x1p-24, 1};

INLINE Floats decode(Words words, Format format, int field) {
  if (format == FLOAT32) return (Floats)words;
  if (format == BFLOAT16) return (Floats)(field ? words & 0xFFFF0000 : words << 16);
  if (format != INT4)
    return decode_small_floats(words << (32 - bits_of(format) * (field + 1)), format);
  Words code = field == 7 ? words >> 28 : words & (15u << 4 * field);
  return __builtin_convertvector((Ints)code, Floats);
}

// Adds a span to the totals of `rows` rows and `vectors` vectors of outputs, from `column` on.
// The first three arguments are constants wherever this is inlined, so the sums stay in registers.
INLINE void multiply_tile(int kind, int rows, int vectors, const Span *span, int column) {
  Floats sums[TILE_ROWS][PANEL_VECTORS];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = splat(0);
  }
  const uint32_t *words = span->words + column, *upcoming = span->upcoming + column;
  int fields = kind == BFLOAT16_PAIRS ? 1 : inputs_per_word(kind);
  const float *end = span->x + span->length / inputs_per_word(kind) * fields;
  for (const float *x = span->x; x < end; words += PANEL, upcoming += PANEL) {
    UNROLLED for (int line = 0; line < vectors * LANES; line += 16) {
      __builtin_prefetch(upcoming + line, 0, 2);
    }
    UNROLLED for (int field = 0; field < fields; field++, x++) {
      Floats weights[PANEL_VECTORS];
      UNROLLED for (int v = 0; v < vectors; v++) {
        weights[v] =
            decode(((const Words *)words)[v], kind == BFLOAT16_PAIRS ? FLOAT32 : kind, field);
      }
      UNROLLED for (int row = 0; row < rows; row++) {
        Floats input = splat(x[row * BLOCK]);
        UNROLLED for (int v = 0; v < vectors; v++) {
#ifdef DOT_BFLOAT16
          if (kind == BFLOAT16_PAIRS) {
            sums[row][v] = DOT_BFLOAT16(input, weights[v], sums[row][v]);
            continue;
          }
#endif
          sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
        }
      }
    }
  }
  const float *scales = span->scales, *negated_zeros = span->negated_zeros;
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      int at = column + v * LANES;
      Floats sum = sums[row][v], *total = (Floats *)(span->totals[row] + at);
      if (negated_zeros)
        sum = multiply_add(*(const Floats *)(negated_zeros + at), splat(span->x_sums[row]), sum);
      *total = scales ? multiply_add(*(const Floats *)(scales + at), sum, *total) : *total + sum;
    }
  }
}

INLINE void multiply_rows(int kind, int rows, const Span *span) {
  // Few rows take the whole panel at once, or each sum would wait for its own last step.
  int vectors = rows * PANEL_VECTORS < TILE_ROWS * TILE_VECTORS ? PANEL_VECTORS : TILE_VECTORS;
  for (int column = 0; column < PANEL; column += vectors * LANES)
    multiply_tile(kind, rows, vectors, span, column);
}

// Divides the rows evenly between as few tiles as will hold them.
INLINE void multiply_span(int kind, int rows, Span span) {
  for (int tiles = CEIL_DIV(rows, TILE_ROWS); tiles; tiles--) {
    int count = CEIL_DIV(rows, tiles);
    UNROLLED for (int constant = 1; constant <= TILE_ROWS; constant++) {
      if (count == constant) multiply_rows(kind, constant, &span);
    }
    rows -= count, span.x += count * BLOCK, span.x_sums += count, span.totals += count;
  }
}

static void multiply_float32_span(int rows, const Span *span) {
  multiply_span(FLOAT32, rows, *span);
}

// For formats that are costly to decode: several rows share one decoded copy of the weights.
INLINE void multiply_coded_span(Format format, int rows, Span span) {
  if (rows == 1) return multiply_rows(format, 1, &span);
  if (rows == 2) return multiply_rows(format, 2, &span);
  ALIGNED Floats decoded[BLOCK][PANEL_VECTORS];
  int fields = inputs_per_word(format);
  for (int word = 0; word < span.length / fields; word++)
    for (int v = 0; v < PANEL_VECTORS; v++) {
      __builtin_prefetch(span.upcoming + word * PANEL + v * LANES, 0, 2);
      Words words = ((const Words *)span.words)[word * PANEL_VECTORS + v];
      UNROLLED for (int field = 0; field < fields; field++) {
        decoded[word * fields + field][v] = decode(words, format, field);
      }
    }
  span.words = span.upcoming = (const uint32_t *)decoded;
  multiply_float32_span(rows, &span);
}

static void multiply_any_span(int kind, int rows, const Span *span) {
  switch (kind) {
    case FLOAT32: return multiply_float32_span(rows, span);
    case BFLOAT16: return multiply_span(BFLOAT16, rows, *span);
#ifdef DOT_BFLOAT16
    case BFLOAT16_PAIRS: return multiply_span(BFLOAT16_PAIRS, rows, *span);
#endif
    case FLOAT16: return multiply_coded_span(FLOAT16, rows, *span);
    case FP8: return multiply_coded_span(FP8, rows, *span);
    case INT4: return multiply_coded_span(INT4, rows, *span);
    case FP4: return multiply_coded_span(FP4, rows, *span);
  }
}

// `index` counts the groups of all panels of all experts.
static void load_scales(const Matrix *matrix, int expert, ptrdiff_t index, float *scales,
                        float *negated_zeros) {
  const uint8_t *bytes = matrix->scales;
  uint32_t powers[PANEL];
  if (matrix->format != FP4) {
    __builtin_prefetch(element(matrix->scales, matrix->scale_format, (index + 8) * PANEL));
    load_row(scales, matrix->scales, matrix->scale_format, index * PANEL, PANEL);
  } else {
    if (matrix->bases)
      for (int i = 0; i < PANEL / 2; i++) {
        uint8_t offsets = bytes[index * PANEL / 2 + i];
        powers[2 * i] = matrix->bases[expert] + (offsets & 15);
        powers[2 * i + 1] = matrix->bases[expert] + (offsets >> 4);
      }
    else
      for (int i = 0; i < PANEL; i++) powers[i] = bytes[index * PANEL + i];
    for (int i = 0; i < PANEL; i++) powers[i] = MAX(powers[i] << 23, 1u << 22);  // 2^-127 at least
    memcpy(scales, powers, sizeof powers);
  }
  if (matrix->format != INT4) return;
  if (matrix->zeros)
    for (int i = 0; i < PANEL; i++) negated_zeros[i] = -matrix->zeros[index * PANEL + i];
  else
    for (int i = 0; i < PANEL; i++) negated_zeros[i] = -8;
}

static void multiply_panel(const void *data, int task) {
  const Job *job = data;
  const Product *product = &job->product;
  const Matrix *matrix = product->matrix;
  Slab slab = job->slabs[task / job->panels];
  int first_output = task % job->panels * PANEL, inputs = PADDED(matrix->inputs);
  int fields = inputs_per_word(job->kind);
  ptrdiff_t panel = (ptrdiff_t)slab.expert * job->panels + task % job->panels;

  ALIGNED float totals[SLAB][PANEL], scales[PANEL], negated_zeros[PANEL], bias[PANEL];
  memset(totals, 0, slab.rows * sizeof *totals);
  for (int start = 0, spans = 0; start < inputs; start += job->span, spans++) {
    Span span = {.length = MIN(job->span, inputs - start), .totals = totals};
    span.words = matrix->words + (panel * inputs + start) / fields * PANEL;
    // Tiles after the first find a span in the cache, so only a whole span ahead keeps memory busy.
    span.upcoming = span.words + MAX(PREFETCH_WORDS, slab.rows > 2 ? BLOCK / fields * PANEL : 0);
    span.x = job->packed + ((ptrdiff_t)(start / BLOCK) * job->rows + slab.first) * BLOCK;
    span.x += start % BLOCK;
    span.x_sums = job->span_sums + (ptrdiff_t)spans * job->rows + slab.first;
    if (matrix->scales) {
      int groups = CEIL_DIV(matrix->inputs, matrix->group_size);
      load_scales(matrix, slab.expert, panel * groups + start / matrix->group_size, scales,
                  negated_zeros);
      span.scales = scales;
      span.negated_zeros = matrix->format == INT4 ? negated_zeros : NULL;
    }
    multiply_any_span(job->kind, slab.rows, &span);
  }

  int count = MIN(PANEL, matrix->outputs - first_output);
  if (product->bias) load_row(bias, product->bias, product->dtype, first_output, count);
  for (int row = 0; row < slab.rows; row++) {
    for (int i = 0; product->bias && i < count; i++) totals[row][i] += bias[i];
    ptrdiff_t at = (ptrdiff_t)(slab.first + row) * matrix->outputs + first_output;
    store_row(totals[row], product->out, product->dtype, at, count);
  }
}

static void pack_row(const Job *job, int row) {
  const Product *product = &job->product;
  int inputs = product->matrix->inputs, source = product->sources ? product->sources[row] : row;
  for (int start = 0; start < inputs; start += BLOCK) {
    float *block = job->packed + ((ptrdiff_t)(start / BLOCK) * job->rows + row) * BLOCK;
    int count = MIN(BLOCK, inputs - start), padded = PADDED(count);
    ptrdiff_t at = (ptrdiff_t)source * inputs + start;
    if (job->kind == BFLOAT16_PAIRS) {
      memset(block, 0, 2 * padded);
      memcpy(block, element(product->x, BFLOAT16, at), 2 * count);
      continue;
    }
    load_row(block, product->x, product->dtype, at, count);
    if (job->kind != INT4) continue;
    for (int i = 0; i < padded; i += job->span)
      job->span_sums[(ptrdiff_t)((start + i) / job->span) * job->rows + row] =
          row_sum(block + i, MIN(job->span, padded - i), false);
    for (int i = 0; i < padded; i += 8)
      for (int field = 0; field < 8; field++) block[i + field] *= INT4_FACTORS[field];
  }
}

static void pack_rows(const void *data, int task) {
  const Job *job = data;
  int first = task * ROWS_PER_PACKING_TASK;
  for (int row = first; row < MIN(first + ROWS_PER_PACKING_TASK, job->rows); row++)
    pack_row(job, row);
}

void multiply(int threads, const Product *product) {
  const Matrix *matrix = product->matrix;
  const int *starts = product->starts;
  Job job = {.product = *product, .kind = matrix->format, .span = BLOCK};
  job.rows = starts[matrix->experts], job.panels = CEIL_DIV(matrix->outputs, PANEL);
#ifdef DOT_BFLOAT16
  if (matrix->format == BFLOAT16 && product->dtype == BFLOAT16) job.kind = BFLOAT16_PAIRS;
#endif
  // A span lies within one block and one group.
  if (matrix->scales && matrix->group_size < matrix->inputs)
    while (matrix->group_size % job.span) job.span /= 2;

  size_t packed = (size_t)job.rows * CEIL_DIV(matrix->inputs, BLOCK) * BLOCK;
  job.packed = allocate((packed + packed / job.span) * sizeof(float));
  job.span_sums = job.packed + packed;
  parallel_for(threads, CEIL_DIV(job.rows, ROWS_PER_PACKING_TASK), pack_rows, &job);

  Slab slabs[job.rows / SLAB + matrix->experts];
  int count = 0;
  for (int expert = 0; expert < matrix->experts; expert++)
    for (int first = starts[expert]; first < starts[expert + 1]; first += SLAB)
      slabs[count++] = (Slab){expert, first, MIN(SLAB, starts[expert + 1] - first)};
  job.slabs = slabs;
  parallel_for(threads, count * job.panels, multiply_panel, &job);
  free(job.packed);
}

void linear(int threads, const Matrix *matrix, Format dtype, int rows, const void *x,
            const void *bias, void *out) {
  Matrix first = *matrix;
  first.experts = 1;
  multiply(threads, &(Product){&first, dtype, x, bias, out, .starts = (int[]){0, rows}});
}

// Copies out the rows of a plain matrix that `tokens` name. Returns false if one is not a row.
bool embed(const Matrix *matrix, Format dtype, int count, const int32_t *tokens, void *out) {
  int length = PADDED(matrix->inputs) / inputs_per_word(matrix->format);
  uint32_t words[length];
  float row[PADDED(matrix->inputs)];
  for (ptrdiff_t i = 0; i < count; i++) {
    if (tokens[i] < 0 || tokens[i] >= matrix->outputs) return false;
    const uint32_t *panel = matrix->words + (ptrdiff_t)(tokens[i] / PANEL) * length * PANEL;
    for (int word = 0; word < length; word++) words[word] = panel[word * PANEL + tokens[i] % PANEL];
    load_row(row, words, matrix->format, 0, matrix->inputs);
    store_row(row, out, dtype, i * matrix->inputs, matrix->inputs);
  }
  return true;
}

const char *instructions(void) {
#ifdef DOT_BFLOAT16
  return INSTRUCTIONS " with bfloat16";
#else
  return INSTRUCTIONS;
#endif
}

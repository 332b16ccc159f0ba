// Products of rows with a matrix that is laid out in panels.
//
// An output is the sum, in order, of its spans of inputs, and a span is one chain of multiply-adds.
// The matrix alone decides the spans, so any number of rows or threads gives the same bits.
#include "matmul.h"

#include <stdlib.h>

#include "ops.h"
#include "threads.h"

enum {
  BLOCK = 128,            // inputs: the longest span, whose weights fit in the L1 cache
  SLAB = 16 * TILE_ROWS,  // rows that one task multiplies by one panel
  PANEL_VECTORS = PANEL / LANES,
  FEW_ROWS = 2,  // for which decoding weights in registers beats decoding them once
  ROWS_PER_PACKING_TASK = 8,
};

// A kind of product is its weights' format, or this one, which has the CPU's own instruction.
enum { BFLOAT16_PAIRS = INT8 + 1 };
#ifdef DOT_BFLOAT16
enum { KINDS = BFLOAT16_PAIRS + 1 };
#else
enum { KINDS = BFLOAT16_PAIRS };
#endif

typedef struct {
  int expert, first, rows;
} Slab;

typedef struct {
  Product product;
  int kind, rows, panels;
  int span;          // inputs
  float *packed;     // [blocks, rows, BLOCK]: `x`, as `multiply_tile` reads it
  float *span_sums;  // [spans, rows]: of `x`, by which int4's zero points are multiplied
  Slab *slabs;
} Job;

// One span of one panel, for some rows.
typedef struct {
  int length;
  const uint32_t *words;
  ptrdiff_t strip_words;  // from one strip of the panel to the next
  const float *x, *x_sums;
  const float *scales, *negated_zeros;  // [PANEL], or NULL
  float (*totals)[PANEL];
} Span;

INLINE int inputs_per_word(int kind) { return kind == BFLOAT16_PAIRS ? 2 : 32 / bits_of(kind); }

INLINE float *packed_input(const Job *job, int row, int input) {
  return job->packed + ((ptrdiff_t)(input / BLOCK) * job->rows + row) * BLOCK + input % BLOCK;
}

INLINE const uint32_t *words_of(const Span *span, int column) {
  return span->words + column / STRIP * span->strip_words + column % STRIP;
}

// An int4 code is masked and not shifted down, so its input is packed smaller by the same factor.
static const float INT4_FACTORS[8] = {1, 0x1p-4, 0x1p-8, 0x1p-12, 0x1p-16, 0x1p-20, 0x1p-24, 1};

INLINE Floats decode(Words words, int kind, int field) {
  if (kind == FLOAT32 || kind == BFLOAT16_PAIRS) return (Floats)words;
  if (kind == BFLOAT16) return (Floats)(field ? words & 0xFFFF0000 : words << 16);
  if (kind == INT8) return __builtin_convertvector((Ints)(words >> 8 * field & 255) - 128, Floats);
  if (kind != INT4) return decode_small_floats(words << (32 - bits_of(kind) * (field + 1)), kind);
  Words code = field == 7 ? words >> 28 : words & (15u << 4 * field);
  return __builtin_convertvector((Ints)code, Floats);
}

INLINE Floats accumulate(int kind, Floats input, Floats weights, Floats sum) {
#ifdef DOT_BFLOAT16
  if (kind == BFLOAT16_PAIRS) return DOT_BFLOAT16(input, weights, sum);
#endif
  (void)kind;
  return add_product(sum, input, weights);
}

// Adds a span to the totals of `rows` rows and `vectors` vectors of outputs, from `column` on.
// The first three arguments are constants wherever this is inlined, so the sums stay in registers.
INLINE void multiply_tile(int kind, int rows, int vectors, const Span *span, int column) {
  Floats sums[TILE_ROWS][PANEL_VECTORS];
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = splat(0);
  }
  Span tile = {.words = words_of(span, column), .strip_words = span->strip_words};
  int fields = kind == BFLOAT16_PAIRS ? 1 : inputs_per_word(kind);
  const float *end = span->x + span->length / inputs_per_word(kind) * fields;
  for (const float *x = span->x; x < end; tile.words += STRIP) {
    // A tall tile asks for words well ahead, since the tiles after it will leave memory idle.
    UNROLLED for (int at = 0; at < vectors * LANES; at += STRIP) {
      __builtin_prefetch(words_of(&tile, at) + (rows <= FEW_ROWS ? 8 : 32) * STRIP);
    }
    UNROLLED for (int field = 0; field < fields; field++, x++) {
      UNROLLED for (int first = 0; first < vectors; first += TILE_VECTORS) {
        Floats weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
          weights[v] = decode(*(const Words *)words_of(&tile, (first + v) * LANES), kind, field);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
          Floats input = splat(x[row * BLOCK]), *sum = sums[row] + first;
          UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            sum[v] = accumulate(kind, input, weights[v], sum[v]);
          }
        }
      }
    }
  }
  const float *scales = span->scales, *negated_zeros = span->negated_zeros;
  float (*totals)[PANEL] = span->totals;
  UNROLLED for (int row = 0; row < rows; row++) {
    UNROLLED for (int v = 0; v < vectors; v++) {
      int at = column + v * LANES;
      Floats sum = sums[row][v], *total = (Floats *)(totals[row] + at);
      if (negated_zeros)
        sum = multiply_add(*(const Floats *)(negated_zeros + at), splat(span->x_sums[row]), sum);
      *total = scales ? multiply_add(*(const Floats *)(scales + at), sum, *total) : *total + sum;
    }
  }
}

// Few rows take more outputs at once, or each sum would wait for its own last step.
INLINE int tile_vectors(int rows) {
  int most = (TILE_ROWS * TILE_VECTORS - 1) / rows;
  return most >= PANEL_VECTORS      ? PANEL_VECTORS
         : most >= 2 * TILE_VECTORS ? 2 * TILE_VECTORS
                                    : TILE_VECTORS;
}

INLINE void multiply_any_tile(int kind, int most_rows, int rows, const Span *span, int column) {
#define CASE(n) \
  if (n <= most_rows && rows == n) return multiply_tile(kind, n, tile_vectors(n), span, column);
  CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#undef CASE
}

// Each kind has its tiles in a function of their own, since GCC spills sums if loops surround them.
typedef void Tiles(int rows, const Span *span, int column);
#define DEFINE_TILES(name, kind, most_rows)                                            \
  static __attribute__((noinline)) void name(int rows, const Span *span, int column) { \
    multiply_any_tile(kind, most_rows, rows, span, column);                            \
  }
DEFINE_TILES(float32_tiles, FLOAT32, TILE_ROWS)
DEFINE_TILES(bfloat16_tiles, BFLOAT16, TILE_ROWS)
DEFINE_TILES(float16_tiles, FLOAT16, FEW_ROWS)
DEFINE_TILES(fp8_tiles, FP8, FEW_ROWS)
DEFINE_TILES(int4_tiles, INT4, FEW_ROWS)
DEFINE_TILES(fp4_tiles, FP4, FEW_ROWS)
DEFINE_TILES(int8_tiles, INT8, FEW_ROWS)
#ifdef DOT_BFLOAT16
DEFINE_TILES(bfloat16_pairs_tiles, BFLOAT16_PAIRS, TILE_ROWS)
#endif

static Tiles *const TILES[KINDS] = {
    float32_tiles,        bfloat16_tiles, float16_tiles, fp8_tiles,
    int4_tiles,           fp4_tiles,      int8_tiles,
#ifdef DOT_BFLOAT16
    bfloat16_pairs_tiles,
#endif
};

// Divides the rows evenly between as few tiles as will hold them.
INLINE void multiply_span(int kind, int rows, Span span) {
  for (int tiles = CEIL_DIV(rows, TILE_ROWS); tiles; tiles--) {
    int count = CEIL_DIV(rows, tiles), width = tile_vectors(count) * LANES;
    for (int column = 0; column < PANEL; column += width) TILES[kind](count, &span, column);
    rows -= count, span.x += count * BLOCK, span.x_sums += count, span.totals += count;
  }
}

// For formats that are costly to decode: several rows share one decoded copy of the weights.
INLINE void multiply_coded_span(Format format, int rows, Span span) {
  ALIGNED float decoded[PANEL / STRIP][BLOCK][STRIP];
  int fields = inputs_per_word(format);
  for (int word = 0; word < span.length / fields; word++)
    for (int column = 0; column < PANEL; column += LANES) {
      const uint32_t *words = words_of(&span, column) + word * STRIP;
      __builtin_prefetch(words + BLOCK / fields * STRIP);
      Words codes = *(const Words *)words;
      UNROLLED for (int field = 0; field < fields; field++) {
        *(Floats *)&decoded[column / STRIP][word * fields + field][column % STRIP] =
            decode(codes, format, field);
      }
    }
  span.words = (const uint32_t *)decoded, span.strip_words = BLOCK * STRIP;
  multiply_span(FLOAT32, rows, span);
}

// `index` counts the groups of all panels of all experts.
INLINE void load_scales(Format format, const Matrix *matrix, int expert, ptrdiff_t index,
                        float *restrict scales, float *restrict negated_zeros) {
  const uint8_t *bytes = matrix->scales, *zeros = matrix->zeros;
  if (format == FP4 && !matrix->factors) {
    uint32_t powers[PANEL];
    for (int i = 0; !matrix->bases && i < PANEL; i++) powers[i] = bytes[index * PANEL + i];
    for (int i = 0; matrix->bases && i < PANEL / 2; i++) {
      uint8_t offsets = bytes[index * PANEL / 2 + i];
      powers[2 * i] = matrix->bases[expert] + (offsets & 15);
      powers[2 * i + 1] = matrix->bases[expert] + (offsets >> 4);
    }
    for (int i = 0; i < PANEL; i++) powers[i] = MAX(powers[i] << 23, 1u << 22);  // 2^-127 at least
    memcpy(scales, powers, sizeof powers);
    return;
  }
  const char *upcoming = element(bytes, matrix->scale_format, (index + 4) * PANEL);
  for (int at = 0; at < PANEL * 4; at += 64) __builtin_prefetch(upcoming + at);
  load_row(scales, bytes, matrix->scale_format, index * PANEL, PANEL);
  if (format == INT4 && zeros) {
    __builtin_prefetch(zeros + (index + 4) * PANEL);
    for (int i = 0; i < PANEL; i++) negated_zeros[i] = -zeros[index * PANEL + i];
  } else if (format == INT4) {
    for (int i = 0; i < PANEL; i++) negated_zeros[i] = -8;
  }
}

INLINE void sum_spans(int kind, const Job *job, Slab slab, int panel_of_expert,
                      float (*totals)[PANEL]) {
  const Matrix *matrix = job->product.matrix;
  int inputs = PADDED(matrix->inputs), fields = inputs_per_word(kind);
  bool has_scales = kind == FP8 || kind == INT4 || kind == FP4 || kind == INT8;
  ptrdiff_t panel = (ptrdiff_t)slab.expert * job->panels + panel_of_expert;
  ptrdiff_t group = has_scales ? panel * CEIL_DIV(matrix->inputs, matrix->group_size) : 0;
  ALIGNED float scales[PANEL], negated_zeros[PANEL];
  Span span = {
      .strip_words = inputs / fields * STRIP,
      .x_sums = job->span_sums + slab.first,
      .scales = has_scales ? scales : NULL,
      .negated_zeros = kind == INT4 ? negated_zeros : NULL,
      .totals = totals,
  };
  for (int start = 0, group_end = 0; start < inputs; start += job->span, span.x_sums += job->rows) {
    span.length = MIN(job->span, inputs - start);
    span.words = matrix->words + (panel * inputs * PANEL + start * STRIP) / fields;
    span.x = packed_input(job, slab.first, start);
    if (has_scales && start == group_end) {
      load_scales(kind, matrix, slab.expert, group++, scales, negated_zeros);
      group_end += matrix->group_size;
    }
    if (kind == FLOAT32 || kind == BFLOAT16 || kind == BFLOAT16_PAIRS || slab.rows <= FEW_ROWS)
      multiply_span(kind, slab.rows, span);
    else
      multiply_coded_span(kind, slab.rows, span);
  }
}

static void multiply_panel(const void *data, int task) {
  const Job *job = data;
  const Product *product = &job->product;
  Slab slab = job->slabs[task / job->panels];
  int panel = task % job->panels, outputs = product->matrix->outputs;
  ALIGNED float totals[SLAB][PANEL], bias[PANEL];
  memset(totals, 0, slab.rows * sizeof *totals);
  UNROLLED for (int kind = 0; kind < KINDS; kind++) {
    if (job->kind == kind) sum_spans(kind, job, slab, panel, totals);
  }

  int count = MIN(PANEL, outputs - panel * PANEL);
  ptrdiff_t first = (ptrdiff_t)slab.expert * outputs + panel * PANEL;
  const float *factors = product->matrix->factors;
  if (product->bias) load_row(bias, product->bias, product->dtype, first, count);
  for (int row = 0; row < slab.rows; row++) {
    for (int i = 0; factors && i < count; i++) totals[row][i] *= factors[first + i];
    for (int i = 0; product->bias && i < count; i++) totals[row][i] += bias[i];
    ptrdiff_t at = (ptrdiff_t)(slab.first + row) * outputs + panel * PANEL;
    store_row(totals[row], product->out, product->dtype, at, count);
  }
}

static void pack_row(const Job *job, int row) {
  const Product *product = &job->product;
  int inputs = product->matrix->inputs, source = product->sources ? product->sources[row] : row;
  for (int start = 0; start < inputs; start += BLOCK) {
    float *block = packed_input(job, row, start);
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

void batched_linear(int threads, const Matrix *matrix, Format dtype, int rows, const void *x,
                    void *out) {
  int starts[matrix->experts + 1];
  for (int i = 0; i <= matrix->experts; i++) starts[i] = i * rows;
  multiply(threads, &(Product){matrix, dtype, x, NULL, out, .starts = starts});
}

typedef struct {
  const Matrix *matrix;
  Format dtype;
  const int32_t *tokens;
  void *out;
} Lookup;

static void embed_token(const void *data, int index) {
  const Lookup *job = data;
  const Matrix *matrix = job->matrix;
  int token = job->tokens[index], length = PADDED(matrix->inputs) / inputs_per_word(matrix->format);
  uint32_t words[length];
  float row[PADDED(matrix->inputs)];
  const uint32_t *strip = matrix->words + (ptrdiff_t)(token / STRIP) * length * STRIP;
  for (int word = 0; word < length; word++) words[word] = strip[word * STRIP + token % STRIP];
  load_row(row, words, matrix->format, 0, matrix->inputs);
  store_row(row, job->out, job->dtype, (ptrdiff_t)index * matrix->inputs, matrix->inputs);
}

bool embed(int threads, const Matrix *matrix, Format dtype, int count, const int32_t *tokens,
           void *out) {
  for (int i = 0; i < count; i++)
    if (tokens[i] < 0 || tokens[i] >= matrix->outputs) return false;
  parallel_for(threads, count, embed_token, &(Lookup){matrix, dtype, tokens, out});
  return true;
}

const char *instructions(void) {
#ifdef DOT_BFLOAT16
  return INSTRUCTIONS " with bfloat16";
#else
  return INSTRUCTIONS;
#endif
}

// Flash attention over paged KV.
//
// A task is a tile: some rows, which are (token, query head) pairs of one sequence and one KV head.
// Each row has a vector lane to itself. Keys are taken in blocks and segments that are fixed by
// their positions, and a key that a row cannot see adds exactly nothing to it. So a row's bits do
// not depend on its tile, on how its prompt was chunked, or on the size of a page.
#include <math.h>
#include <stdlib.h>

#include "step.h"
#include "threads.h"

enum {
  VECTORS = 3,  // of rows in a full tile
  ROWS = VECTORS * LANES,
  BLOCK = 64,     // keys between two updates of the running softmax
  SEGMENT = 512,  // keys that have a softmax of their own, so that threads can share a long context
  TILES_TO_FILL_A_THREAD = 4,
};

// This is finite, so that a row whose keys are all hidden gives zeros and not NaN.
static const float NO_SCORE = -1e30f;

typedef struct {
  int kv_head;
  int first_row, rows;     // row `r` of the step is token `r / group`
  int first_key, end_key;  // of all the keys that any of its rows sees
} Tile;

// The softmax of a tile's rows over some keys.
typedef struct {
  Floats peak[VECTORS], total[VECTORS];
  Floats weighted[][VECTORS];  // the sum of values, for each padded dimension
} Softmax;

typedef struct {
  const Step *step;
  int group, window;
  const void *queries, *kv;
  void *out;
  const Tile *tiles;
  size_t softmax_bytes;
  int segments;    // of the longest context
  char *partials;  // [tiles, segments] of Softmax if segments are tasks of their own, or NULL
} Job;

static ptrdiff_t query_index(const Job *job, const Tile *tile, int lane) {
  ptrdiff_t token = (tile->first_row + lane) / job->group;
  int head = tile->kv_head * job->group + (tile->first_row + lane) % job->group;
  return (token * job->step->heads + head) * job->step->head_dim;
}

// Copies the keys or values from `start` to `end` into `block`, and asks for the next block's.
static void load_block(const Job *job, const Tile *tile, bool is_value, int start, int end,
                       float *block) {
  const Step *step = job->step;
  const int32_t *pages = step->pages + step->page_starts[tile->first_row / job->group];
  int dims = step->head_dim, size = step->page_size, bytes = dims * bits_of(step->kv_format) / 8;
  for (int key = start; key < end; key++, block += PADDED(dims)) {
    int next = MIN(key + 8, tile->end_key - 1);
    ptrdiff_t slot = (ptrdiff_t)pages[next / size] * size + next % size;
    char *ahead = element(job->kv, step->kv_format, kv_index(step, is_value, slot, tile->kv_head));
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(ahead + line);
    slot = (ptrdiff_t)pages[key / size] * size + key % size;
    load_row(block, job->kv, step->kv_format, kv_index(step, is_value, slot, tile->kv_head), dims);
  }
}

// Sets out[i] to the sum over k of a[i * i_stride + k * k_stride] * b[k], for each i below `count`
// rounded up to 8. With `decay`, the sum starts from out[i] * decay.
INLINE void multiply_block(int vectors, int count, int depth, const float *a, int i_stride,
                           int k_stride, Floats (*b)[VECTORS], const Floats *decay,
                           Floats (*out)[VECTORS]) {
  int height = vectors == 1 ? 8 : 4;  // enough sums at once to hide a multiply-add's latency
  for (int first = 0; first < count; first += height, a += height * i_stride, out += height) {
    Floats sums[8][VECTORS];
    UNROLLED for (int i = 0; i < height; i++) {
      UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] =
          decay ? out[i][v] * decay[v] : splat(0);
    }
    for (ptrdiff_t k = 0; k < depth; k++) {
      UNROLLED for (int i = 0; i < height; i++) {
        Floats scalar = splat(a[i * i_stride + k * k_stride]);
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] =
            multiply_add(scalar, b[k][v], sums[i][v]);
      }
    }
    UNROLLED for (int i = 0; i < height; i++) {
      UNROLLED for (int v = 0; v < vectors; v++) out[i][v] = sums[i][v];
    }
  }
}

// Turns the scores of `count` keys, from `start` on, into weights. Returns the factor by which the
// values that are summed so far must decay.
INLINE Floats weigh_scores(const Job *job, Softmax *softmax, int v, Ints positions, int start,
                           int count, Floats (*scores)[VECTORS]) {
  Floats peak = softmax->peak[v];
  for (int i = 0; i < count; i++) {
    Ints is_seen = (Ints)((Words)(positions - (start + i)) < (uint32_t)job->window);
    scores[i][v] = where(is_seen, scores[i][v], splat(-INFINITY));
    peak = maximum(peak, scores[i][v]);
  }
  Floats decay = exponential(softmax->peak[v] - peak), total = softmax->total[v] * decay;
  for (int i = 0; i < count; i++) total += scores[i][v] = exponential(scores[i][v] - peak);
  softmax->peak[v] = peak, softmax->total[v] = total;
  return decay;
}

INLINE void attend_vectors(int vectors, const Job *job, const Tile *tile, int segment,
                           Softmax *softmax) {
  const Step *step = job->step;
  int dims = step->head_dim, padded = PADDED(dims);
  ALIGNED float block[BLOCK * padded];
  ALIGNED Floats queries[dims][VECTORS], scores[BLOCK][VECTORS], decay[VECTORS];
  Ints positions[VECTORS] = {0};
  memset(queries, 0, sizeof queries);
  float scale = 1 / sqrtf(dims);
  for (int lane = 0; lane < tile->rows; lane++) {
    positions[lane / LANES][lane % LANES] = step->positions[(tile->first_row + lane) / job->group];
    load_row(block, job->queries, step->dtype, query_index(job, tile, lane), dims);
    for (int d = 0; d < dims; d++) ((float *)queries[d])[lane] = block[d] * scale;
  }

  memset(softmax, 0, job->softmax_bytes);
  for (int v = 0; v < vectors; v++) softmax->peak[v] = splat(NO_SCORE);
  int last = MIN(tile->end_key, (segment + 1) * SEGMENT);
  for (int start = MAX(tile->first_key, segment * SEGMENT), end; start < last; start = end) {
    end = MIN(last, (start / BLOCK + 1) * BLOCK);
    int count = end - start;
    load_block(job, tile, false, start, end, block);
    memset(block + count * padded, 0, (-count & 7) * padded * sizeof(float));
    multiply_block(vectors, count, dims, block, padded, 1, queries, NULL, scores);
    for (int v = 0; v < vectors; v++)
      decay[v] = weigh_scores(job, softmax, v, positions[v], start, count, scores);
    load_block(job, tile, true, start, end, block);
    multiply_block(vectors, dims, count, block, 1, padded, scores, decay, softmax->weighted);
  }
}

static void attend_segment(const Job *job, const Tile *tile, int segment, Softmax *softmax) {
  UNROLLED for (int vectors = 1; vectors <= VECTORS; vectors++) {
    if (CEIL_DIV(tile->rows, LANES) == vectors)
      attend_vectors(vectors, job, tile, segment, softmax);
  }
}

static void attend_partial(const void *data, int task) {
  const Job *job = data;
  const Tile *tile = &job->tiles[task / job->segments];
  int segment = task % job->segments;
  if (segment >= tile->first_key / SEGMENT && segment * SEGMENT < tile->end_key)
    attend_segment(job, tile, segment, (Softmax *)(job->partials + task * job->softmax_bytes));
}

static void merge(Softmax *into, const Softmax *from, int vectors, int dims) {
  for (int v = 0; v < vectors; v++) {
    Floats peak = maximum(into->peak[v], from->peak[v]);
    Floats ours = exponential(into->peak[v] - peak), theirs = exponential(from->peak[v] - peak);
    into->peak[v] = peak;
    into->total[v] = into->total[v] * ours + from->total[v] * theirs;
    for (int d = 0; d < dims; d++)
      into->weighted[d][v] = into->weighted[d][v] * ours + from->weighted[d][v] * theirs;
  }
}

static void attend_tile(const void *data, int task) {
  const Job *job = data;
  const Tile *tile = &job->tiles[task];
  int dims = job->step->head_dim, vectors = CEIL_DIV(tile->rows, LANES);
  ALIGNED Floats room[2][job->softmax_bytes / sizeof(Floats)];
  Softmax *whole = memset(room[0], 0, sizeof room[0]), *part = (Softmax *)room[1];
  for (int v = 0; v < vectors; v++) whole->peak[v] = splat(NO_SCORE);
  for (int segment = tile->first_key / SEGMENT; segment * SEGMENT < tile->end_key; segment++) {
    if (job->partials)
      part = (Softmax *)(job->partials + (task * job->segments + segment) * job->softmax_bytes);
    else
      attend_segment(job, tile, segment, part);
    merge(whole, part, vectors, dims);
  }

  for (int d = 0; d < dims; d++)
    for (int v = 0; v < vectors; v++) whole->weighted[d][v] /= whole->total[v];
  float row[dims];
  for (int lane = 0; lane < tile->rows; lane++) {
    for (int d = 0; d < dims; d++) row[d] = ((float *)whole->weighted[d])[lane];
    store_row(row, job->out, job->step->dtype, query_index(job, tile, lane), dims);
  }
}

// Fills `tiles`, and returns how many there are. Padding tokens are in none.
static int plan_tiles(const Job *job, Tile *tiles) {
  const Step *step = job->step;
  int count = 0, group = job->group;
  for (int first = 0, end; first < step->tokens && step->slots[first] >= 0; first = end) {
    for (end = first + 1; end < step->tokens && step->slots[end] >= 0; end++)
      if (step->page_starts[end] != step->page_starts[first]) break;
    for (int kv_head = 0; kv_head < step->kv_heads; kv_head++)
      for (int row = first * group; row < end * group; row += ROWS) {
        int rows = MIN(ROWS, end * group - row);
        int first_key = MAX(0, step->positions[row / group] - job->window + 1);
        int end_key = step->positions[(row + rows - 1) / group] + 1;
        tiles[count++] = (Tile){kv_head, row, rows, first_key, end_key};
      }
  }
  return count;
}

// `queries` and `out` are [tokens, heads, head_dim]. A `window` of 0 is no limit.
void paged_attention(int threads, const Step *step, int window, const void *queries, const void *kv,
                     void *out) {
  int group = step->heads / step->kv_heads;
  size_t most_tiles = (size_t)step->tokens * CEIL_DIV(group, ROWS) * step->kv_heads;
  Tile *tiles = allocate(most_tiles * sizeof(Tile));
  Job job = {step, group, window ? window : INT32_MAX, queries, kv, out, .tiles = tiles};
  job.softmax_bytes = sizeof(Softmax) + PADDED(step->head_dim) * sizeof(Floats[VECTORS]);
  int count = plan_tiles(&job, tiles);
  for (int i = 0; i < count; i++)
    job.segments = MAX(job.segments, CEIL_DIV(tiles[i].end_key, SEGMENT));

  if (threads > 1 && count < TILES_TO_FILL_A_THREAD * threads && job.segments > 1) {
    job.partials = allocate(job.softmax_bytes * count * job.segments);
    parallel_for(threads, count * job.segments, attend_partial, &job);
  }
  parallel_for(threads, count, attend_tile, &job);
  free(job.partials);
  free(tiles);
}

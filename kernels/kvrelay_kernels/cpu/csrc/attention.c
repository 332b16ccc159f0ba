// Flash attention over paged KV.
//
// A task is a tile: some rows, which are (token, query head) pairs of one KV head. Each row has a
// vector lane to itself. Keys are taken in blocks and segments that are fixed by their positions,
// and a key that a row cannot see adds exactly nothing to it. So a row's bits do not depend on its
// tile, on how its prompt was chunked, or on the size of a page.
//
// Decodes that share a prefix attend to it in one tile first (cascade attention). Each one's own
// tile then goes on from that softmax, with the same arithmetic as if it had been alone.
#include <math.h>
#include <stdlib.h>

#include "ops.h"
#include "threads.h"

enum {
  VECTORS = 3,  // of rows in a full tile
  ROWS = VECTORS * LANES,
  BLOCK = 64,     // keys between two updates of the running softmax
  SEGMENT = 256,  // keys that have a softmax of their own, so that threads can share a long context
  TILES_TO_FILL_A_THREAD = 4,
};

// This is finite, so that a row whose keys are all hidden gives zeros and not NaN.
static const float NO_SCORE = -1e30f;

// The softmax of a tile's rows over some keys.
typedef struct {
  Floats peak[VECTORS], total[VECTORS];
  Floats weighted[][VECTORS];  // the sum of values, for each padded dimension
} Softmax;

typedef struct Tile {
  int kv_head, first_key, end_key;  // the range covers every key that any of its rows sees
  int rows, row[ROWS];              // row `r` of the step is of token `r / group`
  Softmax *kept;                    // where a prefix's tile leaves its result, or else NULL
  const struct Tile *prefix;        // the tile of the keys before `first_key`, or NULL
  int prefix_lane;                  // where this tile's rows begin in that one
} Tile;

typedef struct {
  const Step *step;
  int group, window, hides_first_key;
  float scale;
  const float *sinks;
  const void *queries, *kv;
  void *out;
  size_t softmax_bytes;
  const Tile *tiles;
  int segments;    // of the longest context
  char *partials;  // [tiles, segments] of Softmax if segments are tasks of their own, or NULL
} Job;

// Where a block's keys are in the pool.
typedef struct {
  int count;
  const char *keys[BLOCK];
} Block;

static const int32_t *pages_of(const Step *step, int token) {
  return step->pages + step->page_starts[token];
}

static ptrdiff_t query_index(const Job *job, const Tile *tile, int lane) {
  ptrdiff_t token = tile->row[lane] / job->group;
  int head = tile->kv_head * job->group + tile->row[lane] % job->group;
  return (token * job->step->heads + head) * job->step->head_dim;
}

// Finds the keys from `start` to the end of its block, or of the tile's keys.
static void find_block(const Job *job, const Tile *tile, int start, Block *block) {
  const Step *step = job->step;
  const int32_t *page = pages_of(step, tile->row[0] / job->group) + start / step->page_size;
  block->count = MIN(BLOCK - start % BLOCK, tile->end_key - start);
  for (int i = 0, offset = start % step->page_size; i < block->count; i++) {
    ptrdiff_t slot = (ptrdiff_t)*page * step->page_size + offset;
    block->keys[i] = element(job->kv, step->kv_format, kv_index(step, false, slot, tile->kv_head));
    if (++offset == step->page_size) offset = 0, page++;
  }
  for (int i = MAX(block->count, 0); i < BLOCK; i++) block->keys[i] = job->kv;  // for prefetches
}

// Memory to ask for during a product. A head's keys lie too far apart for the CPU to foresee them.
typedef struct {
  const Block *block;
  ptrdiff_t offset;  // from each key
  int bytes;
} Upcoming;

// Sets out[i] to the sum over k of a[i * i_stride + k * k_stride] * b[k], for each i below `count`
// rounded up to 8. With `decay`, the sum starts from out[i] * decay.
INLINE void multiply_block(int vectors, int count, int depth, const float *a, int i_stride,
                           int k_stride, Floats (*b)[VECTORS], const Floats *decay,
                           Floats (*out)[VECTORS], Upcoming upcoming) {
  int height = vectors == 1 ? 8 : 4;  // enough sums at once to hide a multiply-add's latency
  for (int first = 0; first < count; first += height, a += height * i_stride, out += height) {
    ptrdiff_t line = upcoming.offset + first * upcoming.bytes / count;
    Floats sums[8][VECTORS];
    UNROLLED for (int i = 0; i < height; i++) {
      UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] =
          decay ? out[i][v] * decay[v] : splat(0);
    }
    for (ptrdiff_t k = 0; k < depth; k++) {
      __builtin_prefetch(upcoming.block->keys[k & (BLOCK - 1)] + line, 0, 2);
      UNROLLED for (int i = 0; i < height; i++) {
        Floats scalar = splat(a[i * i_stride + k * k_stride]);
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] =
            add_product(sums[i][v], scalar, b[k][v]);
      }
    }
    UNROLLED for (int i = 0; i < height; i++) {
      UNROLLED for (int v = 0; v < vectors; v++) out[i][v] = sums[i][v];
    }
  }
}

// Turns the scores of `count` keys, from `start` on, into weights. Returns the factor by which the
// values that are summed so far must decay.
static Floats weigh_scores(const Job *job, Softmax *softmax, int v, Ints positions, int start,
                           int count, Floats (*scores)[VECTORS]) {
  Floats peak = softmax->peak[v];
  Ints window = job->window + (Ints){0}, distance = positions - start;
  if (job->hides_first_key && !start)
    scores[0][v] = where(positions == 0, scores[0][v], splat(-INFINITY));
  for (int i = 0; i < count; i++, distance -= 1) {
    scores[i][v] = where((distance >= 0) & (distance < window), scores[i][v], splat(-INFINITY));
    peak = maximum(peak, scores[i][v]);
  }
  Floats decay = exponential(softmax->peak[v] - peak), total = softmax->total[v] * decay;
  for (int i = 0; i < count; i++) total += scores[i][v] = exponential(scores[i][v] - peak);
  softmax->peak[v] = peak, softmax->total[v] = total;
  return decay;
}

static void clear(const Job *job, Softmax *softmax) {
  memset(softmax, 0, job->softmax_bytes);
  for (int v = 0; v < VECTORS; v++) softmax->peak[v] = splat(NO_SCORE);
}

// Fills `queries`, which is [head_dim, VECTORS], with the tile's scaled queries.
static void load_queries(const Job *job, const Tile *tile, Floats (*queries)[VECTORS]) {
  int dims = job->step->head_dim;
  float row[PADDED(dims)];
  memset(queries, 0, dims * sizeof *queries);
  for (int lane = 0; lane < tile->rows; lane++) {
    load_row(row, job->queries, job->step->dtype, query_index(job, tile, lane), dims);
    for (int d = 0; d < dims; d++) ((float *)queries[d])[lane] = row[d] * job->scale;
  }
}

INLINE void attend_vectors(int vectors, const Job *job, const Tile *tile,
                           Floats (*queries)[VECTORS], int segment, Softmax *softmax) {
  const Step *step = job->step;
  int dims = step->head_dim, padded = PADDED(dims), element_bytes = bits_of(step->kv_format) / 8;
  ptrdiff_t to_value = kv_index(step, true, 0, 0);
  ALIGNED float copy[BLOCK * padded];
  ALIGNED Floats scores[BLOCK][VECTORS], decay[VECTORS];
  Ints positions[VECTORS] = {0};
  for (int lane = 0; lane < tile->rows; lane++)
    positions[lane / LANES][lane % LANES] = step->positions[tile->row[lane] / job->group];

  Block block;
  int start = MAX(tile->first_key, segment * SEGMENT);
  find_block(job, tile, start, &block);
  clear(job, softmax);
  for (int count; start < MIN(tile->end_key, (segment + 1) * SEGMENT); start += count) {
    count = block.count;
    load_rows(copy, block.keys, count, step->kv_format, 0, dims);
    memset(copy + count * padded, 0, (-count & 7) * padded * sizeof(float));
    Upcoming values = {&block, to_value * element_bytes, dims * element_bytes};
    multiply_block(vectors, count, dims, copy, padded, 1, queries, NULL, scores, values);
    for (int v = 0; v < vectors; v++)
      decay[v] = weigh_scores(job, softmax, v, positions[v], start, count, scores);

    load_rows(copy, block.keys, count, step->kv_format, to_value, dims);
    find_block(job, tile, start + count, &block);
    Upcoming keys = {&block, 0, dims * element_bytes};
    multiply_block(vectors, dims, count, copy, 1, padded, scores, decay, softmax->weighted, keys);
  }
}

static void attend_segment(const Job *job, const Tile *tile, Floats (*queries)[VECTORS],
                           int segment, Softmax *softmax) {
  if (tile->rows <= LANES)
    attend_vectors(1, job, tile, queries, segment, softmax);
  else if (tile->rows <= 2 * LANES)
    attend_vectors(2, job, tile, queries, segment, softmax);
  else
    attend_vectors(VECTORS, job, tile, queries, segment, softmax);
}

static Softmax *partial_of(const Job *job, int tile, int segment) {
  return (Softmax *)(job->partials + (tile * job->segments + segment) * job->softmax_bytes);
}

static void attend_partial(const void *data, int task) {
  const Job *job = data;
  int index = task / job->segments, segment = task % job->segments;
  const Tile *tile = &job->tiles[index];
  if (segment < tile->first_key / SEGMENT || segment * SEGMENT >= tile->end_key) return;
  ALIGNED Floats queries[job->step->head_dim][VECTORS];
  load_queries(job, tile, queries);
  attend_segment(job, tile, queries, segment, partial_of(job, index, segment));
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
  ALIGNED Floats room[2][job->softmax_bytes / sizeof(Floats)], queries[dims][VECTORS];
  Softmax *whole = tile->kept ? tile->kept : (Softmax *)room[0], *part = (Softmax *)room[1];
  clear(job, whole);
  // Every field of a Softmax is ROWS floats, or an array of them.
  for (size_t at = 0; tile->prefix && at < job->softmax_bytes / sizeof(float); at += ROWS)
    for (int lane = 0; lane < tile->rows; lane++)
      ((float *)whole)[at + lane] = ((float *)tile->prefix->kept)[at + tile->prefix_lane + lane];

  if (!job->partials) load_queries(job, tile, queries);
  for (int segment = tile->first_key / SEGMENT; segment * SEGMENT < tile->end_key; segment++) {
    if (!job->partials) attend_segment(job, tile, queries, segment, part);
    merge(whole, job->partials ? partial_of(job, task, segment) : part, vectors, dims);
  }
  if (tile->kept) return;

  if (job->sinks) {  // A sink is a softmax of one key, whose value is zero.
    clear(job, part);
    for (int lane = 0; lane < tile->rows; lane++) {
      int head = tile->kv_head * job->group + tile->row[lane] % job->group;
      ((float *)part->peak)[lane] = job->sinks[head], ((float *)part->total)[lane] = 1;
    }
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

static void attend_tiles(int threads, Job job, const Tile *tiles, int count) {
  bool is_long = false;
  job.tiles = tiles;
  for (int i = 0; i < count; i++) {
    job.segments = MAX(job.segments, CEIL_DIV(tiles[i].end_key, SEGMENT));
    is_long |= tiles[i].end_key - tiles[i].first_key > SEGMENT;
  }
  if (is_long && threads > 1 && count < TILES_TO_FILL_A_THREAD * threads) {
    job.partials = allocate(job.softmax_bytes * count * job.segments);
    parallel_for(threads, count * job.segments, attend_partial, &job);
  }
  parallel_for(threads, count, attend_tile, &job);
  free(job.partials);
}

// Fills `tiles` for the first KV head, and returns how many there are. Padding is in none.
static int plan_tiles(const Job *job, Tile *tiles) {
  const Step *step = job->step;
  int count = 0, group = job->group;
  for (int first = 0, end; first < step->tokens && step->slots[first] >= 0; first = end) {
    for (end = first + 1; end < step->tokens && step->slots[end] >= 0; end++)
      if (step->page_starts[end] != step->page_starts[first]) break;
    for (int row = first * group; row < end * group; row += ROWS) {
      Tile *tile = &tiles[count++];
      *tile = (Tile){.rows = MIN(ROWS, end * group - row)};
      tile->first_key = MAX(0, step->positions[row / group] - job->window + 1);
      tile->end_key = step->positions[(row + tile->rows - 1) / group] + 1;
      for (int lane = 0; lane < tile->rows; lane++) tile->row[lane] = row + lane;
    }
  }
  return count;
}

// Returns how many keys, in whole segments, the tiles have in common before the first of their
// rows.
static int common_keys(const Job *job, const Tile *one, const Tile *other) {
  const Step *step = job->step;
  int ours = one->row[0] / job->group, theirs = other->row[0] / job->group, pages = 0;
  int most = MIN(step->positions[ours], step->positions[theirs]) / step->page_size;
  while (pages < most && pages_of(step, ours)[pages] == pages_of(step, theirs)[pages]) pages++;
  return pages * step->page_size / SEGMENT * SEGMENT;
}

// Moves the keys that short tiles have in common into `prefixes`, and returns how many those are.
static int plan_prefixes(const Job *job, Tile *tiles, int count, Tile *prefixes) {
  int found = 0;
  for (Tile *first = tiles; first < tiles + count; first++) {
    if (first->prefix || first->first_key || first->rows > ROWS / 2) continue;
    Tile prefix = *first, *members[ROWS] = {first};
    int joined = 1;
    for (Tile *other = first + 1; other < tiles + count; other++) {
      if (other->prefix || other->first_key || prefix.rows + other->rows > ROWS) continue;
      int keys = MIN(prefix.end_key, common_keys(job, first, other));
      if (keys * joined <= prefix.end_key * (joined - 1)) continue;  // the others would lose more
      memcpy(prefix.row + prefix.rows, other->row, other->rows * sizeof(int));
      prefix.rows += other->rows, prefix.end_key = keys, members[joined++] = other;
    }
    if (joined == 1) continue;
    for (int i = 0, lane = 0; i < joined; lane += members[i++]->rows) {
      members[i]->prefix = &prefixes[found], members[i]->prefix_lane = lane;
      members[i]->first_key = prefix.end_key;
    }
    prefixes[found++] = prefix;
  }
  return found;
}

void paged_attention(int threads, const Step *step, int window, int hides_first_key, float scale,
                     const float *sinks, const void *queries, const void *kv, void *out) {
  int heads = step->kv_heads, group = step->heads / heads;
  Job job = {
      step, group,        window ? window : INT32_MAX, hides_first_key, scale, sinks, queries, kv,
      out,  .tiles = NULL};
  job.softmax_bytes = sizeof(Softmax) + PADDED(step->head_dim) * sizeof(Floats[VECTORS]);
  size_t most = (size_t)step->tokens * CEIL_DIV(group, ROWS) * heads;
  Tile *tiles = allocate(2 * most * sizeof(Tile)), *prefixes = tiles + most;
  int count = plan_tiles(&job, tiles), shared = plan_prefixes(&job, tiles, count, prefixes);

  // The other KV heads repeat the first one's plan.
  char *kept = allocate(job.softmax_bytes * shared * heads);
  for (int i = 0; i < shared * heads; i++) {
    prefixes[i] = prefixes[i % shared];
    prefixes[i].kv_head = i / shared, prefixes[i].kept = (Softmax *)(kept + i * job.softmax_bytes);
  }
  for (int i = count; i < count * heads; i++) {
    tiles[i] = tiles[i - count];
    tiles[i].kv_head++;
    if (tiles[i].prefix) tiles[i].prefix += shared;
  }
  attend_tiles(threads, job, prefixes, shared * heads);
  attend_tiles(threads, job, tiles, count * heads);
  free(kept), free(tiles);
}

// The row-wise ops between a layer's products. A task is one token.
#include <math.h>

#include "ops.h"
#include "threads.h"

// Less work than this is done sooner than it is handed to another thread.
INLINE int threads_for(int threads, ptrdiff_t elements) { return elements < 16384 ? 1 : threads; }

static void rms_norm(float *row, const float *weight, int width, float eps) {
  float scale = 1 / sqrtf(row_sum(row, width, true) / width + eps);
  for (int i = 0; i < width; i++) row[i] = row[i] * scale * weight[i];
}

typedef struct {
  Format dtype;
  int width;
  float eps;
  const float *weight;
  const void *x, *residual;
  void *out, *total;
} Norm;

static void norm_token(const void *data, int token) {
  const Norm *job = data;
  int width = job->width;
  ptrdiff_t at = (ptrdiff_t)token * width;
  float row[PADDED(width)], residual[PADDED(width)];
  load_row(row, job->x, job->dtype, at, width);
  if (job->residual) {
    load_row(residual, job->residual, job->dtype, at, width);
    for (int i = 0; i < width; i++) row[i] += residual[i];
    store_row(row, job->total, job->dtype, at, width);
    load_row(row, job->total, job->dtype, at, width);  // the norm is of the sum as it was rounded
  }
  rms_norm(row, job->weight, width, job->eps);
  store_row(row, job->out, job->dtype, at, width);
}

void add_rms_norm(int threads, Format dtype, int rows, int width, float eps, const void *x,
                  const void *residual, const void *weight, void *out, void *total) {
  float weights[PADDED(width)];
  load_row(weights, weight, dtype, 0, width);
  Norm job = {dtype, width, eps, weights, x, residual, out, total};
  parallel_for(threads_for(threads, (ptrdiff_t)rows * width), rows, norm_token, &job);
}

typedef struct {
  Format dtype;
  int width;
  Activation activation;
  const void *gate_up;
  void *out;
} Gating;

static void activate_token(const void *data, int token) {
  const Gating *job = data;
  int width = job->width;
  ptrdiff_t at = (ptrdiff_t)token * width;
  Floats gate[PADDED(width) / LANES], up[PADDED(width) / LANES];
  load_row((float *)gate, job->gate_up, job->dtype, 2 * at, width);
  load_row((float *)up, job->gate_up, job->dtype, 2 * at + width, width);
  Activation a = job->activation;
  for (int i = 0; i * LANES < width; i++) {
    Floats limit = splat(a.limit), x = minimum(limit, gate[i]);
    up[i] = maximum(-limit, minimum(limit, up[i])) + a.shift;
    up[i] *= x / (1 + exponential(-x * (a.slope + a.cubic * x * x)));
  }
  store_row((float *)up, job->out, job->dtype, at, width);
}

void activate(int threads, Format dtype, int rows, int width, const Activation *activation,
              const void *gate_up, void *out) {
  Gating job = {dtype, width, *activation, gate_up, out};
  parallel_for(threads_for(threads, (ptrdiff_t)rows * width), rows, activate_token, &job);
}

typedef struct {
  const Step *step;
  float eps;
  int norms, pairs;
  const void *qkv, *qk_norm;
  const float *cos_sin;
  void *kv, *queries;
} Rotation;

static void rotate_token(const void *data, int token) {
  const Rotation *job = data;
  const Step *step = job->step;
  int heads = step->heads, kv_heads = step->kv_heads, dims = step->head_dim, half = job->pairs;
  int all_heads = heads + step->halves * kv_heads;
  const float *cos = job->cos_sin + (ptrdiff_t)step->positions[token] * 2 * half, *sin = cos + half;
  float row[PADDED(dims)], norm[PADDED(dims)];
  for (int head = 0; head < all_heads; head++) {
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    ptrdiff_t at = ((ptrdiff_t)token * all_heads + head) * dims;
    load_row(row, job->qkv, step->dtype, at, dims);
    int part = !is_query + is_value;
    if (part < job->norms) {
      load_row(norm, job->qk_norm, step->dtype, part * dims, dims);
      rms_norm(row, norm, dims, job->eps);
    }
    for (int i = 0; !is_value && i < half; i++) {
      float low = row[i], high = row[half + i];
      row[i] = low * cos[i] - high * sin[i];
      row[half + i] = high * cos[i] + low * sin[i];
    }
    if (is_query) {
      store_row(row, job->queries, step->dtype, ((ptrdiff_t)token * heads + head) * dims, dims);
    } else if (step->slots[token] >= 0) {
      at = kv_index(step, is_value, step->slots[token], (head - heads) % kv_heads);
      store_row(row, job->kv, step->kv_format, at, dims);
    }
  }
}

void rope_and_store(int threads, const Step *step, float eps, int norms, int pairs, const void *qkv,
                    const void *qk_norm, const float *cos_sin, void *kv, void *queries) {
  Rotation job = {step, eps, norms, pairs, qkv, qk_norm, cos_sin, kv, queries};
  ptrdiff_t elements = (ptrdiff_t)step->tokens * step->heads * step->head_dim;
  parallel_for(threads_for(threads, elements), step->tokens, rotate_token, &job);
}

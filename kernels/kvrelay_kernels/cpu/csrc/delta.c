// The gated delta net. A task is one key head of one span.
//
// Every token goes through the same recurrence, so no bit depends on how a prompt was chunked.
#include <math.h>
#include <stdlib.h>

#include "formats.h"
#include "threads.h"

// library.py declares the same fields, and states.py explains them.
typedef struct {
  Format dtype;
  int spans, key_heads, group, key_dim, value_dim, num_taps;
  const int32_t *starts, *sources, *stops, *targets;
  const float *taps, *rates, *step_bias, *norm;
  float eps;
} Delta;

typedef struct {
  const Delta *net;
  const void *qkvz, *gates;
  float *states;
  void *out;
} Job;

static void silu(float *row, int count) {
  for (Floats *x = (Floats *)row; (float *)x < row + count; x++) *x /= 1 + exponential(-*x);
}

// Copies one key head's query, key and values out of a row that has every head's. Like `load_row`,
// it may write zeros for a vector's length after them.
static void load_head(const Delta *net, int head, const void *rows, Format format, ptrdiff_t at,
                      float *out) {
  int dims = net->key_dim, keys = net->key_heads * dims, values = net->group * net->value_dim;
  load_row(out, rows, format, at + head * dims, dims);
  load_row(out + dims, rows, format, at + keys + head * dims, dims);
  load_row(out + 2 * dims, rows, format, at + 2 * keys + head * values, values);
}

static void load_unit_vector(float *row, const float *from, int dims, float scale) {
  load_row(row, from, FLOAT32, 0, dims);
  scale /= sqrtf(row_sum(row, dims, true) + 1e-6f);
  for (int i = 0; i < dims; i++) row[i] *= scale;
}

// Takes one value head's `[key_dim, value_dim]` through one token, and adds to `out`.
static void recur(const Delta *net, float *restrict state, const float *query, const float *key,
                  const float *value, float beta, float decay, float *restrict out) {
  int rows = net->key_dim, columns = net->value_dim;
  float update[columns];
  memset(update, 0, sizeof update);
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < columns; j++) update[j] += key[i] * state[i * columns + j];
  for (int j = 0; j < columns; j++) update[j] = beta * (value[j] - decay * update[j]);
  for (int i = 0; i < rows; i++, state += columns)
    for (int j = 0; j < columns; j++) {
      state[j] = decay * state[j] + key[i] * update[j];
      out[j] += query[i] * state[j];
    }
}

static void run_span(const void *data, int task) {
  const Job *job = data;
  const Delta *net = job->net;
  int span = task / net->key_heads, key_head = task % net->key_heads;
  int first = net->starts[span], end = net->starts[span + 1];
  if (first == end) return;
  int dims = net->key_dim, columns = net->value_dim, heads = net->key_heads * net->group;
  int channels = 2 * dims + net->group * columns, history = (net->num_taps - 1) * channels;
  ptrdiff_t all_channels = net->key_heads * channels,
            floats = history + net->group * dims * columns;

  float taps[net->num_taps][channels + MAX_LANES], input[channels + MAX_LANES];
  for (int tap = 0; tap < net->num_taps; tap++)
    load_head(net, key_head, net->taps, FLOAT32, tap * all_channels, taps[tap]);
  float *state = allocate(floats * sizeof(float)), *in_slot = job->states + key_head * floats;
  memcpy(state, in_slot + net->sources[first] * net->key_heads * floats, floats * sizeof(float));

  float mixed[PADDED(channels)], query[PADDED(dims)], key[PADDED(dims)], gates[PADDED(2 * heads)];
  memset(mixed, 0, sizeof mixed);
  for (ptrdiff_t token = first; token < end; token++) {
    ptrdiff_t row = token * (all_channels + heads * columns);
    load_head(net, key_head, job->qkvz, net->dtype, row, input);
    for (int i = 0; i < channels; i++) mixed[i] = taps[net->num_taps - 1][i] * input[i];
    for (int tap = 0; tap < net->num_taps - 1; tap++)
      for (int i = 0; i < channels; i++) mixed[i] += taps[tap][i] * state[tap * channels + i];
    memmove(state, state + channels, (history - channels) * sizeof(float));
    memcpy(state + history - channels, input, channels * sizeof(float));
    silu(mixed, channels);
    load_unit_vector(query, mixed, dims, 1 / sqrtf(dims));
    load_unit_vector(key, mixed + dims, dims, 1);
    load_row(gates, job->gates, net->dtype, token * 2 * heads, 2 * heads);

    for (int member = 0; member < net->group; member++) {
      int head = key_head * net->group + member;
      float beta = 1 / (1 + expf(-gates[head])), x = gates[heads + head] + net->step_bias[head];
      float decay = expf(net->rates[head] * (MAX(x, 0) + log1pf(expf(-fabsf(x)))));
      float out[PADDED(columns)], gate[PADDED(columns)];
      memset(out, 0, sizeof out);
      recur(net, state + history + member * dims * columns, query, key,
            mixed + 2 * dims + member * columns, beta, decay, out);
      load_row(gate, job->qkvz, net->dtype, row + all_channels + head * columns, columns);
      silu(gate, columns);
      float scale = 1 / sqrtf(row_sum(out, columns, true) / columns + net->eps);
      for (int j = 0; j < columns; j++) out[j] *= scale * net->norm[j] * gate[j];
      store_row(out, job->out, net->dtype, (token * heads + head) * columns, columns);
    }
    if (token + 1 == net->stops[token] && net->targets[token])
      memcpy(in_slot + net->targets[token] * net->key_heads * floats, state,
             floats * sizeof(float));
  }
  free(state);
}

void gated_delta(int threads, const Delta *net, const void *qkvz, const void *gates, float *states,
                 void *out) {
  Job job = {net, qkvz, gates, states, out};
  parallel_for(threads, net->spans * net->key_heads, run_span, &job);
}

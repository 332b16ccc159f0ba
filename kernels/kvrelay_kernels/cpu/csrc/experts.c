// A mixture of experts. A pair is a token and one of its choices: pair `p` is token `p / top_k`.
#include <math.h>
#include <stdlib.h>

#include "ops.h"
#include "threads.h"

typedef struct {
  Format dtype;
  int experts, top_k, width;
  bool normalize;
  const float *logits;
  int *choices;   // each pair's expert
  float *shares;  // each pair's weight in its token's output
  int *places;    // each pair's row, when the pairs are sorted by expert
  void *outputs;  // the experts' outputs, in that order
  void *out;
} Job;

static void route_token(const void *data, int token) {
  const Job *job = data;
  int experts = job->experts, *choices = job->choices + token * job->top_k;
  float logits[PADDED(experts)], *shares = job->shares + token * job->top_k, total = 0;
  bool is_chosen[experts];
  memset(is_chosen, 0, sizeof is_chosen);
  load_row(logits, job->logits, FLOAT32, (ptrdiff_t)token * experts, experts);
  for (int choice = 0; choice < job->top_k; choice++) {
    int best = -1;
    for (int expert = 0; expert < experts; expert++)
      if (!is_chosen[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    choices[choice] = best, is_chosen[best] = true;
  }
  Floats peak = splat(logits[choices[0]]), *odds = (Floats *)logits;
  for (int i = 0; i * LANES < experts; i++) odds[i] = exponential(odds[i] - peak);
  for (int expert = 0; expert < experts; expert++)
    if (is_chosen[expert] || !job->normalize) total += logits[expert];
  for (int choice = 0; choice < job->top_k; choice++)
    shares[choice] = logits[choices[choice]] / total;
}

static void mix_token(const void *data, int token) {
  const Job *job = data;
  int width = job->width;
  float sum[width], row[PADDED(width)];
  memset(sum, 0, sizeof sum);
  for (int pair = token * job->top_k; pair < (token + 1) * job->top_k; pair++) {
    load_row(row, job->outputs, job->dtype, (ptrdiff_t)job->places[pair] * width, width);
    for (int i = 0; i < width; i++) sum[i] += row[i] * job->shares[pair];
  }
  store_row(sum, job->out, job->dtype, (ptrdiff_t)token * width, width);
}

void mix_experts(int threads, const Matrix *gate_up, const Matrix *down, Format dtype, int tokens,
                 int top_k, bool normalize, const void *x, const float *logits, void *out) {
  int experts = gate_up->experts, pairs = tokens * top_k;
  size_t column_bytes = (size_t)pairs * bits_of(dtype) / 8;
  Job job = {dtype, experts, top_k, down->outputs, normalize, logits, .out = out};
  job.choices = allocate(pairs * sizeof(int));
  job.shares = allocate(pairs * sizeof(float));
  job.places = allocate(pairs * sizeof(int));
  job.outputs = allocate(column_bytes * MAX(gate_up->outputs, down->outputs));
  int *sources = allocate(pairs * sizeof(int)), starts[experts + 1], filled[experts];
  void *activated = allocate(column_bytes * down->inputs);
  parallel_for(threads, tokens, route_token, &job);

  memset(starts, 0, sizeof starts);
  for (int pair = 0; pair < pairs; pair++) starts[job.choices[pair] + 1]++;
  for (int expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
  memcpy(filled, starts, sizeof filled);
  for (int pair = 0; pair < pairs; pair++) {
    job.places[pair] = filled[job.choices[pair]]++;
    sources[job.places[pair]] = pair / top_k;
  }

  multiply(threads, &(Product){gate_up, dtype, x, NULL, job.outputs, starts, sources});
  silu_and_multiply(threads, dtype, pairs, down->inputs, job.outputs, activated);
  multiply(threads, &(Product){down, dtype, activated, NULL, job.outputs, starts, NULL});
  parallel_for(threads, tokens, mix_token, &job);
  free(job.choices), free(job.shares), free(job.places), free(job.outputs);
  free(sources), free(activated);
}

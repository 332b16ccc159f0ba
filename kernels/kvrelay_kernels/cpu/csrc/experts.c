// A mixture of experts. A pair is a token and one of its choices: pair `p` is token `p / top_k`.
#include <math.h>
#include <stdlib.h>

#include "ops.h"
#include "threads.h"

typedef struct {
  Format dtype;
  int experts, top_k, width;
  const Mixture *mixture;
  const float *logits;
  int *choices;   // each pair's expert
  float *shares;  // each pair's weight in its token's output
  int *places;    // each pair's row, when the pairs are sorted by expert
  void *outputs;  // the experts' outputs, in that order
  void *out;
} Job;

// Returns the index of the highest score that is not taken yet, and takes it.
static int take_best(const float *scores, bool *is_taken, int count) {
  int best = -1;
  for (int i = 0; i < count; i++)
    if (!is_taken[i] && (best < 0 || scores[i] > scores[best])) best = i;
  is_taken[best] = true;
  return best;
}

static void drop_groups(const Mixture *mixture, float *ranked, int experts) {
  int groups = mixture->groups, size = experts / groups;
  float sums[groups];
  bool is_taken[experts], is_kept[groups];
  memset(is_taken, 0, sizeof is_taken), memset(is_kept, 0, sizeof is_kept);
  for (int group = 0; group < groups; group++) {
    const float *members = ranked + group * size;
    sums[group] = members[take_best(members, is_taken + group * size, size)];
    sums[group] += members[take_best(members, is_taken + group * size, size)];
  }
  for (int i = 0; i < mixture->top_groups; i++) take_best(sums, is_kept, groups);
  for (int expert = 0; expert < experts; expert++)
    if (!is_kept[expert / size]) ranked[expert] = -INFINITY;
}

static void route_token(const void *data, int token) {
  const Job *job = data;
  const Mixture *mixture = job->mixture;
  int experts = job->experts, *choices = job->choices + token * job->top_k;
  float odds[PADDED(experts)], ranked[experts], *shares = job->shares + token * job->top_k;
  Floats *vectors = (Floats *)odds;
  bool is_chosen[experts], is_sigmoid = mixture->choice_bias;
  memset(is_chosen, 0, sizeof is_chosen);
  load_row(odds, job->logits, FLOAT32, (ptrdiff_t)token * experts, experts);
  for (int i = 0; is_sigmoid && i * LANES < experts; i++)
    vectors[i] = 1 / (1 + exponential(-vectors[i]));
  for (int i = 0; i < experts; i++)
    ranked[i] = odds[i] + (is_sigmoid ? mixture->choice_bias[i] : 0);
  if (mixture->groups > 1) drop_groups(mixture, ranked, experts);
  for (int i = 0; i < job->top_k; i++) choices[i] = take_best(ranked, is_chosen, experts);

  Floats peak = splat(odds[choices[0]]);
  for (int i = 0; !is_sigmoid && i * LANES < experts; i++)
    vectors[i] = exponential(vectors[i] - peak);
  float total = 1e-20f;
  for (int expert = 0; expert < experts; expert++)
    if (is_chosen[expert] || !mixture->normalize) total += odds[expert];
  if (is_sigmoid && !mixture->normalize) total = 1;
  for (int i = 0; i < job->top_k; i++)
    shares[i] = odds[choices[i]] / total * (mixture->scales ? mixture->scales[choices[i]] : 1);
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
                 const Mixture *mixture, const void *x, const float *logits, void *out) {
  int experts = gate_up->experts, top_k = mixture->top_k, pairs = tokens * top_k;
  size_t column_bytes = (size_t)pairs * bits_of(dtype) / 8;
  Job job = {dtype, experts, top_k, down->outputs, mixture, logits, .out = out};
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

  multiply(threads,
           &(Product){gate_up, dtype, x, mixture->gate_up_bias, job.outputs, starts, sources});
  activate(threads, dtype, pairs, down->inputs, &mixture->activation, job.outputs, activated);
  multiply(threads,
           &(Product){down, dtype, activated, mixture->down_bias, job.outputs, starts, NULL});
  parallel_for(threads, tokens, mix_token, &job);
  free(job.choices), free(job.shares), free(job.places), free(job.outputs);
  free(sources), free(activated);
}

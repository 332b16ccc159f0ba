// Gumbel-max sampling, with the reference's noise: a hash of a row's key and a token's id.
#include <math.h>

#include "threads.h"
#include "vector.h"

enum { BLOCK = 64 };  // tokens that are ruled out together

typedef struct {
  int vocab_size;
  const float *logits, *temperatures, *cutoffs;
  const uint64_t *noise_keys;
  int64_t *tokens;
} Job;

// This is MurmurHash3's 32-bit finalizer.
INLINE uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

INLINE uint32_t random_bits(uint64_t key, int token) {
  return mix(mix(token ^ (uint32_t)key) ^ (uint32_t)(key >> 32));
}

INLINE float gumbel(uint32_t bits) {
  float uniform = MIN((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// Returns an upper bound on `gumbel(bits)`, which is below -log(uniform), with no logarithm.
INLINE float most_noise(uint32_t bits) {
  float half = (int32_t)(bits >> 1) + 0.25f;
  int32_t exponent;
  memcpy(&exponent, &half, 4);
  return 0.6932f * (127 + 31 - (exponent >> 23)) + 0.01f;
}

static void sample_row(const void *data, int row) {
  const Job *job = data;
  const float *logits = job->logits + (ptrdiff_t)row * job->vocab_size;
  float temperature = job->temperatures[row], best = -INFINITY;
  float cutoff = job->cutoffs ? job->cutoffs[row] : -INFINITY;
  uint64_t key = job->noise_keys[row];
  job->tokens[row] = 0;
  for (int start = 0; start < job->vocab_size; start += BLOCK) {
    int count = MIN(BLOCK, job->vocab_size - start), contenders = 0;
    float bounds[BLOCK];
    for (int i = 0; i < count; i++) {
      bounds[i] = logits[start + i];
      if (temperature) bounds[i] += temperature * most_noise(random_bits(key, start + i));
      contenders += (bounds[i] > best) & (logits[start + i] >= cutoff);
    }
    for (int token = start; contenders && token < start + count; token++) {
      if (!(bounds[token - start] > best && logits[token] >= cutoff)) continue;
      float score = logits[token] + temperature * gumbel(random_bits(key, token));
      if (score > best) best = score, job->tokens[row] = token;
    }
  }
}

// `logits` is [rows, vocab_size]. A token below its row's cutoff is never drawn.
void sample(int threads, int rows, int vocab_size, const float *logits, const float *temperatures,
            const uint64_t *noise_keys, const float *cutoffs, int64_t *tokens) {
  Job job = {vocab_size, logits, temperatures, cutoffs, noise_keys, tokens};
  parallel_for(threads, rows, sample_row, &job);
}

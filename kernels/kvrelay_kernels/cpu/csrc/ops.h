// The ops of a forward pass. ops.py checks their arguments, and `Kernels` documents what they do.
#pragma once

#include "matmul.h"
#include "step.h"

// library.py declares the same fields of these three, and options.py and lora.py explain them.
typedef struct {
  float slope, cubic, limit, shift;
} Activation;

typedef struct {
  int top_k, normalize, groups, top_groups;
  const float *choice_bias, *scales;
  const void *gate_up_bias, *down_bias;
  Activation activation;
} Mixture;

typedef struct {
  Format dtype;
  int parts, inputs, outputs, max_rank;
  const float *down, *up;
  const int32_t *ranks, *bounds;
} Lora;

// Copies out the rows of a plain matrix that `tokens` name. Returns false if one is not a row.
bool embed(int threads, const Matrix *matrix, Format dtype, int count, const int32_t *tokens,
           void *out);

// `x` is [rows, inputs], and `out` is [rows, outputs].
void linear(int threads, const Matrix *matrix, Format dtype, int rows, const void *x,
            const void *bias, void *out);

// `x` is [stack, rows, inputs], and `out` is [stack, rows, outputs].
void batched_linear(int threads, const Matrix *matrix, Format dtype, int rows, const void *x,
                    void *out);

// `x` and `out` are [tokens, width], and `logits` is [tokens, experts].
void mix_experts(int threads, const Matrix *gate_up, const Matrix *down, Format dtype, int tokens,
                 const Mixture *mixture, const void *x, const float *logits, void *out);

// With no `residual`, `total` is not written.
void add_rms_norm(int threads, Format dtype, int rows, int width, float eps, const void *x,
                  const void *residual, const void *weight, void *out, void *total);

// `gate_up` is [rows, 2 * width], and `out` is [rows, width].
void activate(int threads, Format dtype, int rows, int width, const Activation *activation,
              const void *gate_up, void *out);

// `qkv` is [tokens, heads + halves * kv_heads, head_dim], `qk_norm` is [norms, head_dim], and
// `cos_sin` is [positions, 2, pairs].
void rope_and_store(int threads, const Step *step, float eps, int norms, int pairs, const void *qkv,
                    const void *qk_norm, const float *cos_sin, void *kv, void *queries);

// `queries` and `out` are [tokens, heads, head_dim]. A `window` of 0 is no limit.
void paged_attention(int threads, const Step *step, int window, int hides_first_key, float scale,
                     const float *sinks, const void *queries, const void *kv, void *out);

// `x` is [tokens, inputs], and `out` is [tokens, outputs]. There are `count` of `tiles`.
void add_lora(int threads, const Lora *lora, int count, const int32_t *tiles, const void *x,
              void *out);

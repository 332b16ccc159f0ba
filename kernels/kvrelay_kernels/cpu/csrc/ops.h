// The ops of a forward pass. ops.py checks their arguments, and `Kernels` documents what they do.
#pragma once

#include "matmul.h"
#include "step.h"

// Copies out the rows of a plain matrix that `tokens` name. Returns false if one is not a row.
bool embed(int threads, const Matrix *matrix, Format dtype, int count, const int32_t *tokens,
           void *out);

// `x` is [rows, inputs], and `out` is [rows, outputs].
void linear(int threads, const Matrix *matrix, Format dtype, int rows, const void *x,
            const void *bias, void *out);

// `x` and `out` are [tokens, width], and `logits` is [tokens, experts].
void mix_experts(int threads, const Matrix *gate_up, const Matrix *down, Format dtype, int tokens,
                 int top_k, bool normalize, const void *x, const float *logits, void *out);

// With no `residual`, `total` is not written.
void add_rms_norm(int threads, Format dtype, int rows, int width, float eps, const void *x,
                  const void *residual, const void *weight, void *out, void *total);

// `gate_up` is [rows, 2 * width], and `out` is [rows, width].
void silu_and_multiply(int threads, Format dtype, int rows, int width, const void *gate_up,
                       void *out);

// `qkv` is [tokens, heads + 2 * kv_heads, head_dim], and `cos_sin` is [positions, 2, head_dim / 2].
void rope_and_store(int threads, const Step *step, float eps, const void *qkv, const void *qk_norm,
                    const float *cos_sin, void *kv, void *queries);

// `queries` and `out` are [tokens, heads, head_dim]. A `window` of 0 is no limit.
void paged_attention(int threads, const Step *step, int window, const void *queries, const void *kv,
                     void *out);

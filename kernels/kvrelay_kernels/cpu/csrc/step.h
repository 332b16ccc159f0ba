#pragma once

#include "formats.h"

// A step's tokens and the shape of its KV, which are the same in every layer.
// library.py declares the same fields, and `RaggedBatch` explains the arrays.
typedef struct {
  Format dtype, kv_format;
  int tokens, heads, kv_heads, head_dim, pool_pages, page_size;
  const int32_t *positions, *slots, *page_starts, *pages;
} Step;

// Returns where one head's key or value begins in a layer's [2, slots, kv_heads, head_dim].
INLINE ptrdiff_t kv_index(const Step *step, bool is_value, ptrdiff_t slot, int kv_head) {
  if (is_value) slot += (ptrdiff_t)step->pool_pages * step->page_size;
  return (slot * step->kv_heads + kv_head) * step->head_dim;
}

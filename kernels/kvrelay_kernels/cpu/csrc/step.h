#pragma once

#include "formats.h"

// A step's tokens and the shape of its KV, which are the same in every layer.
// library.py declares the same fields, and `RaggedBatch` explains the arrays.
typedef struct {
  Format dtype, kv_format;
  int tokens, heads, kv_heads, head_dim, pool_pages, page_size;
  int is_by_head;  // whether a layer's KV is [2, kv_heads, slots, head_dim], and not by slot first
  int halves;      // 2, or 1 if the pool holds keys alone, which then serve as values too
  const int32_t *positions, *slots, *page_starts, *pages;
} Step;

// Returns where one head's key or value begins in a layer's KV.
INLINE ptrdiff_t kv_index(const Step *step, bool is_value, ptrdiff_t slot, int kv_head) {
  ptrdiff_t slots = (ptrdiff_t)step->pool_pages * step->page_size;
  ptrdiff_t row = step->is_by_head ? kv_head * slots + slot : slot * step->kv_heads + kv_head;
  return ((is_value && step->halves == 2) * slots * step->kv_heads + row) * step->head_dim;
}

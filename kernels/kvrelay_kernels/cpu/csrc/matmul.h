#pragma once

#include "formats.h"

enum { PANEL = 64, STRIP = 16 };  // outputs; panels.py describes the layout

// library.py declares the same fields.
typedef struct {
  Format format, scale_format;
  int experts, outputs, inputs, group_size;
  const uint32_t *words;
  const void *scales;
  const uint8_t *zeros, *bases;
  const float *factors;
} Matrix;

typedef struct {
  const Matrix *matrix;
  Format dtype;          // of `x`, `bias` and `out`
  const void *x, *bias;  // `bias` is [experts, outputs], or NULL
  void *out;
  const int *starts;   // expert `e` gives the rows of `out` from `starts[e]` to `starts[e + 1]`
  const int *sources;  // the row of `x` for each row of `out`, or NULL if it is the same
} Product;

void multiply(int threads, const Product *product);

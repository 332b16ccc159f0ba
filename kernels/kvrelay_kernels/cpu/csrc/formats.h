// The number formats that tensors hold. All arithmetic is in float32.
#pragma once

#include "vector.h"

// FORMATS in library.py has the same order. FP8 is E4M3, and FP4 is E2M1.
typedef enum { FLOAT32, BFLOAT16, FLOAT16, FP8, INT4, FP4, INT8 } Format;

INLINE int bits_of(Format format) {
  return format == FLOAT32 ? 32 : format <= FLOAT16 ? 16 : format == FP8 || format == INT8 ? 8 : 4;
}

// Returns the address of an element. The format has at least 8 bits.
INLINE void *element(const void *tensor, Format format, ptrdiff_t index) {
  return (char *)tensor + index * (bits_of(format) / 8);
}

// Decodes finite FLOAT16, FP8 or FP4 values, each of which is in the top bits of its lane.
INLINE Floats decode_small_floats(Words top, Format format) {
  int exponent_bits = format == FLOAT16 ? 5 : format == FP8 ? 4 : 2;
  uint32_t rebias = 128 - (1 << (exponent_bits - 1));
  Words magnitude = top & (0x7FFFFFFF & (~0u << (32 - bits_of(format))));
  Floats normal = (Floats)((magnitude >> (8 - exponent_bits)) + (rebias << 23));
  // A subnormal code has no leading one. Only for those codes is this less than `normal`.
  Floats least_normal = (Floats)((Words){0} + ((rebias + 1) << 23));
  Floats subnormal = multiply_add(normal, splat(2), -least_normal);
  return (Floats)((Words)minimum(subnormal, normal) | (top & 0x80000000));
}

// Reads `count` elements, from `index` on, into a row that it pads with zeros.
void load_row(float *row, const void *tensor, Format format, ptrdiff_t index, int count);

// Does `load_row` for each of several tensors, into rows that follow each other.
void load_rows(float *rows, const char *const *tensors, int number, Format format, ptrdiff_t index,
               int count);

// Writes `count` elements, from `index` on, rounded to nearest. FP8 saturates.
void store_row(const float *row, void *tensor, Format format, ptrdiff_t index, int count);

// The compiler's vector types, and all that differs between instruction sets.
//
// Results must not depend on a row's neighbours, so every sum has one fixed order. The build turns
// off the compiler's own fusing of multiplies and adds, and no sum runs across a vector's lanes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// A product keeps TILE_ROWS by TILE_VECTORS sums in registers.
#if defined(__AVX512F__)
#include <immintrin.h>
#define INSTRUCTIONS "AVX-512"
#define FUSED(a, b, c) _mm512_fmadd_ps(a, b, c)
#define LESSER(a, b) _mm512_min_ps(a, b)
enum { LANES = 16, TILE_ROWS = 12, TILE_VECTORS = 2 };
#ifdef __AVX512BF16__
#define DOT_BFLOAT16(a, b, c) _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))
#endif
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define INSTRUCTIONS "AVX2"
#define FUSED(a, b, c) _mm256_fmadd_ps(a, b, c)
#define LESSER(a, b) _mm256_min_ps(a, b)
enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2 };
#elif defined(__aarch64__)
#include <arm_neon.h>
#define INSTRUCTIONS "NEON"
#define FUSED(a, b, c) vfmaq_f32(c, a, b)
#define LESSER(a, b) vminq_f32(a, b)
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 4 };
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define DOT_BFLOAT16(a, b, c) vbfdotq_f32(c, (bfloat16x8_t)(a), (bfloat16x8_t)(b))
#endif
#else
#define INSTRUCTIONS "128-bit vectors"
#define FUSED(a, b, c) ((a) * (b) + (c))
#define LESSER(a, b) where((a) < (b), a, b)
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 2 };
#endif

// These may be read and written at any address that their elements could have.
#define VECTOR __attribute__((vector_size(4 * LANES), aligned(4)))
typedef float Floats VECTOR;
typedef int32_t Ints VECTOR;
typedef uint32_t Words VECTOR;

// Rows of floats are padded with zeros to whole vectors of the widest kind.
enum { MAX_LANES = 16 };
#define PADDED(count) (CEIL_DIV(count, MAX_LANES) * MAX_LANES)
#define ALIGNED __attribute__((aligned(64)))

// Subtracting zero, unlike adding it, changes no value, so it compiles to a plain broadcast.
INLINE Floats splat(float x) { return x - (Floats){0}; }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return FUSED(a, b, c); }

// This is `multiply_add` for a tile's running sums. With only 16 registers, GCC would put some
// results in their operands' registers, and then spill.
INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

INLINE Floats where(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// These return NaN if `b` is NaN.
INLINE Floats minimum(Floats a, Floats b) { return LESSER(a, b); }
INLINE Floats maximum(Floats a, Floats b) { return -minimum(-a, -b); }

// Returns e^x to within two units in the last place. Below 1e-30 it returns zero, since many CPUs
// are slow on the subnormal numbers that would follow.
INLINE Floats exponential(Floats x) {
  Ints is_zero = x < -69.0f;
  x = minimum(splat(88), x);
  // Adding 1.5 * 2^23 rounds x / ln 2 to an integer n, and leaves n in the low bits.
  Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
  Floats n = shifted - 0x1.8p23f;
  Floats rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  const float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  Floats series = splat(1 / 5040.0f);
  UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(taylor[i]));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return where(is_zero, splat(0), series * power);
}

// Returns the sum of a padded row, or of its squares, in the same order for any width of vector.
INLINE float row_sum(const float *row, int count, bool of_squares) {
  float sums[MAX_LANES] = {0};
  for (int i = 0; i < count; i += MAX_LANES)
    for (int lane = 0; lane < MAX_LANES; lane += LANES) {
      Floats x = *(const Floats *)(row + i + lane);
      *(Floats *)(sums + lane) += of_squares ? x * x : x;
    }
  UNROLLED for (int half = MAX_LANES / 2; half; half /= 2) {
    for (int lane = 0; lane < half; lane++) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

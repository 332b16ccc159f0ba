// The AVX-512 instructions that the kernels use, in plain C, so that any CPU can test that
// path.
#pragma once

#include <math.h>
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512bh __attribute__((vector_size(64)));

static __attribute__((noinline, unused)) __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; lane++) c[lane] = fmaf(a[lane], b[lane], c[lane]);
  return c;
}

static inline __m512 _mm512_min_ps(__m512 a, __m512 b) {
  for (int lane = 0; lane < 16; lane++) a[lane] = a[lane] < b[lane] ? a[lane] : b[lane];
  return a;
}

// VDPBF16PS adds the product of each lane's high halves, and then that of its low halves.
static inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  sums = _mm512_fmadd_ps((__m512)(a & 0xFFFF0000), (__m512)(b & 0xFFFF0000), sums);
  return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), sums);
}

#include "formats.h"

INLINE uint32_t bits_from_float(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}

INLINE float float_from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

// Drops the low bits of a magnitude, with ties to even.
INLINE uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

INLINE uint16_t encode_bfloat16(float x) {
  return x == x ? round_off(bits_from_float(x), 16) : 0x7FC0;
}

INLINE uint16_t encode_small_float(float x, Format format) {
  int fraction_bits = format == FLOAT16 ? 10 : 3, dropped = 23 - fraction_bits;
  uint32_t rebias = format == FLOAT16 ? 127 - 15 : 127 - 7;
  uint32_t highest = format == FLOAT16 ? 0x7C00 : 0x7E;  // infinity, or 448
  uint32_t sign = 1u << (bits_of(format) - 1), magnitude = bits_from_float(x) & 0x7FFFFFFF;
  uint32_t normal = round_off(magnitude - (rebias << 23), dropped);
  // The last bit of `unit` is worth one step between subnormals, so adding it rounds to a step.
  uint32_t unit = (rebias + 1 + dropped) << 23;
  uint32_t subnormal = bits_from_float(float_from_bits(magnitude) + float_from_bits(unit)) - unit;
  uint32_t code = magnitude < (rebias + 1) << 23 ? subnormal : MIN(normal, highest);
  return (x == x ? code : sign - 1) | (bits_from_float(x) >> 31 ? sign : 0);
}

INLINE void decode_row(float *restrict row, const void *tensor, Format format, ptrdiff_t index,
                       int count) {
  const uint8_t *bytes = element(tensor, format, index);
  const uint16_t *halves = (const uint16_t *)bytes;
  if (format == FLOAT32)
    memcpy(row, bytes, count * sizeof(float));
  else if (format == FP8)
    for (int i = 0; i < count; i++) row[i] = float_from_bits((uint32_t)bytes[i] << 24);
  else
    for (int i = 0; i < count; i++) row[i] = float_from_bits((uint32_t)halves[i] << 16);
  for (int i = count; i < PADDED(count); i++) row[i] = 0;

  Floats *vectors = (Floats *)row;
  if (format == FP8)
    for (int i = 0; i * LANES < count; i++)
      vectors[i] = decode_small_floats((Words)vectors[i], FP8);
  if (format == FLOAT16)
    for (int i = 0; i * LANES < count; i++) {
      Words top = (Words)vectors[i], is_not_finite = (Words)((top & 0x7C000000) == 0x7C000000);
      vectors[i] =
          (Floats)((Words)decode_small_floats(top, FLOAT16) | (is_not_finite & 0x7F800000));
    }
}

void load_row(float *row, const void *tensor, Format format, ptrdiff_t index, int count) {
  decode_row(row, tensor, format, index, count);
}

void load_rows(float *rows, const char *const *tensors, int number, Format format, ptrdiff_t index,
               int count) {
  for (int i = 0; i < number; i++, rows += PADDED(count)) {
    if (count % MAX_LANES || format > BFLOAT16) {
      decode_row(rows, tensors[i], format, index, count);
      continue;
    }
    // Pieces of a fixed size compile to a few vector moves, with no call and no remainder.
    for (int at = 0; at < count; at += MAX_LANES)
      decode_row(rows + at, tensors[i], format ? BFLOAT16 : FLOAT32, index + at, MAX_LANES);
  }
}

void store_row(const float *row, void *tensor, Format format, ptrdiff_t index, int count) {
  uint8_t *bytes = element(tensor, format, index);
  uint16_t *halves = (uint16_t *)bytes;
  if (format == FLOAT32)
    memcpy(bytes, row, count * sizeof(float));
  else if (format == BFLOAT16)
    for (int i = 0; i < count; i++) halves[i] = encode_bfloat16(row[i]);
  else if (format == FLOAT16)
    for (int i = 0; i < count; i++) halves[i] = encode_small_float(row[i], FLOAT16);
  else
    for (int i = 0; i < count; i++) bytes[i] = encode_small_float(row[i], FP8);
}

#pragma once

#include "formats.h"

// `gate_up` is [rows, 2 * width], and `out` is [rows, width].
void silu_and_multiply(int threads, Format dtype, int rows, int width, const void *gate_up,
                       void *out);

/* vpdpbusd on AVX2's 16 registers. */
#pragma once

/* Two vpdpbusd start in a cycle and take five, so a tile needs ten sums or more. */
enum { TILE_VECTORS = 2, TILE_TOKENS = 6, FLOAT_TILE_TOKENS = 6 };

INLINE vint dpbusd(vint sums, vbytes codes, vint input) {
    return (vint)_mm256_dpbusd_avx_epi32((__m256i)sums, codes, (__m256i)input);
}

#include "../vnni_steps.h"

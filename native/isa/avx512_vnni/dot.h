/* vpdpbusd on a whole panel at once. */
#pragma once

enum { TILE_VECTORS = 2, TILE_TOKENS = 8, FLOAT_TILE_TOKENS = 6 };

INLINE vint dpbusd(vint sums, vbytes codes, vint input) {
    return (vint)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)input);
}

#include "../vnni_steps.h"

/* Q3_K: weight = (d * (sc - 32)) * (code - 4), with a 6-bit sc for every 16 columns.
 *
 *     stored   32 bytes of third bits | 2 x 32 bytes of low bits | 12 bytes of sc | d:f16
 *     packed   16 d | 8 x (16 first (sc - 32) | 16 second (sc - 32) | 3 planes)
 *
 * Low bits lie as Q2_K's, and third bits as Q5_K's fifth. A byte for each sc adds 3.6%.
 * Eight times a code multiplies as Q6_K's codes do, and dividing d by eight is exact. */
#pragma once

#include "q6_k.h"

static const int8_t Q3_K_LEVELS[16] = {0, 8, 16, 24, 32, 40, 48, 56};

INLINE void q3_k_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored + 108);
    /* Eight bytes hold the low nibbles of the sc, and four their top bits. */
    UNROLL for (int half = 0; half < 2; half++) {
        int index = 2 * block + half;
        int low = stored[96 + index % 8] >> index / 8 * 4 & 15;
        int top = stored[104 + index % 4] >> index / 4 * 2 & 3;
        block_header[half * BYTE_FIELD + row] = (uint8_t)((top << 4 | low) - 32);
    }
    add_bit_field(stored + 32 + block / 4 * 32, block % 4 * 2, 2, 0, quads);
    add_bit_field(stored, block, 1, 2, quads);
}

INLINE block_scales q3_k_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                int row) {
    block_scales scales = q6_k_scales(header, block_header, block, row);
    scales.scale *= 0.125f;
    return scales;
}

static const quant_format Q3_K = {
    .name = "Q3_K",
    .stored_bytes = 110,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .block_header_bytes = 2 * BYTE_FIELD,
    .bits = 3,
    .levels = Q3_K_LEVELS,
    .level_bits = 6,
    .zero_point = 32,
    .has_half_scales = true,
    .repack = q3_k_repack,
    .scales = q3_k_scales,
};

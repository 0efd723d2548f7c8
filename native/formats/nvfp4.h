/* NVFP4: weight = (s / 2) * level[code], with MXFP4's levels, and an 8-bit float s for every 16
 * columns. That has four bits of exponent and three of fraction.
 *
 *     stored   4 s | 4 x 8 bytes of nibbles
 *     packed   2 x (16 first s | 16 second s | 4 planes)
 *
 * The two s of a block may be too far apart to be integer multiples of one scale. */
#pragma once

#include "format.h"

static const int8_t NVFP4_LEVELS[16] = {32, 33, 34, 35, 36, 38, 40, 44,
                                        32, 31, 30, 29, 28, 26, 24, 20};

INLINE void nvfp4_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                         uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    UNROLL for (int half = 0; half < 2; half++) {
        const uint8_t s = stored[2 * block + half], *nibbles = stored + 4 + 16 * block + 8 * half;
        block_header[half * BYTE_FIELD + row] = s == 0x7F ? 0 : s; /* Readers take NaN for zero. */
        UNROLL for (int q = 0; q < 4; q++) {
            quads[4 * half + q] = load_u32(nibbles + q % 2 * 4) >> q / 2 * 4 & 0x0F0F0F0F;
        }
    }
}

INLINE vfloat nvfp4_scale(const uint8_t *block_header, int half, int row) {
    const vint s = byte_field(block_header, half, row) & 0x7F;
    const vfloat normal = vf_from_bits((s + ((127 - 8) << 3)) << 20);
    /* The second form wins for an exponent of 0, which has no leading one. */
    return vf_min(normal, vf_fma(normal, vf_splat(2), vf_splat(-0x1p-7f)));
}

INLINE block_scales nvfp4_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                 int row) {
    return (block_scales){.scale = nvfp4_scale(block_header, 0, row),
                          .second_scale = nvfp4_scale(block_header, 1, row),
                          .half_scales = {vi_splat(1), vi_splat(SECOND_SUM_UNIT)}};
}

static const quant_format NVFP4 = {
    .name = "NVFP4",
    .stored_bytes = 36,
    .blocks = 2,
    .block_header_bytes = 2 * BYTE_FIELD,
    .bits = 4,
    .levels = NVFP4_LEVELS,
    .level_bits = 6,
    .zero_point = 32,
    .has_half_scales = true,
    .has_second_scale = true,
    .has_few_tiles = true,
    .repack = nvfp4_repack,
    .scales = nvfp4_scales,
};

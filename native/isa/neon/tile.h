/* The prefill tile with sdot. scalar/tile.h says what each function does. */
#pragma once

#include "dot.h"

enum { TILE_TOKENS = 4, DIRECT_TOKENS = 8, FLOAT_TILE_TOKENS = 4 };

typedef struct {
    int8x16_t codes[BLOCK_GROUPS][4]; /* [group][four rows], less the zero point */
    vint half_scales[2][4];
} staged_codes;

INLINE void stage_codes(const quant_format *format, const vbytes groups[BLOCK_GROUPS],
                        const block_scales *scales, int row, staged_codes *staged) {
    UNROLL for (int g = 0; g < BLOCK_GROUPS; g++) {
        staged->codes[g][row / LANES] =
            vreinterpretq_s8_u8(groups[g] - (uint8_t)format->zero_point);
    }
    if (format->has_half_scales) {
        staged->half_scales[0][row / LANES] = scales->half_scales[0];
        staged->half_scales[1][row / LANES] = scales->half_scales[1];
    }
}

INLINE void tile_dots(const quant_format *format, const staged_codes *staged,
                      const jm_block *blocks, const int16_t (*wide)[JM_BLOCK],
                      vint dots[TILE_TOKENS][4]) {
    UNROLL for (int v = 0; v < 4; v++) {
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
            vint sums[2];
            UNROLL for (int half = 0; half < 2; half++) {
                int8x16_t input = vld1q_s8(blocks[t * CHUNK_BLOCKS].codes + 16 * half);
                sums[half] = half && !format->has_half_scales ? sums[0] : vi_splat(0);
                UNROLL for (int g = 0; g < 4; g++) {
                    sums[half] = dot_group(sums[half], staged->codes[4 * half + g][v], input, g);
                }
            }
            dots[t][v] = format->has_half_scales ? sums[0] * staged->half_scales[0][v] +
                                                       sums[1] * staged->half_scales[1][v]
                                                 : sums[1];
        }
    }
}

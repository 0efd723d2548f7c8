/* Integer dot products in portable C. This file defines what every tile.h must compute.
 *
 * Rows are unpacked to contiguous int16, a form that compilers multiply well on any CPU. */
#pragma once

#include "../../formats/format.h"

enum {
    TILE_TOKENS = 1,       /* of the integer tile, which is a panel high */
    DIRECT_TOKENS = 0,     /* batches up to this size skip staging, and use direct_dot */
    FLOAT_TILE_TOKENS = 4, /* of the float tile */
};

/* A block of a panel, unpacked for the tile. */
typedef struct {
    int16_t rows[JM_PANEL][JM_BLOCK];
    int32_t half_scales[JM_PANEL][2];
} staged_codes;

/* Whether tile_dots reads its activations from `wide`, as int16. */
INLINE bool tile_wants_int16(const quant_format *format) { return true; }

/* Fills `sum` and `offsets` from the codes. */
INLINE void sum_codes(jm_block *block) {
    int32_t sum = 0;
    for (int i = 0; i < JM_BLOCK; i++)
        sum += block->codes[i];
    block->sum = sum;
}

/* Stages LANES rows from `row` on. */
INLINE void stage_codes(const quant_format *format, const vbytes groups[BLOCK_GROUPS],
                        const block_scales *scales, int row, staged_codes *staged) {
    int8_t codes[JM_BLOCK];
    memcpy(codes, groups, sizeof codes);
    for (int i = 0; i < JM_BLOCK; i++)
        staged->rows[row][i] = codes[i] - format->zero_point;
    if (format->has_half_scales)
        memcpy(staged->half_scales[row], scales->half_scales, sizeof scales->half_scales);
}

INLINE int32_t dot_int16(const int16_t *a, const int16_t *b, int count) {
    int32_t sum = 0;
    /* Unrolling first would hide the pattern from gcc's vectorizer. */
#pragma GCC unroll 1
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* The exact sum of half_scale * (code - zero_point) * activation over a block, for each token and
 * row. In `blocks` and `wide`, one token follows another at a distance of CHUNK_BLOCKS. */
INLINE void tile_dots(const quant_format *format, const staged_codes *staged,
                      const jm_block *blocks, const int16_t (*wide)[JM_BLOCK],
                      vint dots[TILE_TOKENS][JM_PANEL / LANES]) {
    for (int row = 0; row < JM_PANEL; row++) {
        const int16_t *codes = staged->rows[row];
        dots[0][row] = format->has_half_scales
                           ? staged->half_scales[row][0] * dot_int16(codes, *wide, 16) +
                                 staged->half_scales[row][1] * dot_int16(codes + 16, *wide + 16, 16)
                           : dot_int16(codes, *wide, JM_BLOCK);
    }
}

/* The same sum for one token and LANES rows, from codes that were just unpacked. */
INLINE vint direct_dot(const quant_format *format, const vbytes groups[BLOCK_GROUPS],
                       const block_scales *scales, const jm_block *block) {
    vint dot = 0;
    for (int i = 0; i < JM_BLOCK; i++) {
        vint half_scale = format->has_half_scales ? scales->half_scales[i / 16] : 1;
        vint code = vb_signed_byte(groups[i / 4], i % 4) - format->zero_point;
        dot += half_scale * code * block->codes[i];
    }
    return dot;
}

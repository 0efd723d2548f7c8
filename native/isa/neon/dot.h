/* Dot products with sdot, straight from unpacked codes. scalar/tile.h says what each function does.
 *
 * sdot by element multiplies four rows by one group of activations. Unsigned codes are below 64,
 * so they pass as signed, and a sum starts from -zero_point * (its activations). */
#pragma once

#include "../../formats/format.h"

/* jm_block.offsets */
enum { START_8, START_16, START_32_FIRST, START_32_SECOND };

INLINE bool tile_wants_int16(const quant_format *format) { return false; }

INLINE void sum_codes(jm_block *block) {
    int32_t first = vaddlvq_s8(vld1q_s8(block->codes));
    int32_t second = vaddlvq_s8(vld1q_s8(block->codes + 16));
    block->sum = first + second;
    block->offsets[START_8] = -8 * block->sum;
    block->offsets[START_16] = -16 * block->sum;
    block->offsets[START_32_FIRST] = -32 * first;
    block->offsets[START_32_SECOND] = -32 * second;
}

INLINE vint dot_start(const quant_format *format, const jm_block *block, int half) {
    if (format->has_half_scales)
        return vi_splat(block->offsets[START_32_FIRST + half]);
    if (format->zero_point && half == 0)
        return vi_splat(block->offsets[format->bits == 4 ? START_8 : START_16]);
    return vi_splat(0);
}

/* Adds one group of a half block. The lane must be a literal, whatever the optimization level. */
INLINE vint dot_group(vint dot, int8x16_t codes, int8x16_t half_block, int group) {
    switch (group) {
    case 0:
        return vdotq_laneq_s32(dot, codes, half_block, 0);
    case 1:
        return vdotq_laneq_s32(dot, codes, half_block, 1);
    case 2:
        return vdotq_laneq_s32(dot, codes, half_block, 2);
    default:
        return vdotq_laneq_s32(dot, codes, half_block, 3);
    }
}

INLINE vint direct_dot(const quant_format *format, const vbytes groups[BLOCK_GROUPS],
                       const block_scales *scales, const jm_block *block) {
    vint dots[2];
    UNROLL for (int half = 0; half < 2; half++) {
        int8x16_t input = vld1q_s8(block->codes + 16 * half);
        dots[half] = half && !format->has_half_scales ? dots[0] : dot_start(format, block, half);
        UNROLL for (int g = 0; g < 4; g++) {
            dots[half] = dot_group(dots[half], vreinterpretq_s8_u8(groups[4 * half + g]), input, g);
        }
    }
    if (format->has_half_scales)
        return dots[0] * scales->half_scales[0] + dots[1] * scales->half_scales[1];
    return dots[1];
}

/* What instruction sets share if they sum in int32 from the first quad: a run starts from
 * -centre * (its activations), and needs no widening at its end. */
#pragma once

#include "../formats/format.h"

/* jm_block.offsets */
enum { START_8, START_16, START_32_FIRST, START_32_SECOND, START_128 };

INLINE code_sums set_starts(jm_block *block, int32_t first_half, int32_t second_half) {
    const int32_t whole = first_half + second_half;
    block->offsets[START_8] = -8 * whole;
    block->offsets[START_16] = -16 * whole;
    block->offsets[START_32_FIRST] = -32 * first_half;
    block->offsets[START_32_SECOND] = -32 * second_half;
    block->offsets[START_128] = -128 * whole;
    return (code_sums){whole, second_half};
}

INLINE int start_index(int centre, int run) {
    return centre == 8    ? START_8
           : centre == 16 ? START_16
           : centre == 32 ? START_32_FIRST + run
                          : START_128;
}

INLINE vint start_from_centre(const quant_format *format, int centre, const jm_block *block,
                              int run) {
    if (centre == 1)
        return vi_splat(block->offsets[START_8]) >> 3;
    if (centre == 64)
        return format->has_half_scales ? vi_splat(block->offsets[START_32_FIRST + run]) * 2
                                       : vi_splat(block->offsets[START_16]) * 4;
    return vi_splat(centre ? block->offsets[start_index(centre, run)] : 0);
}

INLINE vint end_run(const quant_format *format, vint sums, vint half_scale, const jm_block *block) {
    return format->has_half_scales ? sums * half_scale : sums;
}

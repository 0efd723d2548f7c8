/* The prefill tile in portable C. ../contract.h says what each function does.
 *
 * Rows are unpacked to contiguous int16, a form that compilers multiply well on any CPU. */
#pragma once

#include "../../formats/format.h"

/* A block of a strip, unpacked for the tile. */
typedef struct {
    int16_t rows[JM_STRIP][JM_BLOCK];
} staged_codes;

INLINE code_sums sum_codes(jm_block *block) {
    int32_t halves[2] = {0};
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < JM_BLOCK / 2; i++)
            halves[half] += block->codes[half * JM_BLOCK / 2 + i];
    return (code_sums){halves[0] + halves[1], halves[1]};
}

INLINE void stage_codes(const quant_format *format, const vbytes quads[BLOCK_QUADS], int vector,
                        staged_codes *staged) {
    int8_t codes[JM_BLOCK];
    memcpy(codes, quads, sizeof codes);
    for (int i = 0; i < JM_BLOCK; i++)
        staged->rows[vector][i] = codes[i] - format->zero_point;
}

INLINE int32_t dot_int16(const int16_t *a, const int16_t *b, int count) {
    int32_t sum = 0;
    /* Unrolling first would hide the pattern from gcc's vectorizer. */
    NO_UNROLL for (int i = 0; i < count; i++) { sum += a[i] * b[i]; }
    return sum;
}

INLINE void staged_dots(const quant_format *format, const staged_codes *staged,
                        unsigned first_vector, const block_scales scales[TILE_VECTORS],
                        const jm_block *inputs, tile_dots dots) {
    int16_t wide[JM_BLOCK];
    for (int i = 0; i < JM_BLOCK; i++)
        wide[i] = inputs->codes[i];
    for (int v = 0; v < TILE_VECTORS; v++) {
        const int16_t *codes = staged->rows[first_vector + v];
        if (format->has_half_scales)
            dots[0][v] = scales[v].half_scales[0] * dot_int16(codes, wide, 16) +
                         scales[v].half_scales[1] * dot_int16(codes + 16, wide + 16, 16);
        else
            dots[0][v] = dot_int16(codes, wide, JM_BLOCK);
    }
}

INLINE void add_raw_dots(const quant_format *format, const staged_codes *staged,
                         unsigned first_vector, const jm_block *inputs, tile_dots sums) {
    tile_dots dots;
    staged_dots(format, staged, first_vector, NULL, inputs, dots);
    for (int v = 0; v < TILE_VECTORS; v++)
        sums[0][v] += dots[0][v];
}

INLINE void arrange_raw_dots(tile_dots sums) {}

/* Two tokens times four rows, with sdot. Each token has a vector of sums, and a lane is a row.
 * strips.h says what each function does. */
#pragma once

#include "blocks.h"

/* A staged tile prepares nothing, so it loses nothing by a span that is one strip wide. The
 * longer span halves the loads and stores of its sums. */
enum { SIDES = 1, STAGED_CHUNKS = 2 };

typedef struct {
    vfloat starts[2], bases[2];
} token_pair;

INLINE void read_operands(const quant_format *format, packed_block block,
                          int8x16_t operands[BLOCK_QUADS]) {
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) { operands[q] = read_operand(format, block, q); }
}

INLINE vfloat spread_rows(vfloat rows, int side) { return rows; }

INLINE void prepare_pair(const quant_format *format, bool with_offsets, const jm_block *inputs,
                         token_pair *pair) {
    UNROLL for (int t = 0; t < 2; t++) {
        const jm_block *input = &inputs[t * CHUNK_BLOCKS];
        if (with_offsets)
            pair->starts[t] = (vfloat)vi_splat(biased_bits(run_offset(format, input, 0)));
        if (with_offsets && format->has_half_scales)
            pair->bases[t] = (vfloat)vi_splat(biased_bits(-run_offset(format, input, 1)));
    }
}

INLINE vfloat pair_start(const token_pair *pair, int side) {
    return load_here(&pair->starts[side]);
}
INLINE vfloat pair_base(const token_pair *pair, int side) { return load_here(&pair->bases[side]); }

INLINE void add_half(const int8x16_t operands[BLOCK_QUADS], const token_pair *pair,
                     const jm_block *inputs, int half, vfloat biased[2]) {
    const int8x16_t codes[2] = {vld1q_s8(inputs[0].codes + 16 * half),
                                vld1q_s8(inputs[CHUNK_BLOCKS].codes + 16 * half)};
    UNROLL for (int quad = 0; quad < 4; quad += 2) {
        const int8x16_t even = operands[4 * half + quad], odd = operands[4 * half + quad + 1];
        dots_here(biased, (const int8x16_t[]){even, even, odd, odd}, codes, quad);
    }
}

INLINE void join_pair(const quant_format *format, const vfloat dots[2], const vfloat scale[SIDES],
                      const vfloat minimum[SIDES], const token_pair *pair, const jm_block *inputs,
                      vfloat sums[2]) {
    UNROLL for (int t = 0; t < 2; t++) {
        const float32x2_t input_scales = load_input_scales(&inputs[t * CHUNK_BLOCKS]);
        sums[t] = fma_here(dots[t], times_input_scale(scale[0], input_scales), sums[t]);
        if (format->has_minimum)
            sums[t] = fma_scaled_sum(minimum[0], input_scales, sums[t]);
    }
}

INLINE void arrange_sums(float (*out)[JM_STRIP], int tokens) {}

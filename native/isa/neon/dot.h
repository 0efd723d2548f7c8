/* Integer dot products with sdot, which by element multiplies four rows by one quad of
 * activations. Unsigned codes are below 128, so they pass as signed. ../contract.h says what each
 * function does. */
#pragma once

#include "../int32_starts.h"

INLINE code_sums sum_codes(jm_block *block) {
    return set_starts(block, vaddlvq_s8(vld1q_s8(block->codes)),
                      vaddlvq_s8(vld1q_s8(block->codes + 16)));
}

INLINE vint start_run(const quant_format *format, const jm_block *block, int run) {
    return start_from_centre(format, format->zero_point, block, run);
}

INLINE vbytes as_operand(const quant_format *format, vbytes codes) { return codes; }

INLINE vint add_quad(const quant_format *format, vint sums, vbytes codes, const jm_block *block,
                     int quad, bool few_tokens) {
    int8x16_t weights = vreinterpretq_s8_u8(codes), input = vld1q_s8(block->codes + quad / 4 * 16);
    /* The lane must be a literal, whatever the optimization level. */
    switch (quad % 4) {
    case 0:
        return vdotq_laneq_s32(sums, weights, input, 0);
    case 1:
        return vdotq_laneq_s32(sums, weights, input, 1);
    case 2:
        return vdotq_laneq_s32(sums, weights, input, 2);
    default:
        return vdotq_laneq_s32(sums, weights, input, 3);
    }
}

/* Integer dot products with vpdpbusd, at either width. It multiplies unsigned codes by signed
 * activations, so 8-bit codes are moved up by 128. contract.h says what each function does. */
#pragma once

#include "int32_starts.h"

INLINE code_sums sum_codes(jm_block *block) {
    /* Summing distances from zero needs unsigned bytes, so the activations move up too. */
    __m256i raised = _mm256_loadu_si256((const __m256i *)block->codes) ^ _mm256_set1_epi8(-128);
    __m256i sums = _mm256_sad_epu8(raised, _mm256_setzero_si256());
    return set_starts(block, sums[0] + sums[1] - 16 * 128, sums[2] + sums[3] - 16 * 128);
}

INLINE vint start_run(const quant_format *format, const jm_block *block, int run) {
    return start_from_centre(format, code_bits(format) == 8 ? 128 : format->zero_point, block, run);
}

INLINE vbytes as_operand(const quant_format *format, vbytes codes) {
    return code_bits(format) == 8 ? codes ^ (vbytes)vi_splat((int32_t)0x80808080) : codes;
}

INLINE vint add_quad(const quant_format *format, vint sums, vbytes codes, const jm_block *block,
                     int quad, bool few_tokens) {
    return dpbusd(sums, codes, vi_splat((int32_t)load_u32(block->codes + 4 * quad)));
}

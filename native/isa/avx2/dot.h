/* Integer dot products with AVX2. ../contract.h says what each function does.
 *
 * vpmaddubsw multiplies unsigned codes by signed activations and leaves two int16 sums in each
 * row's lane: one for columns 0 and 1 of a quad, one for columns 2 and 3. We keep adding in int16,
 * with wrap-around, from a start of -centre * (that sum's activations). The end result is a sum of
 * centred products, which fits: 16 * 16 * 127 for a block of 5-bit codes, and 8 * 32 * 127 for
 * half a block of 6-bit codes. So widening, which takes the multiplier too, is needed only once or
 * twice in a block. 8-bit codes leave no such room, and widen after every multiplication. */
#pragma once

#include "../../formats/format.h"

/* jm_block.offsets: pairs of int16 starts, and then one int32. */
enum { START_8, START_16, START_32_FIRST, START_32_SECOND, SUM_TIMES_16 };

INLINE code_sums sum_codes(jm_block *block) {
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), vb_load((uint8_t *)block->codes));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));

    __m128i first = _mm256_castsi256_si128(sums), second = _mm256_extracti128_si256(sums, 1);
    __m128i whole = _mm_add_epi16(first, second);
    __m128i starts = _mm_mullo_epi16(_mm_unpacklo_epi64(whole, _mm_unpacklo_epi32(first, second)),
                                     _mm_setr_epi16(-8, -8, -16, -16, -32, -32, -32, -32));
    _mm_storeu_si128((__m128i *)block->offsets, starts);
    __m128i totals = _mm_madd_epi16(_mm_unpacklo_epi32(whole, second), _mm_set1_epi16(1));
    block->offsets[SUM_TIMES_16] = 16 * _mm_cvtsi128_si32(totals);
    return (code_sums){_mm_cvtsi128_si32(totals), _mm_extract_epi32(totals, 1)};
}

INLINE vint start_run(const quant_format *format, const jm_block *block, int run) {
    const int bits = code_bits(format);
    if (bits == 8 || (bits <= 4 && !format->zero_point)) /* 16 * 15 * 127 fits */
        return vi_splat(0);
    int offset = bits == 4 ? START_8 : bits == 5 ? START_16 : START_32_FIRST + run;
    return vi_splat(block->offsets[offset]);
}

INLINE vbytes as_operand(const quant_format *format, vbytes codes) { return codes; }

INLINE vint add_quad(const quant_format *format, vint sums, vbytes codes, const jm_block *block,
                     int quad, bool few_tokens) {
    __m256i input = _mm256_set1_epi32((int32_t)load_u32(block->codes + 4 * quad));
    if (code_bits(format) == 8) {
        /* One side's sign moves to the other, which must not hold -128. No activation does, and no
         * level. So for levels there is a choice, and the side that is used more gives its sign. */
        const bool swaps = few_tokens && format->levels;
        __m256i giver = swaps ? input : (__m256i)codes, taker = swaps ? (__m256i)codes : input;
        __m256i pairs =
            _mm256_maddubs_epi16(_mm256_abs_epi8(giver), _mm256_sign_epi8(taker, giver));
        sums += (vint)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    } else {
        sums = (vint)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(codes, input));
    }
    /* Without this, gcc reorders the chain of additions into a tree, and runs out of registers. */
    __asm__("" : "+x"(sums));
    return sums;
}

INLINE vint end_run(const quant_format *format, vint sums, vint half_scale, const jm_block *block) {
    if (code_bits(format) == 8)
        return sums;
    __m256i low_half_twice = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13));
    __m256i factors = _mm256_set1_epi16(1);
    if (format->has_half_scales)
        factors = _mm256_shuffle_epi8((__m256i)half_scale, low_half_twice);
    vint dot = (vint)_mm256_madd_epi16((__m256i)sums, factors);
    /* 5-bit codes with no zero point were centred only to fit. */
    return code_bits(format) == 5 && !format->zero_point
               ? dot + vi_splat(block->offsets[SUM_TIMES_16])
               : dot;
}

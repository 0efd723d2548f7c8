/* Integer dot products with vpmaddubsw, at either width. contract.h says what each function does.
 *
 * vpmaddubsw multiplies unsigned codes by signed activations and leaves two int16 sums in each
 * row's lane: one for columns 0 and 1 of a quad, one for columns 2 and 3. We keep adding in int16,
 * with wrap-around, from a start of -centre * (that sum's activations). The end result is a sum of
 * centred products, which fits: 16 * 16 * 127 for a block of 5-bit codes, and 8 * 32 * 127 for
 * half a block of 6-bit codes. So widening, which takes the multiplier too, is needed only once or
 * twice in a block. Wider codes leave no such room, and widen after every multiplication.
 *
 * The set defines maddubs and madd, which are the instructions; signed_maddubs, which multiplies
 * the magnitudes of its first operand by the second with the first's signs; and low_half_twice,
 * which copies each lane's low 16 bits to its high ones. */
#pragma once

#include "../formats/format.h"

typedef uint16_t vhalves __attribute__((vector_size(4 * LANES)));

/* jm_block.offsets: pairs of int16 starts, and then one int32. */
enum { START_8, START_16, START_32_FIRST, START_32_SECOND, SUM_TIMES_16 };

INLINE code_sums sum_codes(jm_block *block) {
    const __m256i codes = _mm256_loadu_si256((const __m256i *)block->codes);
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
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
    if (bits == 8 || (bits <= 4 && format->zero_point < 8)) /* 16 * 15 * 127 fits */
        return vi_splat(0);
    if (bits == 7)
        return format->has_half_scales
                   ? madd(vi_splat(block->offsets[START_32_FIRST + run]), vi_splat(0x00020002))
                   : vi_splat(block->offsets[SUM_TIMES_16]) * -4;
    int offset = bits == 4 ? START_8 : bits == 5 ? START_16 : START_32_FIRST + run;
    return vi_splat(block->offsets[offset]);
}

INLINE vbytes as_operand(const quant_format *format, vbytes codes) { return codes; }

INLINE vint add_quad(const quant_format *format, vint sums, vbytes codes, const jm_block *block,
                     int quad, bool few_tokens) {
    const vbytes input = (vbytes)vi_splat((int32_t)load_u32(block->codes + 4 * quad));
    if (code_bits(format) == 8) {
        /* One side's sign moves to the other, which must not hold -128. No activation does, and no
         * level. So for levels there is a choice, and the side that is used more gives its sign. */
        const bool swaps = few_tokens && format->levels;
        const vint pairs = swaps ? signed_maddubs(input, codes) : signed_maddubs(codes, input);
        sums += madd(pairs, vi_splat(0x00010001));
    } else if (code_bits(format) == 7) {
        sums += madd(maddubs(codes, input), vi_splat(0x00010001));
    } else {
        sums = (vint)((vhalves)sums + (vhalves)maddubs(codes, input));
    }
    /* Without this, gcc reorders the chain of additions into a tree, and runs out of registers. */
#ifndef JM_SIMULATED
    __asm__("" : "+v"(sums));
#endif
    return sums;
}

INLINE vint end_run(const quant_format *format, vint sums, vint half_scale, const jm_block *block) {
    if (code_bits(format) >= 7)
        return format->has_half_scales ? sums * half_scale : sums;
    vint factors = vi_splat(0x00010001);
    if (format->has_second_scale)
        return madd(sums, factors) * half_scale;
    if (format->has_half_scales)
        factors = low_half_twice(half_scale);
    const vint dot = madd(sums, factors);
    if (format->zero_point == 1)
        return dot - (vi_splat(block->offsets[SUM_TIMES_16]) >> 4);
    /* 5-bit codes with no zero point were centred only to fit. */
    return code_bits(format) == 5 && !format->zero_point
               ? dot + vi_splat(block->offsets[SUM_TIMES_16])
               : dot;
}

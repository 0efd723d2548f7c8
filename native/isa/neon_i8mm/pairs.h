/* Two tokens times four rows, with smmla. Each pair of rows has a vector of sums, whose lanes are
 * both rows for the first token, and then both for the second. ../neon/strips.h says what each
 * function does. */
#pragma once

#include "../neon/blocks.h"

enum { SIDES = 2, STAGED_CHUNKS = 1 };

typedef struct {
    int8x16_t codes[OCTETS];
    vfloat scales, scaled_sums, start, base;
} token_pair;

/* smmla takes two quads of a row side by side. If the planes of 4-bit codes are zipped before they
 * are unpacked, half as many zips do, and an octet has every other quad of its half of the block.
 */
INLINE bool zips_planes(const quant_format *format) { return format->bits == 4; }

INLINE vbytes zip_quads(vbytes a, vbytes b, int side) {
    return (vbytes)(side ? vzip2q_s32((vint)a, (vint)b) : vzip1q_s32((vint)a, (vint)b));
}

INLINE void read_operands(const quant_format *format, packed_block block,
                          int8x16_t operands[BLOCK_QUADS]) {
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        const uint8_t *planes = block.planes + octet / 2 * 2 * PLANE_BYTES;
        const bool is_packed = zips_planes(format);
        const vbytes front =
            is_packed ? vb_load(planes) : (vbytes)read_operand(format, block, 2 * octet);
        const vbytes back = is_packed ? vb_load(planes + PLANE_BYTES)
                                      : (vbytes)read_operand(format, block, 2 * octet + 1);
        UNROLL for (int side = 0; side < 2; side++) {
            vbytes codes = zip_quads(front, back, side);
            if (is_packed)
                codes = vb_shift_and(codes, octet % 2 * 4, 15);
            if (is_packed && format->levels)
                codes = vb_look_up(format->levels, codes);
            operands[2 * octet + side] = (int8x16_t)codes;
        }
    }
}

INLINE vfloat spread_rows(vfloat rows, int side) {
    return (vfloat)zip_halves((int64x2_t)rows, (int64x2_t)rows, side);
}

/* Stores each word twice. Being volatile keeps that work out of the vector pipes. */
INLINE void store_spread(vfloat *to, uint32_t first, uint32_t second) {
    typedef uint64_t word_pair __attribute__((may_alias));
    volatile word_pair *halves = (word_pair *)to;
    halves[0] = first | (uint64_t)first << 32;
    halves[1] = second | (uint64_t)second << 32;
}

INLINE void prepare_pair(const quant_format *format, bool with_offsets, const jm_block *inputs,
                         token_pair *pair) {
    const jm_block *first = inputs, *second = inputs + CHUNK_BLOCKS;
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        const vint a = (vint)vld1q_s8(first->codes + octet / 2 * 16);
        const vint b = (vint)vld1q_s8(second->codes + octet / 2 * 16);
        if (zips_planes(format))
            pair->codes[octet] = (int8x16_t)(octet % 2 ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b));
        else
            pair->codes[octet] = (int8x16_t)zip_halves((int64x2_t)a, (int64x2_t)b, octet % 2);
    }
    store_spread(&pair->scales, load_u32(&first->scale), load_u32(&second->scale));
    if (format->has_minimum)
        store_spread(&pair->scaled_sums, load_u32(&first->scaled_sum),
                     load_u32(&second->scaled_sum));
    if (with_offsets)
        store_spread(&pair->start, biased_bits(run_offset(format, first, 0)),
                     biased_bits(run_offset(format, second, 0)));
    if (with_offsets && format->has_half_scales)
        store_spread(&pair->base, biased_bits(-run_offset(format, first, 1)),
                     biased_bits(-run_offset(format, second, 1)));
}

INLINE vfloat pair_start(const token_pair *pair, int side) { return load_here(&pair->start); }
INLINE vfloat pair_base(const token_pair *pair, int side) { return pair->base; }

INLINE void add_half(const int8x16_t operands[BLOCK_QUADS], const token_pair *pair,
                     const jm_block *inputs, int half, vfloat biased[2]) {
    const int8x16_t codes[2] = {pair->codes[2 * half], pair->codes[2 * half + 1]};
    UNROLL for (int i = 0; i < 4; i++) {
        const int side = i % 2, octet = i / 2;
        ACCUMULATE("smmla %0.4s, %1.16b, %2.16b", biased[side], codes[octet],
                   operands[4 * half + i]);
    }
}

INLINE void join_pair(const quant_format *format, const vfloat dots[2], const vfloat scale[SIDES],
                      const vfloat minimum[SIDES], const token_pair *pair, const jm_block *inputs,
                      vfloat sums[2]) {
    const vfloat input_scales = pair->scales, scaled_sums = pair->scaled_sums;
    UNROLL for (int side = 0; side < 2; side++) {
        sums[side] = fma_here(dots[side], multiply_here(scale[side], input_scales), sums[side]);
        if (format->has_minimum)
            sums[side] = fma_here(minimum[side], scaled_sums, sums[side]);
    }
}

INLINE void arrange_sums(float (*out)[JM_STRIP], int tokens) {
    for (int t = 0; t < tokens; t += 2) {
        UNROLL_4 for (int row = 0; row < JM_STRIP; row += LANES) {
            const int64x2_t front = (int64x2_t)vf_load(&out[t][row]);
            const int64x2_t back = (int64x2_t)vf_load(&out[t + 1][row]);
            vf_store(&out[t][row], (vfloat)zip_halves(front, back, 0));
            vf_store(&out[t + 1][row], (vfloat)zip_halves(front, back, 1));
        }
    }
}

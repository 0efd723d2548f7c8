/* TQ2_0 and TQ1_0: weight = d * (code - 1)
 *
 *     TQ2_0    2 x 32 bytes of codes, as Q2_K's | d:f16
 *     TQ1_0    32 bytes of five codes | 16 bytes of five | 4 bytes of four | d:f16
 *     packed   16 d | 8 x 2 planes
 *
 * A byte of TQ1_0 is a fraction of 256, whose digits in base 3 are codes. Each run of bytes gives
 * all its first digits, then all its second ones, and so on. Packing it adds 22%. */
#pragma once

#include "format.h"

INLINE void tq2_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                         uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored + 64);
    add_bit_field(stored + block / 4 * 32, block % 4 * 2, 2, 0, quads);
}

/* Of four bytes, two at a time, so that each has room for its products. */
INLINE uint32_t ternary_digits(uint32_t bytes, int digit) {
    const uint32_t power = (const uint32_t[]){1, 3, 9, 27, 81}[digit], apart = 0x00FF00FF;
    const uint32_t even = (bytes & apart) * power & apart,
                   odd = (bytes >> 8 & apart) * power & apart;
    return (even * 3 >> 8 & apart) | (odd * 3 & ~apart);
}

INLINE void tq1_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                         uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored + 52);
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        const int column = block * JM_BLOCK + 4 * q;
        const int start = column < 160 ? 0 : column < 240 ? 32 : 48;
        const int length = column < 160 ? 32 : column < 240 ? 16 : 4, at = column - 5 * start;
        quads[q] = ternary_digits(load_u32(stored + start + at % length), at / length);
    }
}

#define TERNARY_CODES                                                                              \
    .header_bytes = HALF_FIELD, .bits = 2, .zero_point = 1, .has_few_tiles = true,                 \
    .scales = scale_only

static const quant_format TQ2_0 = {
    .name = "TQ2_0", .stored_bytes = 66, .blocks = 8, .repack = tq2_0_repack, TERNARY_CODES};

static const quant_format TQ1_0 = {
    .name = "TQ1_0", .stored_bytes = 54, .blocks = 8, .repack = tq1_0_repack, TERNARY_CODES};

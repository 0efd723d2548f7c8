/* Q2_0, PQ2_0 and PTQ1_0, the types of Ternary Bonsai: weight = d * (code - 1)
 *
 *     Q2_0     d:f16 | 64 codes of two bits, from the lowest bits up
 *     PQ2_0    d:f16 | 128 such codes
 *     PTQ1_0   16 bytes of five codes | 8 bytes of five | 2 bytes of four | d:f16
 *     packed   16 d | 2 or 4 x 2 planes
 *
 * PTQ1_0's bytes are fractions in base 3, as TQ1_0's are. Packing it adds 21%. */
#pragma once

#include "ternary.h"

INLINE void q2_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored);
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        const uint32_t byte = stored[2 + BLOCK_QUADS * block + q], pairs = byte | byte << 12;
        quads[q] = (pairs | pairs << 6) & 0x03030303;
    }
}

INLINE void ptq1_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                          uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored + 26);
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        const int column = block * JM_BLOCK + 4 * q;
        if (column < 80) {
            quads[q] = ternary_digits(load_u32(stored + column % 16), column / 16);
        } else if (column < 120) {
            quads[q] = ternary_digits(load_u32(stored + 16 + column % 8), (column - 80) / 8);
        } else { /* A quad takes two digits of each of the last two bytes. */
            const uint32_t bytes = load_u16(stored + 24), digit = (column - 120) / 2;
            quads[q] = ternary_digits(bytes, digit) | ternary_digits(bytes, digit + 1) << 16;
        }
    }
}

static const quant_format Q2_0 = {
    .name = "Q2_0", .stored_bytes = 18, .blocks = 2, .repack = q2_0_repack, TERNARY_CODES};

static const quant_format PQ2_0 = {
    .name = "PQ2_0", .stored_bytes = 34, .blocks = 4, .repack = q2_0_repack, TERNARY_CODES};

static const quant_format PTQ1_0 = {
    .name = "PTQ1_0", .stored_bytes = 28, .blocks = 4, .repack = ptq1_0_repack, TERNARY_CODES};

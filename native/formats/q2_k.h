/* Q2_K: weight = (d * sc) * code - dmin * m, with a 4-bit sc and m for every 16 columns.
 *
 *     stored   16 bytes of m and sc | 2 x 32 bytes of codes | d:f16 | dmin:f16
 *     packed   16 d | 16 -dmin | 8 x (16 first m and sc | 16 second m and sc | 2 planes)
 *
 * Four blocks share 32 bytes of codes: two bits each, from the lowest up. */
#pragma once

#include "format.h"

INLINE void q2_k_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0) {
        put_half(header, 0, row, stored + 80);
        put_negated_half(header, 1, row, stored + 82);
    }
    block_header[row] = stored[2 * block];
    block_header[BYTE_FIELD + row] = stored[2 * block + 1];
    add_bit_field(stored + 16 + block / 4 * 32, block % 4 * 2, 2, 0, quads);
}

INLINE block_scales q2_k_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                int row) {
    vint first = byte_field(block_header, 0, row), second = byte_field(block_header, 1, row);
    return (block_scales){
        .scale = half_field(header, 0, row),
        .minimum = half_field(header, 1, row) * vf_from_int(first >> 4 & 15),
        .second_minimum = half_field(header, 1, row) * vf_from_int(second >> 4 & 15),
        .half_scales = {first & 15, second & 15},
    };
}

static const quant_format Q2_K = {
    .name = "Q2_K",
    .stored_bytes = 84,
    .blocks = 8,
    .header_bytes = 2 * HALF_FIELD,
    .block_header_bytes = 2 * BYTE_FIELD,
    .bits = 2,
    .has_minimum = true,
    .has_half_scales = true,
    .repack = q2_k_repack,
    .scales = q2_k_scales,
};

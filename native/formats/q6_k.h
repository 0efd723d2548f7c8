/* Q6_K: weight = (d * sc) * (code - 32), with a signed 8-bit sc for every 16 columns.
 *
 *     stored   2 x 64 bytes of nibbles | 2 x 32 bytes of top bits | 16 sc | d:f16
 *     packed   16 d | 8 x (16 first sc | 16 second sc | 6 planes)
 *
 * Four blocks share 64 bytes of nibbles (two in the low ones, then two in the high ones) and
 * 32 bytes of top bits (two bits each, from the lowest up). */
#pragma once

#include "format.h"

INLINE void q6_k_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    int half = block / 4, quarter = block % 4;
    if (block == 0)
        put_half(header, 0, row, stored + 208);
    block_header[row] = stored[192 + 2 * block];
    block_header[BYTE_FIELD + row] = stored[193 + 2 * block];
    add_bit_field(stored + half * 64 + quarter % 2 * 32, quarter / 2 * 4, 4, 0, quads);
    add_bit_field(stored + 128 + half * 32, quarter * 2, 2, 4, quads);
}

INLINE block_scales q6_k_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                int row) {
    return (block_scales){
        .scale = half_field(header, 0, row),
        .half_scales = {byte_field(block_header, 0, row), byte_field(block_header, 1, row)},
    };
}

static const quant_format Q6_K = {
    .name = "Q6_K",
    .stored_bytes = 210,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .block_header_bytes = 2 * BYTE_FIELD,
    .bits = 6,
    .zero_point = 32,
    .has_half_scales = true,
    .repack = q6_k_repack,
    .scales = q6_k_scales,
};

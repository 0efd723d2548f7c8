/* Q5_K: Q4_K with a fifth bit, which for block b is bit b of the column's byte.
 *
 *     stored   d:f16 | dmin:f16 | 12 bytes of sc and m | 32 bytes of fifth bits | nibbles
 *     packed   16 d | 16 -dmin | 8 x (16 sc | 16 m | 5 planes)
 */
#pragma once

#include "q4_k.h"

INLINE void q5_k_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    repack_k_scales(stored, block, row, header, block_header);
    add_bit_field(stored + 48 + block / 2 * 32, block % 2 * 4, 4, 0, quads);
    add_bit_field(stored + 16, block, 1, 4, quads);
}

static const quant_format Q5_K = {
    .name = "Q5_K",
    .stored_bytes = 176,
    .blocks = 8,
    .header_bytes = 2 * HALF_FIELD,
    .block_header_bytes = 2 * BYTE_FIELD,
    .bits = 5,
    .has_minimum = true,
    .repack = q5_k_repack,
    .scales = k_scales,
};

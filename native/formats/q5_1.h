/* Q5_1: weight = d * code + m
 *
 *     stored   d:f16 | m:f16 | 32 fifth bits | 16 bytes of nibbles
 *     packed   16 d | 16 m | 5 planes
 */
#pragma once

#include "format.h"

INLINE void q5_1_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    put_half(header, 0, row, stored);
    put_half(header, 1, row, stored + 2);
    split_nibbles(stored + 8, quads);
    add_bits(load_u32(stored + 4), 4, quads);
}

static const quant_format Q5_1 = {
    .name = "Q5_1",
    .stored_bytes = 24,
    .blocks = 1,
    .header_bytes = 2 * HALF_FIELD,
    .bits = 5,
    .has_minimum = true,
    .repack = q5_1_repack,
    .scales = scale_and_minimum,
};

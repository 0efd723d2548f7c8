/* Q4_1: weight = d * code + m
 *
 *     stored   d:f16 | m:f16 | 16 bytes of nibbles
 *     packed   16 d | 16 m | 4 planes
 */
#pragma once

#include "format.h"

INLINE void q4_1_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    put_half(header, 0, row, stored);
    put_half(header, 1, row, stored + 2);
    split_nibbles(stored + 4, quads);
}

static const quant_format Q4_1 = {
    .name = "Q4_1",
    .stored_bytes = 20,
    .blocks = 1,
    .header_bytes = 2 * HALF_FIELD,
    .bits = 4,
    .has_minimum = true,
    .has_few_tiles = true,
    .repack = q4_1_repack,
    .scales = scale_and_minimum,
};

/* Q1_0: weight = 2 d * code - d
 *
 *     stored   d:f16 | 128 bits
 *     packed   16 d | 4 x 1 plane
 */
#pragma once

#include "format.h"

INLINE void q1_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored);
    add_bits(load_u32(stored + 2 + 4 * block), 0, quads);
}

INLINE block_scales q1_0_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                int row) {
    const vfloat d = half_field(header, 0, row);
    return (block_scales){.scale = d + d, .minimum = -d};
}

static const quant_format Q1_0 = {
    .name = "Q1_0",
    .stored_bytes = 18,
    .blocks = 4,
    .header_bytes = HALF_FIELD,
    .bits = 1,
    .has_minimum = true,
    .has_few_tiles = true,
    .repack = q1_0_repack,
    .scales = q1_0_scales,
};

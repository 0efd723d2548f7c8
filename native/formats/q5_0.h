/* Q5_0: weight = d * (code - 16)
 *
 *     stored   d:f16 | 32 fifth bits | 16 bytes of nibbles
 *     packed   16 d | 5 planes
 */
#pragma once

#include "format.h"

INLINE void q5_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    put_half(header, 0, row, stored);
    split_nibbles(stored + 6, quads);
    add_bits(load_u32(stored + 2), 4, quads);
}

static const quant_format Q5_0 = {
    .name = "Q5_0",
    .stored_bytes = 22,
    .blocks = 1,
    .header_bytes = HALF_FIELD,
    .bits = 5,
    .zero_point = 16,
    .repack = q5_0_repack,
    .scales = scale_only,
};

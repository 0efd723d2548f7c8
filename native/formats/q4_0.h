/* Q4_0: weight = d * (code - 8)
 *
 *     stored   d:f16 | 16 bytes of nibbles
 *     packed   16 d | 4 planes
 */
#pragma once

#include "format.h"

INLINE void q4_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    put_half(header, 0, row, stored);
    split_nibbles(stored + 2, quads);
}

static const quant_format Q4_0 = {
    .name = "Q4_0",
    .stored_bytes = 18,
    .blocks = 1,
    .header_bytes = HALF_FIELD,
    .bits = 4,
    .zero_point = 8,
    .repack = q4_0_repack,
    .scales = scale_only,
};

/* Q8_0: weight = d * code
 *
 *     stored   d:f16 | 32 signed bytes
 *     packed   16 d | 8 planes
 */
#pragma once

#include "format.h"

INLINE void q8_0_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    put_half(header, 0, row, stored);
    memcpy(quads, stored + 2, JM_BLOCK);
}

static const quant_format Q8_0 = {
    .name = "Q8_0",
    .stored_bytes = 34,
    .blocks = 1,
    .header_bytes = HALF_FIELD,
    .bits = 8,
    .repack = q8_0_repack,
    .scales = scale_only,
};

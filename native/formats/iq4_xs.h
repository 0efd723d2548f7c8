/* IQ4_XS: weight = (d * (sc - 32)) * level[code], with IQ4_NL's levels and a 6-bit sc per block.
 *
 *     stored   d:f16 | 8 x top 2 bits of sc | 8 x low 4 bits of sc | 8 x 16 bytes of nibbles
 *     packed   16 d | 8 x (16 (sc - 32) | 4 planes)
 */
#pragma once

#include "iq4_nl.h"

INLINE void iq4_xs_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                          uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored);
    int low = stored[4 + block / 2] >> block % 2 * 4 & 15;
    int top = stored[2 + block / 4] >> block % 4 * 2 & 3;
    block_header[row] = (uint8_t)((top << 4 | low) - 32);
    split_nibbles(stored + 8 + 16 * block, quads);
}

INLINE block_scales iq4_xs_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                  int row) {
    return (block_scales){
        .scale = half_field(header, 0, row) * vf_from_int(byte_field(block_header, 0, row)),
    };
}

static const quant_format IQ4_XS = {
    .name = "IQ4_XS",
    .stored_bytes = 136,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .block_header_bytes = BYTE_FIELD,
    .bits = 4,
    .levels = IQ4_LEVELS,
    .level_bits = 8,
    .repack = iq4_xs_repack,
    .scales = iq4_xs_scales,
};

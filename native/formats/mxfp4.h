/* MXFP4: weight = 2^(e - 128) * level[code], where a level is twice a 4-bit float.
 *
 *     stored   e:u8 | 16 bytes of nibbles
 *     packed   16 e | 4 planes
 *
 * Levels lie within 12 of zero. Moved up by 16, they multiply as Q5_0's codes do. */
#pragma once

#include "format.h"

static const int8_t MXFP4_LEVELS[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                        16, 15, 14, 13, 12, 10, 8,  4};

INLINE void mxfp4_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                         uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    header[row] = stored[0];
    split_nibbles(stored + 1, quads);
}

INLINE block_scales mxfp4_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                 int row) {
    vint e = byte_field(header, 0, row) & 0xFF;
    /* The second form wins for an e of 0 or 1, whose scales are subnormal. */
    return (block_scales){.scale = vf_from_bits(vi_max((e << 23) - (1 << 23), (e + 1) << 21))};
}

static const quant_format MXFP4 = {
    .name = "MXFP4",
    .stored_bytes = 17,
    .blocks = 1,
    .header_bytes = BYTE_FIELD,
    .bits = 4,
    .levels = MXFP4_LEVELS,
    .level_bits = 5,
    .zero_point = 16,
    .repack = mxfp4_repack,
    .scales = mxfp4_scales,
};

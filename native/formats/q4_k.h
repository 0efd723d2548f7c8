/* Q4_K: weight = (d * sc) * code - dmin * m, with a 6-bit sc and m for each of eight blocks.
 *
 *     stored   d:f16 | dmin:f16 | 12 bytes of sc and m | 4 x 32 bytes of nibbles
 *     packed   16 d | 16 -dmin | 8 x (16 sc | 16 m | 4 planes)
 *
 * Each run of 32 stored bytes has one block in its low nibbles and the next in its high ones.
 * Packing gives sc and m a byte each, which adds 2.8%. */
#pragma once

#include "format.h"

INLINE void repack_k_scales(const uint8_t *stored, int block, int row, uint8_t *header,
                            uint8_t *block_header) {
    const uint8_t *fields = stored + 4;
    if (block == 0) {
        put_half(header, 0, row, stored);
        put_negated_half(header, 1, row, stored + 2);
    }
    /* The first four blocks have the low six bits of a byte. The others have a nibble, and the
     * two bits that are left over in that byte. */
    UNROLL for (int field = 0; field < 2; field++) {
        uint8_t shared = fields[4 * field + block % 4];
        uint8_t nibble = fields[8 + block % 4] >> 4 * field & 15;
        block_header[field * BYTE_FIELD + row] =
            block < 4 ? shared & 63 : nibble | shared >> 6 << 4;
    }
}

INLINE block_scales k_scales(const uint8_t *header, const uint8_t *block_header, int block,
                             int row) {
    return (block_scales){
        .scale = half_field(header, 0, row) * vf_from_int(byte_field(block_header, 0, row)),
        .minimum = half_field(header, 1, row) * vf_from_int(byte_field(block_header, 1, row)),
    };
}

INLINE void q4_k_repack(const uint8_t *stored, int block, int row, uint8_t *header,
                        uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    repack_k_scales(stored, block, row, header, block_header);
    add_bit_field(stored + 16 + block / 2 * 32, block % 2 * 4, 4, 0, quads);
}

static const quant_format Q4_K = {
    .name = "Q4_K",
    .stored_bytes = 144,
    .blocks = 8,
    .header_bytes = 2 * HALF_FIELD,
    .block_header_bytes = 2 * BYTE_FIELD,
    .bits = 4,
    .has_minimum = true,
    .repack = q4_k_repack,
    .scales = k_scales,
};

/* IQ1_S and IQ1_M: weight = (d * (2 sc + 1)) * (-1, 0 or 1, shifted up or down by 1/8). Each octet
 * of columns is an entry of one grid, with an index of 11 bits, and sc has 3 bits.
 *
 * IQ1_S has one sc and one shift for a block.
 *
 *     stored   d:f16 | 32 indices | 8 x (4 x top 3 bits of an index | sc | shift)
 *     packed   16 d | a plane of sc and shifts | 8 x 2 planes
 *
 * IQ1_M has two sc for a block, and a shift for each octet.
 *
 *     stored   32 indices | 32 x (top 3 bits of an index | shift) | 4 x (4 sc | a nibble of d)
 *     packed   16 d | a plane of shifts | 8 x (16 x 2 sc | 2 planes)
 *
 * Two bits for each weight take the grid's place, which adds 40%. */
#pragma once

#include "format.h"

INLINE void iq1_s_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                         uint8_t *header, uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    const uint32_t rest = load_u16(stored + 34 + 2 * block);
    if (block == 0)
        put_half(header, 0, row, stored);
    put_nibble(header, block, row, rest >> 12);
    UNROLL for (int i = 0; i < 4; i++) {
        memcpy(quads + 2 * i, &grid[stored[2 + 4 * block + i] | (rest >> 3 * i & 7) << 8], 8);
    }
}

/* The shift joins the codes' offset of 1 in a minimum of -7/8 or -9/8 of the scale. */
INLINE block_scales iq1_s_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                 int row) {
    const vint both = nibble_field(header, block, row);
    const vfloat scale = half_field(header, 0, row) * vf_from_int(((both + both) & 14) | 1);
    const vfloat share = vf_fma(vf_from_int(both & 8), vf_splat(-1.0f / 32), vf_splat(-0.875f));
    return (block_scales){.scale = scale, .minimum = scale * share};
}

static const quant_format IQ1_S = {
    .name = "IQ1_S",
    .stored_bytes = 50,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .header_planes = 1,
    .bits = 2,
    .has_minimum = true,
    .has_few_tiles = true,
    .repack_indices = iq1_s_repack,
    .grid_entries = 2048,
    .scales = iq1_s_scales,
};

/* Eight times each value, by its rank and then a bit for either of two octets' shifts. */
static const int8_t IQ1_M_LEVELS[16] = {25, 33, 41, 0, 23, 31, 39, 0, 23, 31, 39};

INLINE void iq1_m_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                         uint8_t *header, uint8_t *block_header, uint32_t planes[BLOCK_QUADS]) {
    if (block == 0) {
        const uint8_t d[] = {stored[49] >> 4 | (stored[51] & 0xF0),
                             stored[53] >> 4 | (stored[55] & 0xF0)};
        put_half(header, 0, row, d);
    }
    block_header[row] = load_u16(stored + 48 + block / 2 * 2) >> block % 2 * 6 & 63;
    const uint32_t rest = load_u16(stored + 32 + 2 * block);
    uint32_t shifts = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        const uint64_t octet = grid[stored[4 * block + i] | (rest >> 4 * i & 7) << 8];
        planes[i / 2] |= ((uint32_t)octet | (uint32_t)(octet >> 32) << 2) << i % 2 * 4;
        shifts |= (rest >> (4 * i + 3) & 1) << i;
    }
    put_nibble(header, block, row, shifts);
}

INLINE vbytes iq1_m_unpack(packed_block at, int quad) {
    const int octet = quad / 2;
    const vbytes shifts = in_every_byte(nibble_field(at.header, at.block, at.row));
    const vbytes moved = octet < 2 ? (vbytes)((vint)shifts << 2) : shifts;
    return unpack_quad(2, at.planes, quad) | vb_shift_and(moved, 0, 4 << octet % 2);
}

INLINE block_scales iq1_m_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                 int row) {
    const vint sc = byte_field(block_header, 0, row);
    return (block_scales){.scale = half_field(header, 0, row) * 0.125f,
                          .half_scales = {((sc + sc) & 14) | 1, (sc >> 2 & 14) | 1}};
}

static const quant_format IQ1_M = {
    .name = "IQ1_M",
    .stored_bytes = 56,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .header_planes = 1,
    .block_header_bytes = BYTE_FIELD,
    .bits = 2,
    .levels = IQ1_M_LEVELS,
    .level_bits = 6,
    .zero_point = 32,
    .has_half_scales = true,
    .has_few_tiles = true,
    .repack_indices = iq1_m_repack,
    .grid_entries = 2048,
    .unpack = iq1_m_unpack,
    .scales = iq1_m_scales,
};

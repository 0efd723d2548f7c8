/* IQ2_XXS, IQ2_XS and IQ2_S: weight = (d * (2 sc + 1) / 8) * (8, 25 or 43) * sign. Each octet of
 * columns is an entry of a grid. The first has one 4-bit sc for a block, and the others two.
 *
 *     IQ2_XXS  d:f16 | 8 x (4 indices | 4 x 7 signs | sc)
 *     IQ2_XS   d:f16 | 32 x (9-bit index | 7 signs) | 16 sc
 *     IQ2_S    d:f16 | 32 indices | 256 signs | 32 x top 2 bits of an index | 16 sc
 *
 *     packed   16 d | 4 planes of spare bits | 8 x (16 sc | 16 x 4 windows | signs | pairs)
 *
 * No byte shuffle can look up so large a grid, and three bits for each weight would add half to the
 * size. But columns j and j + 4 of an octet share a byte of their lane, and their magnitudes make
 * one of nine pairs. An octet's four pairs always fall within some window of eight in IQ2_PAIRS.
 * So a pair takes three bits, and its octet says where the window starts. IQ2_XXS needs only the
 * first two windows, which leaves room for its sc in the same byte.
 *
 * With octets a to d, and their second quads' signs in capitals, a byte of each plane is:
 *
 *     signs    DCBAdcba
 *     pairs    ccbbbaaa
 *     spare    cddd for an odd block, and then cddd for the even one before it
 */
#pragma once

#include "format.h"

/* In each nibble, the upper two bits are the rank of a magnitude. */
static const int8_t IQ2_PAIRS[16] = {(int8_t)0x84, 0x00, 0x40,         (int8_t)0x80, 0x04, 0x44,
                                     0x08,         0x48, (int8_t)0x88, (int8_t)0x84, 0x00};
/* Either of a nibble's lower two bits is its sign. */
static const int8_t IQ2_LEVELS[16] = {72, 56, 56, 56, 89, 39, 39, 39, 107, 21, 21, 21};

/* Gives an entry's four pairs in its low bytes, and their window above them. */
INLINE uint64_t iq2_recode(uint64_t entry) {
    const uint32_t pairs = (uint32_t)entry << 2 | (uint32_t)(entry >> 32) << 6;
    for (uint64_t window = 0; window < 4; window++) {
        uint64_t recoded = window << 32;
        int found = 0;
        for (int j = 0; j < 4; j++) {
            const int8_t *eight = IQ2_PAIRS + window, *at = memchr(eight, pairs >> 8 * j & 255, 8);
            recoded |= at ? (uint64_t)(at - eight) << 8 * j : 0;
            found += at != NULL;
        }
        if (found == 4)
            return recoded;
    }
    return 0; /* No entry of the three grids comes here. */
}

/* Packs a block's signs and pairs, and returns its windows, with `window_bits` for each. */
INLINE uint8_t iq2_repack_octets(const uint64_t octets[4], uint32_t signs, int window_bits,
                                 int block, int row, uint8_t *header, uint32_t planes[]) {
    const uint32_t a = octets[0], b = octets[1], c = octets[2], d = octets[3];
    uint8_t windows = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        planes[0] |= quad_of_bits(signs, 2 * i) << i | quad_of_bits(signs, 2 * i + 1) << (i + 4);
        windows |= octets[i] >> 32 << window_bits * i;
    }
    planes[1] = a | b << 3 | (c & 0x06060606) << 5;
    add_to_lane(header, block / 2, row, (d | (c & 0x01010101) << 3) << block % 2 * 4);
    return windows;
}

INLINE vbytes iq2_unpack(packed_block at, int quad, vbytes windows, int window_bits) {
    const int octet = quad / 2;
    const vbytes signs = vb_load(at.planes), pairs = vb_load(at.planes + PLANE_BYTES);
    const vint lanes = (vint)vb_load(at.header + header_lane(at.block / 2, at.row));
    const vbytes spare = (vbytes)(lanes >> at.block % 2 * 4);
    const vbytes in_window = octet < 2    ? vb_shift_and(pairs, 3 * octet, 7)
                             : octet == 2 ? vb_shift_and(pairs, 5, 6) | vb_shift_and(spare, 3, 1)
                                          : vb_shift_and(spare, 0, 7);
    const vbytes start = vb_shift_and(windows, window_bits * octet, (1 << window_bits) - 1);
    /* No byte carries into the next, so adding whole lanes will do. */
    const vbytes both = vb_look_up(IQ2_PAIRS, (vbytes)((vint)in_window + (vint)start)) |
                        vb_shift_and(signs, octet & 2, 0x11 << octet % 2);
    return vb_shift_and(both, quad % 2 * 4, 15);
}

INLINE void iq2_xxs_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                           uint8_t *header, uint8_t *block_header, uint32_t planes[BLOCK_QUADS]) {
    const uint8_t *indices = stored + 2 + 8 * block;
    const uint32_t signs_and_scale = load_u32(indices + 4);
    if (block == 0)
        put_half(header, 0, row, stored);
    uint64_t octets[4];
    UNROLL for (int i = 0; i < 4; i++) { octets[i] = grid[indices[i]]; }
    block_header[row] =
        signs_and_scale >> 28 << 4 |
        iq2_repack_octets(octets, signs_of_block(signs_and_scale), 1, block, row, header, planes);
}

INLINE vbytes iq2_xxs_unpack(packed_block at, int quad) {
    return iq2_unpack(at, quad, in_every_byte(byte_field(at.block_header, 0, at.row) & 15), 1);
}

INLINE block_scales iq2_xxs_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                   int row) {
    const vint odd = (byte_field(block_header, 0, row) >> 3 & 30) | 1;
    return (block_scales){.scale = half_field(header, 0, row) * 0.125f * vf_from_int(odd)};
}

static const quant_format IQ2_XXS = {
    .name = "IQ2_XXS",
    .stored_bytes = 66,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .header_planes = 4,
    .block_header_bytes = BYTE_FIELD,
    .bits = 2,
    .levels = IQ2_LEVELS,
    .level_bits = 7,
    .zero_point = 64,
    .has_few_tiles = true,
    .repack_indices = iq2_xxs_repack,
    .grid_entries = 256,
    .recode = iq2_recode,
    .unpack = iq2_xxs_unpack,
    .scales = iq2_xxs_scales,
};

INLINE void iq2_xs_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                          uint8_t *header, uint8_t *block_header, uint32_t planes[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored);
    uint64_t octets[4];
    uint32_t signs = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        const uint32_t word = load_u16(stored + 2 + 8 * block + 2 * i);
        octets[i] = grid[word & 511];
        signs |= with_eighth_sign(word >> 9) << 8 * i;
    }
    block_header[row] = stored[66 + block];
    block_header[BYTE_FIELD + row] =
        iq2_repack_octets(octets, signs, 2, block, row, header, planes);
}

INLINE void iq2_s_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                         uint8_t *header, uint8_t *block_header, uint32_t planes[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored);
    uint64_t octets[4];
    UNROLL for (int i = 0; i < 4; i++) {
        octets[i] = grid[stored[2 + 4 * block + i] | (stored[66 + block] >> 2 * i & 3) << 8];
    }
    const uint32_t signs = load_u32(stored + 34 + 4 * block);
    block_header[row] = stored[74 + block];
    block_header[BYTE_FIELD + row] =
        iq2_repack_octets(octets, signs, 2, block, row, header, planes);
}

INLINE vbytes iq2_xs_unpack(packed_block at, int quad) {
    return iq2_unpack(at, quad, in_every_byte(byte_field(at.block_header, 1, at.row) & 255), 2);
}

INLINE block_scales iq2_xs_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                  int row) {
    const vint sc = byte_field(block_header, 0, row);
    return (block_scales){.scale = half_field(header, 0, row) * 0.125f,
                          .half_scales = {((sc + sc) & 30) | 1, (sc >> 3 & 30) | 1}};
}

#define PACKED_AS_IQ2_XS                                                                           \
    .blocks = 8, .header_bytes = HALF_FIELD, .header_planes = 4,                                   \
    .block_header_bytes = 2 * BYTE_FIELD, .bits = 2, .levels = IQ2_LEVELS, .level_bits = 7,        \
    .zero_point = 64, .has_half_scales = true, .has_few_tiles = true, .recode = iq2_recode,        \
    .unpack = iq2_xs_unpack, .scales = iq2_xs_scales

static const quant_format IQ2_XS = {
    .name = "IQ2_XS",
    .stored_bytes = 74,
    .repack_indices = iq2_xs_repack,
    .grid_entries = 512,
    PACKED_AS_IQ2_XS,
};

static const quant_format IQ2_S = {
    .name = "IQ2_S",
    .stored_bytes = 82,
    .repack_indices = iq2_s_repack,
    .grid_entries = 1024,
    PACKED_AS_IQ2_XS,
};

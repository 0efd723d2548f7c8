/* IQ3_S and IQ3_XXS. Each quad is an entry of a grid with eight magnitudes, and has four signs.
 *
 * IQ3_S: weight = (d * (2 sc + 1)) * an odd number up to 15
 *
 *     stored   d:f16 | 64 indices | 64 ninth bits | 256 signs | 8 x 4-bit sc
 *
 * IQ3_XXS: weight = (d * (2 sc + 1) / 2) * one of 2, 6, ..., 26 and 31
 *
 *     stored   d:f16 | 64 indices | 8 x (4 x 7 signs | 4-bit sc)
 *
 *     packed   16 d | a plane of sc | 8 x 4 planes
 *
 * No byte shuffle can look up so large a grid. So each weight is packed as a sign and the rank of
 * its magnitude, which adds 22% and 37%. */
#pragma once

#include "format.h"

static const int8_t IQ3_S_LEVELS[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};
static const int8_t IQ3_XXS_LEVELS[16] = {34, 38, 42, 46, 50, 54, 58, 63,
                                          30, 26, 22, 18, 14, 10, 6,  1};

INLINE void iq3_s_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                         uint8_t *header, uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    if (block == 0)
        put_half(header, 0, row, stored);
    put_nibble(header, block, row, load_u32(stored + 106) >> 4 * block & 15);
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        quads[q] = grid[stored[2 + 8 * block + q] | (stored[66 + block] >> q & 1) << 8];
    }
    add_bits(load_u32(stored + 74 + 4 * block), 3, quads);
}

INLINE block_scales iq3_s_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                 int row) {
    const vint sc = nibble_field(header, block, row);
    return (block_scales){.scale = half_field(header, 0, row) * vf_from_int(sc + sc + 1)};
}

static const quant_format IQ3_S = {
    .name = "IQ3_S",
    .stored_bytes = 110,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .header_planes = 1,
    .bits = 4,
    .levels = IQ3_S_LEVELS,
    .level_bits = 5,
    .zero_point = 16,
    .has_few_tiles = true,
    .repack_indices = iq3_s_repack,
    .grid_entries = 512,
    .scales = iq3_s_scales,
};

INLINE void iq3_xxs_repack(const uint8_t *stored, const uint64_t *grid, int block, int row,
                           uint8_t *header, uint8_t *block_header, uint32_t quads[BLOCK_QUADS]) {
    const uint32_t signs_and_scale = load_u32(stored + 66 + 4 * block);
    if (block == 0)
        put_half(header, 0, row, stored);
    put_nibble(header, block, row, signs_and_scale >> 28);
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) { quads[q] = grid[stored[2 + 8 * block + q]]; }
    add_bits(signs_of_block(signs_and_scale), 3, quads);
}

/* 6-bit codes are summed half a block at a time, so sc serves as the scale of both halves. */
INLINE block_scales iq3_xxs_scales(const uint8_t *header, const uint8_t *block_header, int block,
                                   int row) {
    const vint sc = nibble_field(header, block, row);
    return (block_scales){.scale = half_field(header, 0, row) * 0.5f,
                          .half_scales = {sc + sc + 1, sc + sc + 1}};
}

static const quant_format IQ3_XXS = {
    .name = "IQ3_XXS",
    .stored_bytes = 98,
    .blocks = 8,
    .header_bytes = HALF_FIELD,
    .header_planes = 1,
    .bits = 4,
    .levels = IQ3_XXS_LEVELS,
    .level_bits = 6,
    .zero_point = 32,
    .has_half_scales = true,
    .has_few_tiles = true,
    .repack_indices = iq3_xxs_repack,
    .grid_entries = 256,
    .scales = iq3_xxs_scales,
};

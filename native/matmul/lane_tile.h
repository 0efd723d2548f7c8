/* The prefill tile on lane_dots: codes are staged as whole bytes. isa/contract.h says what each
 * function does. */
#pragma once

#include "lane_dots.h"

typedef struct {
    vbytes planes[2][BLOCK_QUADS][PANEL_VECTORS];
} staged_codes;

INLINE void stage_codes(const quant_format *format, const vbytes quads[BLOCK_QUADS], int vector,
                        staged_codes *staged) {
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        staged->planes[vector / PANEL_VECTORS][q][vector % PANEL_VECTORS] =
            as_operand(format, quads[q]);
    }
}

INLINE void find_planes(const staged_codes *staged, unsigned first_vector,
                        packed_block blocks[TILE_VECTORS]) {
    const vbytes *first =
        &staged->planes[first_vector / PANEL_VECTORS][0][first_vector % PANEL_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        blocks[v].planes = (const uint8_t *)first + v / PANEL_VECTORS * sizeof *staged->planes +
                           v % PANEL_VECTORS * sizeof(vbytes);
    }
}

INLINE void staged_dots(const quant_format *format, const staged_codes *staged,
                        unsigned first_vector, const block_scales scales[TILE_VECTORS],
                        const jm_block *inputs, tile_dots dots) {
    packed_block blocks[TILE_VECTORS];
    find_planes(staged, first_vector, blocks);
    lane_dots(format, true, blocks, scales, TILE_VECTORS, inputs, TILE_TOKENS, dots);
}

/* A run of 8-bit codes sums in int32 everywhere, so it can go on from block to block. */
INLINE void add_raw_dots(const quant_format *format, const staged_codes *staged,
                         unsigned first_vector, const jm_block *inputs, tile_dots sums) {
    packed_block blocks[TILE_VECTORS];
    find_planes(staged, first_vector, blocks);
    add_run(format, true, blocks, TILE_VECTORS, inputs, TILE_TOKENS, 0, sums);
}

INLINE void arrange_raw_dots(tile_dots sums) {}

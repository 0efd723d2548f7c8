/* A strip with one scale per row, times activations with one scale per token. A whole row's sum is
 * one exact integer, so the inner loop has no float work. Python keeps rows short enough for int32.
 */
#pragma once

#include "../formats/per_channel.h"
#include "quantized.h"

/* Until the end, a strip's `out` holds the bits of integers. */
INLINE void add_to_totals(tile_dots dots, int vectors, int tokens, float *out) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        float *total = out + i / vectors * JM_STRIP + i % vectors * LANES;
        vf_store(total, vf_from_bits(vi_bits(vf_load(total)) + dots[i / vectors][i % vectors]));
    }
}

INLINE void add_staged_chunk(const strip_chunk *chunk, int tokens, staged_block *staged) {
    for (int b = 0; b < chunk->blocks; b++)
        stage_block(&PER_CHANNEL, chunk, b, &staged[b]);
    const int share = ceil_div(CHUNK_BLOCKS, ceil_div(tokens, TILE_TOKENS) * TILES_ACROSS);
    for (int token = 0, tile = 0; token < tokens; token += TILE_TOKENS) {
        const jm_block *inputs = chunk->inputs + token * CHUNK_BLOCKS;
        for (int v = 0; v < STRIP_VECTORS; v += TILE_VECTORS, tile++) {
            prefetch_share(&PER_CHANNEL, chunk, tile, share);
            tile_dots dots;
            clear_tile(dots, TILE_VECTORS, TILE_TOKENS);
            NO_UNROLL for (int b = 0; b < chunk->blocks; b++) {
                add_raw_dots(&PER_CHANNEL, &staged[b].codes, v, inputs + b, dots);
            }
            arrange_raw_dots(dots);
            add_to_totals(dots, TILE_VECTORS, TILE_TOKENS, &chunk->out[token][v * LANES]);
        }
    }
}

#ifdef HAS_LANE_DOTS
INLINE void add_direct_token(const strip_chunk *chunk, int token) {
    tile_dots dots;
    clear_tile(dots, STRIP_VECTORS, 1);
    NO_UNROLL for (int b = 0; b < chunk->blocks; b++) {
        packed_block blocks[STRIP_VECTORS];
        block_scales unused[STRIP_VECTORS];
        open_block(&PER_CHANNEL, chunk, b, 0, STRIP_VECTORS, blocks, unused);
        add_run(&PER_CHANNEL, false, blocks, STRIP_VECTORS,
                chunk->inputs + token * CHUNK_BLOCKS + b, 1, 0, dots);
    }
    add_to_totals(dots, STRIP_VECTORS, 1, chunk->out[token]);
}
#endif

INLINE void scale_totals(const strip_product *product, const weight_strip *strip) {
    for (int token = 0; token < product->tokens; token++) {
        const float scale = row_block(product->in, product->tokens, token, 0)->scale;
        for (int row = 0; row < JM_STRIP; row += LANES) {
            float *out = &strip->out[token][row];
            vf_store(out, vf_from_int(vi_bits(vf_load(out))) *
                              (vf_load(strip->row_scales + row) * scale));
        }
    }
}

static void multiply_per_channel(const strip_product *product) {
    const int staged = staged_tokens(&PER_CHANNEL, product->tokens);
    for (int s = 0; s < product->strip_count; s++) {
        clear_sums(product, s);
        for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
            const strip_chunk chunk = find_chunk(&PER_CHANNEL, product, s, first);
            if (staged)
                add_staged_chunk(&chunk, staged, product->stage);
#ifdef HAS_LANE_DOTS
            for (int token = staged; token < product->tokens; token++)
                add_direct_token(&chunk, token);
#endif
        }
        scale_totals(product, &product->strips[s]);
    }
}

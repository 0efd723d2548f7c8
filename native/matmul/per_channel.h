/* A strip with one scale per row, times activations with one scale per token. A whole row's sum is
 * one exact integer, so the inner loop has no float work. Python keeps rows short enough for int32.
 */
#pragma once

#include "../formats/per_channel.h"
#include "quantized.h"

/* Until the end, product->out holds the bits of integers. */
INLINE void add_to_totals(vint dots[][STRIP_VECTORS], int vectors, int tokens, float *out) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        float *total = out + i / vectors * JM_STRIP + i % vectors * LANES;
        vf_store(total, vf_from_bits(vi_bits(vf_load(total)) + dots[i / vectors][i % vectors]));
    }
}

INLINE void add_staged_chunk(const quant_product *product, int first, int blocks) {
    const size_t panel_bytes = quant_panel_bytes(&PER_CHANNEL, product->columns);
    staged_block *staged = product->stage;
    for (int b = 0; b < blocks; b++)
        stage_block(&PER_CHANNEL, product->strip, panel_bytes, first + b, &staged[b]);

    for (int token = 0; token < product->tokens; token += TILE_TOKENS) {
        const jm_block *inputs = row_block(product->in, product->tokens, token, first);
        for (int v = 0; v < STRIP_VECTORS; v += TILE_VECTORS) {
            vint dots[TILE_TOKENS][STRIP_VECTORS];
            clear_tile(dots, TILE_VECTORS, TILE_TOKENS);
            NO_UNROLL for (int b = 0; b < blocks; b++) {
                add_raw_dots(&PER_CHANNEL, &staged[b].codes, v, inputs + b, dots);
            }
            arrange_raw_dots(dots);
            add_to_totals(dots, TILE_VECTORS, TILE_TOKENS, &product->out[token][v * LANES]);
        }
    }
}

#ifdef HAS_LANE_DOTS
INLINE void add_direct_chunk(const quant_product *product, int first, int blocks) {
    const size_t panel_bytes = quant_panel_bytes(&PER_CHANNEL, product->columns);
    for (int token = 0; token < product->tokens; token++) {
        vint dots[1][STRIP_VECTORS];
        clear_tile(dots, STRIP_VECTORS, 1);
        NO_UNROLL for (int b = first; b < first + blocks; b++) {
            const uint8_t *planes[STRIP_VECTORS];
            UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
                planes[v] = product->strip + v / PANEL_VECTORS * panel_bytes +
                            place_block(&PER_CHANNEL, b).planes +
                            v % PANEL_VECTORS * sizeof(vbytes);
                if (v % PANEL_VECTORS == 0)
                    prefetch_block(&PER_CHANNEL, planes[v] + PREFETCH_BYTES);
            }
            add_run(&PER_CHANNEL, false, planes, STRIP_VECTORS,
                    row_block(product->in, product->tokens, token, b), 1, 0, dots);
        }
        add_to_totals(dots, STRIP_VECTORS, 1, product->out[token]);
    }
}
#endif

INLINE void multiply_channel_strip(const quant_product *product, const float row_scales[JM_STRIP]) {
    clear_sums(product);
    for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
        const int blocks = min_int(CHUNK_BLOCKS, product->columns / JM_BLOCK - first);
#ifdef HAS_LANE_DOTS
        if (product->tokens <= MOST_DIRECT_TOKENS) {
            add_direct_chunk(product, first, blocks);
            continue;
        }
#endif
        add_staged_chunk(product, first, blocks);
    }
    for (int token = 0; token < product->tokens; token++) {
        const float scale = row_block(product->in, product->tokens, token, 0)->scale;
        for (int row = 0; row < JM_STRIP; row += LANES) {
            float *out = &product->out[token][row];
            vf_store(out, vf_from_int(vi_bits(vf_load(out))) * (vf_load(row_scales + row) * scale));
        }
    }
}

static void multiply_per_channel(const strip_product *product) {
    for (int s = 0; s < product->strip_count; s++) {
        const quant_product one = one_strip(product, s);
        multiply_channel_strip(&one, product->strips[s].row_scales);
    }
}

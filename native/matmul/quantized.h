/* A strip of quantized weights times int8 activations. An instruction set supplies each block's
 * exact integer sum; join_block, here, is the only float arithmetic, so every path rounds alike. */
#pragma once

#include "../formats/format.h"
#include "../ops/scratch.h"

/* out[token][0..31] = strip * in[token]. `out` has room for whole tiles. */
typedef struct {
    const uint8_t *strip;
    int columns;
    const jm_value *in;
    int tokens;
    float (*out)[JM_STRIP];
    void *stage;
} quant_product;

/* A tile's float sums stay in registers, as far as there are any, while a chunk goes by. */
typedef vfloat tile_sums[TILE_TOKENS][STRIP_VECTORS];

INLINE void load_sums(tile_sums sums, int vectors, int tokens, const float *from) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        sums[i / vectors][i % vectors] =
            vf_load(from + i / vectors * JM_STRIP + i % vectors * LANES);
    }
}

INLINE void store_sums(tile_sums sums, int vectors, int tokens, float *to) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        vf_store(to + i / vectors * JM_STRIP + i % vectors * LANES, sums[i / vectors][i % vectors]);
    }
}

INLINE void join_block(const quant_format *format, vint dots[][STRIP_VECTORS],
                       const block_scales scales[], int vectors, const jm_block *inputs, int tokens,
                       tile_sums sums) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        const int t = i / vectors, v = i % vectors;
        const jm_block *input = &inputs[t * CHUNK_BLOCKS];
        sums[t][v] = vf_fma(vf_from_int(dots[t][v]), scales[v].scale * input->scale, sums[t][v]);
        if (format->has_minimum)
            sums[t][v] = vf_fma(scales[v].minimum, vf_splat(input->scaled_sum), sums[t][v]);
        if (format->has_minimum && format->has_half_scales)
            sums[t][v] = vf_fma(scales[v].second_minimum - scales[v].minimum,
                                vf_splat(input->scaled_second_sum), sums[t][v]);
    }
}

INLINE void prefetch_block(const quant_format *format, const uint8_t *from) {
    const int bytes = superblock_bytes(format) / format->blocks;
    UNROLL for (int line = 0; line < ceil_div(bytes, CACHE_LINE); line++) {
        __builtin_prefetch(from + line * CACHE_LINE);
    }
}

typedef struct {
    staged_codes codes;
    block_scales scales[STRIP_VECTORS];
} staged_block;

_Static_assert(sizeof(staged_block[CHUNK_BLOCKS]) <= STAGE_BYTES, "a chunk must fit the scratch");

INLINE void stage_block(const quant_format *format, const uint8_t *strip, size_t panel_bytes,
                        int block, staged_block *staged) {
    const block_place at = place_block(format, block);
    for (int p = 0; p < 2; p++, strip += panel_bytes) {
        prefetch_block(format, strip + at.block_header + quant_panel_bytes(format, JM_CHUNK));
        for (int row = 0; row < JM_PANEL; row += LANES) {
            const int vector = (p * JM_PANEL + row) / LANES;
            vbytes quads[BLOCK_QUADS];
            read_codes(format, strip + at.planes, row, quads);
            stage_codes(format, quads, vector, &staged->codes);
            block_scales scales = read_scales(format, strip, at, row);
            staged->scales[vector].scale = scales.scale;
            if (format->has_minimum)
                staged->scales[vector].minimum = scales.minimum;
            if (format->has_minimum && format->has_half_scales)
                staged->scales[vector].second_minimum = scales.second_minimum;
            UNROLL for (int half = 0; half < 2 * format->has_half_scales; half++) {
                staged->scales[vector].half_scales[half] = scales.half_scales[half];
            }
        }
    }
}

INLINE void staged_tile(const quant_format *format, const staged_block *staged, int blocks,
                        int first_vector, const jm_block *inputs, float *out) {
    tile_sums sums;
    load_sums(sums, TILE_VECTORS, TILE_TOKENS, out);
    NO_UNROLL for (int b = 0; b < blocks; b++) {
        const block_scales *scales = &staged[b].scales[first_vector];
        vint dots[TILE_TOKENS][STRIP_VECTORS];
        tile_dots(format, &staged[b].codes, first_vector, scales, inputs + b, dots);
        join_block(format, dots, scales, TILE_VECTORS, inputs + b, TILE_TOKENS, sums);
    }
    store_sums(sums, TILE_VECTORS, TILE_TOKENS, out);
}

/* For prefill: a chunk is unpacked once, and stays in the first-level cache while tokens go by. */
INLINE void multiply_staged(const quant_format *format, const quant_product *product) {
    const size_t panel_bytes = quant_panel_bytes(format, product->columns);
    staged_block *staged = product->stage;

    for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
        const int blocks = min_int(CHUNK_BLOCKS, product->columns / JM_BLOCK - first);
        for (int b = 0; b < blocks; b++)
            stage_block(format, product->strip, panel_bytes, first + b, &staged[b]);

        for (int token = 0; token < product->tokens; token += TILE_TOKENS) {
            const jm_block *inputs = row_block(product->in, product->tokens, token, first);
            for (int v = 0; v < STRIP_VECTORS; v += TILE_VECTORS)
                staged_tile(format, staged, blocks, v, inputs, &product->out[token][v * LANES]);
        }
    }
}

#ifdef HAS_LANE_DOTS
/* Some blocks of a chunk, for as many rows at a time as there are registers for. */
INLINE void direct_tile(const quant_format *format, const uint8_t *chunk, size_t panel_bytes,
                        int blocks, const jm_block *inputs, int tokens, float (*out)[JM_STRIP]) {
    const int vectors = min_int(min_int(STRIP_VECTORS, MOST_DIRECT_VECTORS), DIRECT_SUMS / tokens);
    for (unsigned first = 0; first < STRIP_VECTORS; first += vectors) {
        const uint8_t *start = chunk + first / PANEL_VECTORS * panel_bytes;
        tile_sums sums;
        load_sums(sums, vectors, tokens, *out + first * LANES);
        NO_UNROLL for (int b = 0; b < blocks; b++) {
            const block_place at = format->blocks == CHUNK_BLOCKS ? place_in_superblock(format, b)
                                                                  : place_block(format, b);
            const uint8_t *planes[STRIP_VECTORS];
            block_scales scales[STRIP_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                const uint8_t *panel = start + v / PANEL_VECTORS * panel_bytes;
                const int row = (first % PANEL_VECTORS + v % PANEL_VECTORS) * LANES;
                if (v % PANEL_VECTORS == 0)
                    prefetch_block(format, panel + at.block_header + PREFETCH_BYTES);
                planes[v] = panel + at.planes + 4 * row;
                scales[v] = read_scales(format, panel, at, row);
            }
            vint dots[TILE_TOKENS][STRIP_VECTORS];
            lane_dots(format, false, planes, scales, vectors, inputs + b, tokens, dots);
            join_block(format, dots, scales, vectors, inputs + b, tokens, sums);
        }
        store_sums(sums, vectors, tokens, *out + first * LANES);
    }
}

/* For decode, which is bound by memory: codes go from the packed stream to the multiplier. The two
 * panels advance together or by turns, since two streams draw more from memory than one. */
INLINE void multiply_direct(const quant_format *format, const quant_product *product) {
    const size_t panel_bytes = quant_panel_bytes(format, product->columns);
    for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
        const int blocks = min_int(CHUNK_BLOCKS, product->columns / JM_BLOCK - first);
        const uint8_t *chunk = product->strip + place_block(format, first).header;
        for (int token = 0; token < product->tokens; token += 4) {
            const jm_block *inputs = row_block(product->in, product->tokens, token, first);
            if (product->tokens - token == 1)
                direct_tile(format, chunk, panel_bytes, blocks, inputs, 1, product->out + token);
            else if (product->tokens - token == 2)
                direct_tile(format, chunk, panel_bytes, blocks, inputs, 2, product->out + token);
            else
                direct_tile(format, chunk, panel_bytes, blocks, inputs, 4, product->out + token);
        }
    }
}
#endif

INLINE void clear_sums(const quant_product *product) {
    memset(product->out, 0, (product->tokens + TILE_TOKENS - 1) * sizeof *product->out);
}

INLINE quant_product one_strip(const strip_product *product, int s) {
    return (quant_product){product->strips[s].panels, product->columns,       product->in,
                           product->tokens,           product->strips[s].out, product->stage};
}

INLINE void multiply_strip(const quant_format *format, const quant_product *product) {
    clear_sums(product);
#ifdef HAS_LANE_DOTS
    if (product->tokens <= MOST_DIRECT_TOKENS) {
        multiply_direct(format, product);
        return;
    }
#endif
    multiply_staged(format, product);
}

INLINE void multiply_quant(const quant_format *format, const strip_product *product) {
    for (int s = 0; s < product->strip_count; s++) {
        const quant_product one = one_strip(product, s);
        multiply_strip(format, &one);
    }
}

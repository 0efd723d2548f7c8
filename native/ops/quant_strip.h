/* A strip of quantized weights times int8 activations. An instruction set supplies each block's
 * exact integer sum; join_block, here, is the only float arithmetic, so every path rounds alike. */
#pragma once

#include "../formats/format.h"
#include "float_strip.h"
#include "scratch.h"

enum { STRIP_VECTORS = JM_STRIP / LANES, PREFETCH_BYTES = 1024 };

/* out[token][0..31] = strip * in[token]. `out` has room for whole tiles. */
typedef struct {
    const uint8_t *strip;
    int columns;
    const jm_value *in;
    int tokens;
    float (*out)[JM_STRIP];
    void *stage;
} quant_product;

INLINE vfloat join_block(const quant_format *format, vfloat sum, vint dot, vfloat scale,
                         vfloat minimum, const jm_block *block) {
    sum = vf_fma(vf_from_int(dot), scale * block->scale, sum);
    return format->has_minimum ? vf_fma(minimum, vf_splat(block->scaled_sum), sum) : sum;
}

INLINE void prefetch_block(const quant_format *format, const uint8_t *from) {
    const int bytes = superblock_bytes(format) / format->blocks;
    UNROLL for (int line = 0; line < ceil_div(bytes, CACHE_LINE); line++) {
        __builtin_prefetch(from + line * CACHE_LINE);
    }
}

/* For decode, which is bound by memory: codes go from the packed stream to the multiplier. The two
 * panels advance together, since two streams draw more from memory than one. */
INLINE void multiply_direct(const quant_format *format, const quant_product *product, int tokens) {
    const size_t panel_bytes = quant_panel_bytes(format, product->columns);
    const int blocks = product->columns / JM_BLOCK;
    const uint8_t *strip = product->strip;
    const jm_value in = *product->in;
    float (*out)[JM_STRIP] = product->out;

    for (int b = 0; b < blocks; b++) {
        const block_place at = place_block(format, b);
        const jm_block *inputs = row_block(&in, tokens, 0, b);
        for (int p = 0; p < 2; p++) {
            const uint8_t *panel = strip + p * panel_bytes;
            prefetch_block(format, panel + at.block_header + PREFETCH_BYTES);
            UNROLL for (int row = 0; row < JM_PANEL; row += LANES) {
                vbytes groups[BLOCK_GROUPS];
                unpack_codes(format->bits, panel + at.planes, row, groups);
                block_scales scales = read_scales(format, panel, at, row);
                for (int t = 0; t < tokens; t++) {
                    const jm_block *input = inputs + t * CHUNK_BLOCKS;
                    float *sum = &out[t][p * JM_PANEL + row];
                    vint dot = direct_dot(format, groups, &scales, input);
                    vf_store(sum, join_block(format, vf_load(sum), dot, scales.scale,
                                             scales.minimum, input));
                }
            }
        }
    }
}

typedef struct {
    staged_codes codes;
    vfloat scale[PANEL_VECTORS], minimum[PANEL_VECTORS];
} staged_block;

typedef struct {
    staged_block blocks[2][CHUNK_BLOCKS];
    int16_t wide[TILE_TOKENS * CHUNK_BLOCKS][JM_BLOCK];
} staged_chunk;

_Static_assert(sizeof(staged_chunk) <= STAGE_BYTES, "a staged chunk must fit the scratch");
_Static_assert((int)TILE_TOKENS <= (int)JM_TILE_SLACK, "a tile must not read past the slack");

INLINE void stage_panel(const quant_format *format, const uint8_t *chunk, int blocks,
                        staged_block *staged) {
    for (int b = 0; b < blocks; b++) {
        const block_place at = place_block(format, b);
        prefetch_block(format, chunk + at.block_header + quant_panel_bytes(format, JM_CHUNK));
        for (int row = 0; row < JM_PANEL; row += LANES) {
            vbytes groups[BLOCK_GROUPS];
            unpack_codes(format->bits, chunk + at.planes, row, groups);
            block_scales scales = read_scales(format, chunk, at, row);
            stage_codes(format, groups, &scales, row, &staged[b].codes);
            staged[b].scale[row / LANES] = scales.scale;
            if (format->has_minimum)
                staged[b].minimum[row / LANES] = scales.minimum;
        }
    }
}

INLINE void widen_codes(const int8_t *restrict codes, int16_t *restrict wide) {
#pragma GCC unroll 1
    for (int i = 0; i < JM_BLOCK; i++)
        wide[i] = codes[i];
}

INLINE void multiply_tile(const quant_format *format, const staged_block *staged, int blocks,
                          const jm_block *inputs, const int16_t (*wide)[JM_BLOCK], float *out) {
    for (int b = 0; b < blocks; b++) {
        vint dots[TILE_TOKENS][PANEL_VECTORS];
        tile_dots(format, &staged[b].codes, inputs + b, wide + b, dots);
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
            const jm_block input = inputs[t * CHUNK_BLOCKS + b];
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                float *sum = out + t * JM_STRIP + v * LANES;
                vf_store(sum, join_block(format, vf_load(sum), dots[t][v], staged[b].scale[v],
                                         staged[b].minimum[v], &input));
            }
        }
    }
}

/* For prefill: a chunk is unpacked once, and stays in the first-level cache while tokens go by. */
INLINE void multiply_staged(const quant_format *format, const quant_product *product) {
    const size_t panel_bytes = quant_panel_bytes(format, product->columns);
    staged_chunk *staged = product->stage;

    for (int column = 0; column < product->columns; column += JM_CHUNK) {
        const int blocks = min_int(JM_CHUNK, product->columns - column) / JM_BLOCK;
        const uint8_t *chunk = product->strip + quant_panel_bytes(format, column);
        for (int p = 0; p < 2; p++)
            stage_panel(format, chunk + p * panel_bytes, blocks, staged->blocks[p]);

        for (int token = 0; token < product->tokens; token += TILE_TOKENS) {
            const jm_block *inputs =
                row_block(product->in, product->tokens, token, column / JM_BLOCK);
            if (tile_wants_int16(format))
                for (int b = 0; b < TILE_TOKENS * CHUNK_BLOCKS; b++)
                    widen_codes(inputs[b].codes, staged->wide[b]);
            for (int p = 0; p < 2; p++)
                multiply_tile(format, staged->blocks[p], blocks, inputs, staged->wide,
                              &product->out[token][p * JM_PANEL]);
        }
    }
}

INLINE void multiply_quant(const quant_format *format, const quant_product *product) {
    int tiles = ceil_div(product->tokens, TILE_TOKENS);
    memset(product->out, 0, (size_t)tiles * TILE_TOKENS * sizeof *product->out);
    if (product->tokens > DIRECT_TOKENS || DIRECT_TOKENS == 0)
        multiply_staged(format, product);
    else if (product->tokens == 1)
        multiply_direct(format, product, 1);
    else
        multiply_direct(format, product, product->tokens);
}

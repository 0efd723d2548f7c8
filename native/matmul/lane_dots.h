/* A block's exact integer sums, for instruction sets that multiply a quad within each 32-bit lane.
 * The set's dot.h supplies the steps of a run, which isa/contract.h describes. */
#pragma once

#include "../formats/format.h"

#define HAS_LANE_DOTS

/* Adds one run to sums[t][v], for token t and the rows of blocks[v]. The planes of `staged` blocks
 * hold operands. Every sum advances a quad at a time, which keeps many short
 * chains in flight, and loads each operand once. */
INLINE void add_run(const quant_format *format, bool staged, const packed_block blocks[],
                    int vectors, const jm_block *inputs, int tokens, int run, tile_dots sums) {
    const int length = format->has_half_scales ? BLOCK_QUADS / 2 : BLOCK_QUADS;
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        sums[i / vectors][i % vectors] +=
            start_run(format, &inputs[i / vectors * CHUNK_BLOCKS], run);
    }
    UNROLL for (int step = 0; step < length; step++) {
        const int quad = run * length + step;
        const bool few_tokens = tokens < vectors;
        vbytes codes[MOST_VECTORS];
        /* The first token's loop unpacks, so the compiler has no copies of that to merge. */
        UNROLL for (int v = 0; v < vectors; v++) {
            codes[v] = staged ? unpack_quad(8, blocks[v].planes, quad)
                              : as_operand(format, read_quad(format, blocks[v], quad));
            sums[0][v] = add_quad(format, sums[0][v], codes[v], inputs, quad, few_tokens);
        }
        UNROLL for (int i = vectors; i < tokens * vectors; i++) {
            const int t = i / vectors, v = i % vectors;
            sums[t][v] =
                add_quad(format, sums[t][v], codes[v], &inputs[t * CHUNK_BLOCKS], quad, few_tokens);
        }
    }
}

/* dots[t][v] = the sum of half_scale * (code - zero_point) * activation over a block. */
INLINE void lane_dots(const quant_format *format, bool staged, const packed_block blocks[],
                      const block_scales scales[], int vectors, const jm_block *inputs, int tokens,
                      tile_dots dots) {
    const int runs = format->has_half_scales ? 2 : 1;
    UNROLL for (int run = 0; run < runs; run++) {
        tile_dots sums;
        clear_tile(sums, vectors, tokens);
        add_run(format, staged, blocks, vectors, inputs, tokens, run, sums);
        UNROLL for (int i = 0; i < tokens * vectors; i++) {
            const int t = i / vectors, v = i % vectors;
            vint dot =
                end_run(format, sums[t][v], scales[v].half_scales[run], &inputs[t * CHUNK_BLOCKS]);
            dots[t][v] = run ? dots[t][v] + dot : dot;
        }
    }
}

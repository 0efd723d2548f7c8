/* Strip kernels that need 32 registers of 16 lanes. They take the place of the shared ones.
 * Up to DIRECT_TILE_TOKENS go direct, as they do there. More are held, and many go in wide tiles,
 * or else in the shared staged ones. */
#pragma once

#include "../../matmul/strip.h"

enum {
    HELD_STEP = 4,         /* tokens at a time: eight sums hide the latency of vpdpbusd */
    MOST_HELD_TOKENS = 48, /* whose inputs and sums stay in the first-level cache for a chunk */
    MOST_HELD_WITH_HALF_SCALES = 23,
    WIDE_TOKENS = 3,
};

/* ---- Held: a block of the strip fills 16 registers, and the sums are in the first-level cache.
 * Each token costs the same, so no number of them wastes part of a tile. ---- */

INLINE void held_step(const quant_format *format, const packed_block blocks[],
                      const block_scales scales[], const jm_block *inputs, int tokens, float *out) {
    tile_dots dots;
    tile_sums sums;
    lane_dots(format, true, blocks, scales, STRIP_VECTORS, inputs, tokens, dots);
    load_sums(sums, STRIP_VECTORS, tokens, out);
    join_block(format, dots, scales, STRIP_VECTORS, inputs, tokens, sums);
    store_sums(sums, STRIP_VECTORS, tokens, out);
}

INLINE void multiply_held(const quant_format *format, const strip_chunk *chunk, int tokens) {
    NO_UNROLL for (int b = 0; b < chunk->blocks; b++) {
        packed_block blocks[STRIP_VECTORS];
        block_scales scales[STRIP_VECTORS];
        open_block(format, chunk, b, 0, STRIP_VECTORS, blocks, scales);
        staged_codes held;
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
            vbytes quads[BLOCK_QUADS];
            read_codes(format, blocks[v], quads);
            stage_codes(format, quads, v, &held);
            blocks[v].planes = (const uint8_t *)held.planes[v];
        }
        const jm_block *inputs = chunk->inputs + b;
        float (*out)[JM_STRIP] = chunk->out, (*stop)[JM_STRIP] = chunk->out + tokens;
        /* A step that is one token short runs into the slack, which is faster than going singly. */
        NO_UNROLL for (; out + HELD_STEP - 1 <= stop; out += HELD_STEP) {
            held_step(format, blocks, scales, inputs, HELD_STEP, *out);
            inputs += HELD_STEP * CHUNK_BLOCKS;
        }
        NO_UNROLL for (; out < stop; out++, inputs += CHUNK_BLOCKS) {
            held_step(format, blocks, scales, inputs, 1, *out);
        }
    }
}

/* ---- Wide: staged tiles of both strips, 64 rows in all. They read the batch half as often, and
 * their integer and float sums all fit the registers. ---- */

typedef staged_block staged_pair[MOST_STRIPS];

_Static_assert(sizeof(staged_pair[CHUNK_BLOCKS]) <= STAGE_BYTES, "a chunk must fit the scratch");

/* Left to itself, gcc loads the codes again for each token, and the loads become the limit. */
INLINE vbytes in_register(vbytes codes) {
#ifndef JM_SIMULATED
    __asm__("" : "+v"(codes));
#endif
    return codes;
}

INLINE void wide_dots(const quant_format *format, const staged_pair staged, const jm_block *inputs,
                      tile_dots dots) {
    UNROLL for (int i = 0; i < WIDE_TOKENS * MOST_VECTORS; i++) {
        const int t = i / MOST_VECTORS, v = i % MOST_VECTORS;
        dots[t][v] = start_run(format, &inputs[t * CHUNK_BLOCKS], 0);
    }
    UNROLL for (int quad = 0; quad < BLOCK_QUADS; quad++) {
        UNROLL for (int v = 0; v < MOST_VECTORS; v++) {
            const vbytes codes = in_register(*staged[v / 2].codes.planes[v % 2][quad]);
            UNROLL for (int t = 0; t < WIDE_TOKENS; t++) {
                dots[t][v] =
                    add_quad(format, dots[t][v], codes, &inputs[t * CHUNK_BLOCKS], quad, true);
            }
        }
    }
}

INLINE void wide_tile(const quant_format *format, const strip_chunk chunks[], staged_pair *staged,
                      int token) {
    const jm_block *inputs = chunks->inputs + token * CHUNK_BLOCKS;
    tile_sums sums;
    UNROLL for (int i = 0; i < WIDE_TOKENS * MOST_VECTORS; i++) {
        const int t = i / MOST_VECTORS, v = i % MOST_VECTORS;
        sums[t][v] = vf_load(chunks[v / 2].out[token + t] + v % 2 * LANES);
    }
    NO_UNROLL for (int b = 0; b < chunks->blocks; b++) {
        block_scales scales[MOST_VECTORS];
        UNROLL for (int v = 0; v < MOST_VECTORS; v++) {
            scales[v] = staged[b][v / 2].scales[v % 2];
        }
        /* These are the next tile's inputs, which another core may have written. */
        UNROLL for (int t = 0; t < WIDE_TOKENS; t++) {
            __builtin_prefetch(inputs + WIDE_TOKENS * (CHUNK_BLOCKS + b) + t);
        }
        tile_dots dots;
        wide_dots(format, staged[b], inputs + b, dots);
        join_block(format, dots, scales, MOST_VECTORS, inputs + b, WIDE_TOKENS, sums);
    }
    UNROLL for (int i = 0; i < WIDE_TOKENS * MOST_VECTORS; i++) {
        const int t = i / MOST_VECTORS, v = i % MOST_VECTORS;
        vf_store(chunks[v / 2].out[token + t] + v % 2 * LANES, sums[t][v]);
    }
}

INLINE void multiply_wide(const quant_format *format, const strip_product *product) {
    staged_pair *staged = product->stage;
    clear_sums(product, 0);
    clear_sums(product, 1);
    for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
        const strip_chunk chunks[] = {find_chunk(format, product, 0, first),
                                      find_chunk(format, product, 1, first)};
        for (int s = 0; s < MOST_STRIPS; s++)
            for (int b = 0; b < chunks->blocks; b++)
                stage_block(format, &chunks[s], b, &staged[b][s]);
        for (int token = 0, tile = 0; token < product->tokens; token += WIDE_TOKENS, tile++) {
            prefetch_share(format, &chunks[tile % 2], tile / 2, 1);
            wide_tile(format, chunks, staged, token);
        }
    }
}

_Static_assert(MOST_HELD_TOKENS >= MOST_STRIPS * CHUNK_BLOCKS * WIDE_TOKENS,
               "each block of a chunk needs a tile to prefetch it");

/* Half scales need a second set of integer sums, for which a wide tile has no registers. */
INLINE void multiply_avx512(const quant_format *format, const strip_product *product) {
    const int tokens = product->tokens;
    if (product->strip_count == 2 && tokens > MOST_HELD_TOKENS && !format->has_half_scales) {
        multiply_wide(format, product);
        return;
    }
    /* Few strips come here with many tokens, so a rare format does without a tile for them. */
    const bool holds_any = format->has_few_tiles && !format->has_half_scales;
    const int most_held = format->has_half_scales ? MOST_HELD_WITH_HALF_SCALES : MOST_HELD_TOKENS;
    for (int s = 0; s < product->strip_count; s++) {
        clear_sums(product, s);
        for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
            const strip_chunk chunk = find_chunk(format, product, s, first);
            if (tokens <= largest_tile(format))
                multiply_direct(format, &chunk, 0, tokens);
            else if (tokens <= most_held || holds_any)
                multiply_held(format, &chunk, tokens);
            else
                multiply_staged(format, &chunk, tokens, product->stage);
        }
    }
}

#define DEFINE_AVX512_KERNEL(FORMAT)                                                               \
    static void multiply_avx512_##FORMAT(const strip_product *product) {                           \
        multiply_avx512(&FORMAT, product);                                                         \
    }
EACH_QUANT_FORMAT(DEFINE_AVX512_KERNEL)

#define AVX512_SLOT(FORMAT) .strips[FORMAT##_SLOT] = multiply_avx512_##FORMAT,

/* Strips of quantized weights times int8 activations. An instruction set supplies each block's
 * exact integer sum; join_block, here, is the only float arithmetic, so every path rounds alike.
 *
 * A few tokens go direct: codes pass from the packed stream to the multiplier. For more, a chunk is
 * staged: it is unpacked once, into the first-level cache. Both paths prefetch at an even pace, so
 * that reading and multiplying overlap. */
#pragma once

#include "../formats/format.h"
#include "../ops/scratch.h"

/* ---- What the paths share ---- */

/* Up to 256 columns of a strip, and the same columns of the batch. */
typedef struct {
    const uint8_t *weights; /* in the first panel */
    size_t panel_bytes;
    int blocks;
    const jm_block *inputs; /* tokens are CHUNK_BLOCKS apart */
    float (*out)[JM_STRIP];
    ptrdiff_t to_panel_end, to_next_strip;
} strip_chunk;

INLINE strip_chunk find_chunk(const quant_format *format, const strip_product *product, int nth,
                              int first_block) {
    const weight_strip *strip = &product->strips[nth];
    const size_t panel_bytes = quant_panel_bytes(format, product->columns);
    const size_t before = place_block(format, first_block).header;
    return (strip_chunk){
        .weights = strip->panels + before,
        .panel_bytes = panel_bytes,
        .blocks = min_int(CHUNK_BLOCKS, product->columns / JM_BLOCK - first_block),
        .inputs = row_block(product->in, product->tokens, 0, first_block),
        .out = strip->out,
        .to_panel_end = panel_bytes - before,
        .to_next_strip = strip->to_next,
    };
}

INLINE block_place place_in_chunk(const quant_format *format, int block) {
    return format->blocks == CHUNK_BLOCKS ? place_in_superblock(format, block)
                                          : place_block(format, block);
}

/* Prefetches a block's worth of a panel, `distance` bytes on. Where a panel ends, its stream goes
 * on in the same panel of the next strip, which would otherwise start cold. */
INLINE void prefetch_block(const quant_format *format, const strip_chunk *chunk, int panel,
                           int block, int distance) {
    const int bytes = superblock_bytes(format) / format->blocks;
    /* Steps from block to block would pass over a header that has planes. */
    ptrdiff_t at = distance + (format->header_planes ? (size_t)block * bytes
                                                     : place_in_chunk(format, block).block_header);
    if (at >= chunk->to_panel_end)
        at += chunk->to_next_strip - chunk->panel_bytes;
    UNROLL for (int line = 0; line < ceil_div(bytes, CACHE_LINE); line++) {
        __builtin_prefetch(chunk->weights + panel * chunk->panel_bytes + at + line * CACHE_LINE);
    }
}

typedef vfloat tile_sums[MOST_TILE_TOKENS][MOST_VECTORS];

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

INLINE void clear_sums(const strip_product *product, int nth) {
    memset(product->strips[nth].out, 0,
           (product->tokens + TILE_TOKENS - 1) * sizeof(float[JM_STRIP]));
}

INLINE void join_block(const quant_format *format, tile_dots dots, const block_scales scales[],
                       int vectors, const jm_block *inputs, int tokens, tile_sums sums) {
    UNROLL for (int i = 0; i < tokens * vectors; i++) {
        const int t = i / vectors, v = i % vectors;
        const jm_block *input = &inputs[t * CHUNK_BLOCKS];
        vint dot = dots[t][v];
        const vint second = format->has_second_scale ? (dot + SECOND_SUM_UNIT / 2) >> 16 : dot;
        if (format->has_second_scale)
            dot -= second * SECOND_SUM_UNIT;
        sums[t][v] = vf_fma(vf_from_int(dot), scales[v].scale * input->scale, sums[t][v]);
        if (format->has_second_scale)
            sums[t][v] =
                vf_fma(vf_from_int(second), scales[v].second_scale * input->scale, sums[t][v]);
        if (format->has_minimum)
            sums[t][v] = vf_fma(scales[v].minimum, vf_splat(input->scaled_sum), sums[t][v]);
        if (format->has_minimum && format->has_half_scales)
            sums[t][v] = vf_fma(scales[v].second_minimum - scales[v].minimum,
                                vf_splat(input->scaled_second_sum), sums[t][v]);
    }
}

/* ---- Staged: a chunk is unpacked once, and tiles of tokens go by ---- */

typedef struct {
    staged_codes codes;
    block_scales scales[STRIP_VECTORS];
} staged_block;

_Static_assert(sizeof(staged_block[CHUNK_BLOCKS]) <= STAGE_BYTES, "a chunk must fit the scratch");

INLINE void stage_block(const quant_format *format, const strip_chunk *chunk, int block,
                        staged_block *staged) {
    const block_place at = place_in_chunk(format, block);
    UNROLL_4 for (unsigned vector = 0; vector < STRIP_VECTORS; vector++) {
        const uint8_t *panel = chunk->weights + vector / PANEL_VECTORS * chunk->panel_bytes;
        const packed_block packed = find_block(panel, at, vector % PANEL_VECTORS * LANES);
        vbytes quads[BLOCK_QUADS];
        read_codes(format, packed, quads);
        stage_codes(format, quads, vector, &staged->codes);
        block_scales scales = read_scales(format, packed);
        staged->scales[vector].scale = scales.scale;
        if (format->has_second_scale)
            staged->scales[vector].second_scale = scales.second_scale;
        if (format->has_minimum)
            staged->scales[vector].minimum = scales.minimum;
        if (format->has_minimum && format->has_half_scales)
            staged->scales[vector].second_minimum = scales.second_minimum;
        UNROLL for (int half = 0; half < 2 * format->has_half_scales; half++) {
            staged->scales[vector].half_scales[half] = scales.half_scales[half];
        }
    }
}

/* One tile's share of a chunk's prefetches. All of them at once would stall the multiplier until
 * memory had answered. */
INLINE void prefetch_share(const quant_format *format, const strip_chunk *chunk, int tile,
                           int blocks_per_tile) {
    const int distance = quant_panel_bytes(format, JM_CHUNK) + STAGED_PREFETCH_BYTES;
    const int end = min_int((tile + 1) * blocks_per_tile, chunk->blocks);
    for (int b = tile * blocks_per_tile; b < end; b++) {
        prefetch_block(format, chunk, 0, b, distance);
        prefetch_block(format, chunk, 1, b, distance);
    }
}

INLINE void staged_tile(const quant_format *format, const staged_block *staged, int blocks,
                        int first_vector, const jm_block *inputs, float *out) {
    tile_sums sums;
    load_sums(sums, TILE_VECTORS, TILE_TOKENS, out);
    NO_UNROLL for (int b = 0; b < blocks; b++) {
        const block_scales *scales = &staged[b].scales[first_vector];
        tile_dots dots;
        staged_dots(format, &staged[b].codes, first_vector, scales, inputs + b, dots);
        join_block(format, dots, scales, TILE_VECTORS, inputs + b, TILE_TOKENS, sums);
    }
    store_sums(sums, TILE_VECTORS, TILE_TOKENS, out);
}

enum { TILES_ACROSS = STRIP_VECTORS / TILE_VECTORS };

INLINE void multiply_staged(const quant_format *format, const strip_chunk *chunk, int tokens,
                            staged_block *staged) {
    for (int b = 0; b < chunk->blocks; b++)
        stage_block(format, chunk, b, &staged[b]);
    const int share = ceil_div(CHUNK_BLOCKS, ceil_div(tokens, TILE_TOKENS) * TILES_ACROSS);
    for (int token = 0, tile = 0; token < tokens; token += TILE_TOKENS) {
        for (int v = 0; v < STRIP_VECTORS; v += TILE_VECTORS, tile++) {
            prefetch_share(format, chunk, tile, share);
            staged_tile(format, staged, chunk->blocks, v, chunk->inputs + token * CHUNK_BLOCKS,
                        &chunk->out[token][v * LANES]);
        }
    }
}

#ifdef HAS_LANE_DOTS
/* ---- Direct: a tile's sums stay in registers, and each tile unpacks for itself ---- */

/* Finds a block's planes and scales for some of the strip's vectors, and prefetches their panels.
 * The two panels advance together or by turns, since two streams draw more from memory than one. */
INLINE void open_block(const quant_format *format, const strip_chunk *chunk, int block,
                       unsigned first_vector, int vectors, packed_block blocks[],
                       block_scales scales[]) {
    const block_place at = place_in_chunk(format, block);
    UNROLL for (int v = 0; v < vectors; v++) {
        const int p = first_vector / PANEL_VECTORS + v / PANEL_VECTORS;
        const int row = (first_vector % PANEL_VECTORS + v % PANEL_VECTORS) * LANES;
        const uint8_t *panel = chunk->weights + p * chunk->panel_bytes;
        if (v % PANEL_VECTORS == 0)
            prefetch_block(format, chunk, p, block, PREFETCH_BYTES);
        blocks[v] = find_block(panel, at, row);
        scales[v] = read_scales(format, blocks[v]);
    }
}

/* As many as there are registers for. */
INLINE int direct_vectors(const quant_format *format, int tokens) {
    const int most = min_int(STRIP_VECTORS, format->unpack ? 2 : MOST_DIRECT_VECTORS);
    return most * tokens <= DIRECT_SUMS ? most : most / 2;
}

INLINE void direct_tile(const quant_format *format, const strip_chunk *chunk, int token,
                        int tokens) {
    const int vectors = direct_vectors(format, tokens);
    const jm_block *inputs = chunk->inputs + token * CHUNK_BLOCKS;
    for (unsigned first = 0; first < STRIP_VECTORS; first += vectors) {
        tile_sums sums;
        load_sums(sums, vectors, tokens, &chunk->out[token][first * LANES]);
        NO_UNROLL for (int b = 0; b < chunk->blocks; b++) {
            packed_block blocks[STRIP_VECTORS];
            block_scales scales[STRIP_VECTORS];
            tile_dots dots;
            open_block(format, chunk, b, first, vectors, blocks, scales);
            lane_dots(format, false, blocks, scales, vectors, inputs + b, tokens, dots);
            join_block(format, dots, scales, vectors, inputs + b, tokens, sums);
        }
        store_sums(sums, vectors, tokens, &chunk->out[token][first * LANES]);
    }
}

/* A rare format has one direct tile, for a lone token, and two tokens take it in turn. */
INLINE int at_most_few(const quant_format *format, int tokens) {
    return format->has_few_tiles ? min_int(tokens, 2) : tokens;
}

INLINE int largest_tile(const quant_format *format) {
    return format->has_few_tiles ? 1 : DIRECT_TILE_TOKENS;
}

INLINE void multiply_direct(const quant_format *format, const strip_chunk *chunk, int first,
                            int end) {
    for (int token = first; token < end; token += largest_tile(format)) {
        const int left = min_int(largest_tile(format), end - token);
        CALL_WITH_SIZE(left, largest_tile(format), direct_tile, format, chunk, token);
    }
}

/* Few tokens all go direct. Of more, so do a few that would leave the last tile nearly empty. */
INLINE int staged_tokens(const quant_format *format, int tokens) {
    const int leftover = tokens % TILE_TOKENS;
    return tokens <= at_most_few(format, MOST_DIRECT_TOKENS)       ? 0
           : leftover <= at_most_few(format, MOST_LEFTOVER_TOKENS) ? tokens - leftover
                                                                   : tokens;
}
#else
INLINE int staged_tokens(const quant_format *format, int tokens) { return tokens; }
#endif

INLINE void multiply_quant(const quant_format *format, const strip_product *product) {
    const int staged = staged_tokens(format, product->tokens);
    for (int s = 0; s < product->strip_count; s++) {
        clear_sums(product, s);
        for (int first = 0; first < product->columns / JM_BLOCK; first += CHUNK_BLOCKS) {
            const strip_chunk chunk = find_chunk(format, product, s, first);
            if (staged)
                multiply_staged(format, &chunk, staged, product->stage);
#ifdef HAS_LANE_DOTS
            multiply_direct(format, &chunk, staged, product->tokens);
#endif
        }
    }
}

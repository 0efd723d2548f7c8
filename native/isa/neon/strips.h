/* NEON's strip kernels for the common formats. A tile keeps a block of four rows in registers, and
 * up to six pairs of tokens go by. A batch of one or two tiles goes direct: each unpacks the
 * weights for itself. For more, the weights are staged first.
 *
 * A pair of tokens has two vectors of sums, its sides. The set's pairs.h decides which token and
 * row each lane is, and defines the steps that are declared below. */
#pragma once

#include "lone_token.h"

enum { MOST_PAIRS = 6, MOST_DIRECT_TILES = 2 };

_Static_assert(2 * MOST_PAIRS <= JM_TILE_SLACK, "a tile must not read past the slack");

/* A block's codes, in the form that add_half takes. */
INLINE void read_operands(const quant_format *format, packed_block block,
                          int8x16_t operands[BLOCK_QUADS]);

/* Gives each lane of a side its row's value. SIDES is 1 if both sides get the same. */
INLINE vfloat spread_rows(vfloat rows, int side);

/* Arranges what the steps below want of a block of two tokens, once for all rows. */
INLINE void prepare_pair(const quant_format *format, bool with_offsets, const jm_block *inputs,
                         token_pair *pair);

/* BIAS plus the first run's offset, and BIAS minus the second run's. */
INLINE vfloat pair_start(const token_pair *pair, int side);
INLINE vfloat pair_base(const token_pair *pair, int side);

/* Adds the products of one half of the block to both sides. */
INLINE void add_half(const int8x16_t operands[BLOCK_QUADS], const token_pair *pair,
                     const jm_block *inputs, int half, vfloat biased[2]);

/* Adds a block's exact sums to the pair's, with the arithmetic of join_block. */
INLINE void join_pair(const quant_format *format, const vfloat dots[2], const vfloat scale[SIDES],
                      const vfloat minimum[SIDES], const token_pair *pair, const jm_block *inputs,
                      vfloat sums[2]);

/* A pair's sides lie in its two rows of `out` until the last chunk. This sorts them by token. */
INLINE void arrange_sums(float (*out)[JM_STRIP], int tokens);

/* ---- Weights ---- */

/* A block of four rows. With half scales c0 and c1, and the halves' sums S0 and S1,
 *
 *     S = (c0 - c1) * S0 + c1 * (S0 + S1)
 *
 * so one integer sum runs through both halves. Each result is an integer below 2^24, and exact. */
typedef struct {
    int8x16_t operands[BLOCK_QUADS];
    vfloat scale[SIDES], minimum[SIDES];
    vfloat difference[SIDES], second_scale[SIDES]; /* c0 - c1, and c1 */
    vfloat excess[SIDES];                          /* -BIAS * difference */
} unpacked_block;

INLINE const uint8_t *panel_of(const strip_chunk *chunk, unsigned vector) {
    return chunk->weights + vector / PANEL_VECTORS * chunk->panel_bytes;
}

INLINE int row_of(unsigned vector) { return vector % PANEL_VECTORS * LANES; }

/* Reads twelve bytes too many. Codes always follow the scales. */
INLINE vfloat read_bytes(packed_block block, int field) {
    return biased_bytes(vb_load(block.block_header + field * BYTE_FIELD + block.row), 0) - BIAS;
}

INLINE void spread_to_sides(vfloat rows, vfloat sides[SIDES]) {
    UNROLL for (int side = 0; side < SIDES; side++) { sides[side] = spread_rows(rows, side); }
}

/* Subtracts `centre` from each code. */
INLINE void unpack_block(const quant_format *format, packed_block block, chunk_factors factors,
                         int centre, unpacked_block *weights) {
    int8x16_t operands[BLOCK_QUADS];
    read_operands(format, block, operands);
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) {
        weights->operands[q] = operands[q] - (int8_t)centre;
    }
    if (format->has_half_scales) {
        const vfloat second = read_bytes(block, 1), difference = read_bytes(block, 0) - second;
        spread_to_sides(factors.scale, weights->scale);
        spread_to_sides(second, weights->second_scale);
        spread_to_sides(difference, weights->difference);
        UNROLL for (int side = 0; side < SIDES; side++) {
            weights->excess[side] = weights->difference[side] * -BIAS;
        }
    } else if (has_byte_scales(format)) {
        spread_to_sides(factors.scale * read_bytes(block, 0), weights->scale);
        if (format->has_minimum)
            spread_to_sides(factors.minimum * read_bytes(block, 1), weights->minimum);
    } else {
        const block_scales scales = read_scales(format, block);
        spread_to_sides(scales.scale, weights->scale);
        if (format->has_minimum)
            spread_to_sides(scales.minimum, weights->minimum);
    }
}

/* A copy of the whole struct would stay in memory. */
INLINE void load_staged(const unpacked_block *staged, unpacked_block *weights) {
    UNROLL for (int q = 0; q < BLOCK_QUADS; q++) { weights->operands[q] = staged->operands[q]; }
    UNROLL for (int side = 0; side < SIDES; side++) {
        weights->scale[side] = staged->scale[side];
        weights->minimum[side] = staged->minimum[side];
        weights->difference[side] = staged->difference[side];
        weights->second_scale[side] = staged->second_scale[side];
    }
}

/* ---- Tiles ---- */

/* The weights that all tokens pass before the next are read: a chunk of two strips, or two chunks
 * of one. Either fits the first-level cache. */
typedef struct {
    int first_strip, strips, first_block, blocks;
    bool is_staged;
} weight_span;

INLINE int span_chunks(bool is_staged) { return is_staged ? STAGED_CHUNKS : 1; }

typedef struct {
    token_pair pairs[CHUNK_BLOCKS][MOST_PAIRS];
    unpacked_block weights[MOST_STRIPS / STAGED_CHUNKS][STRIP_VECTORS]
                          [STAGED_CHUNKS * CHUNK_BLOCKS];
} paired_stage;

_Static_assert(sizeof(paired_stage) <= STAGE_BYTES, "a span must fit the scratch");

INLINE void stage_span(const quant_format *format, const strip_product *product, weight_span span) {
    paired_stage *stage = product->stage;
    for (int s = 0; s < span.strips; s++) {
        NO_UNROLL for (int first = 0; first < span.blocks; first += CHUNK_BLOCKS) {
            const strip_chunk chunk =
                find_chunk(format, product, span.first_strip + s, span.first_block + first);
            NO_UNROLL for (unsigned v = 0; v < STRIP_VECTORS; v++) {
                const uint8_t *panel = panel_of(&chunk, v);
                const chunk_factors factors = read_factors(format, panel, row_of(v));
                NO_UNROLL for (int b = 0; b < chunk.blocks; b++) {
                    unpack_block(format, find_block(panel, place_in_chunk(format, b), row_of(v)),
                                 factors, format->zero_point, &stage->weights[s][v][first + b]);
                }
            }
        }
    }
}

/* Staging takes the zero point out of the codes. A direct tile takes it out of the sums. */
INLINE bool has_offsets(const quant_format *format, weight_span span) {
    return format->zero_point && !span.is_staged;
}

/* As many as there are registers for. */
INLINE int tile_pairs(const quant_format *format) {
    return format->has_half_scales ? MOST_PAIRS - 1 : MOST_PAIRS;
}

/* `excess` is in memory, since its fma overwrites it. */
INLINE void add_pair(const quant_format *format, bool with_offsets, const unpacked_block *weights,
                     const vfloat excess[SIDES], const token_pair *pair, const jm_block *inputs,
                     vfloat sums[2]) {
    vfloat biased[2], firsts[2], dots[2];
    UNROLL for (int side = 0; side < 2; side++) {
        biased[side] = with_offsets ? pair_start(pair, side) : load_bias();
    }
    add_half(weights->operands, pair, inputs, 0, biased);
    UNROLL for (int side = 0; side < 2 * format->has_half_scales; side++) {
        const vfloat start = load_here(&excess[side % SIDES]);
        firsts[side] = fma_here(biased[side], weights->difference[side % SIDES], start);
    }
    add_half(weights->operands, pair, inputs, 1, biased);
    UNROLL for (int side = 0; side < 2; side++) {
        const vfloat base =
            format->has_half_scales && with_offsets ? pair_base(pair, side) : BIASES;
        dots[side] = subtract_here(biased[side], base);
        if (format->has_half_scales)
            dots[side] = fma_here(dots[side], weights->second_scale[side % SIDES], firsts[side]);
    }
    join_pair(format, dots, weights->scale, weights->minimum, pair, inputs, sums);
}

/* One vector of a span, times `pairs` pairs from `token` on. `chunk` is the span's first. One body
 * with branches serves every number of pairs, since a body takes long to compile. */
INLINE void paired_tile(const quant_format *format, const strip_product *product, weight_span span,
                        const strip_chunk *chunk, unsigned vector, int token, int pairs,
                        unpacked_block staged[]) {
    const paired_stage *stage = product->stage;
    const uint8_t *panel = panel_of(chunk, vector);
    const chunk_factors factors = read_factors(format, panel, row_of(vector));
    const jm_block *inputs = chunk->inputs + token * CHUNK_BLOCKS;
    const ptrdiff_t chunk_gap = (ptrdiff_t)(product->tokens - 1) * CHUNK_BLOCKS;
    float *out = &chunk->out[token][vector * LANES];

    vfloat sums[2 * MOST_PAIRS];
    UNROLL for (int t = 0; t < 2 * tile_pairs(format); t++) {
        sums[t] = vf_load(out + t * JM_STRIP);
    }
    NO_UNROLL for (int b = 0; b < span.blocks; b++, inputs++) {
        if (span_chunks(span.is_staged) > 1 && b == CHUNK_BLOCKS)
            inputs += chunk_gap;
        unpacked_block weights;
        if (span.is_staged) {
            load_staged(&staged[b], &weights);
        } else {
            const packed_block block = find_block(panel, place_in_chunk(format, b), row_of(vector));
            unpack_block(format, block, factors, 0, &weights);
            UNROLL for (int side = 0; side < SIDES * format->has_half_scales; side++) {
                staged[b].excess[side] = weights.excess[side];
            }
        }
        UNROLL for (int p = 0; p < tile_pairs(format); p++) {
            if (p > 0 && p >= pairs)
                break;
            add_pair(format, has_offsets(format, span), &weights, staged[b].excess,
                     &stage->pairs[b % CHUNK_BLOCKS][p], inputs + 2 * p * CHUNK_BLOCKS,
                     &sums[2 * p]);
        }
        UNROLL for (int q = 0; q < BLOCK_QUADS; q++) { keep_until_here(weights.operands[q]); }
    }
    UNROLL for (int t = 0; t < 2 * tile_pairs(format); t++) {
        if (t / 2 < pairs)
            vf_store(out + t * JM_STRIP, sums[t]);
    }
}

/* A vector's tile prefetches its share of the panel's next span. */
INLINE void prefetch_span(const quant_format *format, weight_span span, const strip_chunk *chunk,
                          unsigned vector) {
    const int chunks = span_chunks(span.is_staged), share = CHUNK_BLOCKS / PANEL_VECTORS;
    NO_UNROLL for (int ahead = chunks; ahead < 2 * chunks; ahead++) {
        UNROLL for (int i = 0; i < share; i++) {
            prefetch_block(format, chunk, vector / PANEL_VECTORS,
                           vector % PANEL_VECTORS * share + i,
                           ahead * quant_panel_bytes(format, JM_CHUNK));
        }
    }
}

/* A span times the tile of tokens from `token` on. */
INLINE void multiply_span(const quant_format *format, const strip_product *product,
                          weight_span span, int token) {
    paired_stage *stage = product->stage;
    const int left = product->tokens - token;
    const int pairs = min_int(tile_pairs(format), ceil_div(left, 2));
    if (span_chunks(span.is_staged) == 1) {
        NO_UNROLL for (int p = 0; p < pairs; p++) {
            const jm_block *inputs =
                row_block(product->in, product->tokens, token + 2 * p, span.first_block);
            NO_UNROLL for (int b = 0; b < span.blocks; b++) {
                prepare_pair(format, has_offsets(format, span), inputs + b, &stage->pairs[b][p]);
            }
        }
    }
    for (int s = 0; s < span.strips; s++) {
        const strip_chunk chunk =
            find_chunk(format, product, span.first_strip + s, span.first_block);
        NO_UNROLL for (unsigned v = 0; v < STRIP_VECTORS; v++) {
            if (left <= 2 * pairs)
                prefetch_span(format, span, &chunk, v);
            unpacked_block *staged = span.is_staged ? stage->weights[s][v] : stage->weights[0][0];
            paired_tile(format, product, span, &chunk, v, token, pairs, staged);
        }
    }
}

INLINE void multiply_all_spans(const quant_format *format, const strip_product *product,
                               bool is_staged) {
    const int most_strips = MOST_STRIPS / span_chunks(is_staged);
    const int most_blocks = span_chunks(is_staged) * CHUNK_BLOCKS;
    const int all_blocks = product->columns / JM_BLOCK;
    for (int strip = 0; strip < product->strip_count; strip += most_strips) {
        for (int block = 0; block < all_blocks; block += most_blocks) {
            const weight_span span = {strip, min_int(most_strips, product->strip_count - strip),
                                      block, min_int(most_blocks, all_blocks - block), is_staged};
            if (is_staged)
                stage_span(format, product, span);
            for (int token = 0; token < product->tokens; token += 2 * tile_pairs(format))
                multiply_span(format, product, span, token);
        }
    }
}

INLINE void multiply_pairs(const quant_format *format, const strip_product *product) {
    for (int s = 0; s < product->strip_count; s++)
        clear_sums(product, s);
    if (product->tokens > MOST_DIRECT_TILES * 2 * tile_pairs(format))
        multiply_all_spans(format, product, true);
    else
        multiply_all_spans(format, product, false);
    for (int s = 0; s < product->strip_count; s++)
        arrange_sums(product->strips[s].out, product->tokens);
}

/* clang-format off */
#define EACH_NEON_FORMAT(X)                                     \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(IQ4_NL) X(MXFP4)  \
    X(Q3_K) X(IQ4_XS) X(Q4_K) X(Q5_K) X(Q6_K)
/* clang-format on */

#define DEFINE_NEON_KERNEL(FORMAT)                                                                 \
    static void multiply_neon_##FORMAT(const strip_product *product) {                             \
        if (product->tokens == 1 && !may_underflow(&FORMAT, product))                              \
            multiply_lone_token(&FORMAT, product);                                                 \
        else                                                                                       \
            multiply_pairs(&FORMAT, product);                                                      \
    }
EACH_NEON_FORMAT(DEFINE_NEON_KERNEL)

#define NEON_SLOT(FORMAT) , .strips[FORMAT##_SLOT] = multiply_neon_##FORMAT
#define NEON_KERNELS SHARED_KERNELS EACH_NEON_FORMAT(NEON_SLOT)

/* The tile for per-channel weights and the rarer formats, with smmla, which multiplies two tokens
 * by two rows over eight columns. Decode has no second token, and stays with sdot. ../contract.h
 * says what each function does. */
#pragma once

#include "../../matmul/lane_dots.h"

enum { OCTETS = JM_BLOCK / 8 };

typedef struct {
    int8x16_t row_pairs[STRIP_VECTORS][OCTETS][2]; /* less the zero point */
} staged_codes;

INLINE int64x2_t zip_halves(int64x2_t a, int64x2_t b, int half) {
    return half ? vzip2q_s64(a, b) : vzip1q_s64(a, b);
}

INLINE void stage_codes(const quant_format *format, const vbytes quads[BLOCK_QUADS], int vector,
                        staged_codes *staged) {
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        vint front = (vint)(quads[2 * octet] - (uint8_t)format->zero_point);
        vint back = (vint)(quads[2 * octet + 1] - (uint8_t)format->zero_point);
        staged->row_pairs[vector][octet][0] = (int8x16_t)vzip1q_s32(front, back);
        staged->row_pairs[vector][octet][1] = (int8x16_t)vzip2q_s32(front, back);
    }
}

/* sums[t + pair][v], for even t, gathers tokens t and t + 1 times a pair of vector v's rows. */
INLINE void add_octets(const staged_codes *staged, unsigned first_vector, int first, int count,
                       const jm_block *inputs, tile_dots sums) {
    UNROLL for (int i = 0; i < count; i++) {
        const int octet = first + i;
        UNROLL for (int t = 0; t < TILE_TOKENS; t += 2) {
            int64x2_t even = (int64x2_t)vld1q_s8(inputs[t * CHUNK_BLOCKS].codes + octet / 2 * 16);
            int64x2_t odd =
                (int64x2_t)vld1q_s8(inputs[(t + 1) * CHUNK_BLOCKS].codes + octet / 2 * 16);
            int8x16_t tokens = (int8x16_t)zip_halves(even, odd, octet % 2);
            UNROLL for (int j = 0; j < 2 * TILE_VECTORS; j++) {
                const int v = j / 2, pair = j % 2;
                sums[t + pair][v] = vmmlaq_s32(sums[t + pair][v], tokens,
                                               staged->row_pairs[first_vector + v][octet][pair]);
            }
        }
    }
}

INLINE void add_raw_dots(const quant_format *format, const staged_codes *staged,
                         unsigned first_vector, const jm_block *inputs, tile_dots sums) {
    add_octets(staged, first_vector, 0, OCTETS, inputs, sums);
}

INLINE void arrange_raw_dots(tile_dots sums) {
    UNROLL for (int t = 0; t < TILE_TOKENS; t += 2) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            int64x2_t front_rows = (int64x2_t)sums[t][v], back_rows = (int64x2_t)sums[t + 1][v];
            sums[t][v] = (vint)zip_halves(front_rows, back_rows, 0);
            sums[t + 1][v] = (vint)zip_halves(front_rows, back_rows, 1);
        }
    }
}

INLINE void staged_dots(const quant_format *format, const staged_codes *staged,
                        unsigned first_vector, const block_scales scales[TILE_VECTORS],
                        const jm_block *inputs, tile_dots dots) {
    const int runs = format->has_half_scales ? 2 : 1;
    UNROLL for (int run = 0; run < runs; run++) {
        tile_dots sums;
        clear_tile(sums, TILE_VECTORS, TILE_TOKENS);
        add_octets(staged, first_vector, run * OCTETS / runs, OCTETS / runs, inputs, sums);
        arrange_raw_dots(sums);
        UNROLL for (int i = 0; i < TILE_TOKENS * TILE_VECTORS; i++) {
            const int t = i / TILE_VECTORS, v = i % TILE_VECTORS;
            vint dot = end_run(format, sums[t][v], scales[v].half_scales[run], inputs);
            dots[t][v] = run ? dots[t][v] + dot : dot;
        }
    }
}

/* Integer dot products with AVX2. scalar/tile.h says what each function does.
 *
 * vpmaddubsw multiplies unsigned codes by signed activations and leaves two int16 sums in each
 * row's lane: one for columns 0 and 1 of a group, one for columns 2 and 3. We keep adding in int16,
 * with wrap-around, from a start of -centre * (that sum's activations). The end result is a sum of
 * centred products, which fits: 16 * 16 * 127 for a block of 5-bit codes, and 8 * 32 * 127 for
 * half a block of 6-bit codes. So widening, which takes the multiplier too, is needed only once or
 * twice in a block. 8-bit codes leave no such room, and have ways of their own below. */
#pragma once

#include "../../formats/format.h"

enum { TILE_TOKENS = 4, DIRECT_TOKENS = 8, FLOAT_TILE_TOKENS = 6 };

/* jm_block.offsets: pairs of int16 starts, and the activations' term of winograd_dots. */
enum { START_8, START_16, START_32_FIRST, START_32_SECOND, MINUS_CROSS };

typedef struct {
    union {
        __m256i bytes[BLOCK_GROUPS][2];    /* [group][rows 0-7 or 8-15] */
        __m256i pairs[BLOCK_GROUPS][2][2]; /* for 8 bits: as int16, columns 0-1 and columns 2-3 */
    };
    union {
        __m256i half_scales[2][2];
        __m256i cross[2];
    };
} staged_codes;

INLINE bool tile_wants_int16(const quant_format *format) { return format->bits == 8; }

/* Without this, gcc reorders a chain of additions into a tree, and runs out of registers. */
INLINE __m256i in_order(__m256i sum) {
    __asm__("" : "+x"(sum));
    return sum;
}

INLINE __m256i splat_word(const void *from) { return _mm256_set1_epi32((int32_t)load_u32(from)); }

/* Columns 0-1 (pair 0) or 2-3 (pair 1) of each group, as int16. */
INLINE __m256i widen_pair(__m256i bytes, int pair) {
    __m256i to_high_bytes = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13));
    to_high_bytes = _mm256_add_epi8(to_high_bytes, _mm256_set1_epi8((char)(2 * pair)));
    return _mm256_srai_epi16(_mm256_shuffle_epi8(bytes, to_high_bytes), 8);
}

INLINE void sum_codes(jm_block *block) {
    __m256i codes = vb_load((const uint8_t *)block->codes);
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
    __m256i cross = _mm256_madd_epi16(widen_pair(codes, 0), widen_pair(codes, 1));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
    cross = _mm256_add_epi32(cross, _mm256_shuffle_epi32(cross, 0x4E));
    cross = _mm256_add_epi32(cross, _mm256_shuffle_epi32(cross, 0xB1));

    __m128i first = _mm256_castsi256_si128(sums), second = _mm256_extracti128_si256(sums, 1);
    __m128i whole = _mm_add_epi16(first, second);
    __m128i starts = _mm_mullo_epi16(_mm_unpacklo_epi64(whole, _mm_unpacklo_epi32(first, second)),
                                     _mm_setr_epi16(-8, -8, -16, -16, -32, -32, -32, -32));
    _mm_storeu_si128((__m128i *)block->offsets, starts);
    block->offsets[MINUS_CROSS] = -((vint)cross)[0] - ((vint)cross)[4];
    block->sum = _mm_cvtsi128_si32(_mm_madd_epi16(whole, _mm_set1_epi16(1)));
}

/* A block is summed in one run of groups, or in two for 6-bit codes. */
INLINE int run_count(const quant_format *format) { return format->has_half_scales ? 2 : 1; }

INLINE __m256i run_start(const quant_format *format, const jm_block *block, int run) {
    if (format->bits == 4 && !format->zero_point) /* 16 * 15 * 127 fits as it is */
        return _mm256_setzero_si256();
    int offset = format->bits == 4 ? START_8 : format->bits == 5 ? START_16 : START_32_FIRST + run;
    return _mm256_set1_epi32(block->offsets[offset]);
}

/* What a run's two int16 sums are multiplied by as they widen. */
INLINE __m256i run_scale(const quant_format *format, const block_scales *scales, int run) {
    if (!format->has_half_scales)
        return _mm256_set1_epi16(1);
    __m256i low_half_twice = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13));
    return _mm256_shuffle_epi8((__m256i)scales->half_scales[run], low_half_twice);
}

/* 5-bit codes with no zero point were centred only to fit. */
INLINE vint uncentre(const quant_format *format, vint dot, const jm_block *block) {
    return format->bits == 5 && !format->zero_point ? dot + (vi_splat(block->sum) << 4) : dot;
}

INLINE vint direct_dot(const quant_format *format, const vbytes groups[BLOCK_GROUPS],
                       const block_scales *scales, const jm_block *block) {
    __m256i dot = _mm256_setzero_si256();
    if (format->bits == 8) {
        /* The weight's sign moves to the activation, which is never -128. */
        UNROLL for (int g = 0; g < BLOCK_GROUPS; g++) {
            __m256i signed_input = _mm256_sign_epi8(splat_word(block->codes + 4 * g), groups[g]);
            __m256i sums = _mm256_maddubs_epi16(_mm256_abs_epi8(groups[g]), signed_input);
            dot = in_order(_mm256_add_epi32(dot, _mm256_madd_epi16(sums, _mm256_set1_epi16(1))));
        }
        return (vint)dot;
    }
    const int length = BLOCK_GROUPS / run_count(format);
    UNROLL for (int run = 0; run < run_count(format); run++) {
        __m256i sums = run_start(format, block, run);
        UNROLL for (int i = 0; i < length; i++) {
            int g = run * length + i;
            __m256i products = _mm256_maddubs_epi16(groups[g], splat_word(block->codes + 4 * g));
            sums = in_order(_mm256_add_epi16(sums, products));
        }
        dot = _mm256_add_epi32(dot, _mm256_madd_epi16(sums, run_scale(format, scales, run)));
    }
    return uncentre(format, (vint)dot, block);
}

INLINE void stage_codes(const quant_format *format, const vbytes groups[BLOCK_GROUPS],
                        const block_scales *scales, int row, staged_codes *staged) {
    int v = row / LANES;
    __m256i cross = _mm256_setzero_si256();
    UNROLL for (int g = 0; g < BLOCK_GROUPS; g++) {
        if (format->bits == 8) {
            __m256i front = staged->pairs[g][v][0] = widen_pair(groups[g], 0);
            __m256i back = staged->pairs[g][v][1] = widen_pair(groups[g], 1);
            cross = _mm256_add_epi32(cross, _mm256_madd_epi16(front, back));
        } else {
            staged->bytes[g][v] = groups[g];
        }
    }
    if (format->bits == 8)
        staged->cross[v] = cross;
    if (format->has_half_scales) {
        staged->half_scales[0][v] = run_scale(format, scales, 0);
        staged->half_scales[1][v] = run_scale(format, scales, 1);
    }
}

/* Winograd's inner product: (w0 + a2)(w2 + a0) = w0 a0 + w2 a2 + w0 w2 + a0 a2. The two cross terms
 * belong to the row and to the token alone, so they are summed once, and 32 products take one
 * multiplication where the sign trick takes two. */
INLINE void winograd_dots(const staged_codes *staged, const jm_block *blocks,
                          const int16_t (*wide)[JM_BLOCK], vint dots[TILE_TOKENS][2]) {
    UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
        vint start = vi_splat(blocks[t * CHUNK_BLOCKS].offsets[MINUS_CROSS]);
        dots[t][0] = start - (vint)staged->cross[0];
        dots[t][1] = start - (vint)staged->cross[1];
    }
#pragma GCC unroll 2
    for (int g = 0; g < BLOCK_GROUPS; g++) {
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
            __m256i front = splat_word(wide[t * CHUNK_BLOCKS] + 4 * g);
            __m256i back = splat_word(wide[t * CHUNK_BLOCKS] + 4 * g + 2);
            UNROLL for (int v = 0; v < 2; v++) {
                __m256i products =
                    _mm256_madd_epi16(_mm256_add_epi16(staged->pairs[g][v][0], back),
                                      _mm256_add_epi16(staged->pairs[g][v][1], front));
                dots[t][v] = (vint)in_order(_mm256_add_epi32((__m256i)dots[t][v], products));
            }
        }
    }
}

INLINE void tile_dots(const quant_format *format, const staged_codes *staged,
                      const jm_block *blocks, const int16_t (*wide)[JM_BLOCK],
                      vint dots[TILE_TOKENS][2]) {
    if (format->bits == 8) {
        winograd_dots(staged, blocks, wide, dots);
        return;
    }
    const int length = BLOCK_GROUPS / run_count(format);
    UNROLL for (int run = 0; run < run_count(format); run++) {
        __m256i sums[TILE_TOKENS][2];
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
            sums[t][0] = sums[t][1] = run_start(format, &blocks[t * CHUNK_BLOCKS], run);
        }
        UNROLL for (int i = 0; i < length; i++) {
            int g = run * length + i;
            UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
                __m256i input = splat_word(blocks[t * CHUNK_BLOCKS].codes + 4 * g);
                UNROLL for (int v = 0; v < 2; v++) {
                    __m256i products = _mm256_maddubs_epi16(staged->bytes[g][v], input);
                    sums[t][v] = in_order(_mm256_add_epi16(sums[t][v], products));
                }
            }
        }
        UNROLL for (int t = 0; t < TILE_TOKENS; t++) {
            UNROLL for (int v = 0; v < 2; v++) {
                __m256i scale =
                    format->has_half_scales ? staged->half_scales[run][v] : _mm256_set1_epi16(1);
                vint dot = (vint)_mm256_madd_epi16(sums[t][v], scale);
                dots[t][v] =
                    run ? dots[t][v] + dot : uncentre(format, dot, &blocks[t * CHUNK_BLOCKS]);
            }
        }
    }
}

/* Strip kernels for SME, which take the place of i8mm's for per-channel and float weights. Other
 * formats end each block in float work, for which the sums would have to leave ZA. */
#pragma once

#include "../../matmul/strip.h"
#include "streaming.h"

enum {
    FEWEST_OUTER_TOKENS = 4,
    STAGED_WORDS = STAGE_BYTES / sizeof(token_words), /* 8,192 codes, so most rows are whole */
};

/* Where four words of a token lie. */
INLINE const void *find_words(bool is_int8, const strip_product *product, int token, int word) {
    if (!is_int8)
        return row_floats(product->in, token) + word;
    return row_block(product->in, product->tokens, token, word / BLOCK_QUADS)->codes +
           word % BLOCK_QUADS * 4;
}

/* An outer product wants a vector across the tokens, so they are transposed. The last token stands
 * in for those that are missing, whose sums nobody reads. */
INLINE void stage_tokens(bool is_int8, const strip_product *product, int first_token, int pairs,
                         int first_word, int words, token_words *staged) {
    for (int pair = 0; pair < pairs; pair += 4) {
        for (int word = 0; word < words; word += 4) {
            UNROLL for (int odd = 0; odd < 2; odd++) {
                uint32x4_t rows[4];
                UNROLL for (int i = 0; i < 4; i++) {
                    const int token =
                        min_int(first_token + 2 * (pair + i) + odd, product->tokens - 1);
                    memcpy(&rows[i], find_words(is_int8, product, token, first_word + word), 16);
                }
                const uint32x4x2_t even = vzipq_u32(rows[0], rows[2]);
                const uint32x4x2_t others = vzipq_u32(rows[1], rows[3]);
                UNROLL for (int i = 0; i < 4; i++) {
                    vst1q_u32(&staged[word + i][odd][pair],
                              vzipq_u32(even.val[i / 2], others.val[i / 2]).val[i % 2]);
                }
            }
        }
    }
}

/* `word_bytes` are those of a weight, or of a quad of codes. */
INLINE void multiply_outer(outer_kernel *kernel, int word_bytes, int lanes,
                           const strip_product *product) {
    const bool is_int8 = kernel == jm_outer_i8;
    const int all_words = product->columns / (is_int8 ? 4 : 1);
    token_words *staged = product->stage;
    for (int s = 0; s < product->strip_count; s++)
        clear_sums(product, s);
    for (int token = 0; token < product->tokens; token += PAIRED_TOKENS) {
        const int pairs = ceil_div(min_int(PAIRED_TOKENS, product->tokens - token), 2);
        for (int word = 0; word < all_words; word += STAGED_WORDS) {
            const int words = min_int(STAGED_WORDS, all_words - word);
            stage_tokens(is_int8, product, token, pairs, word, words, staged);
            for (int row = 0; row < product->strip_count * JM_PANEL; row += lanes) {
                const weight_strip *strip = &product->strips[row / JM_PANEL];
                for (int pair = 0; pair < pairs; pair += lanes)
                    kernel(&(outer_product){
                        .weights = strip->panels + (word * JM_PANEL + row % JM_PANEL) * word_bytes,
                        .panel_bytes = (int64_t)all_words * JM_PANEL * word_bytes,
                        .tokens = &staged[0][0][pair],
                        .words = words,
                        .pairs = min_int(lanes, pairs - pair),
                        .lanes = lanes,
                        .out = &strip->out[token + 2 * pair][row % JM_PANEL],
                    });
            }
        }
    }
}

INLINE void multiply_sme_floats(float_format format, outer_kernel *kernel,
                                const strip_product *product) {
    const int lanes = product->tokens >= FEWEST_OUTER_TOKENS ? jm_streaming_lanes() : 0;
    if (lanes)
        multiply_outer(kernel, float_bytes(format), lanes, product);
    else
        multiply_float_inputs(format, product);
}

static void multiply_sme_F32(const strip_product *p) { multiply_sme_floats(F32, jm_outer_f32, p); }
static void multiply_sme_F16(const strip_product *p) { multiply_sme_floats(F16, jm_outer_f16, p); }
static void multiply_sme_BF16(const strip_product *p) {
    multiply_sme_floats(BF16, jm_outer_bf16, p);
}

/* A lone strip is multiplied twice, since the instruction takes four panels. */
INLINE void multiply_rows(const strip_product *product, int token, int lanes) {
    const size_t panel_bytes = quant_panel_bytes(&PER_CHANNEL, product->columns);
    for (int row = 0; row < JM_PANEL; row += lanes) {
        int32_t parts[4][4][JM_PANEL];
        row_product rows = {.inputs = row_block(product->in, product->tokens, token, 0),
                            .blocks = product->columns / JM_BLOCK,
                            .lanes = lanes,
                            .chunk_gap = (product->tokens - 1) * sizeof(jm_block[CHUNK_BLOCKS]),
                            .parts = parts};
        for (int p = 0; p < 4; p++)
            rows.panels[p] = product->strips[p / 2 % product->strip_count].panels +
                             p % 2 * panel_bytes + 4 * row;
        jm_row_dots(&rows);
        for (int p = 0; p < 2 * product->strip_count; p++) {
            for (int i = 0; i < lanes; i += LANES) {
                const vint total = vi_load(parts[p][0] + i) + vi_load(parts[p][1] + i) +
                                   vi_load(parts[p][2] + i) + vi_load(parts[p][3] + i);
                vf_store(&product->strips[p / 2].out[token][p % 2 * JM_PANEL + row + i],
                         vf_from_bits(total));
            }
        }
    }
}

INLINE void multiply_sme_codes(bool has_sme2, const strip_product *product) {
    const bool is_outer = product->tokens >= FEWEST_OUTER_TOKENS;
    const int lanes = is_outer || has_sme2 ? jm_streaming_lanes() : 0;
    if (!lanes) {
        multiply_per_channel(product);
        return;
    }
    if (is_outer)
        multiply_outer(jm_outer_i8, 4, lanes, product);
    for (int token = 0; !is_outer && token < product->tokens; token++)
        multiply_rows(product, token, lanes);
    for (int s = 0; s < product->strip_count; s++)
        scale_totals(product, &product->strips[s]);
}

static void multiply_sme_per_channel(const strip_product *p) { multiply_sme_codes(false, p); }
static void multiply_sme2_per_channel(const strip_product *p) { multiply_sme_codes(true, p); }

#define SME_FLOAT_KERNELS                                                                          \
    .strips[F32] = multiply_sme_F32, .strips[F16] = multiply_sme_F16,                              \
    .strips[BF16] = multiply_sme_BF16

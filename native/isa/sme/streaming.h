/* The only code that runs in SME's streaming mode. Each function enters it and leaves it again, so
 * to its caller it is an ordinary one. Apple's cores have SVE in no other mode. */
#pragma once

#include "../../internal.h"

/* Each call takes `lanes` rows of each panel: 16, or fewer if a streaming vector is shorter.
 * A word is 32 bits of a row: a float, or a quad of codes. */
enum { PAIRED_TOKENS = 2 * JM_PANEL };

/* One word of 32 tokens: first the even ones, and then the odd. */
typedef uint32_t token_words[2][JM_PANEL];

/* Adds the products of `words` columns to `out`, for up to `lanes` pairs of tokens. */
typedef struct {
    const uint8_t *weights; /* in the first of two panels */
    int64_t panel_bytes;
    const uint32_t *tokens; /* in the first of `words` token_words */
    int64_t words, pairs, lanes;
    float *out; /* a row of JM_STRIP for each token */
} outer_product;

typedef void outer_kernel(const outer_product *product);
outer_kernel jm_outer_i8, jm_outer_f32, jm_outer_f16, jm_outer_bf16;

/* One token's codes times whole rows of four panels, with SME2. Each panel's totals are the sums of
 * its four parts. */
typedef struct {
    const uint8_t *panels[4];
    const jm_block *inputs;
    int64_t blocks, lanes;
    int64_t chunk_gap; /* the bytes that lie between one chunk of the token and its next */
    int32_t (*parts)[4][JM_PANEL];
} row_product;

void jm_row_dots(const row_product *product);

/* Returns how many of a panel's rows fit a streaming vector. It returns 0 if a caller has left data
 * in the ZA array, which the calling convention would have us save first. */
int jm_streaming_lanes(void);

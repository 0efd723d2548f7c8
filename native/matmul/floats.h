/* A strip of float weights times float activations: one fma for each column, in ascending order.
 * Attention runs on this too, since a KV page is laid out as float16 panels. */
#pragma once

#include "../formats/floats.h"
#include "../formats/planes.h"

/* out[token][0..31] = the sum over columns of weights * x[token], added to `out` if `resume`. */
typedef struct {
    const uint8_t *weights;
    size_t panel_bytes; /* from the strip's first panel to its second */
    int columns;
    const float *x;
    size_t x_stride;
    float *out;
    size_t out_stride;
    int tokens;
    bool resume;
} float_product;

INLINE void float_tile(float_format format, const float_product *product, int first_panel,
                       int panels, int first_token, int tokens) {
    const uint8_t *weights = product->weights + first_panel * product->panel_bytes;
    const float *x = product->x + first_token * product->x_stride;
    float *out = product->out + first_token * product->out_stride + first_panel * JM_PANEL;
    const size_t panel_bytes = product->panel_bytes, x_stride = product->x_stride;
    const size_t out_stride = product->out_stride;
    const int vectors = panels * PANEL_VECTORS;

    vfloat sums[FLOAT_TILE_TOKENS][STRIP_VECTORS];
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[t][v] = product->resume ? vf_load(out + t * out_stride + v * LANES) : vf_splat(0);
        }
    }
    for (const float *end = x + product->columns; x < end; x++) {
        vfloat column[STRIP_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            const uint8_t *panel = weights + v / PANEL_VECTORS * panel_bytes;
            if (v % PANEL_VECTORS == 0 && (format != F32 || tokens < FLOAT_TILE_TOKENS))
                __builtin_prefetch(panel + FLOAT_PREFETCH_BYTES);
            column[v] =
                load_weights(format, panel + v % PANEL_VECTORS * LANES * float_bytes(format));
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            vfloat input = vf_splat(x[t * x_stride]);
            UNROLL for (int v = 0; v < vectors; v++) {
                sums[t][v] = vf_fma(column[v], input, sums[t][v]);
            }
        }
        weights += float_panel_bytes(format, 1);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            vf_store(out + t * out_stride + v * LANES, sums[t][v]);
        }
    }
}

INLINE void multiply_floats(float_format format, const float_product *product) {
    /* A lone token has too few sums in one panel to hide the latency of an fma. */
    if (LANES > 1 && product->tokens == 1) {
        float_tile(format, product, 0, 2, 0, 1);
        return;
    }
    const int panels = PANEL_VECTORS == 1 ? 2 : 1;
    for (int panel = 0; panel < 2; panel += panels) {
        for (int token = 0; token < product->tokens; token += FLOAT_TILE_TOKENS) {
            int left = min_int(FLOAT_TILE_TOKENS, product->tokens - token);
            UNROLL for (int tokens = 1; tokens <= FLOAT_TILE_TOKENS; tokens++) {
                if (tokens == left)
                    float_tile(format, product, panel, panels, token, tokens);
            }
        }
    }
}

OUTLINE void multiply_f32(const float_product *product) { multiply_floats(F32, product); }

/* Converting competes with the fmas, so for many tokens it is done once, ahead of them. */
INLINE void multiply_halves(float_format format, const float_product *product) {
    if (product->tokens <= MOST_UNWIDENED_TOKENS) {
        multiply_floats(format, product);
        return;
    }
    float wide[2][WIDENED_COLUMNS * JM_PANEL] ALIGNED;
    float_product piece = *product;
    piece.weights = (const uint8_t *)wide;
    piece.panel_bytes = sizeof *wide;
    int column = 0;
    do {
        piece.columns = min_int(WIDENED_COLUMNS, product->columns - column);
        piece.x = product->x + column;
        for (int p = 0; p < 2; p++) {
            const uint8_t *from =
                product->weights + p * product->panel_bytes + float_panel_bytes(format, column);
            for (int i = 0; i < piece.columns * JM_PANEL; i += LANES)
                vf_store(&wide[p][i], load_weights(format, from + i * float_bytes(format)));
        }
        multiply_f32(&piece);
        piece.resume = true;
        column += WIDENED_COLUMNS;
    } while (column < product->columns);
}

OUTLINE void multiply_f16(const float_product *product) { multiply_halves(F16, product); }
OUTLINE void multiply_bf16(const float_product *product) { multiply_halves(BF16, product); }

/* Panels of float weights times float activations: one fma for each column, in ascending order.
 * Attention runs on this too, since a KV page is laid out as float16 or int8 panels. */
#pragma once

#include "../formats/floats.h"
#include "../formats/planes.h"

/* out[token][row] = the sum over columns of weights * x[token], added to `out` if `resume`. */
typedef struct {
    const uint8_t *weights;
    int panels; /* an even number for a lone token */
    size_t panel_bytes;
    int columns;
    ptrdiff_t ahead; /* each load prefetches what lies this many bytes on */
    const float *x;
    size_t x_stride;
    float *out;
    size_t out_stride;
    int tokens;
    bool resume;
} float_product;

enum { MOST_FLOAT_VECTORS = LONE_TOKEN_PANELS * PANEL_VECTORS };

#ifdef HAS_FMA_BY_LANE
/* Adds LANES columns of a panel to the sums from `first_vector` on. A lane of `inputs` serves each.
 */
INLINE void add_columns(float_format format, const uint8_t *panel, const vfloat inputs[],
                        int tokens, int first_vector, vfloat sums[][MOST_FLOAT_VECTORS]) {
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        vfloat column[PANEL_VECTORS];
        load_column(format, panel + float_panel_bytes(format, lane), column);
        UNROLL for (int i = 0; i < tokens * PANEL_VECTORS; i++) {
            const int t = i % tokens, v = i / tokens;
            vfloat *sum = &sums[t][first_vector + v];
            *sum = vf_fma_by_lane(column[v], inputs[t], lane, *sum);
        }
    }
}
#endif

INLINE void float_tile(float_format format, const float_product *product, int first_panel,
                       int panels, int first_token, int tokens) {
    const uint8_t *weights = product->weights + first_panel * product->panel_bytes;
    const float *x = product->x + first_token * product->x_stride, *end = x + product->columns;
    float *out = product->out + first_token * product->out_stride + first_panel * JM_PANEL;
    const size_t panel_bytes = product->panel_bytes, x_stride = product->x_stride;
    const size_t out_stride = product->out_stride;
    const ptrdiff_t ahead = product->ahead;
    const int vectors = panels * PANEL_VECTORS;
    /* A page's panels are adjacent, and a column of four is one cache line. So one prefetch that
     * runs straight through them does the work of four. */
    const uint8_t *upcoming = weights + ahead;

    vfloat sums[FLOAT_TILE_TOKENS][MOST_FLOAT_VECTORS];
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[t][v] = product->resume ? vf_load(out + t * out_stride + v * LANES) : vf_splat(0);
        }
    }
#ifdef HAS_FMA_BY_LANE
    NO_UNROLL for (int steps = product->columns / LANES; steps > 0; steps--) {
        const int step_bytes = float_panel_bytes(format, LANES);
        vfloat inputs[FLOAT_TILE_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) { inputs[t] = vf_load(x + t * x_stride); }
        UNROLL for (int p = 0; p < panels; p++) {
            const uint8_t *panel = weights + p * panel_bytes;
            UNROLL for (int line = 0; line < step_bytes; line += CACHE_LINE) {
                if (format != F32 || tokens < FLOAT_TILE_TOKENS)
                    __builtin_prefetch(panel + ahead + line);
            }
            add_columns(format, panel, inputs, tokens, p * PANEL_VECTORS, sums);
        }
        x += LANES;
        weights += step_bytes;
    }
#endif
    for (; x < end; x++, weights += float_panel_bytes(format, 1)) {
        vfloat column[MOST_FLOAT_VECTORS];
        if (format == INT8) {
            __builtin_prefetch(upcoming);
            upcoming += float_panel_bytes(format, panels);
        }
        UNROLL for (int v = 0; v < vectors; v++) {
            const uint8_t *panel = weights + v / PANEL_VECTORS * panel_bytes;
            /* Full tiles of F32 mostly read what was just widened. */
            if (v % PANEL_VECTORS == 0 && format != INT8 &&
                (format != F32 || tokens < FLOAT_TILE_TOKENS))
                __builtin_prefetch(panel + ahead);
            column[v] =
                load_weights(format, panel + v % PANEL_VECTORS * LANES * float_bytes(format));
        }
        UNROLL for (int t = 0; t < tokens; t++) {
            const vfloat input = vf_splat(x[t * x_stride]);
            UNROLL for (int v = 0; v < vectors; v++) {
                sums[t][v] = vf_fma(column[v], input, sums[t][v]);
            }
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            vf_store(out + t * out_stride + v * LANES, sums[t][v]);
        }
    }
}

INLINE void float_tiles(float_format format, const float_product *product, int first_panel,
                        int panels) {
    for (int token = 0; token < product->tokens; token += FLOAT_TILE_TOKENS) {
        const int left = min_int(FLOAT_TILE_TOKENS, product->tokens - token);
        CALL_WITH_SIZE(left, FLOAT_TILE_TOKENS, float_tile, format, product, first_panel, panels,
                       token);
    }
}

INLINE void multiply_floats(float_format format, const float_product *product) {
    int panel = 0;
    /* A lone token needs more panels than a tile has to hide the latency of an fma. */
    if (product->tokens == 1 && (int)LONE_TOKEN_PANELS > FLOAT_TILE_PANELS) {
        for (; panel + LONE_TOKEN_PANELS <= product->panels; panel += LONE_TOKEN_PANELS)
            float_tile(format, product, panel, LONE_TOKEN_PANELS, 0, 1);
        for (; LONE_TOKEN_PANELS > 2 && panel < product->panels; panel += 2)
            float_tile(format, product, panel, 2, 0, 1);
        return;
    }
    for (; panel + FLOAT_TILE_PANELS <= product->panels; panel += FLOAT_TILE_PANELS)
        float_tiles(format, product, panel, FLOAT_TILE_PANELS);
    if (FLOAT_TILE_PANELS > 2 && panel + 2 <= product->panels)
        float_tiles(format, product, panel, 2);
    if (FLOAT_TILE_PANELS > 1 && product->panels % 2)
        float_tiles(format, product, product->panels - 1, 1);
}

OUTLINE void multiply_f32(const float_product *product) { multiply_floats(F32, product); }

INLINE void widen_panel(float_format format, const uint8_t *from, int columns, ptrdiff_t ahead,
                        float *to) {
    for (int column = 0; column < columns; column++, to += JM_PANEL) {
        __builtin_prefetch(from + ahead);
#ifdef HAS_FMA_BY_LANE
        vfloat values[PANEL_VECTORS];
        load_column(format, from, values);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) { vf_store(to + v * LANES, values[v]); }
#else
        for (int row = 0; row < JM_PANEL; row += LANES)
            vf_store(to + row, load_weights(format, from + row * float_bytes(format)));
#endif
        from += float_panel_bytes(format, 1);
    }
}

/* Converting competes with the fmas, so for many tokens it is done once, ahead of them. */
INLINE void multiply_narrow(float_format format, const float_product *product) {
    if (product->tokens <= MOST_UNWIDENED_TOKENS) {
        multiply_floats(format, product);
        return;
    }
    float wide[WIDENED_FLOATS] ALIGNED;
    float_product piece = *product;
    piece.weights = (const uint8_t *)wide;
    piece.ahead = 0;
    for (int panel = 0; panel < product->panels; panel += piece.panels) {
        piece.panels = min_int(max_int(2, FLOAT_TILE_PANELS), product->panels - panel);
        piece.out = product->out + panel * JM_PANEL;
        const int most_columns = WIDENED_FLOATS / JM_PANEL / piece.panels;
        piece.panel_bytes = float_panel_bytes(F32, most_columns);
        int column = 0;
        do {
            piece.columns = min_int(most_columns, product->columns - column);
            piece.x = product->x + column;
            piece.resume = product->resume || column > 0;
            for (int p = 0; p < piece.panels; p++)
                widen_panel(format,
                            product->weights + (panel + p) * product->panel_bytes +
                                float_panel_bytes(format, column),
                            piece.columns, product->ahead, wide + p * most_columns * JM_PANEL);
            multiply_f32(&piece);
            column += most_columns;
        } while (column < product->columns);
    }
}

OUTLINE void multiply_f16(const float_product *product) { multiply_narrow(F16, product); }
OUTLINE void multiply_bf16(const float_product *product) { multiply_narrow(BF16, product); }
OUTLINE void multiply_int8(const float_product *product) { multiply_narrow(INT8, product); }

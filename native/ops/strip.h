/* A strip of any matrix times a batch: picks the kernel by format, and by the input's form. */
#pragma once

#include "../formats/all.h"
#include "channel_strip.h"
#include "dequantize.h"
#include "float_strip.h"
#include "quant_strip.h"

typedef struct {
    const quant_format *format;
    void (*multiply)(const quant_product *product);
    void (*dequantize)(const uint8_t *chunk, int columns, int first_row, int end_row,
                       float (*out)[JM_PANEL]);
} quant_kernels;

#define DEFINE_QUANT_KERNELS(FORMAT)                                                               \
    static void multiply_##FORMAT(const quant_product *product) {                                  \
        multiply_quant(&FORMAT, product);                                                          \
    }                                                                                              \
    static void dequantize_##FORMAT(const uint8_t *chunk, int columns, int first_row, int end_row, \
                                    float (*out)[JM_PANEL]) {                                      \
        dequantize_panel(&FORMAT, chunk, columns, first_row, end_row, out);                        \
    }
EACH_QUANT_FORMAT(DEFINE_QUANT_KERNELS)

#define QUANT_ENTRY(FORMAT) {&FORMAT, multiply_##FORMAT, dequantize_##FORMAT},
static const quant_kernels QUANT_KERNELS[] = {EACH_QUANT_FORMAT(QUANT_ENTRY)};

static void (*const FLOAT_KERNELS[])(const float_product *) = {
    [F32] = multiply_f32, [F16] = multiply_f16, [BF16] = multiply_bf16};

static void unpack_per_channel(const uint8_t *chunk, int columns, int first_row, int end_row,
                               float (*out)[JM_PANEL]) {
    dequantize_panel(&PER_CHANNEL, chunk, columns, first_row, end_row, out);
}

/* These leave the row scales to their caller. */
static const quant_kernels PER_CHANNEL_KERNELS = {&PER_CHANNEL, NULL, unpack_per_channel};

/* NULL for a float matrix. */
INLINE const quant_kernels *quant_kernels_of(const jm_matrix *matrix) {
    if (matrix->row_scales)
        return &PER_CHANNEL_KERNELS;
    return matrix->format < FLOAT_FORMATS ? NULL : &QUANT_KERNELS[matrix->format - FLOAT_FORMATS];
}

/* The bytes of a panel that come before `column`. */
INLINE size_t bytes_before(const jm_matrix *matrix, int column) {
    const quant_kernels *quant = quant_kernels_of(matrix);
    return quant ? quant_panel_bytes(quant->format, column)
                 : float_panel_bytes((float_format)matrix->format, column);
}

/* out[token][0..31] = rows [32 * index, 32 * index + 32) of the matrix, times in[token]. */
static void multiply_strip(const jm_matrix *matrix, int index, const jm_value *in, int tokens,
                           float (*out)[JM_STRIP], uint8_t stage[STAGE_BYTES]) {
    const quant_kernels *quant = quant_kernels_of(matrix);
    const size_t panel_bytes = bytes_before(matrix, matrix->columns);
    const uint8_t *strip = matrix->panels + 2 * panel_bytes * index;
    if (matrix->row_scales) {
        const jm_value by_row = {.blocks = in->row_blocks};
        multiply_per_channel(&(quant_product){strip, matrix->columns, &by_row, tokens, out, stage},
                             matrix->row_scales + index * JM_STRIP);
        return;
    }
    if (quant && in->blocks) {
        quant->multiply(&(quant_product){strip, matrix->columns, in, tokens, out, stage});
        return;
    }
    for (int column = 0; column < matrix->columns; column += JM_CHUNK) {
        float_product product = {
            .weights = strip + bytes_before(matrix, column),
            .panel_bytes = panel_bytes,
            .columns = min_int(JM_CHUNK, matrix->columns - column),
            .x = in->floats + column,
            .x_stride = in->stride,
            .out = *out,
            .out_stride = JM_STRIP,
            .tokens = tokens,
            .resume = column > 0,
        };
        if (quant) {
            for (int p = 0; p < 2; p++)
                quant->dequantize(product.weights + p * panel_bytes, product.columns, 0, JM_PANEL,
                                  (float (*)[JM_PANEL])stage + p * JM_CHUNK);
            product.weights = stage;
            product.panel_bytes = float_panel_bytes(F32, JM_CHUNK);
        }
        FLOAT_KERNELS[quant ? F32 : matrix->format](&product);
    }
}

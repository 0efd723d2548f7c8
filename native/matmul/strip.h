/* Strips of any matrix times a batch: picks the kernel by format, and by the input's form. */
#pragma once

#include "../formats/all.h"
#include "floats.h"
#include "per_channel.h"
#include "quantized.h"

/* Writes `columns` columns from `chunk` on as an F32 panel, in rows [first_row, end_row) or more.
 * The floats have the bits that gguf.quants.dequantize gives. */
INLINE void dequantize_panel(const quant_format *format, const uint8_t *chunk, int columns,
                             int first_row, int end_row, float (*out)[JM_PANEL]) {
    for (int b = 0; b < columns / JM_BLOCK; b++, out += JM_BLOCK) {
        const block_place at = place_block(format, b);
        for (int row = first_row / LANES * LANES; row < end_row; row += LANES) {
            vbytes quads[BLOCK_QUADS];
            read_codes(format, find_block(chunk, at, row), quads);
            block_scales scales = read_scales(format, find_block(chunk, at, row));
            for (int q = 0; q < BLOCK_QUADS; q++) {
                vfloat scale = scales.scale, minimum = scales.minimum;
                if (format->has_second_scale) {
                    scale = q < 4 ? scale : scales.second_scale;
                } else if (format->has_half_scales) {
                    scale *= vf_from_int(scales.half_scales[q / 4]);
                    minimum = q < 4 ? minimum : scales.second_minimum;
                }
                UNROLL for (int i = 0; i < 4; i++) {
                    vfloat weight =
                        scale * vf_from_int(vb_signed_byte(quads[q], i) - format->zero_point);
                    vf_store(&out[4 * q + i][row], format->has_minimum ? weight + minimum : weight);
                }
            }
        }
    }
}

typedef void dequantizer(const uint8_t *chunk, int columns, int first_row, int end_row,
                         float (*out)[JM_PANEL]);

typedef struct {
    const quant_format *format;
    dequantizer *dequantize;
} quant_reader;

#define DEFINE_DEQUANTIZER(FORMAT)                                                                 \
    static void dequantize_##FORMAT(const uint8_t *chunk, int columns, int first_row, int end_row, \
                                    float (*out)[JM_PANEL]) {                                      \
        dequantize_panel(&FORMAT, chunk, columns, first_row, end_row, out);                        \
    }
EACH_QUANT_FORMAT(DEFINE_DEQUANTIZER)
DEFINE_DEQUANTIZER(PER_CHANNEL) /* It leaves the row scales to its caller. */

#define QUANT_READER(FORMAT) {&FORMAT, dequantize_##FORMAT},
static const quant_reader QUANT_READERS[] = {EACH_QUANT_FORMAT(QUANT_READER)
                                                 QUANT_READER(PER_CHANNEL)};

INLINE int strip_slot(const jm_matrix *matrix) {
    return matrix->row_scales ? PER_CHANNEL_SLOT : matrix->format;
}

/* NULL for a float matrix. */
INLINE const quant_reader *quant_reader_of(const jm_matrix *matrix) {
    const int slot = strip_slot(matrix);
    return slot < FLOAT_FORMATS ? NULL : &QUANT_READERS[slot - FLOAT_FORMATS];
}

/* The bytes of a panel that come before `column`. */
INLINE size_t bytes_before(const jm_matrix *matrix, int column) {
    const quant_reader *quant = quant_reader_of(matrix);
    return quant ? quant_panel_bytes(quant->format, column)
                 : float_panel_bytes((float_format)matrix->format, column);
}

/* Float activations go by a chunk at a time. Quantized weights are widened for them first. */
static void multiply_float_inputs(int format, const strip_product *product) {
    const jm_matrix shape = {.format = format};
    const quant_reader *quant = quant_reader_of(&shape);
    const size_t panel_bytes = bytes_before(&shape, product->columns);
    for (int s = 0; s < product->strip_count; s++) {
        for (int column = 0; column < product->columns; column += JM_CHUNK) {
            float_product chunk = {
                .weights = product->strips[s].panels + bytes_before(&shape, column),
                .panels = 2,
                .panel_bytes = panel_bytes,
                .ahead = quant ? 0 : FLOAT_PREFETCH_BYTES,
                .columns = min_int(JM_CHUNK, product->columns - column),
                .x = product->in->floats + column,
                .x_stride = product->in->stride,
                .out = *product->strips[s].out,
                .out_stride = JM_STRIP,
                .tokens = product->tokens,
                .resume = column > 0,
            };
            if (quant) {
                for (int p = 0; p < 2; p++)
                    quant->dequantize(chunk.weights + p * panel_bytes, chunk.columns, 0, JM_PANEL,
                                      (float (*)[JM_PANEL])product->stage + p * JM_CHUNK);
                chunk.weights = product->stage;
                chunk.panel_bytes = float_panel_bytes(F32, JM_CHUNK);
            }
            (format == F16 ? multiply_f16 : format == BF16 ? multiply_bf16 : multiply_f32)(&chunk);
        }
    }
}

/* ---- The shared kernels for the table's strip slots ---- */

static void multiply_F32(const strip_product *product) { multiply_float_inputs(F32, product); }
static void multiply_F16(const strip_product *product) { multiply_float_inputs(F16, product); }
static void multiply_BF16(const strip_product *product) { multiply_float_inputs(BF16, product); }

#define DEFINE_STRIP_KERNEL(FORMAT)                                                                \
    static void multiply_##FORMAT(const strip_product *product) {                                  \
        multiply_quant(&FORMAT, product);                                                          \
    }
EACH_QUANT_FORMAT(DEFINE_STRIP_KERNEL)

#define SHARED_SLOT(FORMAT) .strips[FORMAT##_SLOT] = multiply_##FORMAT,
#define SHARED_STRIP_KERNELS                                                                       \
    .strips[F32] = multiply_F32, .strips[F16] = multiply_F16, .strips[BF16] = multiply_BF16,       \
    EACH_QUANT_FORMAT(SHARED_SLOT).strips[PER_CHANNEL_SLOT] = multiply_per_channel

/* ---- From a matrix to its slot ---- */

/* out[token][0..31] = rows [32 * index, 32 * index + 32) of the matrix, times in[token]. */
typedef struct {
    const jm_matrix *matrix;
    int index;
    float (*out)[JM_STRIP];
} matrix_strip;

/* `step` is the number of this matrix's strips that are multiplied together. */
INLINE weight_strip find_strip(matrix_strip strip, int step) {
    const jm_matrix *matrix = strip.matrix;
    const size_t strip_bytes = 2 * bytes_before(matrix, matrix->columns);
    return (weight_strip){
        .panels = matrix->panels + strip.index * strip_bytes,
        .to_next = step * strip_bytes,
        .row_scales = matrix->row_scales ? matrix->row_scales + strip.index * JM_STRIP : NULL,
        .out = strip.out,
    };
}

/* Strips of one format go to their kernel together. All have the same number of columns. */
static void multiply_strips(const matrix_strip strips[], int count, const jm_value *in, int tokens,
                            op_context context) {
    const int step = strips[0].matrix == strips[count - 1].matrix ? count : 1;
    for (int s = 0; s < count;) {
        const int slot = strip_slot(strips[s].matrix);
        const jm_value by_row = {.blocks = in->row_blocks};
        strip_product product = {.columns = strips[s].matrix->columns,
                                 .in = slot == PER_CHANNEL_SLOT ? &by_row : in,
                                 .tokens = tokens,
                                 .stage = ((matmul_scratch *)context.scratch)->stage};
        for (; s < count && strip_slot(strips[s].matrix) == slot; s++)
            product.strips[product.strip_count++] = find_strip(strips[s], step);
        if (slot >= FLOAT_FORMATS && !product.in->blocks)
            multiply_float_inputs(slot, &product);
        else
            context.kernels->strips[slot](&product);
    }
}

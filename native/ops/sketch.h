/* The sketch: a 2-bit copy of an output head, which finds the few panels that hold the best logits.
 * It only ever feeds a guess, so no logit depends on anything here.
 *
 *     weight = scale * (code - 1.5)
 *     panel    16 scales:f32 | block 0: 2 planes | block 1: 2 planes | ...
 *
 * Rows and activations have one scale each, so a row's sum is an integer until its end. */
#pragma once

#include "matmul.h"
#include "reduce.h"

enum { SKETCH_SCALE_BYTES = JM_PANEL * sizeof(float), SKETCH_BLOCK_BYTES = 2 * PLANE_BYTES };

static const float MIDDLE_CODE = 1.5f;
static const quant_format SKETCH_CODES = {.blocks = 1, .bits = 2};

/* ---- Making it. A unit is a panel. ---- */

/* Writes up to a chunk of a panel's columns as floats. */
static void widen_chunk(const jm_matrix *matrix, int panel, int column, int columns,
                        float (*out)[JM_PANEL]) {
    const uint8_t *chunk = matrix->panels + panel * bytes_before(matrix, matrix->columns) +
                           bytes_before(matrix, column);
    const quant_reader *quant = quant_reader_of(matrix);
    if (quant) {
        quant->dequantize(chunk, columns, 0, JM_PANEL, out);
        return;
    }
    const float_format format = (float_format)matrix->format;
    for (int i = 0; i < columns * JM_PANEL; i += LANES)
        vf_store(&out[i / JM_PANEL][i % JM_PANEL],
                 load_weights(format, chunk + i * float_bytes(format)));
}

/* What has been summed so far over LANES rows. */
typedef struct {
    vfloat inverse_step;
    vfloat squares;  /* of the weights */
    vfloat products; /* of the weights and their levels */
} row_fit;

/* Centres and scales LANES rows in place, and returns the sums of their squares. */
INLINE vfloat standardize(const jm_sketch *sketch, vfloat row_scales, int column, int columns,
                          float *weights) {
    vfloat squares[4] = {0};
    for (int i = 0; i < columns; i += 4) {
        UNROLL for (int j = 0; j < 4; j++) {
            float *at = weights + (i + j) * JM_PANEL;
            const vfloat centred = vf_load(at) * row_scales - sketch->centres[column + i + j];
            const vfloat weight = centred * sketch->factors[column + i + j];
            vf_store(at, weight);
            squares[j] += weight * weight;
        }
    }
    return (squares[0] + squares[1]) + (squares[2] + squares[3]);
}

/* Within 4%, by halving the exponent. That is close enough for a step, and needs no libm. */
INLINE vfloat rough_inverse_root(vfloat value) {
    return vf_from_bits(0x5F3759DF - (vi_bits(value) >> 1 & 0x3FFFFFFF));
}

/* Codes 16 columns of LANES rows into one plane. */
INLINE void encode_plane(const float *weights, row_fit *fit, uint8_t *plane) {
    typedef uint32_t unsigned_lanes __attribute__((vector_size(sizeof(vint))));
    unsigned_lanes lanes = {0};
    vfloat products[4] = {0};
    UNROLL for (int i = 0; i < 16; i++) {
        const vfloat weight = vf_load(weights + i * JM_PANEL);
        const vfloat exact = weight * fit->inverse_step + MIDDLE_CODE;
        /* The addition rounds, and leaves the integer in the lowest bits. */
        const vfloat rounded = vf_min(vf_max(exact, vf_splat(0)), vf_splat(3)) + 0x1.8p23f;
        const vint code = vi_bits(rounded) & 3;
        lanes |= (unsigned_lanes)code << (i % 4 * 8 + i / 4 * 2);
        products[i % 4] += weight * (vf_from_int(code) - MIDDLE_CODE);
    }
    fit->products += (products[0] + products[1]) + (products[2] + products[3]);
    memcpy(plane, &lanes, sizeof lanes);
}

static void sketch_panel(const jm_sketch *sketch, int panel, float (*stage)[JM_PANEL]) {
    const jm_matrix *head = &sketch->head;
    uint8_t *out = sketch->sketch + panel * sketch_panel_bytes(head->columns);
    row_fit fits[PANEL_VECTORS] = {0};
    for (int column = 0; column < head->columns; column += JM_CHUNK) {
        const int columns = min_int(JM_CHUNK, head->columns - column);
        uint8_t *planes = out + SKETCH_SCALE_BYTES + column / JM_BLOCK * SKETCH_BLOCK_BYTES;
        widen_chunk(head, panel, column, columns, stage);
        for (int row = 0; row < JM_PANEL; row += LANES) {
            row_fit *fit = &fits[row / LANES];
            const vfloat row_scales =
                head->row_scales ? vf_load(head->row_scales + panel * JM_PANEL + row) : vf_splat(1);
            fit->squares += standardize(sketch, row_scales, column, columns, &stage[0][row]);
            /* For Gaussian weights, the best step between four levels is their deviation. The first
             * chunk is sample enough, so the head is read only once. */
            if (column == 0)
                fit->inverse_step = rough_inverse_root(fit->squares / (float)columns);
            for (int i = 0; i < columns; i += 16)
                encode_plane(&stage[i][row], fit, planes + i / 16 * PLANE_BYTES + 4 * row);
        }
    }
    /* This scale leaves a row's score unbiased. Least squares would shrink the rows that fit worst.
     */
    for (int v = 0; v < PANEL_VECTORS; v++)
        vf_store((float *)out + v * LANES,
                 fits[v].squares / vf_max(fits[v].products, vf_splat(0x1p-100f)));
}

static void run_sketch(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    for (int panel = first; panel < end; panel++)
        sketch_panel(&op->sketch, panel, context.scratch);
}

/* ---- Scoring the vocabulary. A unit is a strip. ---- */

INLINE vint add_sketch_quad(vint sums, const uint8_t *planes, const jm_block *input, int quad) {
    const vbytes codes = unpack_quad(2, planes, quad);
#ifdef HAS_LANE_DOTS
    return add_quad(&SKETCH_CODES, sums, codes, input, quad, true);
#else
    UNROLL for (int i = 0; i < 4; i++) {
        sums += vb_signed_byte(codes, i) * input->codes[4 * quad + i];
    }
    return sums;
#endif
}

INLINE vint end_sketch_run(vint sums, const jm_block *input) {
#ifdef HAS_LANE_DOTS
    return end_run(&SKETCH_CODES, sums, vi_splat(1), input);
#else
    return sums;
#endif
}

/* Each plane has sums of its own. That doubles the chains in flight, and lets a whole chunk fit the
 * 16 bits that AVX2 adds in: 8 blocks * 8 columns * 3 * 127. */
INLINE void score_chunk(const uint8_t *blocks, size_t panel_bytes, const jm_block *inputs,
                        int count, vint totals[STRIP_VECTORS]) {
    vint sums[2][STRIP_VECTORS] = {0};
    NO_UNROLL for (int b = 0; b < count; b++, blocks += SKETCH_BLOCK_BYTES) {
        UNROLL for (int i = 0; i < 4; i++) {
            __builtin_prefetch(blocks + (2 + i / 2) * panel_bytes + i % 2 * PLANE_BYTES);
        }
        UNROLL for (int i = 0; i < BLOCK_QUADS * STRIP_VECTORS; i++) {
            const int quad = i / STRIP_VECTORS, v = i % STRIP_VECTORS;
            const uint8_t *planes =
                blocks + v / PANEL_VECTORS * panel_bytes + v % PANEL_VECTORS * sizeof(vbytes);
            sums[quad / 4][v] = add_sketch_quad(sums[quad / 4][v], planes, &inputs[b], quad);
        }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        totals[v] += end_sketch_run(sums[0][v], inputs) + end_sketch_run(sums[1][v], inputs);
    }
}

static void run_score(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_score *score = &op->score;
    const jm_block *inputs = score->in.row_blocks; /* One row's blocks lie in order. */
    const int blocks = score->in.width / JM_BLOCK;
    const size_t panel_bytes = sketch_panel_bytes(score->in.width);
    float offset = 0;
    for (int b = 0; b < blocks; b++)
        offset += MIDDLE_CODE * inputs[b].scaled_sum;

    for (int strip = first; strip < end; strip++) {
        const uint8_t *panels = score->sketch + 2 * strip * panel_bytes;
        vint totals[STRIP_VECTORS] = {0};
        __builtin_prefetch(panels + 2 * panel_bytes);
        __builtin_prefetch(panels + 3 * panel_bytes);
        for (int b = 0; b < blocks; b += CHUNK_BLOCKS)
            score_chunk(panels + SKETCH_SCALE_BYTES + b * SKETCH_BLOCK_BYTES, panel_bytes,
                        inputs + b, min_int(CHUNK_BLOCKS, blocks - b), totals);
        UNROLL for (int p = 0; p < 2; p++) {
            const float *scales = (const float *)(panels + p * panel_bytes);
            reduction rows;
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                const vfloat dot = vf_from_int(totals[p * PANEL_VECTORS + v]) * inputs->scale;
                rows.vectors[v] = (dot - offset) * vf_load(scales + v * LANES);
            }
            score->scores[2 * strip + p] = reduce_max(rows);
        }
    }
}

_Static_assert((int)VIRTUAL_LANES == JM_PANEL, "a panel's rows must be one reduction");

/* ---- The real logits of some panels. A unit is two of them, which are copied together to make a
 * strip for the head's own kernel. ---- */

static void run_shortlist(const jm_op *op, const jm_call *call, int first, int end,
                          op_context context) {
    const jm_shortlist *list = &op->shortlist;
    const jm_matrix *head = &list->head;
    const size_t panel_bytes = bytes_before(head, head->columns);
    uint8_t *copies = (uint8_t *)context.scratch + jm_scratch_bytes(1);
    float row_scales[JM_STRIP];
    const jm_matrix pair = {copies, head->format, JM_STRIP, head->columns,
                            head->row_scales ? row_scales : NULL};
    float (*sums)[JM_STRIP] = ((matmul_scratch *)context.scratch)->sums;

    for (int unit = first; unit < end; unit++) {
        for (int p = 0; p < 2; p++) {
            const size_t panel = list->panels[2 * unit + p];
            memcpy(copies + p * panel_bytes, head->panels + panel * panel_bytes, panel_bytes);
            if (head->row_scales)
                memcpy(row_scales + p * JM_PANEL, head->row_scales + panel * JM_PANEL,
                       sizeof(float[JM_PANEL]));
        }
        multiply_strips(&(matrix_strip){&pair, 0, sums}, 1, &list->in, 1, context);
        vfloat values[BLOCK_VECTORS];
        load_block(sums[0], values);
        scale_and_cap(list->scale, list->softcap, values);
        write_block(&(jm_value){.floats = list->logits}, 1, 0, unit, values);
    }
}

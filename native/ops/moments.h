/* The second moments of a matrix's inputs, which guide its quantization. Rows add in ascending
 * order, so the sums do not depend on the batch. */
#pragma once

#include "../matmul/floats.h"
#include "experts.h"

enum { MOMENT_ROWS = 128 };

/* Some rows of a chunk, transposed twice over: as panels of weights, and as a batch. */
typedef struct {
    float panels[JM_CHUNK / JM_PANEL][MOMENT_ROWS][JM_PANEL];
    float columns[JM_CHUNK][MOMENT_ROWS];
} moment_scratch;

_Static_assert(sizeof(moment_scratch) <= STAGE_BYTES, "it must fit the scratch");

static void add_products(const jm_moments *moments, int chunk, int first_row, int rows,
                         moment_scratch *scratch) {
    const int width = min_int(JM_CHUNK, moments->in.stride - chunk * JM_CHUNK);
    for (int row = 0; row < rows; row++) {
        const float *x = row_floats(&moments->in, first_row + row) + chunk * JM_CHUNK;
        for (int i = 0; i < width; i += JM_PANEL)
            memcpy(scratch->panels[i / JM_PANEL][row], x + i, sizeof(float[JM_PANEL]));
    }
    for (int i = 0; i < width; i++)
        for (int row = 0; row < rows; row++)
            scratch->columns[i][row] = scratch->panels[i / JM_PANEL][row][i % JM_PANEL];
    for (int i = 0; i < width; i += JM_STRIP)
        multiply_f32(&(float_product){
            .weights = (const uint8_t *)scratch->panels,
            .panels = (i + JM_STRIP) / JM_PANEL,
            .panel_bytes = sizeof *scratch->panels,
            .columns = rows,
            .x = scratch->columns[i],
            .x_stride = MOMENT_ROWS,
            .out = moments->sums + ((size_t)chunk * JM_CHUNK + i) * JM_CHUNK,
            .out_stride = JM_CHUNK,
            .tokens = JM_STRIP,
            .resume = true,
        });
}

static void add_squares(const jm_moments *moments, jm_bucket bucket) {
    float *sums = moments->sums + (size_t)bucket.expert * moments->in.stride;
    for (int slot = bucket.first; slot < bucket.first + bucket.count; slot++) {
        for (int i = 0; i < moments->in.stride; i += LANES) {
            const vfloat x = vf_load(row_floats(&moments->in, slot) + i);
            vf_store(sums + i, vf_fma(x, x, vf_load(sums + i)));
        }
    }
}

/* A unit is a chunk of columns, or with routes a bucket. */
static void run_moments(const jm_op *op, const jm_call *call, int first, int end,
                        op_context context) {
    const jm_moments *moments = &op->moments;
    for (int unit = first; unit < end; unit++) {
        if (moments->routes) {
            add_squares(moments, moments->routes->buckets[unit]);
            continue;
        }
        for (int row = 0; row < call->row_count; row += MOMENT_ROWS)
            add_products(moments, unit, row, min_int(MOMENT_ROWS, call->row_count - row),
                         context.scratch);
    }
}

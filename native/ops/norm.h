/* RMS normalization. A unit is a row. */
#pragma once

#include "quantize.h"
#include "reduce.h"

/* x is zero from `width` up to its padded size. */
INLINE float inverse_rms(const float *x, int width, float epsilon) {
    reduction squares = start_reduction(0);
    for (int i = 0; i < width; i += VIRTUAL_LANES) {
        UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) {
            vfloat value = vf_load(x + i + v * LANES);
            squares.vectors[v] = vf_fma(value, value, squares.vectors[v]);
        }
    }
    float sum = reduce_sum(squares);
    /* The last term turns an overflow into NaN, where it would give a row of zeros. */
    return 1.0f / __builtin_sqrtf(sum / (float)width + epsilon) + (sum - sum);
}

static void run_norm(const jm_op *op, const jm_call *call, int first, int end, void *scratch) {
    const jm_norm *norm = &op->norm;
    for (int row = first; row < end; row++) {
        const float *x = row_floats(&norm->in, row);
        float scale = inverse_rms(x, norm->in.width, norm->epsilon);
        for (int i = 0; i < norm->in.stride; i += JM_BLOCK) {
            vfloat values[BLOCK_VECTORS];
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
                values[v] =
                    vf_load(x + i + v * LANES) * scale * vf_load(norm->weight + i + v * LANES);
            }
            if (norm->accumulate)
                add_block(row_floats(&norm->out, row) + i, values);
            write_block(&norm->out, call->row_count, row, i / JM_BLOCK, values);
        }
    }
}

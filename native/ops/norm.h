/* RMS and layer normalization. A unit is a row. */
#pragma once

#include "quantize.h"
#include "reduce.h"

/* x is zero from `width` up to its padded size. */
INLINE float sum_of_squares(const float *x, int width) {
    reduction squares = start_reduction(0);
    for (int i = 0; i < width; i += VIRTUAL_LANES) {
        UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) {
            vfloat value = vf_load(x + i + v * LANES);
            squares.vectors[v] = vf_fma(value, value, squares.vectors[v]);
        }
    }
    return reduce_sum(squares);
}

INLINE float inverse_rms(const float *x, int width, float epsilon) {
    float sum = sum_of_squares(x, width);
    /* The last term turns an overflow into NaN, where it would give a row of zeros. */
    return 1.0f / __builtin_sqrtf(sum / (float)width + epsilon) + (sum - sum);
}

/* Copies a row to `out`, less its mean. */
static float *centre(const float *x, int width, const jm_value *out, int row) {
    reduction sums = start_reduction(0);
    for (int i = 0; i < width; i += VIRTUAL_LANES) {
        UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) {
            sums.vectors[v] += vf_load(x + i + v * LANES);
        }
    }
    const float mean = reduce_sum(sums) / (float)width;
    float *centred = row_floats(out, row);
    for (int i = 0; i < width; i += LANES)
        vf_store(centred + i, vf_load(x + i) - mean);
    clear_padding(out, row);
    return centred;
}

static void run_norm(const jm_op *op, const jm_call *call, int first, int end, op_context context) {
    const jm_norm *norm = &op->norm;
    for (int row = first; row < end; row++) {
        const float *x = row_floats(&norm->in, row);
        if (norm->bias)
            x = centre(x, norm->in.width, &norm->out, row);
        const int group = norm->group ? norm->group : norm->in.width;
        float scale = 0;
        for (int i = 0, next_group = 0; i < norm->in.stride; i += JM_BLOCK) {
            if (i == next_group) {
                scale = inverse_rms(x + i, group, norm->epsilon);
                next_group += group;
            }
            vfloat values[BLOCK_VECTORS];
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
                values[v] =
                    vf_load(x + i + v * LANES) * scale * vf_load(norm->weight + i + v * LANES);
            }
            if (norm->bias)
                add_block(norm->bias + i, values);
            if (norm->accumulate) {
                add_block(row_floats(&norm->out, row) + i, values);
                scale_block(norm->sum_scale, values);
            }
            write_block(&norm->out, call->row_count, row, i / JM_BLOCK, values);
        }
    }
}

/* Attention across depth: a row's own earlier states are the keys and the values. A unit is a row.
 */
#pragma once

#include "functions.h"
#include "quantize.h"
#include "reduce.h"

INLINE float dot_product(const float *a, const float *b, int count) {
    reduction sums = start_reduction(0);
    for (int i = 0; i < count; i += VIRTUAL_LANES) {
        UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) {
            const int at = i + v * LANES;
            sums.vectors[v] = vf_fma(vf_load(a + at), vf_load(b + at), sums.vectors[v]);
        }
    }
    return reduce_sum(sums);
}

static void run_blend(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_blend *blend = &op->blend;
    const int stride = blend->out.stride;
    for (int row = first; row < end; row++) {
        float weights[JM_MAX_STATES], top = -__builtin_inff(), total = 0;
        for (int s = 0; s < blend->count; s++) {
            weights[s] = dot_product(row_floats(&blend->states[s], row), blend->query, stride);
            top = weights[s] > top ? weights[s] : top;
        }
        for (int s = 0; s < blend->count; s++) {
            weights[s] = first_lane(vf_exp(vf_splat(weights[s] - top)));
            total += weights[s];
        }
        for (int i = 0; i < stride; i += JM_BLOCK) {
            vfloat sums[BLOCK_VECTORS] = {0};
            for (int s = 0; s < blend->count; s++) {
                const float *state = row_floats(&blend->states[s], row) + i;
                UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
                    sums[v] = vf_fma(vf_load(state + v * LANES), vf_splat(weights[s]), sums[v]);
                }
            }
            scale_block(1.0f / total, sums);
            write_block(&blend->out, call->row_count, row, i / JM_BLOCK, sums);
        }
    }
}

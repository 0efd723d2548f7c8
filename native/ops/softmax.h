/* Softmax without its division: for a page of attention scores, and for sampling. */
#pragma once

#include "functions.h"
#include "reduce.h"
#include "scratch.h"

/* Turns scores [first, end) into exp(score - maximum), and notes the maximum and the sum. Slots
 * outside that range add exactly zero, and a slot's lane depends on its position alone. */
INLINE void exponentiate(float scores[JM_PAGE], int first, int end, float *partial) {
    const int from = first / VIRTUAL_LANES * VIRTUAL_LANES;
    for (int i = from; i < first; i++)
        scores[i] = -__builtin_inff();
    for (int i = end; i % VIRTUAL_LANES; i++)
        scores[i] = -__builtin_inff();

    reduction maxima = start_reduction(-__builtin_inff()), sums = start_reduction(0);
    for (int i = from; i < end; i += VIRTUAL_LANES) {
        UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) {
            maxima.vectors[v] = vf_max(vf_load(scores + i + v * LANES), maxima.vectors[v]);
        }
    }
    const float maximum = reduce_max(maxima);
    for (int i = from; i < end; i += VIRTUAL_LANES) {
        UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) {
            vfloat weight = vf_exp(vf_load(scores + i + v * LANES) - maximum);
            vf_store(scores + i + v * LANES, weight);
            sums.vectors[v] += weight;
        }
    }
    partial[PARTIAL_MAX] = maximum;
    partial[PARTIAL_SUM] = reduce_sum(sums);
}

static void softmax_weights(const float *logits, int count, float top, float temperature,
                            float *weights) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        vf_store(weights + i, vf_exp((vf_load(logits + i) - top) / temperature));
    for (; i < count; i++)
        weights[i] = first_lane(vf_exp(vf_splat((logits[i] - top) / temperature)));
}

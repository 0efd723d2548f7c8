/* Rotary position embedding. */
#pragma once

#include "functions.h"

/* A unit is a row. Phases are integers that wrap at a full turn, so they lose nothing with
 * distance, and every layer with the same frequencies shares the result. */
static void run_angles(const jm_op *op, const jm_call *call, int first, int end, void *scratch) {
    const int size = op->angles.out.stride / 2;
    for (int row = first; row < end; row++) {
        float *cosines = row_floats(&op->angles.out, row), *sines = cosines + size;
        for (int i = 0; i < size; i += LANES) {
            int32_t phases[LANES], quarter_on[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                uint32_t phase = op->angles.frequencies[i + lane] * call->rows[row].position >> 32;
                phases[lane] = (int32_t)phase;
                quarter_on[lane] = (int32_t)(phase + (1u << 30));
            }
            vf_store(sines + i, vf_sine(vi_load(phases)) * op->angles.magnitude);
            vf_store(cosines + i, vf_sine(vi_load(quarter_on)) * op->angles.magnitude);
        }
    }
}

/* Turns each pair in the first `rotated` dimensions of a padded head. The first of a pair has the
 * negative frequency, so both compute x * cos + partner * sin. */
INLINE void rotate(float *head, int rotated, bool adjacent, const float *cosines,
                   const float *sines) {
    float partners[JM_MAX_HEAD] ALIGNED;
    if (adjacent) {
        for (int i = 0; i < rotated; i += 2) {
            partners[i] = head[i + 1];
            partners[i + 1] = head[i];
        }
    } else {
        memcpy(partners, head + rotated / 2, rotated / 2 * sizeof(float));
        memcpy(partners + rotated / 2, head, rotated / 2 * sizeof(float));
    }
    int i = 0;
    for (; i + LANES <= rotated; i += LANES)
        vf_store(head + i, vf_load(head + i) * vf_load(cosines + i) +
                               vf_load(partners + i) * vf_load(sines + i));
    for (; i < rotated; i++)
        head[i] = head[i] * cosines[i] + partners[i] * sines[i];
}

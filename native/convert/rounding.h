/* Rounds weights to their fitted grids: each to its nearest step, or with error feedback.
 *
 * A row's errors e cost e^T H e, where H holds the second moments of its inputs. As H = L^T D L,
 * with L unit lower triangular, that is the sum over k of D[k] * (L[k] e)^2. Term k depends only on
 * the columns up to k, so each column in turn takes the step that makes its own term smallest. This
 * is LDLQ (Chee et al., 2023), and equals GPTQ. Only moments within a chunk are used. */
#pragma once

#include "fitting.h"

enum { TOGETHER = 16 }; /* rows, across which the compiler vectorizes */

INLINE void round_to_nearest(const fitted_type *type, const float *x, const grids *fitted,
                             uint8_t codes[SUPERBLOCK]) {
    for (int half = 0; half < 2 * ACROSS; half++)
        for (int i = half * HALF_BLOCK; i < (half + 1) * HALF_BLOCK; i++)
            codes[i] = steps_of(x[i] - fitted->minimum[half], fitted->scale[half], type->lowest,
                                type->highest) -
                       type->lowest;
}

static void round_with_feedback(const fitted_type *type, float x[TOGETHER][SUPERBLOCK],
                                const grids fitted[TOGETHER], const int32_t *order,
                                const float *feedback, uint8_t codes[TOGETHER][SUPERBLOCK]) {
    float errors[SUPERBLOCK][TOGETHER] ALIGNED;
    for (int k = 0; k < SUPERBLOCK; k++, feedback += SUPERBLOCK) {
        float carried[TOGETHER] = {0};
        for (int j = 0; j < k; j++) {
            UNROLL for (int row = 0; row < TOGETHER; row++) {
                carried[row] += feedback[j] * errors[j][row];
            }
        }
        const int column = order[k], half = column / HALF_BLOCK;
        for (int row = 0; row < TOGETHER; row++) {
            const float scale = fitted[row].scale[half];
            const float weight = x[row][column] - fitted[row].minimum[half];
            const int step = steps_of(weight + carried[row], scale, type->lowest, type->highest);
            codes[row][column] = step - type->lowest;
            errors[k][row] = weight - scale * step;
        }
    }
}

void jm_factor_moments(double *moments) {
    double (*h)[SUPERBLOCK] = (double (*)[SUPERBLOCK])moments;
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    for (int k = SUPERBLOCK - 1; k > 0; k--) {
        for (int i = k - 1; i >= 0; i--) {
            const double share = h[k][i] / h[k][k];
            double *restrict row = h[i];
            const double *restrict last = h[k];
            for (int j = 0; j <= i; j++)
                row[j] -= share * last[j];
            h[k][i] = share;
        }
    }
    jm_restore_float_mode(&mode);
}

/* The Walsh-Hadamard transform, which spreads a few large values over many. */
#pragma once

#include "experts.h"
#include "quantize.h"

enum { SMALL_RUN = 64 };

/* Transforms each run of up to SMALL_RUN floats, which multiplies its length by sqrt(run). */
INLINE void mix_small_runs(float *x, int size, int run) {
    UNROLL for (int half = 1; half < SMALL_RUN; half *= 2) {
        for (int first = 0; half < run && first < size; first += 2 * half) {
            for (int i = first; i < first + half; i++) {
                const float a = x[i], b = x[i + half];
                x[i] = a + b;
                x[i + half] = a - b;
            }
        }
    }
}

OUTLINE void mix_run(float *x, int size) {
    mix_small_runs(x, size, JM_BLOCK);
    for (int half = JM_BLOCK; half < size; half *= 2) {
        for (int first = 0; first < size; first += 2 * half) {
            for (int i = first; i < first + half; i += LANES) {
                const vfloat a = vf_load(x + i), b = vf_load(x + i + half);
                vf_store(x + i, a + b);
                vf_store(x + i + half, a - b);
            }
        }
    }
}

INLINE void apply_signs(const float *signs, vfloat values[BLOCK_VECTORS]) {
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { values[v] *= vf_load(signs + v * LANES); }
}

/* For the run of a bucket's row that starts at column `first`. */
static void transform_run(const jm_hadamard *hadamard, jm_bucket bucket, int row, int first,
                          float *run) {
    const float *in = row_floats(&hadamard->in, bucket.first + row);
    const jm_value out = bucket_value(&hadamard->out, bucket);
    vfloat values[BLOCK_VECTORS];
    for (int i = 0; i < hadamard->size; i += JM_BLOCK) {
        const int block = (first + i) / JM_BLOCK;
        load_block(in + (hadamard->order ? hadamard->order[block] : block) * JM_BLOCK, values);
        if (!hadamard->inverse)
            apply_signs(hadamard->signs + first + i, values);
        write_block(&(jm_value){.floats = run}, 1, 0, i / JM_BLOCK, values);
    }
    mix_run(run, hadamard->size);
    const float scale = 1.0f / __builtin_sqrtf(hadamard->size);
    for (int i = 0; i < hadamard->size; i += JM_BLOCK) {
        load_block(run + i, values);
        scale_block(scale, values);
        if (hadamard->inverse)
            apply_signs(hadamard->signs + first + i, values);
        write_block(&out, bucket.count, row, (first + i) / JM_BLOCK, values);
    }
}

/* A unit is a row, or with routes a slot. */
static void run_hadamard(const jm_op *op, const jm_call *call, int first, int end,
                         op_context context) {
    const jm_hadamard *hadamard = &op->hadamard;
    for (int index = 0, unit = first; unit < end; index++) {
        const jm_bucket bucket = bucket_at(hadamard->routes, call, index);
        for (; unit < min_int(end, bucket.first + bucket.count); unit++)
            for (int column = 0; column < hadamard->in.width; column += hadamard->size)
                transform_run(hadamard, bucket, unit - bucket.first, column, context.scratch);
    }
}

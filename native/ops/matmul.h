/* Matrix products, and what is done to their results on the way out. A unit is a strip, whose
 * 32 rows are one block of the output, so quantizing never waits for another thread. With routes,
 * each bucket has all the strips of its own expert. */
#pragma once

#include "../matmul/strip.h"
#include "experts.h"
#include "functions.h"
#include "quantize.h"

INLINE void load_projected(float (*sums)[JM_STRIP], const jm_projection *part, int strip,
                           jm_bucket bucket, int row, vfloat values[BLOCK_VECTORS]) {
    load_block(sums[row], values);
    if (part->scales)
        scale_block(part->scales[bucket.expert], values);
    if (part->addend.floats)
        add_block(row_floats(&part->addend, bucket.first + row) + strip * JM_STRIP, values);
    if (part->bias)
        add_block(part->bias + (size_t)bucket.expert * padded(part->matrix.rows) + strip * JM_STRIP,
                  values);
}

/* The sums of one of the strips that are multiplied together. */
INLINE float (*strip_sums(op_context context, jm_bucket bucket, int nth)) [JM_STRIP] {
    return ((matmul_scratch *)context.scratch)->sums + nth * (bucket.count + JM_TILE_SLACK);
}

INLINE matrix_strip
    expert_strip(const jm_matrix *matrix, int strip, jm_bucket bucket, float (*out)[JM_STRIP]) {
    return (matrix_strip){matrix, bucket.expert * strip_count(matrix) + strip, out};
}

/* An activation is one long chain of instructions, and quantizing is another. In loops of their
 * own, the chains of several rows overlap. */
INLINE void activate_strip(jm_activation activation, const jm_projection *part, int strip,
                           jm_bucket bucket, float (*sums)[JM_STRIP]) {
    for (int row = 0; row < bucket.count; row++) {
        vfloat values[BLOCK_VECTORS];
        load_projected(sums, part, strip, bucket, row, values);
        UNROLL_4 for (int v = 0; v < BLOCK_VECTORS; v++) {
            vf_store(sums[row] + v * LANES, activate(activation, values[v]));
        }
    }
}

INLINE void scale_and_cap(float scale, float softcap, vfloat values[BLOCK_VECTORS]) {
    if (scale != 0)
        scale_block(scale, values);
    if (softcap != 0) {
        UNROLL_4 for (int v = 0; v < BLOCK_VECTORS; v++) {
            values[v] = soft_cap(values[v], softcap);
        }
    }
}

/* Returns false if the strip is checked, and not finite. */
INLINE bool write_strip(const jm_matmul *matmul, const jm_projection *part, int strip,
                        jm_bucket bucket, float (*sums)[JM_STRIP]) {
    const jm_value out = bucket_value(&part->out, bucket);
    if (matmul->activation != JM_IDENTITY)
        activate_strip(matmul->activation, part, strip, bucket, sums);
    vint magnitudes = vi_splat(0);
    for (int row = 0; row < bucket.count; row++) {
        vfloat values[BLOCK_VECTORS];
        prefetch_output(&out, bucket.count, row, strip);
        if (matmul->activation != JM_IDENTITY)
            load_block(sums[row], values);
        else
            load_projected(sums, part, strip, bucket, row, values);
        scale_and_cap(matmul->scale, matmul->softcap, values);
        if (matmul->accumulate)
            add_block(row_floats(&out, row) + strip * JM_STRIP, values);
        magnitudes = larger_magnitudes(magnitudes, values);
        write_block(&out, bucket.count, row, strip, values);
    }
    return !matmul->is_checked || vi_max_across(magnitudes) < 0x7F800000;
}

/* Neighbouring strips of a matrix go to the kernel in pairs. */
static void run_matmul(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    const jm_matmul *matmul = &op->matmul;
    const int all_strips = matmul_strips(matmul);
    for (int unit = first, count; unit < end; unit += count) {
        const jm_bucket bucket = bucket_at(matmul->routes, call, unit / all_strips);
        const jm_projection *part = matmul->parts;
        int strip = unit % all_strips;
        for (; strip >= strip_count(&part->matrix); part++)
            strip -= strip_count(&part->matrix);
        count = min_int(MOST_STRIPS, min_int(end - unit, strip_count(&part->matrix) - strip));

        matrix_strip strips[MOST_STRIPS];
        for (int s = 0; s < count; s++)
            strips[s] =
                expert_strip(&part->matrix, strip + s, bucket, strip_sums(context, bucket, s));
        const jm_value in = bucket_value(&matmul->in, bucket);
        multiply_strips(strips, count, &in, bucket.count, context);
        for (int s = 0; s < count; s++)
            if (!write_strip(matmul, part, strip + s, bucket, strips[s].out))
                __atomic_store_n(call->not_finite, 1, __ATOMIC_RELAXED);
    }
}

/* A strip of the gate and the same strip of the other matrix make a pair. */
static void run_gated(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_gated *gated = &op->gated;
    const int all_strips = strip_count(&gated->gate.matrix);
    for (int unit = first; unit < end; unit++) {
        const jm_bucket bucket = bucket_at(gated->routes, call, unit / all_strips);
        const int strip = unit % all_strips;
        float (*gates)[JM_STRIP] = strip_sums(context, bucket, 0);
        float (*ups)[JM_STRIP] = strip_sums(context, bucket, 1);
        const matrix_strip strips[] = {expert_strip(&gated->gate.matrix, strip, bucket, gates),
                                       expert_strip(&gated->up.matrix, strip, bucket, ups)};
        const jm_value in = bucket_value(&gated->in, bucket);
        multiply_strips(strips, 2, &in, bucket.count, context);

        const jm_value out = bucket_value(&gated->out, bucket);
        for (int row = 0; row < bucket.count; row++) {
            vfloat gate[BLOCK_VECTORS], values[BLOCK_VECTORS];
            prefetch_output(&out, bucket.count, row, strip);
            load_projected(gates, &gated->gate, strip, bucket, row, gate);
            load_projected(ups, &gated->up, strip, bucket, row, values);
            UNROLL_4 for (int v = 0; v < BLOCK_VECTORS; v++) {
                values[v] = apply_gate(gated, gate[v], values[v]);
            }
            write_block(&out, bucket.count, row, strip, values);
        }
    }
}

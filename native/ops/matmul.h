/* Matrix products, and what is done to their results on the way out. A unit is a strip, whose
 * 32 rows are one block of the output, so quantizing never waits for another thread. With routes,
 * each group has all the strips of its own expert. */
#pragma once

#include "experts.h"
#include "functions.h"
#include "quantize.h"
#include "strip.h"

INLINE void load_biased(const float *sums, const jm_projection *part, int strip,
                        vfloat values[BLOCK_VECTORS]) {
    load_block(sums, values);
    if (part->bias)
        add_block(part->bias + strip * JM_STRIP, values);
}

/* Without routes, the whole batch is the one group. */
INLINE jm_group group_at(const jm_routes *routes, const jm_call *call, int index) {
    return routes ? routes->groups[index] : (jm_group){.count = call->row_count};
}

INLINE void multiply_group(const jm_matrix *matrix, int strip, const jm_value *in, jm_group group,
                           float (*out)[JM_STRIP], matmul_scratch *scratch) {
    const jm_value members = group_value(in, group);
    multiply_strip(matrix, group.expert * strip_count(matrix) + strip, &members, group.count, out,
                   scratch->stage);
}

static void run_matmul(const jm_op *op, const jm_call *call, int first, int end, void *memory) {
    const jm_matmul *matmul = &op->matmul;
    const int strips = matmul_strips(matmul);
    matmul_scratch *scratch = memory;
    for (int unit = first; unit < end; unit++) {
        const jm_group group = group_at(matmul->routes, call, unit / strips);
        const jm_projection *part = matmul->parts;
        int strip = unit % strips;
        for (; strip >= strip_count(&part->matrix); part++)
            strip -= strip_count(&part->matrix);

        multiply_group(&part->matrix, strip, &matmul->in, group, scratch->sums, scratch);
        const jm_value out = group_value(&part->out, group);
        for (int row = 0; row < group.count; row++) {
            vfloat values[BLOCK_VECTORS];
            load_biased(scratch->sums[row], part, strip, values);
            if (matmul->softcap != 0)
                for (int v = 0; v < BLOCK_VECTORS; v++)
                    values[v] = matmul->softcap * vf_tanh(values[v] / matmul->softcap);
            if (matmul->accumulate)
                add_block(row_floats(&out, row) + strip * JM_STRIP, values);
            write_block(&out, group.count, row, strip, values);
        }
    }
}

static void run_gated(const jm_op *op, const jm_call *call, int first, int end, void *memory) {
    const jm_gated *gated = &op->gated;
    const int strips = strip_count(&gated->gate.matrix);
    matmul_scratch *scratch = memory;
    for (int unit = first; unit < end; unit++) {
        const jm_group group = group_at(gated->routes, call, unit / strips);
        const int strip = unit % strips;
        float (*gates)[JM_STRIP] = scratch->sums,
              (*ups)[JM_STRIP] = gates + group.count + JM_TILE_SLACK;
        multiply_group(&gated->gate.matrix, strip, &gated->in, group, gates, scratch);
        multiply_group(&gated->up.matrix, strip, &gated->in, group, ups, scratch);
        const jm_value out = group_value(&gated->out, group);
        for (int row = 0; row < group.count; row++) {
            vfloat gate[BLOCK_VECTORS], values[BLOCK_VECTORS];
            load_biased(gates[row], &gated->gate, strip, gate);
            load_biased(ups[row], &gated->up, strip, values);
            for (int v = 0; v < BLOCK_VECTORS; v++)
                values[v] *= silu_or_gelu(gated->activation, gate[v]);
            write_block(&out, group.count, row, strip, values);
        }
    }
}

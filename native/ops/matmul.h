/* Matrix products, and what is done to their results on the way out. A unit is a strip, whose
 * 32 rows are one block of the output, so quantizing never waits for another thread. */
#pragma once

#include "functions.h"
#include "quantize.h"
#include "strip.h"

INLINE void load_biased(const float *sums, const jm_projection *part, int strip,
                        vfloat values[BLOCK_VECTORS]) {
    load_block(sums, values);
    if (part->bias)
        add_block(part->bias + strip * JM_STRIP, values);
}

static void run_matmul(const jm_op *op, const jm_call *call, int first, int end, void *memory) {
    const jm_matmul *matmul = &op->matmul;
    matmul_scratch *scratch = memory;
    for (int unit = first; unit < end; unit++) {
        const jm_projection *part = matmul->parts;
        int strip = unit;
        for (; strip >= ceil_div(part->matrix.rows, JM_STRIP); part++)
            strip -= ceil_div(part->matrix.rows, JM_STRIP);

        multiply_strip(&part->matrix, strip, &matmul->in, call->row_count, scratch->sums,
                       scratch->stage);
        for (int row = 0; row < call->row_count; row++) {
            vfloat values[BLOCK_VECTORS];
            load_biased(scratch->sums[row], part, strip, values);
            if (matmul->softcap != 0)
                for (int v = 0; v < BLOCK_VECTORS; v++)
                    values[v] = matmul->softcap * vf_tanh(values[v] / matmul->softcap);
            if (matmul->accumulate)
                add_block(row_floats(&part->out, row) + strip * JM_STRIP, values);
            write_block(&part->out, call->row_count, row, strip, values);
        }
    }
}

static void run_gated(const jm_op *op, const jm_call *call, int first, int end, void *memory) {
    const jm_gated *gated = &op->gated;
    matmul_scratch *scratch = memory;
    const int rows = call->row_count;
    float (*gates)[JM_STRIP] = scratch->sums, (*ups)[JM_STRIP] = gates + rows + JM_TILE_SLACK;
    for (int strip = first; strip < end; strip++) {
        multiply_strip(&gated->gate.matrix, strip, &gated->in, rows, gates, scratch->stage);
        multiply_strip(&gated->up.matrix, strip, &gated->in, rows, ups, scratch->stage);
        for (int row = 0; row < rows; row++) {
            vfloat gate[BLOCK_VECTORS], values[BLOCK_VECTORS];
            load_biased(gates[row], &gated->gate, strip, gate);
            load_biased(ups[row], &gated->up, strip, values);
            for (int v = 0; v < BLOCK_VECTORS; v++)
                values[v] *= activate(gated->activation, gate[v]);
            write_block(&gated->out, rows, row, strip, values);
        }
    }
}

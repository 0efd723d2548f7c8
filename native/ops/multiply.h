/* Element by element: gates, plain activations and copies. A unit is a row. */
#pragma once

#include "functions.h"
#include "quantize.h"

static void run_multiply(const jm_op *op, const jm_call *call, int first, int end, void *scratch) {
    const jm_multiply *multiply = &op->multiply;
    for (int row = first; row < end; row++) {
        for (int i = 0; i < multiply->in.stride; i += JM_BLOCK) {
            vfloat values[BLOCK_VECTORS];
            load_block(row_floats(&multiply->in, row) + i, values);
            for (int v = 0; v < BLOCK_VECTORS; v++) {
                values[v] = activate(multiply->activation, values[v]);
                if (multiply->factor.floats)
                    values[v] *= vf_load(row_floats(&multiply->factor, row) + i + v * LANES);
            }
            write_block(&multiply->out, call->row_count, row, i / JM_BLOCK, values);
        }
    }
}

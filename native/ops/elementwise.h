/* Operations that treat each element alone: gates, plain activations, means and copies. */
#pragma once

#include "functions.h"
#include "quantize.h"

/* A block of a row of `in`, stretched to `width`. */
INLINE void load_stretched(const jm_value *in, int row, int first, int width,
                           vfloat values[BLOCK_VECTORS]) {
    float stretched[JM_BLOCK] ALIGNED = {0};
    const int run = width / in->width;
    for (int i = 0, source = first / run; i < min_int(JM_BLOCK, width - first); i++) {
        source += first + i == (source + 1) * run;
        stretched[i] = row_floats(in, row)[source];
    }
    load_block(stretched, values);
}

/* A unit is a row. */
static void run_multiply(const jm_op *op, const jm_call *call, int first, int end,
                         op_context context) {
    const jm_multiply *multiply = &op->multiply;
    for (int row = first; row < end; row++) {
        for (int i = 0; i < multiply->out.stride; i += JM_BLOCK) {
            vfloat values[BLOCK_VECTORS];
            if (multiply->in.width < multiply->out.width)
                load_stretched(&multiply->in, row, i, multiply->out.width, values);
            else
                load_block(row_floats(&multiply->in, row) + i, values);
            for (int v = 0; v < BLOCK_VECTORS; v++) {
                if (multiply->limits)
                    values[v] = vf_min(vf_splat(multiply->limits[1]),
                                       vf_max(vf_splat(multiply->limits[0]), values[v]));
                values[v] = activate(multiply->activation, values[v]);
                if (multiply->factor.floats)
                    values[v] *= vf_load(row_floats(&multiply->factor, row) + i + v * LANES);
            }
            if (multiply->addend.floats) {
                scale_block(multiply->scale, values);
                add_block(row_floats(&multiply->addend, row) + i, values);
            }
            write_block(&multiply->out, call->row_count, row, i / JM_BLOCK, values);
        }
        if (multiply->limits && multiply->out.floats)
            clear_padding(&multiply->out, row);
    }
}

/* A unit is a block of columns, whose rows add in ascending order. */
static void run_average(const jm_op *op, const jm_call *call, int first, int end,
                        op_context context) {
    const jm_average *average = &op->average;
    for (int start = 0, stop; start < call->row_count; start = stop) {
        stop = end_of_sequence(call, start, call->row_count);
        for (int i = first * JM_BLOCK; i < end * JM_BLOCK; i += LANES) {
            vfloat sum = vf_splat(0);
            for (int row = start; row < stop; row++) {
                sum += vf_load(row_floats(&average->in, row) + i);
                vf_store(row_floats(&average->out, row) + i, sum / (float)(row - start + 1));
            }
        }
    }
}

/* Drops the rows whose logits nobody wants. One unit, since rows move in place. */
static void run_select(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    const jm_value *value = &op->select.value;
    for (int row = 0; row < call->wanted_count; row++)
        if (call->wanted[row] != row)
            memcpy(row_floats(value, row), row_floats(value, call->wanted[row]),
                   value->stride * sizeof(float));
}

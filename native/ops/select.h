/* Drops the rows whose logits nobody wants. One unit, since rows move in place. */
#pragma once

static void run_select(const jm_op *op, const jm_call *call, int first, int end, void *scratch) {
    const jm_value *value = &op->select.value;
    for (int row = 0; row < call->wanted_count; row++)
        if (call->wanted[row] != row)
            memcpy(row_floats(value, row), row_floats(value, call->wanted[row]),
                   value->stride * sizeof(float));
}

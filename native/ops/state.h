/* A sequence's rows in a batch, and its recurrent state. */
#pragma once

/* The end of the run of rows that belong to the same sequence as `first`, up to `stop`. */
INLINE int end_of_sequence(const jm_call *call, int first, int stop) {
    int end = first + 1;
    while (end < stop && call->rows[end].sequence == call->rows[first].sequence)
        end++;
    return end;
}

INLINE jm_state find_state(const jm_call *call, int row, int64_t offset) {
    jm_state whole = call->states[call->rows[row].sequence];
    return (jm_state){whole.before + offset, whole.after + offset};
}

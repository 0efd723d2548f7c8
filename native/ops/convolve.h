/* A short causal convolution of each channel with itself. A unit is a chunk of channels. */
#pragma once

#include "functions.h"
#include "quantize.h"

/* The input at `row`, which comes from the state if that is before the sequence's `first` row. */
INLINE const float *past_input(const jm_convolve *convolve, const jm_state *state, int first,
                               int row) {
    if (row >= first)
        return row_floats(&convolve->in, row);
    const size_t slot = convolve->taps - 1 + row - first;
    return state->before + convolve->state + slot * convolve->in.stride;
}

INLINE void add_row_taps(const jm_convolve *convolve, const jm_state *state, int first, int row,
                         int channel, vfloat sums[BLOCK_VECTORS]) {
    const int taps = convolve->taps,
              head_size = convolve->in.width / (convolve->row_weights.width / taps);
    const float *weights = row_floats(&convolve->row_weights, row) + channel / head_size * taps;
    for (int back = 0; back < taps; back++) {
        const float *x = past_input(convolve, state, first, row - back) + channel;
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            sums[v] = vf_fma(vf_splat(weights[back]), vf_load(x + v * LANES), sums[v]);
        }
    }
}

static void convolve_rows(const jm_convolve *convolve, const jm_call *call, int first, int end,
                          int first_channel, int end_channel) {
    const size_t stride = convolve->in.stride;
    const int kept = convolve->taps - 1;
    const jm_state *state = find_state(call, first);
    for (int row = first; row < end; row++) {
        for (int i = first_channel; i < end_channel; i += JM_BLOCK) {
            vfloat sums[BLOCK_VECTORS];
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) { sums[v] = vf_splat(0); }
            for (int tap = 0; tap <= kept; tap++) {
                const float *x = past_input(convolve, state, first, row - kept + tap) + i;
                const float *weights = convolve->weights + tap * stride + i;
                UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
                    sums[v] = vf_fma(vf_load(weights + v * LANES), vf_load(x + v * LANES), sums[v]);
                }
            }
            if (convolve->row_weights.floats)
                add_row_taps(convolve, state, first, row, i, sums);
            if (convolve->bias)
                add_block(convolve->bias + i, sums);
            for (int v = 0; v < BLOCK_VECTORS; v++)
                sums[v] = activate(convolve->activation, sums[v]);
            write_block(&convolve->out, call->row_count, row, i / JM_BLOCK, sums);
        }
    }
    if (kept == 0) /* The sequence may then have no state at all. */
        return;
    for (int next = state->each_row ? first + 1 : end; next <= end; next++) {
        float *after = state_after(state, next - first) + convolve->state;
        for (int slot = 0; slot < kept; slot++)
            memcpy(after + slot * stride + first_channel,
                   past_input(convolve, state, first, next - kept + slot) + first_channel,
                   (end_channel - first_channel) * sizeof(float));
    }
}

static void run_convolve(const jm_op *op, const jm_call *call, int first, int end,
                         op_context context) {
    const int end_channel = min_int(end * JM_CHUNK, op->convolve.in.stride);
    for (int row = 0, next; row < call->row_count; row = next) {
        next = end_of_sequence(call, row, call->row_count);
        convolve_rows(&op->convolve, call, row, next, first * JM_CHUNK, end_channel);
    }
}

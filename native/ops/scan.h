/* Mamba-2's selective scan. Each channel has a vector S of state. Per token:
 *
 *     S = decay * S + B * (step * x)        out = C . S
 *
 * Prefill runs the same steps, token by token, so batching changes nothing. A lane is a channel,
 * and a unit is a strip of them, whose state stays in the first-level cache while the tokens go by.
 * A head need not be whole strips, so each lane gets its own step and decay. */
#pragma once

#include "functions.h"
#include "quantize.h"

enum { SCAN_VECTORS = STRIP_VECTORS < 4 ? STRIP_VECTORS : 4 }; /* that the registers hold */

typedef struct {
    ALIGNED float log_decays[JM_STRIP], skips[JM_STRIP];
    int heads[JM_STRIP];
    int first_channel, group;
} scan_strip;

/* For SCAN_VECTORS of a strip's channels, from `first` on. `after` may be `before`. */
INLINE void scan_channels(const jm_scan *scan, const scan_strip *strip, int row, int first,
                          const float *steps, const float *before, float *after, vfloat *out) {
    const float *in = row_floats(&scan->in, row), *x = in + strip->first_channel + first;
    const int size = scan->state_size;
    const float *b = in + scan->out.width + strip->group * size, *c = b + scan->groups * size;
    vfloat decay[SCAN_VECTORS], input[SCAN_VECTORS], sums[2][SCAN_VECTORS] = {0};
    UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
        const vfloat step = vf_softplus(vf_load(steps + first + v * LANES));
        decay[v] = vf_exp(step * vf_load(strip->log_decays + first + v * LANES));
        input[v] = step * vf_load(x + v * LANES);
    }
    /* Even and odd elements sum apart, to hide the latency of an fma. */
    for (int i = 0; i < size; i += 2) {
        UNROLL for (int j = 0; j < 2 * SCAN_VECTORS; j++) {
            const int odd = j / SCAN_VECTORS, v = j % SCAN_VECTORS;
            const size_t at = (size_t)(i + odd) * JM_STRIP + first + v * LANES;
            const vfloat state =
                vf_fma(vf_splat(b[i + odd]), input[v], vf_load(before + at) * decay[v]);
            vf_store(after + at, state);
            sums[odd][v] = vf_fma(state, vf_splat(c[i + odd]), sums[odd][v]);
        }
    }
    const float *gate = row_floats(&scan->gate, row) + strip->first_channel + first;
    UNROLL for (int v = 0; v < SCAN_VECTORS; v++) {
        const vfloat skip = vf_load(strip->skips + first + v * LANES);
        out[v] = vf_fma(skip, vf_load(x + v * LANES), sums[0][v] + sums[1][v]) *
                 activate(JM_SILU, vf_load(gate + v * LANES));
    }
}

static void scan_rows(const jm_scan *scan, const jm_call *call, const scan_strip *strip, int first,
                      int end) {
    const int64_t offset = scan->state + (int64_t)strip->first_channel * scan->state_size;
    const jm_state *state = find_state(call, first);
    const float *before = state->before + offset;
    for (int row = first; row < end; row++) {
        float steps[JM_STRIP] ALIGNED, *after = state_after(state, row + 1 - first) + offset;
        for (int i = 0; i < JM_STRIP; i++)
            steps[i] = row_floats(&scan->steps, row)[strip->heads[i]];
        vfloat out[BLOCK_VECTORS];
        for (int v = 0; v < BLOCK_VECTORS; v += SCAN_VECTORS)
            scan_channels(scan, strip, row, v * LANES, steps, before, after, out + v);
        write_block(&scan->out, call->row_count, row, strip->first_channel / JM_BLOCK, out);
        before = after;
    }
}

static void run_scan(const jm_op *op, const jm_call *call, int first, int end, op_context context) {
    const jm_scan *scan = &op->scan;
    const int head_size = scan->out.width / scan->heads,
              group_size = scan->out.width / scan->groups;
    for (int unit = first; unit < end; unit++) {
        scan_strip strip = {.first_channel = unit * JM_STRIP,
                            .group = unit * JM_STRIP / group_size};
        for (int i = 0; i < JM_STRIP; i++) {
            const int head = strip.heads[i] = (strip.first_channel + i) / head_size;
            strip.log_decays[i] = scan->log_decays[head];
            strip.skips[i] = scan->skips[head];
        }
        for (int row = 0, next; row < call->row_count; row = next) {
            next = end_of_sequence(call, row, call->row_count);
            scan_rows(scan, call, &strip, row, next);
        }
    }
}

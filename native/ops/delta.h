/* Gated DeltaNet. A unit is a value head, whose state is a matrix S of keys by values. Per token:
 *
 *     S = decay * S + key * (rate * (value - decay * S^T key))^T        out = S^T query
 *
 * Prefill runs the same steps, token by token, so batching changes nothing. A lane is a column of
 * S, and columns never meet. So a strip of them stays in the first-level cache while a run of
 * tokens goes by, and S is stored strip after strip. */
#pragma once

#include "functions.h"
#include "norm.h"
#include "scratch.h"

enum { DELTA_VECTORS = STRIP_VECTORS < 4 ? STRIP_VECTORS : 4 }; /* that the registers hold */

INLINE void scale_to_length(const float *from, int size, float epsilon, float length, float *to) {
    const float scale = length / __builtin_sqrtf(sum_of_squares(from, size) + epsilon);
    for (int i = 0; i < size; i += LANES)
        vf_store(to + i, vf_load(from + i) * scale);
}

static void prepare_token(const jm_delta *delta, int row, int head, delta_token *token) {
    const int size = delta->size;
    const int key_head =
        delta->grouped ? head / (delta->value_heads / delta->key_heads) : head % delta->key_heads;
    const float *query = row_floats(&delta->in, row) + key_head * size;
    scale_to_length(query, size, delta->epsilon, 1.0f / __builtin_sqrtf(size), token->query);
    scale_to_length(query + delta->key_heads * size, size, delta->epsilon, 1, token->key);
    token->value = row_floats(&delta->in, row) + (2 * delta->key_heads + head) * size;
    const vfloat step = vf_softplus(vf_splat(row_floats(&delta->steps, row)[head]));
    token->decay = first_lane(vf_exp(step * delta->log_decays[head]));
    token->rate = first_lane(activate(JM_SIGMOID, vf_splat(row_floats(&delta->rates, row)[head])));
}

/* One token, for DELTA_VECTORS of a strip's columns. `after` may be `before`. */
INLINE void step_columns(const float *before, float *after, int size, int column,
                         delta_token *token) {
    /* Even and odd rows sum apart, since four sums cannot hide the latency of an fma. */
    vfloat recalled[2][DELTA_VECTORS] = {0};
    for (int i = 0; i < size; i += 2) {
        UNROLL for (int j = 0; j < 2 * DELTA_VECTORS; j++) {
            const int odd = j / DELTA_VECTORS, v = j % DELTA_VECTORS;
            recalled[odd][v] = vf_fma(vf_load(before + (i + odd) * JM_STRIP + v * LANES),
                                      vf_splat(token->key[i + odd]), recalled[odd][v]);
        }
    }
    const float decay = token->decay;
    vfloat change[DELTA_VECTORS], out[DELTA_VECTORS] = {0};
    UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
        const vfloat value = vf_load(token->value + column + v * LANES);
        change[v] = (value - (recalled[0][v] + recalled[1][v]) * decay) * token->rate;
    }
    for (int i = 0; i < size; i++) {
        const vfloat key = vf_splat(token->key[i]), query = vf_splat(token->query[i]);
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            const int at = i * JM_STRIP + v * LANES;
            const vfloat state = vf_fma(key, change[v], vf_load(before + at) * decay);
            vf_store(after + at, state);
            out[v] = vf_fma(state, query, out[v]);
        }
    }
    UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
        vf_store(token->out + column + v * LANES, out[v]);
    }
}

OUTLINE void step_tokens(int size, delta_token *tokens, int count) {
    for (int column = 0; column < size; column += DELTA_VECTORS * LANES) {
        const int at = column / JM_STRIP * JM_STRIP * size + column % JM_STRIP;
        for (int t = 0; t < count; t++)
            step_columns(tokens[t].before + at, tokens[t].after + at, size, column, &tokens[t]);
    }
}

static void finish_token(const jm_delta *delta, const jm_call *call, int row, int head,
                         const float *out) {
    const float scale = inverse_rms(out, delta->size, delta->epsilon);
    const float *gate = row_floats(&delta->gate, row) + head * delta->size;
    for (int i = 0; i < delta->size; i += JM_BLOCK) {
        vfloat values[BLOCK_VECTORS];
        for (int v = 0, at = i; v < BLOCK_VECTORS; v++, at += LANES)
            values[v] = vf_load(out + at) * scale * vf_load(delta->norm + at) *
                        activate(JM_SILU, vf_load(gate + at));
        write_block(&delta->out, call->row_count, row, (head * delta->size + i) / JM_BLOCK, values);
    }
}

static void run_delta(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_delta *delta = &op->delta;
    delta_token *tokens = context.scratch;
    for (int head = first; head < end; head++) {
        const int64_t offset = delta->state + (int64_t)head * delta->size * delta->size;
        for (int row = 0; row < call->row_count;) {
            const jm_state *state = find_state(call, row);
            const float *before = state->before + offset;
            for (int start = row, stop = end_of_sequence(call, row, call->row_count); row < stop;) {
                const int count = min_int(DELTA_TOKENS, stop - row);
                for (int t = 0; t < count; t++) {
                    prepare_token(delta, row + t, head, &tokens[t]);
                    tokens[t].before = before;
                    before = tokens[t].after = state_after(state, row + t + 1 - start) + offset;
                }
                step_tokens(delta->size, tokens, count);
                for (int t = 0; t < count; t++, row++)
                    finish_token(delta, call, row, head, tokens[t].out);
            }
        }
    }
}

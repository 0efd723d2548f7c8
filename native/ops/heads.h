/* Prepares heads for attention: the rotary embedding, and the way of keys and values into the
 * cache. A unit is a row. */
#pragma once

#include "cache.h"
#include "functions.h"
#include "norm.h"

/* Phases are integers that wrap at a full turn, so they lose nothing with
 * distance, and every layer with the same frequencies shares the result. */
static void run_angles(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    const int size = op->angles.out.stride / 2;
    for (int row = first; row < end; row++) {
        float *cosines = row_floats(&op->angles.out, row), *sines = cosines + size;
        const int position = call->rows[row].position + op->angles.ahead;
        for (int i = 0; i < size; i += LANES) {
            int32_t phases[LANES], quarter_on[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                uint32_t phase = op->angles.frequencies[i + lane] * position >> 32;
                phases[lane] = (int32_t)phase;
                quarter_on[lane] = (int32_t)(phase + (1u << 30));
            }
            vf_store(sines + i, vf_sine(vi_load(phases)) * op->angles.magnitude);
            vf_store(cosines + i, vf_sine(vi_load(quarter_on)) * op->angles.magnitude);
        }
    }
}

/* Turns each pair in the first `rotated` dimensions of a padded head. The first of a pair has the
 * negative frequency, so both compute x * cos + partner * sin. */
INLINE void rotate(float *head, int rotated, bool adjacent, const float *cosines,
                   const float *sines) {
    float partners[JM_MAX_HEAD] ALIGNED;
    if (adjacent) {
        for (int i = 0; i < rotated; i += 2) {
            partners[i] = head[i + 1];
            partners[i + 1] = head[i];
        }
    } else {
        memcpy(partners, head + rotated / 2, rotated / 2 * sizeof(float));
        memcpy(partners + rotated / 2, head, rotated / 2 * sizeof(float));
    }
    int i = 0;
    for (; i + LANES <= rotated; i += LANES)
        vf_store(head + i, vf_load(head + i) * vf_load(cosines + i) +
                               vf_load(partners + i) * vf_load(sines + i));
    for (; i < rotated; i++)
        head[i] = head[i] * cosines[i] + partners[i] * sines[i];
}

/* For a small head, a call to memcpy would take longer than the copying. */
INLINE void copy_scaled(float *to, const float *from, int size, float scale) {
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        vf_store(to + i, vf_load(from + i) * scale);
    NO_UNROLL for (; i < size; i++) { to[i] = from[i] * scale; }
}

INLINE void load_head(const float *from, int size, float head[JM_MAX_HEAD]) {
    copy_scaled(head, from, size, 1);
    for (int i = size; i < padded(size); i++)
        head[i] = 0;
}

INLINE void turn_head(const jm_heads *heads, int row, const float *from, const float *norm,
                      float head[JM_MAX_HEAD]) {
    const int size = heads->cache.key_size;
    load_head(from, size, head);
    if (norm) {
        float scale = inverse_rms(head, size, heads->epsilon);
        for (int i = 0; i < size; i += LANES)
            vf_store(head + i, vf_load(head + i) * scale * vf_load(norm + i));
    }
    if (!heads->rotated)
        return;
    const float *cosines = row_floats(&heads->angles, row);
    rotate(head, heads->rotated, heads->adjacent, cosines, cosines + heads->angles.stride / 2);
}

/* NaN passes the clamp, and so reaches the logits. */
INLINE void store_halves(uint8_t *to, const float *from, int count) {
    for (int i = 0; i < count; i += LANES) {
        vfloat value = vf_min(vf_splat(65504), vf_max(vf_splat(-65504), vf_load(from + i)));
        vf_store_f16(to + i * HALF_BYTES, value);
    }
}

static void run_heads(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_heads *heads = &op->heads;
    const jm_cache *cache = &heads->cache;
    const int key_size = cache->key_size, value_size = cache->value_size;
    float head[JM_MAX_HEAD] ALIGNED;
    uint8_t halves[JM_MAX_HEAD * HALF_BYTES] ALIGNED;

    for (int row = first; row < end; row++) {
        const jm_row at = call->rows[row];
        float query_scale = heads->scale;
        if (heads->position_scales)
            query_scale *= heads->position_scales[at.position / heads->period];
        for (int h = 0; h < cache->heads; h++) {
            float *query = row_floats(&heads->queries, row) + h * key_size;
            turn_head(heads, row, query, heads->query_norm, head);
            copy_scaled(query, head, key_size, query_scale);
        }
        const int slot = at.position % JM_PAGE;
        for (int h = 0; heads->keys.floats && h < cache->kv_heads; h++) {
            head_page page = find_page(cache, call, at.sequence, at.position / JM_PAGE, h);

            turn_head(heads, row, row_floats(&heads->keys, row) + h * key_size, heads->key_norm,
                      head);
            store_halves(halves, head, key_size);
            uint8_t *key =
                page.keys + slot / JM_PANEL * key_panel_bytes(cache) + slot % JM_PANEL * HALF_BYTES;
            UNROLL_4 for (int i = 0; i < key_size; i++) {
                memcpy(key + i * COLUMN_BYTES, halves + i * HALF_BYTES, HALF_BYTES);
            }

            load_head(row_floats(&heads->values, row) + h * value_size, value_size, head);
            if (heads->normalize_values) {
                const float scale = inverse_rms(head, value_size, heads->epsilon);
                for (int i = 0; i < value_size; i += LANES)
                    vf_store(head + i, vf_load(head + i) * scale);
            }
            for (int i = 0; i < value_size; i += JM_PANEL)
                store_halves(page.values + i / JM_PANEL * VALUE_PANEL_BYTES + slot * COLUMN_BYTES,
                             head + i, JM_PANEL);
        }
    }
}

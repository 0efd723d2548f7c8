/* Prepares heads for attention: the rotary embedding, and the way of keys and values into the
 * cache. A unit is a row. */
#pragma once

#include "cache.h"
#include "functions.h"
#include "hadamard.h"
#include "norm.h"
#include "quantize.h"

/* Phases are integers that wrap at a full turn, so they lose nothing with
 * distance, and every layer with the same frequencies shares the result. */
static void run_angles(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    const int size = op->angles.out.stride / 2;
    for (int row = first; row < end; row++) {
        float *cosines = row_floats(&op->angles.out, row), *sines = cosines + size;
        const int32_t *positions = call->rows[row].positions, *axes = op->angles.axes;
        for (int i = 0; i < size; i += LANES) {
            int32_t phases[LANES], quarter_on[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                const int position = positions[axes ? axes[i + lane] : 0];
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

OUTLINE void turn_head(const jm_heads *heads, int row, const float *from, const float *norm,
                       float head[JM_MAX_HEAD]) {
    const int size = heads->cache.key_size;
    load_head(from, size, head);
    if (norm) {
        float scale = inverse_rms(head, size, heads->epsilon);
        for (int i = 0; i < size; i += LANES)
            vf_store(head + i, vf_load(head + i) * scale * vf_load(norm + i));
    }
    if (heads->rotated) {
        const float *cosines = row_floats(&heads->angles, row);
        rotate(head, heads->rotated, heads->adjacent, cosines, cosines + heads->angles.stride / 2);
    }
    if (heads->cache.quantized)
        mix_small_runs(head, size, mixed_dimensions(&heads->cache));
}

/* Gives a padded head the cache's type. NaN passes the clamp or becomes the scale, and so reaches
 * the logits. */
INLINE void narrow_head(bool quantized, const float *head, int size, uint8_t *to, float *scale) {
    if (!quantized) {
        for (int i = 0; i < padded(size); i += LANES) {
            vfloat value = vf_min(vf_splat(65504), vf_max(vf_splat(-65504), vf_load(head + i)));
            vf_store_f16(to + i * HALF_BYTES, value);
        }
        return;
    }
    const vint magnitudes = largest_magnitudes(head, padded(size));
    for (int i = 0; i < size; i += JM_BLOCK) {
        vfloat values[BLOCK_VECTORS];
        load_block(head + i, values);
        *scale = round_under(magnitudes, values, (int8_t *)to + i);
    }
}

/* `quantized` is a constant, so that each copy has a fixed size. */
INLINE void store_head(bool quantized, const jm_cache *cache, const float *key, const float *value,
                       head_page page, int slot) {
    const size_t element = quantized ? 1 : HALF_BYTES, column = JM_PANEL * element;
    const int key_size = cache->key_size, value_size = cache->value_size;
    uint8_t narrow[JM_MAX_HEAD * HALF_BYTES] ALIGNED;

    narrow_head(quantized, key, key_size, narrow, page.key_scales + slot);
    uint8_t *to = page.keys + slot / JM_PANEL * key_panel_bytes(cache) + slot % JM_PANEL * element;
    UNROLL_4 for (int i = 0; i < key_size; i++) {
        memcpy(to + i * column, narrow + i * element, element);
    }
    if (cache->latent)
        return;
    narrow_head(quantized, value, value_size, narrow, page.value_scales + slot);
    for (int i = 0; i < value_size; i += JM_PANEL)
        memcpy(page.values + (i / JM_PANEL * JM_PAGE + slot) * column, narrow + i * element,
               column);
}

static void run_heads(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_heads *heads = &op->heads;
    const jm_cache *cache = &heads->cache;
    const int key_size = cache->key_size, value_size = cache->value_size;
    float head[JM_MAX_HEAD] ALIGNED, value[JM_MAX_HEAD] ALIGNED;

    for (int row = first; row < end; row++) {
        const jm_row at = call->rows[row];
        float query_scale = heads->scale / mixed_dimensions(cache);
        if (heads->position_scales)
            query_scale *= heads->position_scales[at.slot / heads->period];
        for (int h = 0; h < cache->heads; h++) {
            float *query = row_floats(&heads->queries, row) + h * key_size;
            turn_head(heads, row, query, heads->query_norm, head);
            copy_scaled(query, head, key_size, query_scale);
        }
        for (int h = 0; heads->keys.floats && h < cache->kv_heads; h++) {
            turn_head(heads, row, row_floats(&heads->keys, row) + h * key_size, heads->key_norm,
                      head);
            if (!cache->latent)
                load_head(row_floats(&heads->values, row) + h * value_size, value_size, value);
            if (heads->normalize_values) {
                const float scale = inverse_rms(value, value_size, heads->epsilon);
                for (int i = 0; i < value_size; i += LANES)
                    vf_store(value + i, vf_load(value + i) * scale);
            }
            const head_page page = find_page(cache, call, at.sequence, at.slot / JM_PAGE, h);
            if (cache->quantized)
                store_head(true, cache, head, value, page, at.slot % JM_PAGE);
            else
                store_head(false, cache, head, value, page, at.slot % JM_PAGE);
        }
    }
}

static void run_clip(const jm_op *op, const jm_call *call, int first, int end, op_context context) {
    const jm_clip *clip = &op->clip;
    float head[JM_MAX_HEAD] ALIGNED;
    for (int row = first; row < end; row++) {
        const int length = call->rows[row].slot + 1;
        float gain = 1;
        if (clip->growth != 0 && length > clip->onset)
            gain += clip->growth * first_lane(vf_log(vf_splat((float)length / clip->onset)));
        for (int start = 0; start < clip->in.width; start += clip->size) {
            load_head(row_floats(&clip->in, row) + start, clip->size, head);
            for (int i = 0; clip->weights && i < clip->size; i++)
                head[i] *= clip->weights[start + i];
            const float norm = __builtin_sqrtf(sum_of_squares(head, clip->size)) + 1e-6f;
            /* The last term turns an overflow into NaN, where it would give a head of zeros. */
            const float scale = (norm > clip->limit ? clip->limit / norm : 1) + (norm - norm);
            copy_scaled(row_floats(&clip->out, row) + start, head, clip->size, scale * gain);
        }
        clear_padding(&clip->out, row);
    }
}

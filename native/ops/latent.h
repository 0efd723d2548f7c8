/* What latent attention adds. Its heads go to slots of their own and back, since each has its own
 * matrices, and its values come from its keys. */
#pragma once

#include "cache.h"
#include "experts.h"
#include "quantize.h"

enum { SQUARE = JM_PANEL * JM_PANEL };

/* `element` is a constant. Compilers turn this into a few shuffles of whole vectors. */
INLINE void riffle(size_t element, const uint8_t *restrict from, uint8_t *restrict to) {
    typedef uint16_t __attribute__((may_alias)) half;
    for (int i = 0; element == 1 && i < SQUARE / 2; i++) {
        to[2 * i] = from[i];
        to[2 * i + 1] = from[SQUARE / 2 + i];
    }
    for (int i = 0; element == HALF_BYTES && i < SQUARE / 2; i++) {
        ((half *)to)[2 * i] = ((const half *)from)[i];
        ((half *)to)[2 * i + 1] = ((const half *)from)[SQUARE / 2 + i];
    }
}

/* A riffle rotates the eight bits of an index by one, so four swap the row with the column. */
INLINE void transpose_square(size_t element, const uint8_t *from, uint8_t *to) {
    uint8_t odd[SQUARE * HALF_BYTES] ALIGNED, even[SQUARE * HALF_BYTES] ALIGNED;
    riffle(element, from, odd);
    riffle(element, odd, even);
    riffle(element, even, odd);
    riffle(element, odd, to);
}

/* Lays the ends of a page's keys out as values, for slots [first, end) at least. */
OUTLINE void transpose_latents(const jm_cache *cache, const uint8_t *keys, int first, int end,
                               uint8_t *values) {
    const size_t column = column_bytes(cache);
    for (int slot = first / JM_PANEL * JM_PANEL; slot < end; slot += JM_PANEL) {
        const uint8_t *from = keys + slot / JM_PANEL * key_panel_bytes(cache) +
                              (cache->key_size - cache->value_size) * column;
        for (int i = 0; i < cache->value_size; i += JM_PANEL) {
            uint8_t *to = values + i / JM_PANEL * value_panel_bytes(cache) + slot * column;
            if (cache->quantized)
                transpose_square(1, from + i * column, to);
            else
                transpose_square(HALF_BYTES, from + i * column, to);
        }
    }
}

/* A unit of these two is a row. */
static void run_split(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_split *split = &op->split;
    const int size = split->out.width, rows = call->row_count;
    if (first == 0)
        split->routes->experts = split->routes->used = split->routes->bucket_count = split->heads;
    for (int head = 0; head < split->heads; head++) {
        const jm_bucket bucket = {head, head * rows, rows};
        const jm_value out = bucket_value(&split->out, bucket);
        if (first == 0)
            split->routes->buckets[head] = bucket;
        for (int row = first; row < end; row++) {
            for (int i = 0; i < size; i += JM_BLOCK) {
                vfloat values[BLOCK_VECTORS];
                load_block(row_floats(&split->in, row) + head * size + i, values);
                write_block(&out, rows, row, i / JM_BLOCK, values);
            }
        }
    }
}

static void run_join(const jm_op *op, const jm_call *call, int first, int end, op_context context) {
    const jm_join *join = &op->join;
    const size_t front = join->front.width / join->heads, back = join->in.width;
    for (int row = first; row < end; row++) {
        for (int head = 0; head < join->heads; head++) {
            float *out = row_floats(&join->out, row) + head * (front + back);
            if (front)
                memcpy(out, row_floats(&join->front, row) + head * front, front * sizeof *out);
            memcpy(out + front, row_floats(&join->in, head * call->row_count + row),
                   back * sizeof *out);
        }
        clear_padding(&join->out, row);
    }
}

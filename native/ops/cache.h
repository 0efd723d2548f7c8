/* Where keys and values lie, and how attention is cut into units. The runtime plans with this too.
 */
#pragma once

#include "scratch.h"

enum { HALF_BYTES = 2 };

INLINE size_t element_bytes(const jm_cache *cache) { return cache->quantized ? 1 : HALF_BYTES; }
INLINE size_t column_bytes(const jm_cache *cache) { return JM_PANEL * element_bytes(cache); }
INLINE size_t key_panel_bytes(const jm_cache *cache) {
    return cache->key_size * column_bytes(cache);
}
INLINE size_t value_panel_bytes(const jm_cache *cache) { return JM_PAGE * column_bytes(cache); }

/* A few of a key's dimensions are often far larger than the rest, and would leave those few codes.
 * The Walsh-Hadamard transform spreads them over a run of this many dimensions. Done to queries
 * too, it only multiplies each score by that number, which is a power of two. A latent's value is
 * whole runs, so a second transform of the result undoes it. */
INLINE int mixed_dimensions(const jm_cache *cache) {
    const int sizes = cache->key_size | (cache->latent ? cache->value_size : 0);
    return cache->quantized ? min_int(64, sizes & -sizes) : 1;
}

/* The scales are there only if the cache is quantized, and the values only if it is not latent. */
typedef struct {
    uint8_t *keys, *values;
    float *key_scales, *value_scales;
} head_page;

INLINE head_page find_page(const jm_cache *cache, const jm_call *call, int sequence, int page,
                           int kv_head) {
    const size_t key_bytes = JM_PAGE * cache->key_size * element_bytes(cache);
    const size_t value_bytes = JM_PAGE * padded(cache->value_size) * element_bytes(cache);
    const size_t scale_bytes = cache->quantized ? sizeof(float[JM_PAGE]) : 0;
    uintptr_t address = call->sequences[sequence][(size_t)page * call->table_count + cache->table];
    const size_t head_bytes =
        key_bytes + scale_bytes + (cache->latent ? 0 : value_bytes + scale_bytes);
    uint8_t *keys = (uint8_t *)address + cache->offset + kv_head * head_bytes;
    if (cache->latent)
        return (head_page){keys, NULL, (float *)(keys + key_bytes), (float *)(keys + key_bytes)};
    uint8_t *values = keys + key_bytes + scale_bytes;
    return (head_page){keys, values, (float *)(keys + key_bytes), (float *)(values + value_bytes)};
}

INLINE int first_visible(const jm_cache *cache, jm_row row) {
    const int first = cache->window ? max_int(0, row.slot - cache->window + 1) : 0;
    if (row.reach == JM_BY_LAYER)
        return first;
    return row.reach == JM_ONLY_SPAN ? row.first_slot : min_int(first, row.first_slot);
}

INLINE int first_page(const jm_cache *cache, jm_row row) {
    return first_visible(cache, row) / JM_PAGE;
}

INLINE int last_visible(const jm_cache *cache, jm_row row) {
    if (cache->bidirectional && cache->window)
        return min_int(row.last_slot, row.slot + cache->window - 1);
    const bool looks_ahead = cache->bidirectional || cache->sees_spans || row.reach != JM_BY_LAYER;
    return looks_ahead ? row.last_slot : row.slot;
}

INLINE int last_page(const jm_cache *cache, jm_row row) {
    return last_visible(cache, row) / JM_PAGE;
}

INLINE int pages_seen(const jm_cache *cache, jm_row row) {
    return last_page(cache, row) - first_page(cache, row) + 1;
}

INLINE int most_pages_seen(const jm_cache *cache, const jm_call *call) {
    int most = 0;
    for (int row = 0; row < call->row_count; row++)
        most = max_int(most, pages_seen(cache, call->rows[row]));
    return most;
}

INLINE int group_size(const jm_cache *cache) { return cache->heads / cache->kv_heads; }

/* A few rows on a few KV heads are too little to share out, so each page is a unit of its own. */
INLINE bool splits_by_page(const jm_call *call) {
    return call->partials && call->row_count <= JM_SPLIT_ROWS;
}

/* Otherwise a unit is a KV head and this many rows, which read each page once between them. With
 * one KV head, a batch of 256 still makes 64 units for 64 cores, if four heads share it. */
INLINE int rows_per_unit(const jm_cache *cache, const jm_call *call) {
    int cached = max_int(1, 48 / group_size(cache));
    return min_int(cached, ceil_div(call->row_count * cache->kv_heads, call->threads));
}

/* Merging few pages takes less time than sharing the work out. With more, each head is a unit, if
 * it is whole blocks of the output and so can be quantized alone. */
INLINE int merges_per_row(const jm_cache *cache, const jm_call *call) {
    enum { FEWEST_SHARED_PARTIALS = 64 };
    const bool by_head = splits_by_page(call) && cache->value_size % JM_BLOCK == 0 &&
                         most_pages_seen(cache, call) * cache->heads >= FEWEST_SHARED_PARTIALS;
    return by_head ? cache->heads : 1;
}

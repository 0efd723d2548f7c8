/* Causal attention, one page at a time. A page's partial result (maximum, sum of weights, weighted
 * values) is computed from zero, and pages merge from left to right. Whether one thread does that
 * as it goes or JM_MERGE does it afterwards, the arithmetic is the same. */
#pragma once

#include "../matmul/floats.h"
#include "cache.h"
#include "quantize.h"
#include "softmax.h"

/* The slots of a page that a query sees. */
typedef struct {
    int first, end;
} slot_range;

INLINE slot_range visible_slots(const jm_cache *cache, int position, int page) {
    return (slot_range){max_int(first_visible(cache, position) - page * JM_PAGE, 0),
                        min_int(position + 1 - page * JM_PAGE, JM_PAGE)};
}

INLINE size_t partial_size(const jm_cache *cache) {
    return JM_PARTIAL_HEAD + padded(cache->value_size);
}

static void add_values(const jm_cache *cache, head_page page, slot_range slots,
                       float (*weights)[JM_PAGE], int queries, float *partials, bool resume) {
    if (resume && slots.first >= slots.end)
        return;
    for (int i = 0; i < cache->value_size; i += JM_STRIP)
        multiply_f16(&(float_product){
            .weights = page.values + i / JM_PANEL * VALUE_PANEL_BYTES + slots.first * COLUMN_BYTES,
            .panel_bytes = VALUE_PANEL_BYTES,
            .columns = slots.end - slots.first,
            .x = *weights + slots.first,
            .x_stride = JM_PAGE,
            .out = partials + JM_PARTIAL_HEAD + i,
            .out_stride = partial_size(cache),
            .tokens = queries,
            .resume = resume,
        });
}

/* Partial results for a group of queries from each of `count` rows, which all see some of the page.
 */
static void attend_page(const jm_cache *cache, const jm_call *call, const jm_row *rows, int count,
                        int page_index, int kv_head, const float *queries, float (*scores)[JM_PAGE],
                        float *partials) {
    const int group = group_size(cache);
    const size_t size = partial_size(cache);
    const head_page page = find_page(cache, call, rows->sequence, page_index, kv_head);
    const slot_range oldest = visible_slots(cache, rows[0].position, page_index);
    const slot_range newest = visible_slots(cache, rows[count - 1].position, page_index);

    /* A lane is a key, so whatever a masked slot holds stays in its own score. */
    for (int slot = oldest.first / JM_STRIP * JM_STRIP; slot < newest.end; slot += JM_STRIP)
        multiply_f16(&(float_product){
            .weights = page.keys + slot / JM_PANEL * key_panel_bytes(cache),
            .panel_bytes = key_panel_bytes(cache),
            .columns = cache->key_size,
            .x = queries,
            .x_stride = cache->key_size,
            .out = *scores + slot,
            .out_stride = JM_PAGE,
            .tokens = count * group,
        });

    /* Masked values are never multiplied. The slots that every row sees go through in full tiles,
     * and each row adds its own before and after them, which keeps the order ascending. */
    const slot_range common = {newest.first, oldest.end};
    const bool shares = common.first < common.end, staggered = oldest.first < newest.first;
    for (int r = 0; r < count; r++) {
        slot_range own = visible_slots(cache, rows[r].position, page_index);
        for (int q = r * group; q < (r + 1) * group; q++)
            exponentiate(scores[q], own.first, own.end, partials + q * size);
        if (!shares || staggered)
            add_values(cache, page, (slot_range){own.first, shares ? common.first : own.end},
                       scores + r * group, group, partials + r * group * size, false);
    }
    if (!shares)
        return;
    add_values(cache, page, common, scores, count * group, partials, staggered);
    for (int r = 0; r < count; r++) {
        slot_range rest = {common.end, visible_slots(cache, rows[r].position, page_index).end};
        add_values(cache, page, rest, scores + r * group, group, partials + r * group * size, true);
    }
}

INLINE void merge_partial(float *total, const float *page, size_t size) {
    /* The side with the smaller maximum fades; the other's factor is exactly 1. */
    bool rises = page[PARTIAL_MAX] > total[PARTIAL_MAX];
    const float *high = rises ? page : total, *low = rises ? total : page;
    vfloat fade = vf_exp(vf_splat(low[PARTIAL_MAX] - high[PARTIAL_MAX]));
    total[PARTIAL_SUM] = high[PARTIAL_SUM] + low[PARTIAL_SUM] * first_lane(fade);
    total[PARTIAL_MAX] = high[PARTIAL_MAX];
    for (size_t i = JM_PARTIAL_HEAD; i < size; i += LANES)
        vf_store(total + i, vf_fma(vf_load(low + i), fade, vf_load(high + i)));
}

INLINE void finish_head(const jm_attend *attend, int row, int head, const float *total) {
    const int size = attend->cache.value_size;
    float *out = row_floats(&attend->out, row) + head * size;
    const float scale = 1.0f / total[PARTIAL_SUM];
    for (int i = 0; i < size; i++)
        out[i] = total[JM_PARTIAL_HEAD + i] * scale;
}

INLINE const float *group_queries(const jm_attend *attend, int row, int kv_head) {
    const jm_cache *cache = &attend->cache;
    return row_floats(&attend->queries, row) + kv_head * group_size(cache) * cache->key_size;
}

/* All pages for `count` rows of one sequence, from `first_row` on. */
static void attend_rows(const jm_attend *attend, const jm_call *call, int first_row, int count,
                        int kv_head, attention_scratch *scratch) {
    const jm_cache *cache = &attend->cache;
    const jm_row *rows = call->rows + first_row;
    const int group = group_size(cache), group_floats = group * cache->key_size;
    const size_t size = partial_size(cache);
    for (int r = 0; r < count; r++)
        memcpy(scratch->queries + r * group_floats, group_queries(attend, first_row + r, kv_head),
               group_floats * sizeof(float));

    /* Rows [from, to) see the page. Both ends only move forward. */
    int from = 0, to = 0;
    for (int page = first_page(cache, rows->position); from < count; page++) {
        int old = to;
        while (to < count && first_page(cache, rows[to].position) <= page)
            to++;
        if (from == to)
            continue;
        attend_page(cache, call, rows + from, to - from, page, kv_head,
                    scratch->queries + from * group_floats, scratch->scores,
                    scratch->page + from * group * size);
        for (int q = from * group; q < old * group; q++)
            merge_partial(scratch->total + q * size, scratch->page + q * size, size);
        memcpy(scratch->total + old * group * size, scratch->page + old * group * size,
               (to - old) * group * size * sizeof(float));
        while (from < to && rows[from].position / JM_PAGE == page)
            from++;
    }
    for (int q = 0; q < count * group; q++)
        finish_head(attend, first_row + q / group, kv_head * group + q % group,
                    scratch->total + q * size);
}

/* A row's partial results for its nth visible page, with one for each head. */
INLINE float *stored_partials(const jm_cache *cache, const jm_call *call, int row, int nth) {
    return call->partials +
           ((size_t)nth * call->row_count + row) * cache->heads * partial_size(cache);
}

static void run_attend(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    const jm_attend *attend = &op->attend;
    const jm_cache *cache = &attend->cache;
    attention_scratch *scratch = context.scratch;

    for (int unit = first; unit < end; unit++) {
        if (splits_by_page(call)) {
            /* Rows vary fastest, since drafts of one sequence read the same page. */
            int row = unit % call->row_count, kv_head = unit / call->row_count % cache->kv_heads;
            int nth = unit / call->row_count / cache->kv_heads, position = call->rows[row].position;
            if (nth < pages_seen(cache, position))
                attend_page(cache, call, call->rows + row, 1, first_page(cache, position) + nth,
                            kv_head, group_queries(attend, row, kv_head), scratch->scores,
                            stored_partials(cache, call, row, nth) +
                                kv_head * group_size(cache) * partial_size(cache));
            continue;
        }
        /* The last rows see the most, so they go first and leave small units for the end. */
        const int span = rows_per_unit(cache, call), spans = ceil_div(call->row_count, span);
        const int stop = call->row_count - unit % spans * span;
        for (int row = max_int(0, stop - span), next; row < stop; row = next) {
            next = end_of_sequence(call, row, stop);
            attend_rows(attend, call, row, next - row, unit / spans, scratch);
        }
    }
}

/* A unit is a row: joins its pages if they were split, and quantizes it. */
static void run_merge(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_attend *attend = &op->attend;
    const jm_cache *cache = &attend->cache;
    const size_t size = partial_size(cache);

    for (int row = first; row < end; row++) {
        if (splits_by_page(call)) {
            float *totals = stored_partials(cache, call, row, 0);
            for (int nth = 1; nth < pages_seen(cache, call->rows[row].position); nth++)
                for (int h = 0; h < cache->heads; h++)
                    merge_partial(totals + h * size,
                                  stored_partials(cache, call, row, nth) + h * size, size);
            for (int h = 0; h < cache->heads; h++)
                finish_head(attend, row, h, totals + h * size);
        }
        clear_padding(&attend->out, row);
        const float *out = row_floats(&attend->out, row);
        for (int i = 0; attend->out.blocks && i < attend->out.stride; i += JM_BLOCK) {
            vfloat values[BLOCK_VECTORS];
            load_block(out + i, values);
            quantize_block(values, row_block(&attend->out, call->row_count, row, i / JM_BLOCK));
        }
    }
}

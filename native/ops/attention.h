/* Attention, one page at a time. A page's partial result (maximum, sum of weights, weighted
 * values) is computed from zero, and pages merge from left to right. Whether one thread does that
 * as it goes or JM_MERGE does it afterwards, the arithmetic is the same. */
#pragma once

#include "../matmul/floats.h"
#include "cache.h"
#include "hadamard.h"
#include "latent.h"
#include "quantize.h"
#include "softmax.h"

/* The slots of a page that a query sees. */
typedef struct {
    int first, end;
} slot_range;

INLINE slot_range visible_slots(const jm_cache *cache, jm_row row, int page) {
    return (slot_range){max_int(first_visible(cache, row) - page * JM_PAGE, 0),
                        min_int(last_visible(cache, row) + 1 - page * JM_PAGE, JM_PAGE)};
}

INLINE size_t partial_size(const jm_cache *cache) {
    return JM_PARTIAL_HEAD + padded(cache->value_size);
}

/* A page to attend to, and the distance to the one that this thread will read next. Prefetching
 * that one, in the same pattern, keeps memory busy through the softmax and between pages. */
typedef struct {
    head_page at;
    int index;
    ptrdiff_t to_next;
} page_visit;

INLINE void multiply_page(const jm_cache *cache, const float_product *product) {
    (cache->quantized ? multiply_int8 : multiply_f16)(product);
}

/* A position's scale is the same for all of a head. So a key's can multiply its score, and a
 * value's its weight, which leaves plain whole numbers for the products. */
INLINE void apply_scales(float scores[JM_PAGE], const float *scales, slot_range slots,
                         ptrdiff_t ahead) {
    for (int i = slots.first / LANES * LANES; i < slots.end; i += LANES) {
        __builtin_prefetch((const uint8_t *)(scales + i) + ahead);
        vf_store(scores + i, vf_load(scores + i) * vf_load(scales + i));
    }
}

static void add_values(const jm_cache *cache, page_visit page, slot_range slots,
                       float (*weights)[JM_PAGE], int queries, float *partials, bool resume) {
    if (resume && slots.first >= slots.end)
        return;
    /* The heads of 72 and 80 that towers have leave a last panel empty. */
    const int rows = queries > 1 ? cache->value_size : padded(cache->value_size);
    multiply_page(cache, &(float_product){
                             .weights = page.at.values + slots.first * column_bytes(cache),
                             .panels = ceil_div(rows, JM_PANEL),
                             .panel_bytes = value_panel_bytes(cache),
                             .columns = slots.end - slots.first,
                             .ahead = cache->latent ? 0 : page.to_next,
                             .x = *weights + slots.first,
                             .x_stride = JM_PAGE,
                             .out = partials + JM_PARTIAL_HEAD,
                             .out_stride = partial_size(cache),
                             .tokens = queries,
                             .resume = resume,
                         });
}

/* Adds a head's bias by distance to its scores for a page. */
static void add_distance_bias(const jm_attend *attend, const jm_call *call, int row, int head,
                              int page, slot_range slots, float scores[JM_PAGE]) {
    const int count = attend->features.width / attend->cache.heads;
    const int farthest = call->rows[row].slot - page * JM_PAGE;
    if (farthest - JM_PAGE + 1 >= attend->extent)
        return;
    const float *features = row_floats(&attend->features, row) + head * count;
    const float *table = attend->distance_table + JM_PAGE + attend->extent - 1 - farthest;
    for (int f = 0; f < count; f++, table += attend->extent + 2 * JM_PAGE)
        for (int i = slots.first / LANES * LANES; i < slots.end; i += LANES)
            vf_store(scores + i,
                     vf_fma(vf_load(table + i), vf_splat(features[f]), vf_load(scores + i)));
}

/* Leaves scratch->page with partial results for one KV head's queries from each of `count` rows,
 * which all see some of the page. They and the queries start at `nth` row of the scratch. */
static void attend_page(const jm_attend *attend, const jm_call *call, int first_row, int count,
                        int kv_head, page_visit page, attention_scratch *scratch, int nth) {
    const jm_cache *cache = &attend->cache;
    const jm_row *rows = call->rows + first_row;
    const int group = group_size(cache);
    const size_t size = partial_size(cache);
    const float *queries = scratch->queries + nth * group * cache->key_size;
    float (*scores)[JM_PAGE] = scratch->scores, *partials = scratch->page + nth * group * size;
    const slot_range oldest = visible_slots(cache, rows[0], page.index);
    const slot_range newest = visible_slots(cache, rows[count - 1], page.index);

    /* A lane is a key, so whatever a masked slot holds stays in its own score. */
    const int first_key = oldest.first / JM_STRIP * JM_STRIP;
    multiply_page(cache,
                  &(float_product){
                      .weights = page.at.keys + first_key / JM_PANEL * key_panel_bytes(cache),
                      .panels = (padded(newest.end) - first_key) / JM_PANEL,
                      .panel_bytes = key_panel_bytes(cache),
                      .columns = cache->key_size,
                      .ahead = page.to_next,
                      .x = queries,
                      .x_stride = cache->key_size,
                      .out = *scores + first_key,
                      .out_stride = JM_PAGE,
                      .tokens = count * group,
                  });

    if (cache->latent) {
        transpose_latents(cache, page.at.keys, oldest.first, newest.end, scratch->values);
        page.at.values = scratch->values;
    }

    /* Masked values are never multiplied. The slots that every row sees go through in full tiles,
     * and each row adds its own before and after them, which keeps the order ascending. */
    const slot_range common = {newest.first, oldest.end};
    const bool shares = common.first < common.end, staggered = oldest.first < newest.first;
    for (int r = 0; r < count; r++) {
        slot_range own = visible_slots(cache, rows[r], page.index);
        for (int q = r * group; q < (r + 1) * group; q++) {
            if (cache->quantized)
                apply_scales(scores[q], page.at.key_scales, own, page.to_next);
            if (attend->distance_table)
                add_distance_bias(attend, call, first_row + r, kv_head * group + q % group,
                                  page.index, own, scores[q]);
            if (cache->softcap != 0)
                for (int i = own.first / LANES * LANES; i < own.end; i += LANES)
                    vf_store(scores[q] + i, soft_cap(vf_load(scores[q] + i), cache->softcap));
            exponentiate(scores[q], own.first, own.end, partials + q * size);
            if (cache->quantized)
                apply_scales(scores[q], page.at.value_scales, own, page.to_next);
        }
        if (!shares || staggered)
            add_values(cache, page, (slot_range){own.first, shares ? common.first : own.end},
                       scores + r * group, group, partials + r * group * size, false);
    }
    if (!shares)
        return;
    add_values(cache, page, common, scores, count * group, partials, staggered);
    for (int r = 0; r < count; r++) {
        slot_range rest = {common.end, visible_slots(cache, rows[r], page.index).end};
        add_values(cache, page, rest, scores + r * group, group, partials + r * group * size, true);
    }
}

INLINE void merge_partial(float *total, const float *page, int value_size) {
    /* The side with the smaller maximum fades; the other's factor is exactly 1. */
    bool rises = page[PARTIAL_MAX] > total[PARTIAL_MAX];
    const float *high = rises ? page : total, *low = rises ? total : page;
    vfloat fade = vf_exp(vf_splat(low[PARTIAL_MAX] - high[PARTIAL_MAX]));
    total[PARTIAL_SUM] = high[PARTIAL_SUM] + low[PARTIAL_SUM] * first_lane(fade);
    total[PARTIAL_MAX] = high[PARTIAL_MAX];
    for (int i = JM_PARTIAL_HEAD; i < JM_PARTIAL_HEAD + value_size; i += LANES)
        vf_store(total + i, vf_fma(vf_load(low + i), fade, vf_load(high + i)));
}

INLINE void finish_head(const jm_attend *attend, int row, int head, const float *total) {
    const int size = attend->cache.value_size;
    float *out = row_floats(&attend->out, row) + head * size;
    float sum = total[PARTIAL_SUM];
    const float *sinks =
        attend->row_sinks.floats ? row_floats(&attend->row_sinks, row) : attend->sinks;
    if (sinks)
        sum += first_lane(vf_exp(vf_splat(sinks[head] - total[PARTIAL_MAX])));
    const int mixed = attend->cache.latent ? mixed_dimensions(&attend->cache) : 1;
    const float scale = 1.0f / (sum * mixed);
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        vf_store(out + i, vf_load(total + JM_PARTIAL_HEAD + i) * scale);
    for (; i < size; i++)
        out[i] = total[JM_PARTIAL_HEAD + i] * scale;
    if (mixed > 1)
        mix_small_runs(out, size, mixed);
}

INLINE void gather_queries(const jm_attend *attend, int first_row, int count, int kv_head,
                           float *to) {
    const int floats = group_size(&attend->cache) * attend->cache.key_size;
    for (int r = 0; r < count; r++)
        memcpy(to + r * floats, row_floats(&attend->queries, first_row + r) + kv_head * floats,
               floats * sizeof(float));
}

/* `next` has no keys if nothing follows. */
INLINE page_visit visit(head_page at, int index, head_page next) {
    return (page_visit){at, index, next.keys ? (intptr_t)next.keys - (intptr_t)at.keys : 0};
}

/* ---- Many rows: a unit takes a few of them through all pages of one KV head ---- */

/* For `count` rows of one sequence, from `first_row` on. `then` is the page that follows theirs. */
static void attend_rows(const jm_attend *attend, const jm_call *call, int first_row, int count,
                        int kv_head, head_page then, attention_scratch *scratch) {
    const jm_cache *cache = &attend->cache;
    const jm_row *rows = call->rows + first_row;
    const int group = group_size(cache), last = last_page(cache, rows[count - 1]);
    const size_t size = partial_size(cache);
    gather_queries(attend, first_row, count, kv_head, scratch->queries);

    /* Rows [from, to) see the page. Both ends only move forward. */
    int from = 0, to = 0;
    for (int page = first_page(cache, *rows); from < count; page++) {
        int old = to;
        while (to < count && first_page(cache, rows[to]) <= page)
            to++;
        if (from == to)
            continue;
        const head_page next =
            page < last ? find_page(cache, call, rows->sequence, page + 1, kv_head) : then;
        attend_page(attend, call, first_row + from, to - from, kv_head,
                    visit(find_page(cache, call, rows->sequence, page, kv_head), page, next),
                    scratch, from);
        for (int q = from * group; q < old * group; q++)
            merge_partial(scratch->total + q * size, scratch->page + q * size, cache->value_size);
        memcpy(scratch->total + old * group * size, scratch->page + old * group * size,
               (to - old) * group * size * sizeof(float));
        while (from < to && last_page(cache, rows[from]) == page)
            from++;
    }
    for (int q = 0; q < count * group; q++)
        finish_head(attend, first_row + q / group, kv_head * group + q % group,
                    scratch->total + q * size);
}

/* The nth page that a row sees, or one with no keys if it sees fewer. */
INLINE head_page nth_page(const jm_cache *cache, const jm_call *call, int row, int nth,
                          int kv_head) {
    const jm_row at = call->rows[row];
    if (nth >= pages_seen(cache, at))
        return (head_page){NULL};
    return find_page(cache, call, at.sequence, first_page(cache, at) + nth, kv_head);
}

static void attend_by_rows(const jm_attend *attend, const jm_call *call, int first, int end,
                           attention_scratch *scratch) {
    const int span = rows_per_unit(&attend->cache, call), spans = ceil_div(call->row_count, span);
    for (int unit = first; unit < end; unit++) {
        /* The last rows see the most, so they go first and leave small units for the end. */
        const int kv_head = unit / spans, stop = call->row_count - unit % spans * span;
        for (int row = max_int(0, stop - span), next; row < stop; row = next) {
            next = end_of_sequence(call, row, stop);
            const head_page then =
                next < stop ? nth_page(&attend->cache, call, next, 0, kv_head) : (head_page){NULL};
            attend_rows(attend, call, row, next - row, kv_head, then, scratch);
        }
    }
}

/* ---- Few rows: a unit is one page of one KV head for one row, and JM_MERGE joins the pages ----
 */

typedef struct {
    int row, kv_head, nth;
} page_unit;

/* Rows vary fastest, since drafts of one sequence read the same page. */
INLINE page_unit page_unit_at(const jm_cache *cache, const jm_call *call, int unit) {
    const int rows = call->row_count;
    return (page_unit){unit % rows, unit / rows % cache->kv_heads, unit / rows / cache->kv_heads};
}

INLINE head_page page_of_unit(const jm_cache *cache, const jm_call *call, page_unit unit) {
    return nth_page(cache, call, unit.row, unit.nth, unit.kv_head);
}

/* A head's partial result for the nth page that its row sees. */
INLINE float *stored_partial(const jm_cache *cache, const jm_call *call, int row, int nth,
                             int head) {
    return call->partials +
           (((size_t)nth * call->row_count + row) * cache->heads + head) * partial_size(cache);
}

static void attend_by_pages(const jm_attend *attend, const jm_call *call, int first, int end,
                            attention_scratch *scratch) {
    const jm_cache *cache = &attend->cache;
    const int group = group_size(cache);
    const size_t group_floats = group * partial_size(cache);
    for (int index = first, count; index < end; index += count) {
        const page_unit unit = page_unit_at(cache, call, index);
        const head_page page = page_of_unit(cache, call, unit);
        count = 1;
        if (!page.keys)
            continue;
        /* Rows of a sequence that read the same page go through it together. */
        const int most = min_int(end - index, MAX_QUERIES / group);
        const int stop = end_of_sequence(call, unit.row, min_int(call->row_count, unit.row + most));
        while (unit.row + count < stop &&
               nth_page(cache, call, unit.row + count, unit.nth, unit.kv_head).keys == page.keys)
            count++;

        const head_page next = page_of_unit(cache, call, page_unit_at(cache, call, index + count));
        const jm_row *rows = call->rows + unit.row;
        gather_queries(attend, unit.row, count, unit.kv_head, scratch->queries);
        attend_page(attend, call, unit.row, count, unit.kv_head,
                    visit(page, first_page(cache, *rows) + unit.nth, next), scratch, 0);
        for (int r = 0; r < count; r++)
            memcpy(stored_partial(cache, call, unit.row + r, unit.nth, unit.kv_head * group),
                   scratch->page + r * group_floats, group_floats * sizeof(float));
    }
}

static void run_attend(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    if (splits_by_page(call))
        attend_by_pages(&op->attend, call, first, end, context.scratch);
    else
        attend_by_rows(&op->attend, call, first, end, context.scratch);
}

static void merge_heads(const jm_attend *attend, const jm_call *call, int row, int first, int end) {
    const jm_cache *cache = &attend->cache;
    for (int nth = 1; nth < pages_seen(cache, call->rows[row]); nth++)
        for (int head = first; head < end; head++)
            merge_partial(stored_partial(cache, call, row, 0, head),
                          stored_partial(cache, call, row, nth, head), cache->value_size);
    for (int head = first; head < end; head++)
        finish_head(attend, row, head, stored_partial(cache, call, row, 0, head));
}

/* A unit is a row, or one head of it: joins its pages if they were split, and quantizes it. */
static void run_merge(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_attend *attend = &op->attend;
    const jm_cache *cache = &attend->cache;
    const int per_row = merges_per_row(cache, call), unit_heads = cache->heads / per_row;
    for (int row = first / per_row; row * per_row < end; row++) {
        const int first_head = max_int(first - row * per_row, 0) * unit_heads;
        const int end_head = min_int(end - row * per_row, per_row) * unit_heads;
        if (splits_by_page(call))
            merge_heads(attend, call, row, first_head, end_head);
        clear_padding(&attend->out, row); /* There is none if heads are units. */
        for (int i = first_head * cache->value_size;
             attend->out.blocks && i < end_head * cache->value_size; i += JM_BLOCK) {
            vfloat values[BLOCK_VECTORS];
            load_block(row_floats(&attend->out, row) + i, values);
            quantize_block(values, row_block(&attend->out, call->row_count, row, i / JM_BLOCK));
        }
    }
}

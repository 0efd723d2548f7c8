/* Cuts operations into units, and units into claims. No sum is ever shared between units. */
#include "../internal.h"

#include "../ops/cache.h"

int64_t jm_scratch_bytes(int32_t rows) {
    size_t matmul =
        sizeof(matmul_scratch) + 2 * (size_t)(rows + JM_TILE_SLACK) * sizeof(float[JM_STRIP]);
    return matmul > sizeof(attention_scratch) ? matmul : sizeof(attention_scratch);
}

int64_t jm_sketch_panel_bytes(int32_t columns) { return sketch_panel_bytes(columns); }

/* Decode streams from memory and wants long claims. In prefill a strip is long work in itself, and
 * short claims keep a descheduled thread from holding up the rest. */
static jm_plan plan_strips(int strips, const jm_routes *routes, const jm_call *call) {
    const int buckets = routes ? routes->bucket_count : 1;
    const int slots = call->row_count * (routes ? routes->used : 1);
    return (jm_plan){buckets * strips, max_int(MOST_STRIPS, 64 * buckets / slots)};
}

static jm_plan plan_attention(const jm_cache *cache, const jm_call *call) {
    if (splits_by_page(call))
        return (jm_plan){most_pages_seen(cache, call) * cache->kv_heads * call->row_count, 64};
    return (jm_plan){ceil_div(call->row_count, rows_per_unit(cache, call)) * cache->kv_heads, 1};
}

jm_plan jm_plan_op(const jm_op *op, const jm_call *call) {
    if (call->row_count == 0)
        return (jm_plan){0, 1};
    switch (op->kind) {
    case JM_MATMUL:
        return plan_strips(matmul_strips(&op->matmul), op->matmul.routes, call);
    case JM_GATED:
        return plan_strips(strip_count(&op->gated.gate.matrix), op->gated.routes, call);
    case JM_HADAMARD:
        return (jm_plan){call->row_count * (op->hadamard.routes ? op->hadamard.routes->used : 1),
                         32};
    case JM_ATTEND:
        return plan_attention(&op->attend.cache, call);
    case JM_MERGE:
        return (jm_plan){call->row_count * merges_per_row(&op->attend.cache, call), 32};
    case JM_CONVOLVE:
        return (jm_plan){ceil_div(op->convolve.in.stride, JM_CHUNK), 8};
    case JM_DELTA:
        return (jm_plan){op->delta.value_heads, 1};
    case JM_SCAN:
        return (jm_plan){op->scan.out.width / JM_STRIP, 8};
    case JM_FETCH:
        return (jm_plan){
            call->is_mapped ? op->fetch.matrix_count * op->fetch.routes->bucket_count : 0, 1};
    case JM_AVERAGE:
        return (jm_plan){op->average.in.stride / JM_BLOCK, 8};
    case JM_SELECT:
        return (jm_plan){1, 1};
    case JM_SKETCH:
        return (jm_plan){2 * strip_count(&op->sketch.head), 256};
    case JM_SCORE:
        return (jm_plan){op->score.strips, 256};
    case JM_SHORTLIST:
        return (jm_plan){op->shortlist.count / 2, 16};
    case JM_MOMENTS:
        return (jm_plan){op->moments.routes ? op->moments.routes->bucket_count
                                            : ceil_div(op->moments.in.stride, JM_CHUNK),
                         1};
    default:
        return (jm_plan){call->row_count, 32};
    }
}

int32_t jm_team_count(int32_t threads) { return min_int(ceil_div(threads, 8), JM_MOST_TEAMS); }

/* Claims shrink with the work that is left, so threads finish together whatever their speeds. */
int32_t jm_claim_size(jm_plan plan, int32_t left, int32_t threads) {
    return min_int(plan.most, max_int(1, left / (2 * threads)));
}

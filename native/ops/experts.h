/* Mixtures of experts. Rows are copied out to a slot for each expert that they chose, and sorted by
 * expert. An expert's slots then look like a batch of their own to the matrix kernels, which read
 * its weights once, and never touch an expert that no row chose. */
#pragma once

#include "functions.h"
#include "quantize.h"
#include "reduce.h"

/* Without routes, the whole batch is the one bucket. */
INLINE jm_bucket bucket_at(const jm_routes *routes, const jm_call *call, int index) {
    return routes ? routes->buckets[index] : (jm_bucket){.count = call->row_count};
}

/* A bucket's slots in a value. */
INLINE jm_value bucket_value(const jm_value *value, jm_bucket bucket) {
    jm_value part = *value;
    if (part.floats)
        part.floats = row_floats(value, bucket.first);
    if (part.blocks)
        part.blocks += (size_t)bucket.first * ceil_div(value->width, JM_CHUNK) * CHUNK_BLOCKS;
    return part;
}

/* Marks the `used` highest scores. Ties go to the lowest index. */
static void mark_best(const float *scores, int experts, int used, bool chosen[JM_MAX_EXPERTS]) {
    int best[JM_MAX_EXPERTS], count = 0;
    for (int expert = 0; expert < experts; expert++) {
        int at = count;
        count += count < used;
        for (; at > 0 && scores[expert] > scores[best[at - 1]]; at--)
            if (at < used)
                best[at] = best[at - 1];
        if (at < used)
            best[at] = expert;
        chosen[expert] = false;
    }
    for (int i = 0; i < used; i++)
        chosen[best[i]] = true;
}

/* Gives a row its choices in the order of the experts. */
static void choose_by_softmax(const jm_route *route, int row, jm_choice *choices) {
    const float *scores = row_floats(&route->scores, row);
    const int experts = route->scores.width;
    bool chosen[JM_MAX_EXPERTS];
    mark_best(scores, experts, route->used, chosen);

    float top = scores[0], total = 0;
    for (int expert = 0; expert < experts; expert++) {
        top = scores[expert] > top ? scores[expert] : top;
        total += scores[expert] - scores[expert]; /* so that no NaN is passed over */
    }
    for (int expert = 0, count = 0; expert < experts; expert++) {
        if (!chosen[expert] && !route->unnormalized)
            continue;
        const float weight = first_lane(vf_exp(vf_splat(scores[expert] - top)));
        if (chosen[expert])
            choices[count++] = (jm_choice){.expert = expert, .weight = weight};
        total += weight;
    }
    for (int i = 0; i < route->used; i++)
        choices[i].weight *= (route->scales ? route->scales[choices[i].expert] : 1) / total;
}

static void choose_by_sigmoid(const jm_route *route, int row, jm_choice *choices) {
    const float least_total = route->least_total;
    const int experts = route->scores.width;
    float weights[JM_MAX_EXPERTS], biased[JM_MAX_EXPERTS], total = 0;
    biased[0] = 0; /* gcc cannot tell that there is at least one expert. */
    for (int i = 0; i < experts; i += LANES) {
        const vfloat weight = activate(JM_SIGMOID, vf_load(row_floats(&route->scores, row) + i));
        vf_store(weights + i, weight);
        vf_store(biased + i, weight + vf_load(route->biases + i));
    }
    bool chosen[JM_MAX_EXPERTS];
    mark_best(biased, experts, route->used, chosen);
    for (int expert = 0, count = 0; expert < experts; expert++) {
        if (chosen[expert])
            choices[count++] = (jm_choice){.expert = expert, .weight = weights[expert]};
        total += weights[expert] * chosen[expert]; /* so that no NaN is passed over */
    }
    total = route->unnormalized ? total - total + 1 : total < least_total ? least_total : total;
    for (int i = 0; i < route->used; i++)
        choices[i].weight *= (route->scales ? route->scales[choices[i].expert] : 1) / total;
}

/* A unit is a row. */
static void run_route(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_route *route = &op->route;
    if (first == 0) {
        route->routes->experts = route->scores.width;
        route->routes->used = route->used;
    }
    for (int row = first; row < end; row++)
        (route->biases ? choose_by_sigmoid
                       : choose_by_softmax)(route, row, route->routes->choices + row * route->used);
}

/* Gives every expert its bucket, which may be empty. `taken` counts the slots of each that belong
 * to choices before `first`. */
static void sort_choices(const jm_routes *routes, int first, int total, jm_bucket buckets[],
                         int taken[]) {
    for (int expert = 0; expert < routes->experts; expert++) {
        buckets[expert] = (jm_bucket){.expert = expert};
        taken[expert] = 0;
    }
    for (int i = 0; i < total; i++) {
        buckets[routes->choices[i].expert].count++;
        taken[routes->choices[i].expert] += i < first;
    }
    for (int expert = 1; expert < routes->experts; expert++)
        buckets[expert].first = buckets[expert - 1].first + buckets[expert - 1].count;
}

/* A unit is a row. A slot's place depends on every row, but counting is so cheap that each thread
 * does it for itself, and none waits for another. */
static void run_scatter(const jm_op *op, const jm_call *call, int first, int end,
                        op_context context) {
    jm_routes *routes = op->scatter.routes;
    const jm_value *in = &op->scatter.in;
    jm_bucket buckets[JM_MAX_EXPERTS];
    int taken[JM_MAX_EXPERTS];
    sort_choices(routes, first * routes->used, call->row_count * routes->used, buckets, taken);
    if (first == 0) {
        routes->bucket_count = 0;
        for (int expert = 0; expert < routes->experts; expert++)
            if (buckets[expert].count)
                routes->buckets[routes->bucket_count++] = buckets[expert];
    }
    for (int i = first * routes->used; i < end * routes->used; i++) {
        jm_choice *choice = &routes->choices[i];
        const jm_bucket bucket = buckets[choice->expert];
        const int row = i / routes->used, member = taken[choice->expert]++;
        choice->slot = bucket.first + member;
        const jm_value out = bucket_value(&op->scatter.out, bucket);
        if (out.floats)
            memcpy(row_floats(&out, member), row_floats(in, row), in->stride * sizeof(float));
        for (int block = 0; out.blocks && block < in->stride / JM_BLOCK; block += CHUNK_BLOCKS)
            memcpy(row_block(&out, bucket.count, member, block),
                   row_block(in, call->row_count, row, block), sizeof(jm_block[CHUNK_BLOCKS]));
    }
}

INLINE void add_weighted(const float *from, float weight, float *to, int count) {
    for (int i = 0; i < count; i += LANES)
        vf_store(to + i, vf_fma(vf_load(from + i), vf_splat(weight), vf_load(to + i)));
}

/* A unit is a row. */
static void run_mix(const jm_op *op, const jm_call *call, int first, int end, op_context context) {
    const jm_mix *mix = &op->mix;
    const jm_routes *routes = mix->routes;
    for (int row = first; row < end; row++) {
        float *out = row_floats(&mix->out, row);
        if (!mix->accumulate)
            memset(out, 0, mix->out.stride * sizeof(float));
        for (int i = 0; i < routes->used; i++) {
            const jm_choice choice = routes->choices[row * routes->used + i];
            add_weighted(row_floats(&mix->in, choice.slot), choice.weight, out, mix->out.stride);
        }
        if (mix->shared.floats) {
            const vfloat gate = activate(JM_SIGMOID, vf_splat(*row_floats(&mix->shared_gate, row)));
            add_weighted(row_floats(&mix->shared, row), first_lane(gate), out, mix->out.stride);
        }
    }
}

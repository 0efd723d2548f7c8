/* Reductions run in 16 virtual lanes and end in one fixed tree, whatever the vector width. */
#pragma once

enum { VIRTUAL_LANES = 16, VIRTUAL_VECTORS = VIRTUAL_LANES / LANES };

typedef union {
    vfloat vectors[VIRTUAL_VECTORS];
    float lanes[VIRTUAL_LANES];
} reduction;

INLINE reduction start_reduction(float value) {
    reduction result;
    UNROLL for (int v = 0; v < VIRTUAL_VECTORS; v++) { result.vectors[v] = vf_splat(value); }
    return result;
}

/* Lane i takes in lane i + 8, then i + 4, i + 2 and i + 1. */
INLINE float reduce(reduction from, bool maximum) {
    UNROLL for (int half = VIRTUAL_VECTORS / 2; half > 0; half /= 2) {
        UNROLL for (int v = 0; v < half; v++) {
            vfloat near = from.vectors[v], far = from.vectors[v + half];
            from.vectors[v] = maximum ? vf_max(far, near) : near + far;
        }
    }
    UNROLL for (int level = 1; level <= __builtin_ctz(LANES); level++) {
        const int half = LANES >> level;
        vfloat near = from.vectors[0], far = vf_lanes_down(near, half);
        from.vectors[0] = maximum ? vf_max(far, near) : near + far;
    }
    return from.lanes[0];
}

INLINE float reduce_sum(reduction from) { return reduce(from, false); }
INLINE float reduce_max(reduction from) { return reduce(from, true); }

INLINE float first_lane(vfloat vector) { return (reduction){.vectors = {vector}}.lanes[0]; }

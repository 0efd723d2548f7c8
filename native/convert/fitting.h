/* Finds the scales of 256 weights, for the K-quants and for any type that has a guide.
 *
 * Each block tries several grids, and keeps the one whose least-squares scale leaves the smallest
 * weighted error. With no `costs`, the weights and the range of grids are llama.cpp's. Arrays hold
 * a block in each column, so that the compiler vectorizes across blocks, and no sum's order depends
 * on the machine. A grid that does not fit gives NaN, and is never the best. */
#pragma once

enum { SUPERBLOCK = 256, ACROSS = 8, HALF_BLOCK = JM_BLOCK / 2 };

/* weight = scale * step + minimum, in each half of a block. */
typedef struct {
    float scale[2 * ACROSS], minimum[2 * ACROSS];
} grids;

/* A type whose scales are fitted. Both functions write their part of 256 stored weights. */
typedef struct {
    /* `costs` is NULL, or what a squared error costs in each weight. */
    void (*fit)(const float *x, const float *costs, grids *fitted, uint8_t *out);
    void (*pack)(const uint8_t codes[SUPERBLOCK], uint8_t *out);
    int lowest, highest; /* of the steps. A code counts from the lowest. */
} fitted_type;

/* It keeps the loop whole for the vectorizer. */
#define EACH_BLOCK(b) NO_UNROLL for (int b = 0; b < ACROSS; b++)

typedef float by_block[ACROSS];

/* Magnitudes compare as their bits do, and that way NaN is the largest. */
INLINE float largest_magnitude(const float *x, int count) {
    int32_t largest = 0;
    NO_UNROLL for (int i = 0; i < count; i++) {
        largest = max_int(largest, float_bits(x[i]) & 0x7FFFFFFF);
    }
    return bits_float(largest);
}

/* Packs a field of the codes so that consecutive runs of them share `run` bytes, from the lowest
 * bits up. */
INLINE void interleave(const uint8_t *restrict codes, int count, int from_bit, int bits, int run,
                       uint8_t *restrict out) {
    for (int start = 0; start < count; start += 8 / bits * run, out += run) {
        NO_UNROLL for (int i = 0; i < run; i++) {
            uint8_t byte = 0;
            UNROLL for (int field = 0; field < 8 / bits; field++) {
                byte |= (codes[start + field * run + i] >> from_bit & ((1 << bits) - 1))
                        << field * bits;
            }
            out[i] = byte;
        }
    }
}

/* Rounds to a whole number within the bounds, with ties to even. NaN stays NaN. */
INLINE float nearest(float value, float lowest, float highest) {
    return vf_min(highest, vf_max(lowest, value)) + 0x1.8p23f - 0x1.8p23f;
}

INLINE int steps_of(float value, float unit, float lowest, float highest) {
    const float ratio = value / unit;
    return (int)nearest(ratio == ratio ? ratio : 0, lowest, highest);
}

/* Stores a float16, and returns what it holds. */
INLINE float store_unit(uint8_t *to, float unit) {
    vf_store_f16(to, unit);
    return vf_load_f16(to);
}

INLINE void transpose(const float *x, int length, by_block out[]) {
    for (int b = 0; b < ACROSS; b++)
        for (int i = 0; i < length; i++)
            out[i][b] = x[b * length + i];
}

/* Fits x = scale * code + minimum, for codes from 0 to `top` and a minimum of at most 0. */
static void fit_lines(const float *values, const float *costs, int top, int first_stretch,
                      by_block scale, by_block minimum) {
    by_block x[JM_BLOCK], weights[JM_BLOCK], squares = {0}, w = {0}, wx = {0}, highest, best;
    transpose(values, JM_BLOCK, x);
    EACH_BLOCK(b) { highest[b] = x[0][b], minimum[b] = 0, best[b] = -INFINITY; }
    for (int i = 0; i < JM_BLOCK; i++) {
        EACH_BLOCK(b) {
            squares[b] += x[i][b] * x[i][b];
            highest[b] = vf_max(x[i][b], highest[b]);
            minimum[b] = vf_min(x[i][b], minimum[b]);
        }
    }
    for (int i = 0; i < JM_BLOCK; i++) {
        EACH_BLOCK(b) { weights[i][b] = sqrtf(squares[b] / JM_BLOCK) + fabsf(x[i][b]); }
    }
    if (costs)
        transpose(costs, JM_BLOCK, weights);
    for (int i = 0; i < JM_BLOCK; i++) {
        EACH_BLOCK(b) {
            w[b] += weights[i][b];
            wx[b] += weights[i][b] * x[i][b];
        }
    }
    EACH_BLOCK(b) { scale[b] = (highest[b] - minimum[b]) / top; }

    for (int stretch = first_stretch; stretch <= 10; stretch++) {
        by_block factor, wq = {0}, wqq = {0}, wqx = {0};
        EACH_BLOCK(b) { factor[b] = (float)(top + stretch / 10.0) / (highest[b] - minimum[b]); }
        for (int i = 0; i < JM_BLOCK; i++) {
            EACH_BLOCK(b) {
                const float code = nearest((x[i][b] - minimum[b]) * factor[b], 0, top);
                const float weighted = weights[i][b] * code;
                wq[b] += weighted, wqq[b] += weighted * code, wqx[b] += weighted * x[i][b];
            }
        }
        EACH_BLOCK(b) {
            const float offset =
                vf_min(0, (wqq[b] * wx[b] - wq[b] * wqx[b]) / (w[b] * wqq[b] - wq[b] * wq[b]));
            const float slope = (wqx[b] - offset * wq[b]) / wqq[b];
            const float explained = slope * wqx[b] + offset * wx[b]; /* a constant less the error */
            if (explained > best[b])
                best[b] = explained, scale[b] = slope, minimum[b] = offset;
        }
    }
}

INLINE void set_block_grid(grids *fitted, int block, float scale, float minimum) {
    fitted->scale[2 * block] = fitted->scale[2 * block + 1] = scale;
    fitted->minimum[2 * block] = fitted->minimum[2 * block + 1] = minimum;
}

/* Rounding a block's scale and minimum apart can miss the best pair, so its neighbours are tried.
 */
static void try_neighbours(const float *values, const float *costs, int top, const float units[2],
                           uint8_t steps[2][ACROSS]) {
    by_block x[JM_BLOCK], weights[JM_BLOCK], least;
    uint8_t start[2][ACROSS];
    transpose(values, JM_BLOCK, x);
    transpose(costs, JM_BLOCK, weights);
    memcpy(start, steps, sizeof start);
    EACH_BLOCK(b) { least[b] = INFINITY; }
    for (int pair = 0; pair < 9; pair++) {
        by_block tried[2], scale, inverse, offset, error = {0};
        EACH_BLOCK(b) {
            tried[0][b] = nearest(start[0][b] + pair / 3 - 1, 0, 63);
            tried[1][b] = nearest(start[1][b] + pair % 3 - 1, 0, 63);
            scale[b] = units[0] * tried[0][b];
            inverse[b] = 1 / scale[b];
            offset[b] = units[1] * tried[1][b];
        }
        for (int i = 0; i < JM_BLOCK; i++) {
            EACH_BLOCK(b) {
                const float raised = x[i][b] + offset[b];
                const float miss = raised - scale[b] * nearest(raised * inverse[b], 0, top);
                error[b] += weights[i][b] * miss * miss;
            }
        }
        EACH_BLOCK(b) {
            if (error[b] < least[b])
                least[b] = error[b], steps[0][b] = tried[0][b], steps[1][b] = tried[1][b];
        }
    }
}

/* Writes the 16 bytes of scales that Q4_K and Q5_K share. */
static void fit_k_header(const float *x, const float *costs, int top, int first_stretch,
                         grids *fitted, uint8_t *out) {
    by_block fields[2]; /* The scales, and the minimums negated, are six bits times a unit. */
    float units[2];
    uint8_t steps[2][ACROSS];
    fit_lines(x, costs, top, first_stretch, fields[0], fields[1]);
    EACH_BLOCK(b) { fields[1][b] = -fields[1][b]; }
    for (int f = 0; f < 2; f++) {
        float largest = fields[f][0];
        EACH_BLOCK(b) { largest = vf_max(fields[f][b], largest); }
        units[f] = store_unit(out + 2 * f, largest / 63);
        EACH_BLOCK(b) { steps[f][b] = steps_of(fields[f][b], largest / 63, 0, 63); }
    }
    if (costs)
        try_neighbours(x, costs, top, units, steps);
    EACH_BLOCK(b) { set_block_grid(fitted, b, units[0] * steps[0][b], -units[1] * steps[1][b]); }
    for (int b = 0; b < ACROSS / 2; b++) {
        out[4 + b] = steps[0][b] | steps[0][b + 4] >> 4 << 6;
        out[8 + b] = steps[1][b] | steps[1][b + 4] >> 4 << 6;
        out[12 + b] = (steps[0][b + 4] & 15) | steps[1][b + 4] << 4;
    }
}

static void fit_q4_k(const float *x, const float *costs, grids *fitted, uint8_t *out) {
    fit_k_header(x, costs, 15, -10, fitted, out);
}

static void pack_q4_k(const uint8_t codes[SUPERBLOCK], uint8_t *out) {
    interleave(codes, SUPERBLOCK, 0, 4, 32, out + 16);
}

static void fit_q5_k(const float *x, const float *costs, grids *fitted, uint8_t *out) {
    fit_k_header(x, costs, 31, -5, fitted, out);
}

static void pack_q5_k(const uint8_t codes[SUPERBLOCK], uint8_t *out) {
    interleave(codes, SUPERBLOCK, 4, 1, 32, out + 16);
    interleave(codes, SUPERBLOCK, 0, 4, 32, out + 48);
}

/* The value of the largest magnitude, or the negative one of two. */
INLINE float extreme_of(const float *x, int count) {
    float highest = x[0], lowest = x[0];
    for (int i = 1; i < count; i++)
        highest = vf_max(x[i], highest), lowest = vf_min(x[i], lowest);
    return highest > -lowest ? highest : lowest;
}

/* Fits x = scale * step in blocks of some length, for steps from -half to half - 1. The largest
 * magnitude goes towards -half. With costs it is also tried at the other end, and further out. */
INLINE void fit_scales(const float *values, const float *costs, int length, int half,
                       by_block scale) {
    enum { USUAL_TRIES = 19, NEGATIVE_TRIES = 25, ALL_TRIES = 32 };
    by_block ratios[JM_BLOCK], weights[JM_BLOCK], extreme, best = {0};
    transpose(values, length, ratios);
    EACH_BLOCK(b) { extreme[b] = extreme_of(values + b * length, length), scale[b] = 0; }
    for (int i = 0; i < length; i++) {
        EACH_BLOCK(b) {
            ratios[i][b] /= extreme[b]; /* The squares of tiny weights would vanish. */
            weights[i][b] = ratios[i][b] * ratios[i][b];
        }
    }
    if (costs)
        transpose(costs, length, weights);
    for (int try = 0; try < (costs ? ALL_TRIES : USUAL_TRIES); try ++) {
        const float factor = try
            < NEGATIVE_TRIES ? -half - (try - 9) / 10.0 : half - 1.4 + (try - NEGATIVE_TRIES) / 5.0;
        by_block wqx = {0}, wqq = {0};
        for (int i = 0; i < length; i++) {
            EACH_BLOCK(b) {
                const float step = nearest(ratios[i][b] * factor, -half, half - 1);
                const float weighted = weights[i][b] * step;
                wqx[b] += weighted * ratios[i][b], wqq[b] += weighted * step;
            }
        }
        EACH_BLOCK(b) {
            const float slope = wqx[b] / wqq[b];
            if (slope * wqx[b] > best[b])
                best[b] = slope * wqx[b], scale[b] = slope * extreme[b];
        }
    }
}

static void fit_q6_k(const float *x, const float *costs, grids *fitted, uint8_t *out) {
    float scales[2 * ACROSS];
    for (int at = 0; at < SUPERBLOCK; at += SUPERBLOCK / 2)
        fit_scales(x + at, costs ? costs + at : NULL, HALF_BLOCK, 32, scales + at / HALF_BLOCK);
    const float unit = extreme_of(scales, 2 * ACROSS) / -128;
    const float stored_unit = store_unit(out + 208, unit);
    for (int b = 0; b < 2 * ACROSS; b++) {
        const int steps = steps_of(scales[b], unit, -128, 127);
        out[192 + b] = steps;
        fitted->scale[b] = stored_unit * steps;
        fitted->minimum[b] = 0;
    }
}

static void pack_q6_k(const uint8_t codes[SUPERBLOCK], uint8_t *out) {
    interleave(codes, SUPERBLOCK, 0, 4, 64, out);
    interleave(codes, SUPERBLOCK, 4, 2, 32, out + 128);
}

static const fitted_type FITTED_Q4_K = {fit_q4_k, pack_q4_k, 0, 15};
static const fitted_type FITTED_Q5_K = {fit_q5_k, pack_q5_k, 0, 31};
static const fitted_type FITTED_Q6_K = {fit_q6_k, pack_q6_k, -32, 31};

/* ---- Q4_0, Q4_1, Q5_0 and Q5_1, eight blocks at a time ---- */

INLINE int nibble_block_bytes(int bits, bool has_minimum) {
    return (has_minimum ? 4 : 2) + 4 * bits;
}

INLINE void fit_nibbles(int bits, bool has_minimum, const float *x, const float *costs,
                        grids *fitted, uint8_t *out) {
    by_block scale, minimum;
    if (has_minimum)
        fit_lines(x, costs, (1 << bits) - 1, -10, scale, minimum);
    else
        fit_scales(x, costs, JM_BLOCK, 1 << (bits - 1), scale);
    for (int b = 0; b < ACROSS; b++, out += nibble_block_bytes(bits, has_minimum))
        set_block_grid(fitted, b, store_unit(out, scale[b]),
                       has_minimum ? store_unit(out + 2, minimum[b]) : 0);
}

INLINE void pack_nibble_block(int bits, bool has_minimum, const uint8_t codes[JM_BLOCK],
                              uint8_t *out) {
    out += has_minimum ? 4 : 2;
    if (bits == 5) {
        uint32_t fifth_bits = 0;
        for (int i = 0; i < JM_BLOCK; i++)
            fifth_bits |= (uint32_t)(codes[i] >> 4) << i;
        memcpy(out, &fifth_bits, 4);
        out += 4;
    }
    interleave(codes, JM_BLOCK, 0, 4, 16, out);
}

#define DEFINE_NIBBLE_TYPE(NAME, bits, has_minimum, lowest)                                        \
    static void fit_##NAME(const float *x, const float *costs, grids *fitted, uint8_t *out) {      \
        fit_nibbles(bits, has_minimum, x, costs, fitted, out);                                     \
    }                                                                                              \
    static void pack_##NAME(const uint8_t codes[SUPERBLOCK], uint8_t *out) {                       \
        for (int b = 0; b < ACROSS; b++, out += nibble_block_bytes(bits, has_minimum))             \
            pack_nibble_block(bits, has_minimum, codes + b * JM_BLOCK, out);                       \
    }                                                                                              \
    static const fitted_type FITTED_##NAME = {fit_##NAME, pack_##NAME, lowest,                     \
                                              lowest + (1 << bits) - 1};
DEFINE_NIBBLE_TYPE(Q4_0, 4, false, -8)
DEFINE_NIBBLE_TYPE(Q4_1, 4, true, 0)
DEFINE_NIBBLE_TYPE(Q5_0, 5, false, -16)
DEFINE_NIBBLE_TYPE(Q5_1, 5, true, 0)

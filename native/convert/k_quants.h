/* Quantizes to Q4_K, Q5_K and Q6_K.
 *
 * Each block tries several grids, and keeps the one whose least-squares scale leaves the smallest
 * weighted error. The weights and the range of grids are llama.cpp's, so the quality is too. Arrays
 * hold a block in each column, so that the compiler vectorizes across blocks, and no sum's order
 * depends on the machine. A grid that does not fit gives NaN, and is never the best. */
#pragma once

enum { SUPERBLOCK = 256, ACROSS = 8 };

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
static void fit_lines(const float *values, int top, int first_stretch, by_block scale,
                      by_block minimum) {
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
        EACH_BLOCK(b) {
            weights[i][b] = sqrtf(squares[b] / JM_BLOCK) + fabsf(x[i][b]);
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

/* Writes the 16 bytes of scales that Q4_K and Q5_K share, and gives a code for each value. */
INLINE void to_k_header(const float *x, int top, int first_stretch, uint8_t *out,
                        uint8_t codes[SUPERBLOCK]) {
    by_block fields[2]; /* The scales, and the minimums negated, are six bits times a unit. */
    uint8_t steps[2][ACROSS];
    fit_lines(x, top, first_stretch, fields[0], fields[1]);
    EACH_BLOCK(b) { fields[1][b] = -fields[1][b]; }
    for (int f = 0; f < 2; f++) {
        float largest = fields[f][0];
        EACH_BLOCK(b) { largest = vf_max(fields[f][b], largest); }
        const float unit = largest / 63, stored_unit = store_unit(out + 2 * f, unit);
        EACH_BLOCK(b) {
            steps[f][b] = steps_of(fields[f][b], unit, 0, 63);
            fields[f][b] = stored_unit * steps[f][b];
        }
    }
    for (int b = 0; b < ACROSS / 2; b++) {
        out[4 + b] = steps[0][b] | steps[0][b + 4] >> 4 << 6;
        out[8 + b] = steps[1][b] | steps[1][b + 4] >> 4 << 6;
        out[12 + b] = (steps[0][b + 4] & 15) | steps[1][b + 4] << 4;
    }
    for (int b = 0; b < ACROSS; b++)
        for (int i = b * JM_BLOCK; i < (b + 1) * JM_BLOCK; i++)
            codes[i] = steps_of(x[i] + fields[1][b], fields[0][b], 0, top);
}

static void to_q4_k(const float *x, uint8_t *out) {
    uint8_t codes[SUPERBLOCK];
    to_k_header(x, 15, -10, out, codes);
    interleave(codes, SUPERBLOCK, 0, 4, 32, out + 16);
}

static void to_q5_k(const float *x, uint8_t *out) {
    uint8_t codes[SUPERBLOCK];
    to_k_header(x, 31, -5, out, codes);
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

enum { HALF_BLOCK = JM_BLOCK / 2 };

/* Fits x = scale * code, for codes from -32 to 31. The largest magnitude goes towards -32. */
static void fit_scales(const float *values, by_block scale) {
    by_block ratios[HALF_BLOCK], extreme, best = {0};
    transpose(values, HALF_BLOCK, ratios);
    EACH_BLOCK(b) { extreme[b] = extreme_of(values + b * HALF_BLOCK, HALF_BLOCK), scale[b] = 0; }
    for (int i = 0; i < HALF_BLOCK; i++) {
        EACH_BLOCK(b) {
            ratios[i][b] /= extreme[b];
        } /* The squares of tiny weights would vanish. */
    }
    for (int stretch = -9; stretch < 10; stretch++) {
        by_block wqx = {0}, wqq = {0};
        for (int i = 0; i < HALF_BLOCK; i++) {
            EACH_BLOCK(b) {
                const float code = nearest(ratios[i][b] * (float)(-32 - stretch / 10.0), -32, 31);
                const float weighted = ratios[i][b] * ratios[i][b] * code;
                wqx[b] += weighted * ratios[i][b], wqq[b] += weighted * code;
            }
        }
        EACH_BLOCK(b) {
            const float slope = wqx[b] / wqq[b];
            if (slope * wqx[b] > best[b])
                best[b] = slope * wqx[b], scale[b] = slope * extreme[b];
        }
    }
}

static void to_q6_k(const float *x, uint8_t *out) {
    float scales[2 * ACROSS];
    uint8_t codes[SUPERBLOCK];
    fit_scales(x, scales);
    fit_scales(x + SUPERBLOCK / 2, scales + ACROSS);
    const float unit = extreme_of(scales, 2 * ACROSS) / -128;
    const float stored_unit = store_unit(out + 208, unit);
    for (int b = 0; b < 2 * ACROSS; b++) {
        const int steps = steps_of(scales[b], unit, -128, 127);
        out[192 + b] = steps;
        for (int i = b * HALF_BLOCK; i < (b + 1) * HALF_BLOCK; i++)
            codes[i] = 32 + steps_of(x[i], stored_unit * steps, -32, 31);
    }
    interleave(codes, SUPERBLOCK, 0, 4, 64, out);
    interleave(codes, SUPERBLOCK, 4, 2, 32, out + 128);
}

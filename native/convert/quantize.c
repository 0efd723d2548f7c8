/* Quantizes floats to the types that `convert` writes. The simple types come out as the gguf
 * package writes them. All arithmetic is plain float32 in a fixed order, so every machine writes
 * the same file. */
#include "../internal.h"

#include "../isa/scalar/vector.h"

#include "../formats/floats.h"
#include "rounding.h"

/* The first value of the largest magnitude. */
INLINE float first_extreme(const float *x, int count) {
    const int32_t largest = float_bits(largest_magnitude(x, count));
    while ((int32_t)(float_bits(*x) & 0x7FFFFFFF) != largest)
        x++;
    return *x;
}

/* Scales so small that this overflows are zero as a float16, and then no code matters. */
INLINE float inverse(float scale) { return fabsf(scale) < 0x1p-126f ? 0 : 1 / scale; }

/* Halves go away from zero. */
INLINE int rounded_away(float value) {
    const int whole = (int)value;
    return whole + (int)(2 * (value - (float)whole));
}

static void to_f32(const float *x, uint8_t *out) { memcpy(out, x, JM_BLOCK * sizeof *x); }

/* As vf_store_f16, but with no branch, so that it vectorizes. */
static void to_f16(const float *x, uint8_t *out) {
    uint16_t halves[JM_BLOCK];
    for (int i = 0; i < JM_BLOCK; i++) {
        const int32_t magnitude = float_bits(x[i]) & 0x7FFFFFFF;
        const int32_t is_subnormal = -(magnitude < (int32_t)float_bits(0x1p-14f));
        const int32_t subnormal = float_bits(fabsf(x[i]) + 0.5f) - float_bits(0.5f);
        const int32_t normal =
            (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
        halves[i] = (float_bits(x[i]) >> 16 & 0x8000) | (subnormal & is_subnormal) |
                    (normal & ~is_subnormal);
    }
    memcpy(out, halves, sizeof halves);
}

static void to_bf16(const float *x, uint8_t *out) {
    uint16_t halves[JM_BLOCK];
    for (int i = 0; i < JM_BLOCK; i++)
        halves[i] = (float_bits(x[i]) + 0x7FFF + (float_bits(x[i]) >> 16 & 1)) >> 16;
    memcpy(out, halves, sizeof halves);
}

static void to_q8_0(const float *x, uint8_t *out) {
    const float d = largest_magnitude(x, JM_BLOCK) / 127, factor = inverse(d);
    uint8_t codes[JM_BLOCK];
    for (int i = 0; i < JM_BLOCK; i++)
        codes[i] = rounded_away(x[i] * factor);
    vf_store_f16(out, d);
    memcpy(out + 2, codes, JM_BLOCK);
}

/* Q4_0, Q4_1, Q5_0 and Q5_1. */
INLINE void to_nibbles(int bits, bool has_minimum, const float *x, uint8_t *out) {
    const int top = (1 << bits) - 1, centre = has_minimum ? 0 : 1 << (bits - 1);
    float lowest = 0, d;
    if (has_minimum) {
        float highest = lowest = x[0];
        for (int i = 1; i < JM_BLOCK; i++) {
            lowest = vf_min(x[i], lowest);
            highest = vf_max(x[i], highest);
        }
        d = (highest - lowest) / top;
        vf_store_f16(out + 2, lowest);
    } else {
        d = first_extreme(x, JM_BLOCK) / -centre;
    }
    vf_store_f16(out, d);

    const float factor = inverse(d);
    uint8_t codes[JM_BLOCK];
    for (int i = 0; i < JM_BLOCK; i++)
        codes[i] = min_int(top, (int)((x[i] - lowest) * factor + (centre + 0.5f)));
    pack_nibble_block(bits, has_minimum, codes, out);
}

INLINE void to_fitted(const fitted_type *type, const float *x, uint8_t *out) {
    grids fitted;
    uint8_t codes[SUPERBLOCK];
    type->fit(x, NULL, &fitted, out);
    round_to_nearest(type, x, &fitted, codes);
    type->pack(codes, out);
}

static void to_q4_k(const float *x, uint8_t *out) { to_fitted(&FITTED_Q4_K, x, out); }
static void to_q5_k(const float *x, uint8_t *out) { to_fitted(&FITTED_Q5_K, x, out); }
static void to_q6_k(const float *x, uint8_t *out) { to_fitted(&FITTED_Q6_K, x, out); }
static void to_q4_0(const float *x, uint8_t *out) { to_nibbles(4, false, x, out); }
static void to_q4_1(const float *x, uint8_t *out) { to_nibbles(4, true, x, out); }
static void to_q5_0(const float *x, uint8_t *out) { to_nibbles(5, false, x, out); }
static void to_q5_1(const float *x, uint8_t *out) { to_nibbles(5, true, x, out); }

/* Each weight takes the nearest level, or the smaller of two. */
static void to_mxfp4(const float *x, uint8_t *out) {
    static const float HALFWAY[] = {0.5f, 1.5f, 2.5f, 3.5f, 5, 7, 10};
    const int exponent = max_int(0, (int)(float_bits(largest_magnitude(x, JM_BLOCK)) >> 23) - 2);
    const float d = bits_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23);
    uint8_t codes[JM_BLOCK];
    for (int i = 0; i < JM_BLOCK; i++) {
        int rank = 0;
        UNROLL for (int step = 0; step < 7; step++) { rank += fabsf(x[i]) > HALFWAY[step] * d; }
        codes[i] = rank + 8 * ((rank > 0) & (x[i] < 0));
    }
    out[0] = exponent;
    interleave(codes, JM_BLOCK, 0, 4, 16, out + 1);
}

INLINE void to_ternary(const float *x, uint8_t codes[SUPERBLOCK], uint8_t *scale) {
    const float d = largest_magnitude(x, SUPERBLOCK), factor = inverse(d);
    for (int i = 0; i < SUPERBLOCK; i++)
        codes[i] = 1 + rounded_away(x[i] * factor);
    vf_store_f16(scale, d);
}

static void to_tq2_0(const float *x, uint8_t *out) {
    uint8_t codes[SUPERBLOCK];
    to_ternary(x, codes, out + 64);
    interleave(codes, SUPERBLOCK, 0, 2, 32, out);
}

/* ../formats/ternary.h describes the runs. */
INLINE void to_fractions(const uint8_t *codes, int length, int digits, uint8_t *out) {
    for (int i = 0; i < length; i++) {
        int number = 0;
        UNROLL for (int digit = 0; digit < 5; digit++) {
            number = 3 * number + (digit < digits ? codes[digit * length + i] : 0);
        }
        out[i] = (number * 256 + 242) / 243;
    }
}

static void to_tq1_0(const float *x, uint8_t *out) {
    uint8_t codes[SUPERBLOCK];
    to_ternary(x, codes, out + 52);
    to_fractions(codes, 32, 5, out);
    to_fractions(codes + 160, 16, 5, out + 32);
    to_fractions(codes + 240, 4, 4, out + 48);
}

static const struct {
    const char *name;
    int columns, bytes;
    void (*quantize)(const float *x, uint8_t *out);
    const fitted_type *guided;
    bool has_full_range; /* Past float16's, the others' weights or scales would overflow. */
} QUANTIZERS[] = {
    {"F32", 32, 128, to_f32, .has_full_range = true},
    {"BF16", 32, 64, to_bf16, .has_full_range = true},
    {"F16", 32, 64, to_f16},
    {"Q8_0", 32, 34, to_q8_0},
    {"Q4_0", 32, 18, to_q4_0, &FITTED_Q4_0},
    {"Q4_1", 32, 20, to_q4_1, &FITTED_Q4_1},
    {"Q5_0", 32, 22, to_q5_0, &FITTED_Q5_0},
    {"Q5_1", 32, 24, to_q5_1, &FITTED_Q5_1},
    {"MXFP4", 32, 17, to_mxfp4},
    {"TQ1_0", 256, 54, to_tq1_0},
    {"TQ2_0", 256, 66, to_tq2_0},
    {"Q4_K", 256, 144, to_q4_k, &FITTED_Q4_K},
    {"Q5_K", 256, 176, to_q5_k, &FITTED_Q5_K},
    {"Q6_K", 256, 210, to_q6_k, &FITTED_Q6_K},
};

int32_t jm_find_quantizer(const char *name) {
    for (size_t index = 0; index < sizeof QUANTIZERS / sizeof *QUANTIZERS; index++)
        if (!strcmp(name, QUANTIZERS[index].name))
            return index;
    return -1;
}

/* As vf_load_f16, but with no branch. */
INLINE float widen_half(uint16_t half) {
    const int32_t magnitude = half & 0x7FFF, is_subnormal = -(magnitude < 0x0400);
    const int32_t rebias = (127 - 15) << 23;
    const int32_t normal = (magnitude << 13) + rebias + (rebias & -(magnitude >= 0x7C00));
    const int32_t subnormal = float_bits((float)magnitude * 0x1p-24f);
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    return bits_float(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

INLINE void widen_block(float_format source, const uint8_t *from, float *to) {
    uint16_t halves[JM_BLOCK];
    if (source == F32) {
        memcpy(to, from, JM_BLOCK * sizeof *to);
        return;
    }
    memcpy(halves, from, sizeof halves);
    for (int i = 0; i < JM_BLOCK && source == F16; i++)
        to[i] = widen_half(halves[i]);
    for (int i = 0; i < JM_BLOCK && source == BF16; i++)
        to[i] = bits_float((uint32_t)halves[i] << 16);
}

/* Returns false if a float is too large for the type. `count` is whole blocks. */
static bool widen(int quantizer, float_format source, const uint8_t *from, int count, float *to) {
    const float limit = QUANTIZERS[quantizer].has_full_range ? INFINITY : 65504;
    bool fits = true;
    for (int i = 0; i < count; i += JM_BLOCK) {
        widen_block(source, from + i * float_bytes(source), to + i);
        fits &= largest_magnitude(to + i, JM_BLOCK) < limit;
    }
    return fits;
}

int32_t jm_quantize(int32_t quantizer, int32_t source, const uint8_t *floats, int64_t count,
                    uint8_t *stored) {
    const int columns = QUANTIZERS[quantizer].columns;
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    bool fits = true;
    for (int64_t done = 0; done < count && fits; done += columns) {
        float x[SUPERBLOCK] ALIGNED;
        fits = widen(quantizer, source, floats + done * float_bytes(source), columns, x);
        if (fits)
            QUANTIZERS[quantizer].quantize(x, stored);
        stored += QUANTIZERS[quantizer].bytes;
    }
    jm_restore_float_mode(&mode);
    return fits;
}

int32_t jm_takes_guide(int32_t quantizer) { return QUANTIZERS[quantizer].guided != NULL; }

/* Large weights count for somewhat more than their inputs say, which lowers a model's KL. */
INLINE void find_costs(const float *x, int width, const float *importance, float *costs) {
    float squares = 0;
    for (int i = 0; i < width; i++)
        squares += x[i] * x[i];
    for (int i = 0; i < SUPERBLOCK; i++)
        costs[i] = importance[i] * sqrtf(squares / width + x[i] * x[i]);
}

/* Quantizes the chunk from column `first` on, in up to TOGETHER rows. Zeros fill what they lack. */
static bool quantize_chunk(int quantizer, float_format source, const uint8_t *floats, int rows,
                           size_t columns, size_t first, const jm_guide *guide, uint8_t *stored) {
    const fitted_type *type = QUANTIZERS[quantizer].guided;
    const int block_columns = QUANTIZERS[quantizer].columns,
              block_bytes = QUANTIZERS[quantizer].bytes;
    const int width = min_int(SUPERBLOCK, columns - first);
    float x[TOGETHER][SUPERBLOCK] ALIGNED = {0};
    grids fitted[TOGETHER] = {0};
    uint8_t codes[TOGETHER][SUPERBLOCK], out[TOGETHER][SUPERBLOCK];
    for (int row = 0; row < rows; row++) {
        const uint8_t *from = floats + (row * columns + first) * float_bytes(source);
        if (!widen(quantizer, source, from, width, x[row]))
            return false;
        float costs[SUPERBLOCK];
        find_costs(x[row], width, guide->importance + first, costs);
        type->fit(x[row], costs, &fitted[row], out[row]);
        if (!guide->feedback)
            round_to_nearest(type, x[row], &fitted[row], codes[row]);
    }
    if (guide->feedback)
        round_with_feedback(type, x, fitted, guide->order + first,
                            guide->feedback + first * SUPERBLOCK, codes);
    for (int row = 0; row < rows; row++) {
        type->pack(codes[row], out[row]);
        memcpy(stored + (row * columns + first) / block_columns * block_bytes, out[row],
               width / block_columns * block_bytes);
    }
    return true;
}

int32_t jm_quantize_guided(int32_t quantizer, int32_t source, const uint8_t *floats, int32_t rows,
                           int32_t columns, const jm_guide *guide, uint8_t *stored) {
    const size_t row_bytes = columns / QUANTIZERS[quantizer].columns * QUANTIZERS[quantizer].bytes;
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    bool fits = true;
    /* A chunk's feedback stays in the cache while the rows go by. */
    for (int first = 0; first < columns; first += SUPERBLOCK)
        for (size_t row = 0; row < (size_t)rows && fits; row += TOGETHER)
            fits = quantize_chunk(quantizer, source, floats + row * columns * float_bytes(source),
                                  min_int(TOGETHER, rows - row), columns, first, guide,
                                  stored + row * row_bytes);
    jm_restore_float_mode(&mode);
    return fits;
}

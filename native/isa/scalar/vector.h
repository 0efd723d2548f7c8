/* Vectors of one lane, in portable C. ../contract.h says what each function does. */
#pragma once

#include <math.h>

enum { LANES = 1 };

typedef float vfloat;
typedef int32_t vint;
typedef uint32_t vbytes; /* four bytes to a lane */

INLINE vfloat vf_splat(float value) { return value; }
INLINE vfloat vf_load(const float *from) { return *from; }
INLINE void vf_store(float *to, vfloat value) { *to = value; }

INLINE vfloat vf_max(vfloat a, vfloat b) { return a > b ? a : b; }
INLINE vfloat vf_min(vfloat a, vfloat b) { return a < b ? a : b; }

INLINE vfloat vf_zero_where_less(vfloat a, vfloat b, vfloat value) { return a < b ? 0 : value; }

#if defined(__x86_64__) && !defined(__FMA__)
/* An inexact sum becomes whichever neighbour is odd, and so never lies halfway between floats. */
__attribute__((unused)) OUTLINE double odd_sum(double a, double b) {
    double sum = a + b;
    const double share = sum - a, error = (a - (sum - share)) + (b - share);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if (error != 0 && bits % 2 == 0)
        bits += (error > 0) == (sum > 0) ? 1 : -1;
    memcpy(&sum, &bits, sizeof sum);
    return sum;
}

/* libm's fmaf is a call, a very slow one on a CPU without the instruction, and a wrong one in some
 * of Windows' libraries. In double the product is exact, and rounding the sum twice goes wrong only
 * if the first rounding lands halfway between two floats. That place is known, except among the
 * subnormals. */
INLINE vfloat vf_fma(vfloat a, vfloat b, vfloat c) {
    const double product = (double)a * b;
    const double sum = product + c;
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    bool halfway = (bits & 0x1FFFFFFF) == 0x10000000;
    bool subnormal = (bits << 1) - 1 < (uint64_t)(1023 - 126) << 53;
    return (float)(__builtin_expect(halfway || subnormal, 0) ? odd_sum(product, c) : sum);
}
#else
INLINE vfloat vf_fma(vfloat a, vfloat b, vfloat c) { return fmaf(a, b, c); }
#endif

INLINE vfloat vf_lanes_down(vfloat value, int count) { return value; }

INLINE vfloat vf_from_int(vint value) { return (float)value; }
INLINE vfloat vf_from_bits(vint bits) { return bits_float(bits); }
INLINE vint vi_bits(vfloat value) { return (vint)float_bits(value); }

INLINE vint vi_splat(int32_t value) { return value; }
INLINE vint vi_load(const int32_t *from) { return *from; }
INLINE vint vi_load_i8(const uint8_t *from) { return (int8_t)*from; }
INLINE vint vi_max(vint a, vint b) { return a > b ? a : b; }
INLINE int32_t vi_max_across(vint value) { return value; }

INLINE void round_to_codes(const vfloat values[JM_BLOCK / LANES], int8_t codes[JM_BLOCK]) {
    for (int i = 0; i < JM_BLOCK; i++)
        codes[i] = (int8_t)(values[i] + 0x1.8p23f - 0x1.8p23f);
}

INLINE vfloat vf_load_bf16(const uint8_t *from) {
    uint16_t half;
    memcpy(&half, from, sizeof half);
    return bits_float((uint32_t)half << 16);
}

INLINE vfloat vf_load_f16(const uint8_t *from) {
    uint16_t half;
    memcpy(&half, from, sizeof half);
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude < 0x0400)
        return bits_float(sign | float_bits((float)magnitude * 0x1p-24f));
    uint32_t rebias = magnitude < 0x7C00 ? 127 - 15 : 255 - 31;
    return bits_float(sign | ((magnitude << 13) + (rebias << 23)));
}

INLINE void vf_store_f16(uint8_t *to, vfloat value) {
    uint32_t magnitude = float_bits(value) & 0x7FFFFFFF;
    uint16_t half;
    if (value != value)
        half = 0x7E00;
    else if (magnitude < float_bits(0x1p-14f)) /* 0.5's last place is a subnormal half's step */
        half = float_bits(bits_float(magnitude) + 0.5f) - float_bits(0.5f);
    else
        half = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    half |= float_bits(value) >> 16 & 0x8000;
    memcpy(to, &half, sizeof half);
}

INLINE vbytes vb_load(const uint8_t *from) { return load_u32(from); }

INLINE vbytes vb_shift_and(vbytes bytes, int shift, uint8_t mask) {
    return bytes >> shift & mask * 0x01010101u;
}

INLINE vbytes vb_look_up(const int8_t table[16], vbytes bytes) {
    vbytes picked = 0;
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
        picked |= (vbytes)(uint8_t)table[bytes >> shift & 15] << shift;
    }
    return picked;
}

INLINE vint vb_signed_byte(vbytes bytes, int index) { return (int8_t)(bytes >> 8 * index); }

/* Transcendental functions from +, *, / and fma alone, which IEEE 754 rounds alike everywhere. */
#pragma once

/* A constant that an fma adds. A set may have a cheaper way to give it than a splat. */
#ifndef VF_ADDEND
#define VF_ADDEND vf_splat
#endif

/* 0 below -87, so that no result is subnormal; exp(88) above 88; NaN for NaN. */
INLINE vfloat vf_exp(vfloat x) {
    const float lowest = -87.0f, highest = 88.0f, log2_e = 0x1.715476p0f;
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    /* Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits. */
    const float rounder = 0x1.8p23f + 127;

    vfloat capped = vf_min(vf_splat(highest), x);
    vfloat rounded = vf_fma(capped, vf_splat(log2_e), VF_ADDEND(0x1.8p23f + 127));
    vfloat n = rounded - rounder;
    vfloat r = vf_fma(n, vf_splat(-ln2_low), vf_fma(n, vf_splat(-ln2_high), capped));

    /* Taylor's series: for |r| <= ln(2) / 2, the first term left out is 1.2e-7. */
    vfloat series = vf_fma(r, vf_splat(1.0f / 720), VF_ADDEND(1.0f / 120));
    series = vf_fma(series, r, VF_ADDEND(1.0f / 24));
    series = vf_fma(series, r, VF_ADDEND(1.0f / 6));
    series = vf_fma(series, r, VF_ADDEND(0.5f));
    series = vf_fma(series, r, VF_ADDEND(1.0f));
    series = vf_fma(series, r, VF_ADDEND(1.0f));

    vfloat power = vf_from_bits((vi_bits(rounded) & 0xFF) << 23);
    return vf_zero_where_less(x, vf_splat(lowest), series * power);
}

/* sin(2 pi phase / 2^32) */
INLINE vfloat vf_sine(vint phase) {
    vfloat turns = vf_from_int(phase) * 0x1p-32f;
    turns = vf_min(turns, 0.5f - turns);
    turns = vf_max(turns, -0.5f - turns);
    vfloat x = turns * 0x1.921fb6p2f, square = x * x;

    /* Taylor's series: for |x| <= pi / 2, the first term left out is 7e-10. */
    vfloat series = vf_fma(square, vf_splat(1.0f / 6227020800.0f), vf_splat(-1.0f / 39916800.0f));
    series = vf_fma(series, square, vf_splat(1.0f / 362880));
    series = vf_fma(series, square, vf_splat(-1.0f / 5040));
    series = vf_fma(series, square, vf_splat(1.0f / 120));
    series = vf_fma(series, square, vf_splat(-1.0f / 6));
    return vf_fma(series * square, x, x);
}

/* The last term is 0, or NaN for an infinite x, which must not come out looking finite. */
INLINE vfloat vf_tanh(vfloat x) { return 1.0f - 2.0f / (vf_exp(x + x) + 1.0f) + (x - x); }

/* sum + 2 atanh(s), by Taylor's series: for s <= 1 / 3, the first term left out is 1e-9. */
INLINE vfloat add_twice_atanh(vfloat s, vfloat sum) {
    vfloat series = vf_splat(0);
    UNROLL for (int n = 15; n > 0; n -= 2) { series = vf_fma(series, s * s, vf_splat(2.0f / n)); }
    return vf_fma(series, s, sum);
}

/* log(1 + exp(x)), as max(x, 0) + 2 atanh(y / (2 + y)), where y = exp(-|x|). */
INLINE vfloat vf_softplus(vfloat x) {
    const vfloat y = vf_exp(vf_min(-x, x));
    return add_twice_atanh(y / (2.0f + y), vf_max(vf_splat(0), x));
}

/* For a normal x = 2^n * m above zero, n log(2) + 2 atanh((m - 1) / (m + 1)). */
INLINE vfloat vf_log(vfloat x) {
    const vfloat n = vf_from_int((vi_bits(x) >> 23) - 127);
    const vfloat m = vf_from_bits((vi_bits(x) & 0x007FFFFF) | 0x3F800000);
    return add_twice_atanh((m - 1.0f) / (m + 1.0f), n * 0x1.62e43p-1f);
}

/* x times the normal distribution's function, as max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2. The erfc
 * is Abramowitz and Stegun's 7.1.26, which is off by at most 1.5e-7. */
INLINE vfloat exact_gelu(vfloat x) {
    const vfloat size = vf_max(-x, x);
    const vfloat t = 1.0f / vf_fma(size, vf_splat(0.3275911f * 0.70710678f), vf_splat(1));
    vfloat series = vf_fma(t, vf_splat(1.061405429f), vf_splat(-1.453152027f));
    series = vf_fma(series, t, vf_splat(1.421413741f));
    series = vf_fma(series, t, vf_splat(-0.284496736f));
    series = vf_fma(series, t, vf_splat(0.254829592f));
    const vfloat erfc = series * t * vf_exp(x * x * -0.5f);
    return vf_fma(size * -0.5f, erfc, vf_max(vf_splat(0), x));
}

/* SiLU, or GELU in its tanh form, which is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
INLINE vfloat silu_or_gelu(jm_activation activation, vfloat x) {
    vfloat exponent = -x;
    if (activation == JM_GELU)
        exponent *= vf_fma(x * x, vf_splat(1.5957691216f * 0.044715f), vf_splat(1.5957691216f));
    return x / (1.0f + vf_exp(exponent));
}

INLINE vfloat soft_cap(vfloat x, float cap) { return cap * vf_tanh(x / cap); }

/* As in tanh, the last terms keep the clamps from hiding an infinity. */
INLINE vfloat clamped_swiglu(vfloat gate, vfloat up) {
    const vfloat limit = vf_splat(7), low_gate = vf_min(limit, gate);
    const vfloat factor = vf_min(limit, vf_max(-limit, up)) + 1.0f;
    return low_gate / (1.0f + vf_exp(low_gate * -1.702f)) * factor + ((gate - gate) + (up - up));
}

INLINE vfloat activate(jm_activation activation, vfloat x) {
    if (activation == JM_SQUARED_RELU)
        return vf_max(vf_splat(0), x) * x;
    if (activation == JM_EXACT_GELU)
        return exact_gelu(x);
    if (activation == JM_TANH)
        return vf_tanh(x);
    if (activation == JM_SIGMOID) /* as in tanh, an infinite x must not come out looking finite */
        return (x - x + 1.0f) / (1.0f + vf_exp(-x));
    return activation == JM_IDENTITY ? x : silu_or_gelu(activation, x);
}

INLINE vfloat apply_gate(const jm_gated *gated, vfloat gate, vfloat up) {
    if (gated->activation == JM_SILU || gated->activation == JM_GELU)
        return up * silu_or_gelu(gated->activation, gate);
    if (gated->activation == JM_EXACT_GELU)
        return up * exact_gelu(gate);
    if (gated->activation == JM_CLAMPED_SWIGLU)
        return clamped_swiglu(gate, up);
    return soft_cap(gate, gated->gate_cap) * activate(JM_SIGMOID, gate) *
           soft_cap(up, gated->up_cap);
}

/* Vectors of 16 lanes, with AVX-512. ../contract.h says what each function does. */
#pragma once

enum { LANES = 16 };

typedef float vfloat __attribute__((vector_size(64)));
typedef int32_t vint __attribute__((vector_size(64)));
typedef uint32_t vbytes __attribute__((vector_size(64)));

INLINE vfloat vf_splat(float value) { return _mm512_set1_ps(value); }
INLINE vfloat vf_load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void vf_store(float *to, vfloat value) { _mm512_storeu_ps(to, value); }
INLINE vfloat vf_max(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vfloat vf_min(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vfloat vf_fma(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vfloat vf_zero_where_less(vfloat a, vfloat b, vfloat value) {
    return (vfloat)((vint)value & ~(a < b));
}

INLINE vfloat vf_lanes_down(vfloat value, int count) {
    const vint lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_ps((__m512i)(lanes ^ count), value);
}

INLINE vfloat vf_from_int(vint value) { return __builtin_convertvector(value, vfloat); }
INLINE vfloat vf_from_bits(vint bits) { return (vfloat)bits; }
INLINE vint vi_bits(vfloat value) { return (vint)value; }

INLINE vint vi_splat(int32_t value) { return (vint)_mm512_set1_epi32(value); }
INLINE vint vi_load(const int32_t *from) { return (vint)_mm512_loadu_si512(from); }
INLINE vint vi_max(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t vi_max_across(vint value) { return _mm512_reduce_max_epi32((__m512i)value); }

INLINE vint vi_load_i8(const uint8_t *from) {
    return (vint)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE void round_to_codes(const vfloat values[JM_BLOCK / LANES], int8_t codes[JM_BLOCK]) {
    /* The addition rounds, and leaves the integer in the lowest byte. There is one store, since
     * sum_codes could not read two back until they had reached the cache. */
    const __m128i low = _mm512_cvtepi32_epi8((__m512i)(values[0] + 0x1.8p23f));
    const __m128i high = _mm512_cvtepi32_epi8((__m512i)(values[1] + 0x1.8p23f));
    _mm256_storeu_si256((__m256i *)codes, _mm256_set_m128i(high, low));
}

INLINE vfloat vf_load_bf16(const uint8_t *from) {
    return (vfloat)((vbytes)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)) << 16);
}

INLINE vfloat vf_load_f16(const uint8_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE void vf_store_f16(uint8_t *to, vfloat value) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vbytes vb_load(const uint8_t *from) { return (vbytes)_mm512_loadu_si512(from); }

INLINE vbytes vb_shift_and(vbytes bytes, int shift, uint8_t mask) {
    return bytes >> shift & mask * 0x01010101u;
}

INLINE vbytes vb_look_up(const int8_t table[16], vbytes bytes) {
    return (vbytes)_mm512_shuffle_epi8(
        _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)bytes);
}

INLINE vint vb_signed_byte(vbytes bytes, int index) {
    return (vint)(bytes << (24 - 8 * index)) >> 24;
}

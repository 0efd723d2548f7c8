/* Vectors of eight lanes, with AVX2, FMA and F16C. ../contract.h says what each function does. */
#pragma once

enum { LANES = 8 };

typedef float vfloat __attribute__((vector_size(32)));
typedef int32_t vint __attribute__((vector_size(32)));
typedef long long vbytes __attribute__((vector_size(32)));

INLINE vfloat vf_splat(float value) { return _mm256_set1_ps(value); }
INLINE vfloat vf_load(const float *from) { return _mm256_loadu_ps(from); }
INLINE void vf_store(float *to, vfloat value) { _mm256_storeu_ps(to, value); }
INLINE vfloat vf_max(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vfloat vf_min(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vfloat vf_fma(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vfloat vf_zero_where_less(vfloat a, vfloat b, vfloat value) {
    return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), value);
}

INLINE vfloat vf_lanes_down(vfloat value, int count) {
    return count == 4   ? _mm256_permute2f128_ps(value, value, 1)
           : count == 2 ? _mm256_permute_ps(value, 0x0E)
                        : _mm256_permute_ps(value, 1);
}

INLINE vfloat vf_from_int(vint value) { return _mm256_cvtepi32_ps((__m256i)value); }
INLINE vfloat vf_from_bits(vint bits) { return (vfloat)bits; }
INLINE vint vi_bits(vfloat value) { return (vint)value; }

INLINE vint vi_splat(int32_t value) { return (vint)_mm256_set1_epi32(value); }
INLINE vint vi_load(const int32_t *from) { return (vint)_mm256_loadu_si256((const __m256i *)from); }
INLINE vint vi_max(vint a, vint b) { return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE vint vi_load_i8(const uint8_t *from) {
    return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

INLINE int32_t vi_max_across(vint value) {
    __m128i most = _mm_max_epi32(_mm256_castsi256_si128((__m256i)value),
                                 _mm256_extracti128_si256((__m256i)value, 1));
    most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}

INLINE void round_to_codes(const vfloat values[JM_BLOCK / LANES], int8_t codes[JM_BLOCK]) {
    __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
    __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2]), _mm256_cvtps_epi32(values[3]));
    /* Packing works within each 128-bit half, which leaves the quads interleaved. */
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i *)codes,
                        _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

INLINE vfloat vf_load_bf16(const uint8_t *from) {
    __m256i halves = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
    return (vfloat)_mm256_slli_epi32(halves, 16);
}

INLINE vfloat vf_load_f16(const uint8_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE void vf_store_f16(uint8_t *to, vfloat value) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vbytes vb_load(const uint8_t *from) { return _mm256_loadu_si256((const __m256i *)from); }

INLINE vbytes vb_shift_and(vbytes bytes, int shift, uint8_t mask) {
    if (shift)
        bytes = _mm256_srli_epi16(bytes, shift);
    if (mask != 0xFF)
        bytes &= _mm256_set1_epi8((char)mask);
    return bytes;
}

INLINE vbytes vb_look_up(const int8_t table[16], vbytes bytes) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)),
                               bytes);
}

INLINE vint vb_signed_byte(vbytes bytes, int index) {
    return (vint)_mm256_srai_epi32(_mm256_slli_epi32(bytes, 24 - 8 * index), 24);
}

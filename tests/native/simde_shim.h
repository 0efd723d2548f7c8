/* Lets the AVX-512 and VNNI kernels run on a CPU with only AVX2: SIMDe supplies their intrinsics.
 */
#define JM_SIMULATED
#define JM_QUICK_BUILD
#define SIMDE_NO_INLINE /* inlined into every tile, it takes minutes to compile */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm512_madd_epi16 /* SIMDe 0.7 gives this alias the masked form's arguments. */
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* SIMDe 0.7 lacks these conversions, so each is its AVX2 form, twice. */
#define HALF(whole, index) simde_mm512_extracti64x4_epi64((simde__m512i)(whole), index)
#define JOIN(low, high)                                                                            \
    simde_mm512_inserti64x4(simde_mm512_castsi256_si512((__m256i)(low)), (__m256i)(high), 1)
#define WIDEN(convert, narrow)                                                                     \
    JOIN(convert(_mm256_castsi256_si128(narrow)), convert(_mm256_extracti128_si256(narrow, 1)))

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_reduce_max_epi32

#define _mm512_cvtph_ps(halves) (simde__m512) WIDEN(_mm256_cvtph_ps, halves)
#define _mm512_cvtepu16_epi32(halves) WIDEN(_mm256_cvtepu16_epi32, halves)
#define _mm512_cvtepi8_epi32(bytes)                                                                \
    JOIN(_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)))
#define _mm512_cvtps_ph(floats, mode)                                                              \
    _mm256_setr_m128i(_mm256_cvtps_ph((__m256)HALF(floats, 0), mode),                              \
                      _mm256_cvtps_ph((__m256)HALF(floats, 1), mode))

typedef int32_t shim_words __attribute__((vector_size(64)));
typedef int8_t shim_bytes __attribute__((vector_size(16)));

#define _mm512_cvtepi32_epi8(words)                                                                \
    (__m128i) __builtin_convertvector((shim_words)(words), shim_bytes)
#define _mm512_reduce_max_epi32(words) largest_word((shim_words)(words))

static inline int32_t largest_word(shim_words words) {
    int32_t largest = words[0];
    for (int i = 1; i < 16; i++)
        largest = words[i] > largest ? words[i] : largest;
    return largest;
}

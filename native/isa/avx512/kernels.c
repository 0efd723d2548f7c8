/* AVX-512 without VNNI, as on Intel's Skylake servers. */
#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_AVX512
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl")

enum {
    TILE_VECTORS = 2,
    TILE_TOKENS = 4,
    MOST_DIRECT_TOKENS = 8,
    MOST_LEFTOVER_TOKENS = 3,
    DIRECT_TILE_TOKENS = 8,
    MOST_DIRECT_VECTORS = 4,
    DIRECT_SUMS = 16,
    PREFETCH_BYTES = 2048,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 4,
    LONE_TOKEN_PANELS = 4,
    FLOAT_TILE_TOKENS = 6,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 64,
};

#include "vector.h"

INLINE vint maddubs(vbytes a, vbytes b) {
    return (vint)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINE vint madd(vint a, vint b) { return (vint)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

/* AVX-512 has no vpsignb. */
INLINE vint signed_maddubs(vbytes giver, vbytes taker) {
    const __m512i negated = _mm512_sub_epi8(_mm512_setzero_si512(), (__m512i)taker);
    const __mmask64 signs = _mm512_movepi8_mask((__m512i)giver);
    return maddubs((vbytes)_mm512_abs_epi8((__m512i)giver),
                   (vbytes)_mm512_mask_blend_epi8(signs, (__m512i)taker, negated));
}

INLINE vint low_half_twice(vint value) {
    const __m128i order = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
    return (vint)_mm512_shuffle_epi8((__m512i)value, _mm512_broadcast_i32x4(order));
}

#include "../maddubs_steps.h"
#include "../../matmul/lane_tile.h"
#include "../../ops/all.h"
#include "strips.h"

const jm_kernels jm_avx512_kernels = {SHARED_KERNELS, .strips[Q8_0_SLOT] = multiply_avx512_Q8_0};

END_TARGET
#endif

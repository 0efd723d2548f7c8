#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_AVX2
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

enum {
    TILE_VECTORS = 2,
    TILE_TOKENS = 4,
    MOST_DIRECT_TOKENS = 8,
    MOST_LEFTOVER_TOKENS = 3,
    DIRECT_TILE_TOKENS = 4,
    MOST_DIRECT_VECTORS = 4,
    DIRECT_SUMS = 8,
    PREFETCH_BYTES = 2048,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 1,
    LONE_TOKEN_PANELS = 4,
    FLOAT_TILE_TOKENS = 6,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 12,
};

#include "vector.h"

INLINE vint maddubs(vbytes a, vbytes b) {
    return (vint)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE vint madd(vint a, vint b) { return (vint)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

INLINE vint signed_maddubs(vbytes giver, vbytes taker) {
    return maddubs((vbytes)_mm256_abs_epi8((__m256i)giver),
                   (vbytes)_mm256_sign_epi8((__m256i)taker, (__m256i)giver));
}

INLINE vint low_half_twice(vint value) {
    const __m128i order = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
    return (vint)_mm256_shuffle_epi8((__m256i)value, _mm256_broadcastsi128_si256(order));
}

#include "../maddubs_steps.h"
#include "../../matmul/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_avx2_kernels = {SHARED_KERNELS};

END_TARGET
#endif

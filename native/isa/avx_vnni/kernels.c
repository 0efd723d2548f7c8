#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_AVX_VNNI
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avxvnni")

enum {
    TILE_VECTORS = 2,
    TILE_TOKENS = 6, /* Two vpdpbusd start in a cycle and take five, so ten sums are needed. */
    MOST_DIRECT_TOKENS = 8,
    MOST_LEFTOVER_TOKENS = 4,
    DIRECT_TILE_TOKENS = 4,
    MOST_DIRECT_VECTORS = 4,
    DIRECT_SUMS = 8,
    PREFETCH_BYTES = 4096,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 1,
    LONE_TOKEN_PANELS = 4,
    FLOAT_TILE_TOKENS = 6,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 12,
};

#include "../avx2/vector.h"

INLINE vint dpbusd(vint sums, vbytes codes, vint input) {
    return (vint)_mm256_dpbusd_avx_epi32((__m256i)sums, codes, (__m256i)input);
}

#include "../vnni_steps.h"
#include "../../matmul/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_avx_vnni_kernels = {SHARED_KERNELS};

END_TARGET
#endif

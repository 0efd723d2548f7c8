#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_AVX512_VNNI
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")

enum {
    TILE_VECTORS = 2,
    TILE_TOKENS = 6,
    MOST_DIRECT_TOKENS = 8,
    MOST_LEFTOVER_TOKENS = 5,
    DIRECT_TILE_TOKENS = 8,
    MOST_DIRECT_VECTORS = 4,
    DIRECT_SUMS = 16,
    PREFETCH_BYTES = 4096,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 4,
    LONE_TOKEN_PANELS = 4,
    FLOAT_TILE_TOKENS = 6,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 64,
};

#include "../avx512/vector.h"

INLINE vint dpbusd(vint sums, vbytes codes, vint input) {
    return (vint)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)input);
}

#include "../vnni_steps.h"
#include "../../matmul/lane_tile.h"
#include "../../ops/all.h"
#include "strips.h"

const jm_kernels jm_avx512_vnni_kernels = {SHARED_KERNELS, EACH_QUANT_FORMAT(AVX512_SLOT)};

END_TARGET
#endif

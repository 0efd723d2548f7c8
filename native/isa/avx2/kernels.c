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
    PREFETCH_BYTES = 4096,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 1,
    LONE_TOKEN_PANELS = 4,
    FLOAT_TILE_TOKENS = 6,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 12,
};

#include "vector.h"
#include "dot.h"
#include "../../matmul/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_avx2_kernels = {SHARED_KERNELS};

END_TARGET
#endif

#include "../target.h"

#ifdef BUILDS_NEON
BEFORE_ARM_HEADERS(DOTPROD_TARGET)
#include <arm_neon.h>

#include "../../internal.h"

BEGIN_TARGET(DOTPROD_TARGET)

enum {
    TILE_VECTORS = 2,
    TILE_TOKENS = 4,
    MOST_DIRECT_TOKENS = 12,
    MOST_LEFTOVER_TOKENS = 0,
    DIRECT_TILE_TOKENS = 4,
    MOST_DIRECT_VECTORS = 4,
    DIRECT_SUMS = 8,
    PREFETCH_BYTES = 2048,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 1,
    LONE_TOKEN_PANELS = 2,
    FLOAT_TILE_TOKENS = 4,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 8,
};

#include "vector.h"
#include "dot.h"
#include "floats.h"
#include "../../matmul/lane_tile.h"
#include "../../ops/all.h"
#include "pairs.h"
#include "strips.h"

const jm_kernels jm_neon_kernels = {NEON_KERNELS};

END_TARGET
#endif

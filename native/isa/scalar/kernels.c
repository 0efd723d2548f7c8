#include "../../internal.h"

enum {
    TILE_VECTORS = 8,
    TILE_TOKENS = 1,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 1,
    LONE_TOKEN_PANELS = 1,
    FLOAT_TILE_TOKENS = 4,
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
    MOST_UNWIDENED_TOKENS = 8,
};

#include "vector.h"
#include "tile.h"
#include "../../ops/all.h"

const jm_kernels jm_scalar_kernels = {SHARED_KERNELS};

#include "../../internal.h"

enum {
    TILE_VECTORS = 8,
    TILE_TOKENS = 1,
    STAGED_PREFETCH_BYTES = 1024,
    FLOAT_TILE_PANELS = 1,
    LONE_TOKEN_PANELS = 1,
#if defined(__x86_64__) && !defined(__FMA__)
    FLOAT_TILE_TOKENS = 1, /* Each fma is a dozen instructions, which no tile makes fewer. */
    MOST_UNWIDENED_TOKENS = 1,
#else
    FLOAT_TILE_TOKENS = 4,
    MOST_UNWIDENED_TOKENS = 8,
#endif
    FLOAT_PREFETCH_BYTES = 1024,
    WIDENED_FLOATS = 4096,
};

#include "vector.h"
#include "tile.h"
#include "../contract.h"
#include "../../matmul/strip.h"

/* Past the products, unrolling such long fmas would only take time to compile. */
#if defined(__x86_64__) && !defined(__FMA__)
#undef UNROLL
#define UNROLL
#endif
#include "../../ops/all.h"

const jm_kernels jm_scalar_kernels = {SHARED_KERNELS};

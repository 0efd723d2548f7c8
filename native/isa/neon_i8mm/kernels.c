#include "../target.h"

#ifdef BUILDS_I8MM
BEFORE_ARM_HEADERS(I8MM_TARGET)
#include <arm_neon.h>

#include "../../internal.h"

BEGIN_TARGET(I8MM_TARGET)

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

#include "../neon/vector.h"
#include "../neon/dot.h"
#include "../neon/floats.h"
#include "tile.h"
#include "../../ops/all.h"
#include "pairs.h"
#include "../neon/strips.h"

const jm_kernels jm_neon_i8mm_kernels = {NEON_KERNELS};

/* SME's tables are here because they share nearly all of these kernels. */
#ifdef BUILDS_SME
#include "../sme/strips.h"

const jm_kernels jm_sme_kernels = {NEON_KERNELS, SME_FLOAT_KERNELS,
                                   .strips[PER_CHANNEL_SLOT] = multiply_sme_per_channel};
const jm_kernels jm_sme2_kernels = {NEON_KERNELS, SME_FLOAT_KERNELS,
                                    .strips[PER_CHANNEL_SLOT] = multiply_sme2_per_channel};
#endif

END_TARGET
#endif

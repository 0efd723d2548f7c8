#include "../target.h"

#ifdef BUILDS_NEON
BEFORE_ARM_HEADERS(DOTPROD_TARGET)
#include <arm_neon.h>

#include "../../internal.h"

BEGIN_TARGET(DOTPROD_TARGET)

#include "vector.h"
#include "dot.h"
#include "../../ops/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_neon_kernels = SHARED_KERNELS;

END_TARGET
#endif

#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_NEON
#include <arm_neon.h>

BEGIN_TARGET(DOTPROD_TARGET)

#include "vector.h"
#include "dot.h"
#include "../../ops/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_neon_kernels = SHARED_KERNELS;

END_TARGET
#endif

#include "../target.h"

#ifdef BUILDS_I8MM
BEFORE_ARM_HEADERS(I8MM_TARGET)
#include <arm_neon.h>

#include "../../internal.h"

BEGIN_TARGET(I8MM_TARGET)

#include "../neon/vector.h"
#include "../neon/dot.h"
#include "tile.h"
#include "../../ops/all.h"

const jm_kernels jm_neon_i8mm_kernels = SHARED_KERNELS;

END_TARGET
#endif

#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_I8MM
#include <arm_neon.h>

BEGIN_TARGET(I8MM_TARGET)

#include "../neon/vector.h"
#include "../neon/dot.h"
#include "tile.h"
#include "../../ops/all.h"

const jm_kernels jm_neon_i8mm_kernels = SHARED_KERNELS;

END_TARGET
#endif

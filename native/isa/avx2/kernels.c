#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_AVX2
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")

#include "vector.h"
#include "dot.h"
#include "../../ops/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_avx2_kernels = SHARED_KERNELS;

END_TARGET
#endif

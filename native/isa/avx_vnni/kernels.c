#include "../../internal.h"
#include "../target.h"

#ifdef BUILDS_VNNI
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#include "../avx2/vector.h"
#include "dot.h"
#include "../../ops/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_avx_vnni_kernels = SHARED_KERNELS;

END_TARGET
#endif

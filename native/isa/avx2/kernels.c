#include "../../internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "vector.h"
#include "dot.h"
#include "../../ops/lane_tile.h"
#include "../../ops/all.h"

const jm_kernels jm_avx2_kernels = SHARED_KERNELS;

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif

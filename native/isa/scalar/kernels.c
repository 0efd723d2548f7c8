#include "../../internal.h"

#include "vector.h"
#include "tile.h"
#include "../../ops/all.h"

const jm_kernels jm_scalar_kernels = SHARED_KERNELS;

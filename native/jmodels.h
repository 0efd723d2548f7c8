/* The whole ABI of the native library. cffi reads these files as they stand and in this order, so
 * they hold plain declarations only.
 *
 * Nothing here checks its arguments or allocates during a forward pass: Python does both. */
#pragma once

#include <stdint.h>

#include "abi/data.h"
#include "abi/operations.h"
#include "abi/quantizing.h"
#include "abi/runtime.h"

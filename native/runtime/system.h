/* Everything that the library asks of the operating system, but for the probe of the CPU in
 * kernels.c. Both files below have the same functions, and posix.h says what they do. */
#pragma once

#include "../internal.h"

enum { SMALLEST_PAGE = 4096 };

#ifdef _WIN32
#include "win32.h"
#else
#include "posix.h"
#endif

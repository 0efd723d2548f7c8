/* Libraries in the same process may turn on flush-to-zero or change the rounding mode, and either
 * would change our bits. A thread computes in IEEE 754's default mode, then restores its own. */
#pragma once

#include <fenv.h>

INLINE fenv_t enter_default_float_mode(void) {
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    return saved;
}

INLINE void restore_float_mode(const fenv_t *saved) { fesetenv(saved); }

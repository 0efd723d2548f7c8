/* Libraries in the same process may turn on flush-to-zero or change the rounding mode, and either
 * would change our bits. A thread computes in IEEE 754's default mode, then restores its own. */
#include "../internal.h"

#include <fenv.h>

_Static_assert(sizeof(fenv_t) <= sizeof(jm_float_mode), "jm_float_mode must hold a fenv_t");

void jm_enter_default_float_mode(jm_float_mode *saved) {
    fenv_t mode;
    fegetenv(&mode);
    memcpy(saved, &mode, sizeof mode);
    fesetenv(FE_DFL_ENV);
}

void jm_restore_float_mode(const jm_float_mode *saved) {
    fenv_t mode;
    memcpy(&mode, saved, sizeof mode);
    fesetenv(&mode);
}

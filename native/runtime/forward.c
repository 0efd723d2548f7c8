/* The entry points that compute: a list of operations on the pool, or a piece of one in place. */
#include "pool.h"

#include <fenv.h>

#include "system.h"

_Static_assert(sizeof(fenv_t) <= sizeof(jm_float_mode), "jm_float_mode must hold a fenv_t");

/* Libraries in the same process may turn on flush-to-zero or change the rounding mode, and either
 * would change our bits. */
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

typedef struct {
    const jm_kernels *kernels;
    const jm_op *ops;
    int op_count, current;
    jm_call call; /* a copy, since JM_SELECT changes the rows */
    const int32_t *cancel;
    int64_t started;
} forward_pass;

static bool advance(void *context, jm_plan *plan) {
    forward_pass *pass = context;
    jm_call *call = &pass->call;
    if (call->nanoseconds) {
        int64_t now = monotonic_nanoseconds();
        if (pass->current >= 0)
            call->nanoseconds[pass->current] += now - pass->started;
        pass->started = now;
    }
    if (pass->current >= 0 && pass->ops[pass->current].kind == JM_SELECT &&
        pass->ops[pass->current].select.last) {
        call->rows = call->wanted_rows;
        call->row_count = call->wanted_count;
    }
    if (++pass->current == pass->op_count || __atomic_load_n(pass->cancel, __ATOMIC_RELAXED))
        return false;
    *plan = jm_plan_op(&pass->ops[pass->current], call);
    return true;
}

static void run(void *context, int first, int end, int thread) {
    const forward_pass *pass = context;
    const jm_op *op = &pass->ops[pass->current];
    const jm_call *call = &pass->call;
    pass->kernels->ops[op->kind](
        op, call, first, end,
        (op_context){pass->kernels, call->scratch + thread * call->scratch_bytes});
}

int32_t jm_forward(jm_pool *pool, const jm_kernels *kernels, const jm_op *ops, int32_t op_count,
                   const jm_call *call) {
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    forward_pass pass = {kernels, ops, op_count, -1, .cancel = &call->cancel};
    memcpy(&pass.call, call, offsetof(jm_call, cancel));
    jm_pool_run(pool, &(pool_job){advance, run, &pass}, call->threads);
    jm_restore_float_mode(&mode);
    return pass.current == op_count;
}

void jm_cancel(jm_call *call) { __atomic_store_n(&call->cancel, 1, __ATOMIC_RELAXED); }

void jm_run_units(const jm_kernels *kernels, const jm_op *op, const jm_call *call, int32_t first,
                  int32_t end) {
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    kernels->ops[op->kind](op, call, first, end, (op_context){kernels, call->scratch});
    jm_restore_float_mode(&mode);
}

void jm_softmax_weights(const jm_kernels *kernels, const float *logits, int32_t count, float top,
                        float temperature, float *weights) {
    jm_float_mode mode;
    jm_enter_default_float_mode(&mode);
    kernels->softmax_weights(logits, count, top, temperature, weights);
    jm_restore_float_mode(&mode);
}

/* Threads that share out the units of one step after another. */
#pragma once

#include "../internal.h"

typedef struct {
    /* Moves on to the next step and plans it; false when there is none. It is called by one thread
     * at a time, while no unit is running. */
    bool (*advance)(void *context, jm_plan *plan);
    void (*run)(void *context, int first, int end, int thread);
    void *context;
} pool_job;

/* Returns when the last step is done. The caller is thread 0 of `threads`. */
void jm_pool_run(jm_pool *pool, const pool_job *job, int threads);

/* There is no barrier: a step ends when its units are done, whichever threads did them. The thread
 * that finishes the last unit plans the next step, and runs it at once if it is a single unit. So a
 * thread that the system has put aside delays the others only while it holds a claim.
 *
 * Each team of threads has a share of the units, on a cache line of its own, and helps the other
 * teams once that is gone. One counter for all would take longer to go round than a step lasts. */
#include "pool.h"

#include <stdatomic.h>

#include "system.h"

/* A waiting thread spins, then offers its core to others, and then sleeps. It stays up for about
 * as long as Python takes between two tokens. */
enum { SPIN_NANOSECONDS = 20 * 1000, AWAKE_NANOSECONDS = 1000 * 1000, SPINS_PER_CLOCK = 32 };

typedef struct {
    jm_pool *pool;
    int index;
    system_thread thread;
} worker;

typedef struct {
    ALIGNED atomic_int unclaimed; /* A late claim may take it below zero. */
    int end;                      /* of the share. It is written and read as the pool's `job` is. */
} team;

struct jm_pool {
    /* It is written only while no unit is unclaimed, and read only by a claim's holder. */
    pool_job job;

    team teams[JM_MOST_TEAMS];
    ALIGNED atomic_int most; /* a stale value only changes the size of one claim */
    atomic_int threads;
    atomic_bool finished, stopping;
    ALIGNED atomic_int unfinished;

    ALIGNED atomic_int sleepers;
    system_mutex mutex;
    system_condition work;     /* for threads that the job uses */
    system_condition enlisted; /* for the others, which a step must not wake */
    int worker_count;
    worker workers[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores */
#endif
}

static void broadcast(jm_pool *pool, system_condition *condition) {
    mutex_lock(&pool->mutex);
    condition_wake_all(condition);
    mutex_unlock(&pool->mutex);
}

/* A sleeper counts itself before it looks for work, and work is published before this looks for
 * sleepers, so one of the two always sees the other. Adding zero is what orders the look. */
static void wake_sleepers(jm_pool *pool) {
    if (atomic_fetch_add(&pool->sleepers, 0))
        broadcast(pool, &pool->work);
}

/* Atomic stores cost a cache line's journey each, so those that order nothing are relaxed. */
static void share_out(jm_pool *pool, jm_plan plan) {
    const int teams = jm_team_count(pool->threads);
    if (pool->most != plan.most)
        atomic_store_explicit(&pool->most, plan.most, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, plan.units, memory_order_relaxed);
    for (int t = 0, first = 0; t < teams; t++) {
        const int end = (int64_t)plan.units * (t + 1) / teams;
        if (end > first) {
            pool->teams[t].end = end;
            atomic_store_explicit(&pool->teams[t].unclaimed, end - first, memory_order_release);
        }
        first = end;
    }
    wake_sleepers(pool);
}

static void publish_next_step(jm_pool *pool, int thread) {
    jm_plan plan;
    while (pool->job.advance(pool->job.context, &plan)) {
        if (plan.units > 1 && pool->threads > 1) {
            share_out(pool, plan);
            return;
        }
        if (plan.units > 0)
            pool->job.run(pool->job.context, 0, plan.units, thread);
    }
    pool->finished = true;
    wake_sleepers(pool);
}

/* Returns the number of units that it computed. */
static int run_share(jm_pool *pool, team *team, int team_threads, int thread) {
    int done = 0, left;
    while ((left = team->unclaimed) > 0 && thread < pool->threads) {
        int size = jm_claim_size((jm_plan){.most = pool->most}, left, team_threads);
        /* This never has to try again. It may land on a later step, and is then just as good. */
        if ((left = atomic_fetch_sub(&team->unclaimed, size)) <= 0)
            break;
        size = min_int(size, left);
        const int first = team->end - left;
        pool->job.run(pool->job.context, first, first + size, thread);
        done += size;
    }
    return done;
}

/* A thread reports its units once, when it finds no more. */
static void run_claims(jm_pool *pool, int thread) {
    const int threads = pool->threads;
    if (thread >= threads)
        return;
    const int teams = jm_team_count(threads);
    const int own = thread * teams / threads;
    int done = 0;
    for (int t = own; t < own + teams; t++)
        done += run_share(pool, &pool->teams[t % teams], ceil_div(threads, teams), thread);
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done)
        publish_next_step(pool, thread);
}

static bool has_news(jm_pool *pool, int thread) {
    for (int t = 0; t < jm_team_count(pool->threads); t++)
        if (pool->teams[t].unclaimed > 0)
            return true;
    return thread == 0 ? pool->finished : pool->stopping;
}

static void wait_for_news(jm_pool *pool, int thread) {
    for (int64_t start = 0, waited = 0; waited < AWAKE_NANOSECONDS;) {
        for (int spin = 0; spin < SPINS_PER_CLOCK; spin++, relax())
            if (has_news(pool, thread))
                return;
        if (waited > SPIN_NANOSECONDS)
            yield_core();
        int64_t now = monotonic_nanoseconds();
        start = start ? start : now;
        waited = now - start;
    }
    mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (!has_news(pool, thread))
        condition_wait(&pool->work, &pool->mutex);
    pool->sleepers--;
    mutex_unlock(&pool->mutex);
}

static void wait_until_enlisted(jm_pool *pool, int thread) {
    mutex_lock(&pool->mutex);
    while (thread >= pool->threads && !pool->stopping)
        condition_wait(&pool->enlisted, &pool->mutex);
    mutex_unlock(&pool->mutex);
}

static void *work(void *argument) {
    const worker *self = argument;
    jm_pool *pool = self->pool;
    jm_enter_default_float_mode(&(jm_float_mode){0});
    while (!pool->stopping) {
        if (self->index >= pool->threads)
            wait_until_enlisted(pool, self->index);
        wait_for_news(pool, self->index);
        run_claims(pool, self->index);
    }
    return NULL;
}

void jm_pool_run(jm_pool *pool, const pool_job *job, int threads) {
    pool->job = *job;
    pool->finished = false;
    if (atomic_exchange(&pool->threads, threads) < threads)
        broadcast(pool, &pool->enlisted);
    publish_next_step(pool, 0);
    while (!pool->finished) {
        run_claims(pool, 0);
        wait_for_news(pool, 0);
    }
}

jm_pool *jm_pool_create(int32_t threads) {
    size_t bytes = sizeof(jm_pool) + (threads - 1) * sizeof(worker);
    jm_pool *pool = allocate_aligned(CACHE_LINE, bytes);
    if (!pool)
        return NULL;
    memset(pool, 0, bytes);
    mutex_create(&pool->mutex);
    condition_create(&pool->work);
    condition_create(&pool->enlisted);

    for (; pool->worker_count < threads - 1; pool->worker_count++) {
        worker *next = &pool->workers[pool->worker_count];
        *next = (worker){.pool = pool, .index = pool->worker_count + 1};
        if (!start_thread(&next->thread, work, next))
            break;
    }

    if (pool->worker_count == threads - 1)
        return pool;
    jm_pool_destroy(pool);
    return NULL;
}

void jm_pool_destroy(jm_pool *pool) {
    pool->stopping = true;
    broadcast(pool, &pool->work);
    broadcast(pool, &pool->enlisted);
    for (int i = 0; i < pool->worker_count; i++)
        join_thread(pool->workers[i].thread);
    condition_destroy(&pool->work);
    condition_destroy(&pool->enlisted);
    mutex_destroy(&pool->mutex);
    free_aligned(pool);
}

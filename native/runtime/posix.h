/* The calls of system.h, for Linux and macOS. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* ---- Threads ---- */

typedef pthread_t system_thread;

/* The new thread blocks every signal, so that Ctrl-C wakes a thread that runs Python. */
INLINE bool start_thread(system_thread *thread, void *(*run)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}

INLINE void join_thread(system_thread thread) { pthread_join(thread, NULL); }
INLINE void yield_core(void) { sched_yield(); }

/* ---- Locks ---- */

typedef pthread_mutex_t system_mutex;
typedef pthread_cond_t system_condition;

INLINE void mutex_create(system_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
INLINE void mutex_destroy(system_mutex *mutex) { pthread_mutex_destroy(mutex); }
INLINE void mutex_lock(system_mutex *mutex) { pthread_mutex_lock(mutex); }
INLINE void mutex_unlock(system_mutex *mutex) { pthread_mutex_unlock(mutex); }

INLINE void condition_create(system_condition *condition) { pthread_cond_init(condition, NULL); }
INLINE void condition_destroy(system_condition *condition) { pthread_cond_destroy(condition); }
INLINE void condition_wake_all(system_condition *condition) { pthread_cond_broadcast(condition); }

INLINE void condition_wait(system_condition *condition, system_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}

/* ---- Time and memory ---- */

INLINE int64_t monotonic_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Returns NULL if the system refuses. */
INLINE void *allocate_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

INLINE void free_aligned(void *memory) { free(memory); }

/* ---- Mapped files ---- */

/* Has the system read whatever part of a mapped range is not in memory, and does not wait for it.
 * Asking which pages are there costs far less than advising on pages that already are. */
INLINE void start_reading(const uint8_t *memory, size_t bytes) {
    /* Linux cuts a request down to its readahead, which is this much by default. */
    enum { REQUEST_BYTES = 128 << 10, SPAN_BYTES = 32 * REQUEST_BYTES };
    const size_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t end = (uintptr_t)memory + bytes;
    for (uintptr_t span = (uintptr_t)memory / page * page; span < end; span += SPAN_BYTES) {
        const size_t size = end - span < SPAN_BYTES ? end - span : SPAN_BYTES;
        const size_t pages = (size + page - 1) / page;
        uint8_t resident[SPAN_BYTES / SMALLEST_PAGE];
        if (mincore((void *)span, size, (void *)resident))
            return;
        uint8_t all = 1;
        for (size_t i = 0; i < pages; i++)
            all &= resident[i];
        for (size_t at = 0; !all && at < size; at += REQUEST_BYTES)
            madvise((void *)(span + at), size - at < REQUEST_BYTES ? size - at : REQUEST_BYTES,
                    MADV_WILLNEED);
    }
}

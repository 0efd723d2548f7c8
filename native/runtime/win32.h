/* The calls of system.h, for Windows 10 and later. */
#pragma once

#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <windows.h>

/* ---- Threads ---- */

typedef struct {
    HANDLE handle;
    void *(*run)(void *), *argument;
} system_thread;

static inline DWORD WINAPI enter_thread(void *argument) {
    const system_thread *thread = argument;
    thread->run(thread->argument);
    return 0;
}

INLINE bool start_thread(system_thread *thread, void *(*run)(void *), void *argument) {
    *thread = (system_thread){NULL, run, argument};
    thread->handle = CreateThread(NULL, 0, enter_thread, thread, 0, NULL);
    return thread->handle != NULL;
}

INLINE void join_thread(system_thread thread) {
    WaitForSingleObject(thread.handle, INFINITE);
    CloseHandle(thread.handle);
}

INLINE void yield_core(void) { SwitchToThread(); }

/* ---- Locks ---- */

typedef SRWLOCK system_mutex;
typedef CONDITION_VARIABLE system_condition;

INLINE void mutex_create(system_mutex *mutex) { InitializeSRWLock(mutex); }
INLINE void mutex_destroy(system_mutex *mutex) {}
INLINE void mutex_lock(system_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
INLINE void mutex_unlock(system_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

INLINE void condition_create(system_condition *condition) {
    InitializeConditionVariable(condition);
}
INLINE void condition_destroy(system_condition *condition) {}
INLINE void condition_wake_all(system_condition *condition) { WakeAllConditionVariable(condition); }

INLINE void condition_wait(system_condition *condition, system_mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}

/* ---- Time and memory ---- */

INLINE int64_t monotonic_nanoseconds(void) {
    const int64_t second = 1000000000;
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * second +
           ticks.QuadPart % rate.QuadPart * second / rate.QuadPart;
}

INLINE void *allocate_aligned(size_t alignment, size_t bytes) {
    return _aligned_malloc(bytes, alignment);
}

INLINE void free_aligned(void *memory) { _aligned_free(memory); }

/* ---- Mapped files ---- */

INLINE void start_reading(const uint8_t *memory, size_t bytes) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)memory, bytes};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

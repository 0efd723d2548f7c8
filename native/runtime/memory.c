/* Work on plain memory and on mapped files, which involves no arithmetic. */
#include "system.h"

enum { STREAMS = 4, AHEAD_BYTES = 1024 };

/* The fastest plain read that we know, for `bench` to hold decode against. */
uint32_t jm_read_memory(const uint8_t *memory, int64_t bytes) {
    const size_t stream_bytes = bytes / STREAMS;
    uint32_t sum = 0;
    for (size_t at = 0; at + CACHE_LINE <= stream_bytes; at += CACHE_LINE) {
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            __builtin_prefetch(memory + stream * stream_bytes + at + AHEAD_BYTES);
            sum += load_u32(memory + stream * stream_bytes + at);
        }
    }
    return sum;
}

void jm_fault_in(uint8_t *memory, int64_t bytes, const int32_t *stop) {
    for (int64_t at = 0; at < bytes && !__atomic_load_n(stop, __ATOMIC_RELAXED);
         at += SMALLEST_PAGE)
        ((volatile uint8_t *)memory)[at] = 0;
}

void jm_map_in(const uint8_t *memory, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += SMALLEST_PAGE)
        (void)((const volatile uint8_t *)memory)[at];
}

/* A unit is one matrix of one expert. Page faults alone would ask the disk for a little at a time,
 * and would read on into experts that nobody chose. */
void jm_run_fetch(const jm_op *op, const jm_call *call, int first, int end, op_context context) {
    const jm_fetch *fetch = &op->fetch;
    for (int unit = first; unit < end; unit++) {
        const int matrix = unit / fetch->routes->bucket_count;
        const int expert = fetch->routes->buckets[unit % fetch->routes->bucket_count].expert;
        const int64_t bytes = fetch->expert_bytes[matrix];
        start_reading(fetch->matrices[matrix].panels + expert * bytes, bytes);
    }
}

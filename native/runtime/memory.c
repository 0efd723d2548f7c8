/* Work on plain memory, outside any forward pass. */
#include "../internal.h"

enum { STREAMS = 4, AHEAD_BYTES = 1024, SMALLEST_PAGE = 4096 };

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

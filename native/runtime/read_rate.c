/* The fastest plain read that we know, for `bench` to hold decode against. */
#include "../internal.h"

enum { STREAMS = 4, AHEAD_BYTES = 1024 };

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

/* A thread's scratch memory, which is the same size for every instruction set. */
#pragma once

enum {
    STAGE_BYTES = 256 << 10,    /* SME stages whole rows. Others use at most a dequantized chunk. */
    MAX_QUERIES = JM_MAX_GROUP, /* that go through a page together */
    DELTA_TOKENS = 32,          /* that go through a strip of state together */
    PARTIAL_MAX = 0,
    PARTIAL_SUM = 1,
};

typedef struct {
    uint8_t stage[STAGE_BYTES];
    float sums[][JM_STRIP]; /* of two strips, each with room for the batch and the slack */
} matmul_scratch;

typedef struct {
    float scores[MAX_QUERIES][JM_PAGE];
    float queries[MAX_QUERIES * JM_MAX_HEAD];
    float page[MAX_QUERIES * (JM_PARTIAL_HEAD + JM_MAX_HEAD)];
    float total[MAX_QUERIES * (JM_PARTIAL_HEAD + JM_MAX_HEAD)];
    uint8_t values[JM_PAGE * JM_MAX_HEAD * 2]; /* of a page of latents */
} attention_scratch;

typedef struct {
    ALIGNED float query[JM_MAX_HEAD], key[JM_MAX_HEAD], out[JM_MAX_HEAD];
    const float *value, *before;
    float *after;
    float decay, rate;
} delta_token;

_Static_assert(sizeof(delta_token[DELTA_TOKENS]) <= sizeof(attention_scratch), "they share memory");
_Static_assert(sizeof(float[JM_MAX_HADAMARD]) <= STAGE_BYTES, "a run must fit the scratch");

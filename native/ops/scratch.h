/* A thread's scratch memory, which is the same size for every instruction set. */
#pragma once

enum {
    STAGE_BYTES = JM_STRIP * JM_CHUNK * sizeof(float), /* a chunk at its widest: dequantized */
    MAX_QUERIES = JM_MAX_GROUP,                        /* that go through a page together */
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
} attention_scratch;

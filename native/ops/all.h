/* The kernels, written once. An instruction set includes this once it has met its contract. */
#pragma once

#include "../isa/contract.h"

#include "attention.h"
#include "blend.h"
#include "convolve.h"
#include "delta.h"
#include "elementwise.h"
#include "embed.h"
#include "experts.h"
#include "hadamard.h"
#include "heads.h"
#include "latent.h"
#include "matmul.h"
#include "moments.h"
#include "norm.h"
#include "scan.h"
#include "sketch.h"
#include "softmax.h"

/* clang-format off */
#define SHARED_KERNELS                          \
    .ops = {                                    \
        [JM_EMBED] = run_embed,                 \
        [JM_INSERT] = run_insert,               \
        [JM_NORM] = run_norm,                   \
        [JM_QUANTIZE_ROWS] = run_quantize_rows, \
        [JM_MATMUL] = run_matmul,               \
        [JM_GATED] = run_gated,                 \
        [JM_MULTIPLY] = run_multiply,           \
        [JM_HADAMARD] = run_hadamard,           \
        [JM_SPLIT] = run_split,                 \
        [JM_JOIN] = run_join,                   \
        [JM_CLIP] = run_clip,                   \
        [JM_BLEND] = run_blend,                 \
        [JM_ANGLES] = run_angles,               \
        [JM_HEADS] = run_heads,                 \
        [JM_ATTEND] = run_attend,               \
        [JM_MERGE] = run_merge,                 \
        [JM_CONVOLVE] = run_convolve,           \
        [JM_DELTA] = run_delta,                 \
        [JM_SCAN] = run_scan,                   \
        [JM_ROUTE] = run_route,                 \
        [JM_SCATTER] = run_scatter,             \
        [JM_FETCH] = jm_run_fetch,              \
        [JM_MIX] = run_mix,                     \
        [JM_AVERAGE] = run_average,             \
        [JM_SELECT] = run_select,               \
        [JM_SKETCH] = run_sketch,               \
        [JM_SCORE] = run_score,                 \
        [JM_SHORTLIST] = run_shortlist,         \
        [JM_MOMENTS] = run_moments,             \
    },                                          \
    SHARED_STRIP_KERNELS,                       \
    .softmax_weights = softmax_weights
/* clang-format on */

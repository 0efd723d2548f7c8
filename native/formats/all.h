/* Every weight format. A jm_matrix counts the float formats first, then these in order. */
#pragma once

#include "floats.h"
#include "iq1.h"
#include "iq2.h"
#include "iq3.h"
#include "iq4_nl.h"
#include "iq4_xs.h"
#include "mxfp4.h"
#include "nvfp4.h"
#include "q1_0.h"
#include "q2_0.h"
#include "q2_k.h"
#include "q3_k.h"
#include "q4_0.h"
#include "q4_1.h"
#include "q4_k.h"
#include "q5_0.h"
#include "q5_1.h"
#include "q5_k.h"
#include "q6_k.h"
#include "q8_0.h"
#include "ternary.h"

/* clang-format off */
#define EACH_QUANT_FORMAT(X)                                    \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(IQ4_NL) X(MXFP4)  \
    X(Q2_K) X(Q3_K) X(IQ4_XS) X(Q4_K) X(Q5_K) X(Q6_K)           \
    X(IQ3_S) X(IQ3_XXS) X(IQ2_XS) X(IQ2_XXS) X(IQ1_S) X(IQ1_M)  \
    X(TQ2_0) X(NVFP4) X(Q1_0) X(Q2_0) X(PQ2_0)

/* Each of these is packed as the format beside it, and so needs no kernels of its own. */
#define EACH_TWIN_FORMAT(X) X(IQ2_S, IQ2_XS) X(TQ1_0, TQ2_0) X(PTQ1_0, PQ2_0)
/* clang-format on */

#define NAME_SLOT(FORMAT) FORMAT##_SLOT,
enum { LAST_FLOAT_SLOT = FLOAT_FORMATS - 1, EACH_QUANT_FORMAT(NAME_SLOT) END_OF_QUANT_SLOTS };

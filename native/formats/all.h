/* Every weight format. A jm_matrix counts the float formats first, then these in order. */
#pragma once

#include "floats.h"
#include "iq4_nl.h"
#include "iq4_xs.h"
#include "mxfp4.h"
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

/* clang-format off */
#define EACH_QUANT_FORMAT(X)                                    \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(IQ4_NL) X(MXFP4)  \
    X(Q2_K) X(Q3_K) X(IQ4_XS) X(Q4_K) X(Q5_K) X(Q6_K)
/* clang-format on */

#define NAME_SLOT(FORMAT) FORMAT##_SLOT,
enum { LAST_FLOAT_SLOT = FLOAT_FORMATS - 1, EACH_QUANT_FORMAT(NAME_SLOT) };

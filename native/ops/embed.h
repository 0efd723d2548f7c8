/* Looks tokens up in a packed matrix, so that a tied embedding is held once. A unit is a row. */
#pragma once

#include "../matmul/strip.h"

static void run_embed(const jm_op *op, const jm_call *call, int first, int end,
                      op_context context) {
    const jm_matrix *table = &op->embed.table;
    const quant_reader *quant = quant_reader_of(table);
    const float_format format = (float_format)table->format;
    float (*stage)[JM_PANEL] = context.scratch;

    for (int row = first; row < end; row++) {
        int token = op->embed.by_position ? call->rows[row].slot : call->rows[row].token;
        int lane = token % JM_PANEL, vector = lane / LANES * LANES;
        const uint8_t *panel =
            table->panels + token / JM_PANEL * bytes_before(table, table->columns);
        float *out = row_floats(&op->embed.out, row);
        const float row_scale = table->row_scales ? table->row_scales[token] : 1;
        clear_padding(&op->embed.out, row);

        for (int column = 0; column < table->columns; column += JM_CHUNK) {
            const uint8_t *chunk = panel + bytes_before(table, column);
            int columns = min_int(JM_CHUNK, table->columns - column);
            if (quant)
                quant->dequantize(chunk, columns, lane, lane + 1, stage);
            else
                for (int i = 0; i < columns; i++)
                    vf_store(&stage[i][vector],
                             load_weights(format,
                                          chunk + (i * JM_PANEL + vector) * float_bytes(format)));
            for (int i = 0; i < columns; i++) {
                const float value = stage[i][lane] * row_scale * op->embed.scale;
                out[column + i] = op->embed.accumulate ? out[column + i] + value : value;
            }
        }
    }
}

/* A picture's rows take their input from the encoder, and not from the table. A unit is a row. */
static void run_insert(const jm_op *op, const jm_call *call, int first, int end,
                       op_context context) {
    const jm_insert *insert = &op->insert;
    for (int row = first; row < end; row++) {
        if (!call->rows[row].vector)
            continue;
        const float *vector = call->rows[row].vector + insert->offset;
        float *out = row_floats(&insert->out, row);
        for (int i = 0; i < insert->out.width; i++)
            out[i] = insert->accumulate ? out[i] + vector[i] : vector[i];
    }
}

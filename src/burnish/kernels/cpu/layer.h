/* Llama-style decoder layers over the paged KV cache, fused into one call. Reading the weights
 * evicts Python from the CPU caches, so each of a stock layer's 80 small operations would start
 * cold. Every loop treats each row alike, so a row's result does not depend on the batch. */
#pragma once
#include "paged.h"
#include "product.h"

enum { QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, LINEARS };
enum { BEFORE_ATTENTION, BEFORE_MLP, OF_QUERY, OF_KEY, NORMS };

typedef struct {
    const float *gain; /* or NULL, for no norm */
    float eps;
} Norm;

typedef struct {
    Linear linears[LINEARS];
    Norm norms[NORMS];
    scalar *saved[LINEARS]; /* each linear layer's buffer in the activation cache, or NULL */
} Weights;

#define EACH_ROW _Pragma("omp for") for (int64_t row = 0; row < b->rows; row++)

/* RMSNorm of x[width]. */
static void normalize(Norm norm, scalar *y, const float *x, int64_t width) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t d = 0; d < width; d++) squares += x[d] * x[d];
    float scale = 1 / sqrtf(squares / width + norm.eps);
    for (int64_t d = 0; d < width; d++) y[d] = to_scalar(norm.gain[d] * (x[d] * scale));
}

/* Applies the optional QK norm and then RoPE to one head of a query or a key. */
static void rotate(Norm norm, scalar *restrict y, const scalar *head, const float *cos,
                   const float *sin, int64_t dim) {
    float x[dim];
    to_floats(x, head, dim);
    if (norm.gain) normalize(norm, y, x, dim), to_floats(x, y, dim);
    for (int64_t d = 0, e = dim / 2; e < dim; d++, e++) {
        y[d] = to_scalar(x[d] * cos[d] - x[e] * sin[d]);
        y[e] = to_scalar(x[e] * cos[e] + x[d] * sin[e]);
    }
}

static void swiglu(scalar *y, const scalar *gates, const scalar *up, int64_t width) {
#pragma omp simd
    for (int64_t n = 0; n < width; n++) {
        float gate = to_float(gates[n]), small = exp_of_negative(-fabsf(gate));
        y[n] = to_scalar(gate * (gate < 0 ? small : 1) / (1 + small) * to_float(up[n]));
    }
}

static void add(float *y, const float *x, const scalar *change, int64_t width) {
    for (int64_t n = 0; n < width; n++) y[n] = x[n] + to_float(change[n]);
}

/* Maps input[rows][hidden] to result[rows][hidden]. For each row, `scratch` has room for every
 * linear layer's output, and for two more of the widest. `saved_rows` may be NULL. Otherwise it
 * gives each row's place in the activation cache, or 0 if the row is not saved. */
static void parallel_layer(const Weights *w, const Batch *b, const Attention *a, float *result,
                           const float *input, const float *cos, const float *sin, scalar *scratch,
                           const int64_t *saved_rows) {
    int64_t rows = b->rows, hidden = w->linears[QUERY].depth, dim = a->dim, widest = 0;
    scalar *outputs[LINEARS];
    for (int n = 0; n < LINEARS; n++) {
        outputs[n] = scratch, scratch += rows * w->linears[n].width;
        widest = LARGER(widest, w->linears[n].width);
    }
    scalar *x = scratch, *attended = scratch + rows * widest; /* `x` is the next matmul's input. */
#define PRODUCT(which, from) parallel_product(w->linears + which, outputs[which], from, rows)
#define OUTPUT_ROW(which) (outputs[which] + row * w->linears[which].width)

    EACH_ROW normalize(w->norms[BEFORE_ATTENTION], x + row * hidden, input + row * hidden, hidden);
    PRODUCT(QUERY, x), PRODUCT(KEY, x), PRODUCT(VALUE, x);
#pragma omp barrier
    EACH_ROW {
        const float *c = cos + row * dim, *s = sin + row * dim;
        for (int64_t at = row * a->heads * dim; at < (row + 1) * a->heads * dim; at += dim)
            rotate(w->norms[OF_QUERY], x + at, outputs[QUERY] + at, c, s, dim);
        for (int64_t head = 0; head < a->kv_heads; head++) {
            scalar key[dim];
            rotate(w->norms[OF_KEY], key, OUTPUT_ROW(KEY) + head * dim, c, s, dim);
            store(a, head, slot_of(b, row), key, 1, OUTPUT_ROW(VALUE) + head * dim);
        }
    }
    if (b->copy_count) {
#pragma omp single
        copy_slots(b, a);
    }
    parallel_attention(b, a, attended, x);
    PRODUCT(OUTPUT, attended);
#pragma omp barrier
    EACH_ROW {
        add(result + row * hidden, input + row * hidden, OUTPUT_ROW(OUTPUT), hidden);
        normalize(w->norms[BEFORE_MLP], x + row * hidden, result + row * hidden, hidden);
    }
    PRODUCT(GATE, x), PRODUCT(UP, x);
#pragma omp barrier
    int64_t inner = w->linears[GATE].width;
    EACH_ROW swiglu(x + row * inner, OUTPUT_ROW(GATE), OUTPUT_ROW(UP), inner);
    PRODUCT(DOWN, x);
#pragma omp barrier
    EACH_ROW {
        add(result + row * hidden, result + row * hidden, OUTPUT_ROW(DOWN), hidden);
        for (int n = 0; n < LINEARS && saved_rows && saved_rows[row]; n++) {
            int64_t width = w->linears[n].width;
            memcpy(w->saved[n] + saved_rows[row] * width, OUTPUT_ROW(n), width * sizeof(scalar));
        }
    }
}

void layer(const Weights *w, const Batch *b, const Attention *a, float *result, const float *input,
           const float *cos, const float *sin, scalar *scratch, const int64_t *saved_rows) {
#pragma omp parallel num_threads(b->threads)
    parallel_layer(w, b, a, result, input, cos, sin, scratch, saved_rows);
}

typedef struct {
    const Weights *layers;
    const float *frequencies; /* RoPE's angle per position, [dim / 2] */
    int64_t layer_count;
    float rope_scale;
    Norm final_norm;
} Decoder;

/* Turns the embeddings x[rows][hidden], which it overwrites, into the LM head's input `features`.
 * `attentions` has one entry per layer. `rope_tables` is scratch space of [2][rows][dim]. */
void decoder(const Decoder *model, const Batch *b, const Attention *attentions, scalar *features,
             float *x, float *rope_tables, scalar *scratch, const int64_t *saved_rows) {
    int64_t hidden = model->layers->linears[QUERY].depth, dim = attentions->dim;
    float *cos = rope_tables, *sin = cos + b->rows * dim;
#pragma omp parallel num_threads(b->threads)
    {
        EACH_ROW for (int64_t d = 0, at = row * dim; d < dim / 2; d++, at++) {
            float angle = b->positions[row] * model->frequencies[d];
            cos[at] = cos[at + dim / 2] = cosf(angle) * model->rope_scale;
            sin[at] = sin[at + dim / 2] = sinf(angle) * model->rope_scale;
        }
        for (int64_t n = 0; n < model->layer_count; n++)
            parallel_layer(model->layers + n, b, attentions + n, x, x, cos, sin, scratch,
                           saved_rows);
        EACH_ROW normalize(model->final_norm, features + row * hidden, x + row * hidden, hidden);
    }
}

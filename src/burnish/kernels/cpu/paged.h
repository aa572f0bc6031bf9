/* Attention over the paged KV cache, for prefill and decoding alike: `PagedLayout` in C.
 *
 * It is batch-invariant. A query visits its pages in order, and does the same arithmetic on each
 * whichever other queries are in the batch. Neighboring rows that share a page read it together.
 *
 * Within a page, the keys are stored transposed, as [dim][PAGE], so that one query's scores are
 * whole SIMD vectors. */
#pragma once
#include "scalar.h"

enum {
    PAGE_VECTORS = PAGE / LANES,
    READERS = 6,    /* The number of queries that read a page at once, with sums in registers. */
    TASK_ROWS = 16, /* The most rows in one thread's unit of work. */
};

typedef struct { /* The tensors of `BatchMetadata`. */
    const int64_t *positions, *sequences, *page_tables, *copies;
    int64_t rows, table_width, copy_count, threads;
} Batch;

typedef struct {
    scalar *keys, *values;   /* `LayerCache`: [kv_heads][size][dim or value_dim] */
    const float *sinks;      /* or NULL */
    const int64_t *earliest; /* the first position that each row sees */
    int64_t heads, kv_heads, size, dim, value_dim;
    float scale, softcap; /* a softcap of 0 is none */
} Attention;

/* Returns the slot in which a row's key and value are cached. */
INLINE int64_t slot_of(const Batch *b, int64_t row) {
    const int64_t *pages = b->page_tables + b->sequences[row] * b->table_width;
    return pages[b->positions[row] / PAGE] * PAGE + b->positions[row] % PAGE;
}

/* Returns the address of a cached key's first element. The others follow at a stride of PAGE. */
INLINE scalar *key_at(const Attention *a, int64_t kv_head, int64_t slot) {
    return a->keys + (kv_head * a->size + slot - slot % PAGE) * a->dim + slot % PAGE;
}

INLINE scalar *value_at(const Attention *a, int64_t kv_head, int64_t slot) {
    return a->values + (kv_head * a->size + slot) * a->value_dim;
}

/* Caches one head of one token. The elements of `key` are `stride` apart. */
static void store(const Attention *a, int64_t kv_head, int64_t slot, const scalar *key,
                  int64_t stride, const scalar *value) {
    scalar *target = key_at(a, kv_head, slot);
    for (int64_t d = 0; d < a->dim; d++) target[d * PAGE] = key[d * stride];
    memcpy(value_at(a, kv_head, slot), value, a->value_dim * sizeof *value);
}

static void copy_slots(const Batch *b, const Attention *a) {
    for (int64_t head = 0; head < a->kv_heads; head++)
        for (int64_t n = 0; n < b->copy_count; n++) {
            int64_t source = b->copies[n], target = b->copies[b->copy_count + n];
            store(a, head, target, key_at(a, head, source), PAGE, value_at(a, head, source));
        }
}

/* Caches keys[rows][kv_heads][dim] and their values, and makes the batch's copies. */
void write_cache(const Batch *b, const Attention *a, const scalar *keys, const scalar *values) {
#pragma omp parallel for num_threads(b->threads)
    for (int64_t line = 0; line < b->rows * a->kv_heads; line++)
        store(a, line % a->kv_heads, slot_of(b, line / a->kv_heads), keys + line * a->dim, 1,
              values + line * a->value_dim);
    copy_slots(b, a);
}

typedef struct { /* One query's online softmax. Its output so far is out / sum(totals). */
    float totals[PAGE]; /* the sums of exp(score - peak), by the keys' offsets in their pages */
    const float *query;
    float *out, peak;
    int from, to; /* the entries of the current page that it sees; the rest may be uninitialized */
} Reader;

/* Turns a page's dot products into softmax weights, and rescales the reader to any new peak. It is
 * not inlined, so that every query runs the same instructions. */
static __attribute__((noinline)) void to_weights(const Attention *a, Reader *reader,
                                                 float *restrict scores) {
    float scale = a->scale, peaks[PAGE / 2];
    int from = reader->from, to = reader->to;
    if (a->softcap) {
        for (int n = from; n < to; n++) scores[n] = tanhf(scores[n] * scale / a->softcap);
        scale = a->softcap;
    }
#pragma omp simd
    for (int n = 0; n < PAGE; n++) scores[n] = (from <= n) & (n < to) ? scores[n] * scale : -INFINITY;
#pragma omp simd
    for (int n = 0; n < PAGE / 2; n++) peaks[n] = LARGER(scores[n], scores[n + PAGE / 2]);
    float peak = reader->peak;
    for (int n = 0; n < PAGE / 2; n += 2) peak = LARGER(LARGER(peaks[n], peaks[n + 1]), peak);
    if (peak != reader->peak) {
        float decay = exp_of_negative(reader->peak - peak);
        for (int n = 0; n < PAGE; n++) reader->totals[n] *= decay;
        for (int64_t d = 0; d < a->value_dim; d++) reader->out[d] *= decay;
        reader->peak = peak;
    }
#pragma omp simd
    for (int n = 0; n < PAGE; n++) reader->totals[n] += scores[n] = exp_of_negative(scores[n] - peak);
}

/* Attends from `count` readers to the page that starts at `slot`, and prefetches the page `next`. */
INLINE void read_together(int count, const Attention *a, Reader *const *readers, int64_t kv_head,
                          int64_t slot, int64_t next) {
    const scalar *keys = key_at(a, kv_head, slot), *values = value_at(a, kv_head, slot);
    const scalar *next_keys = key_at(a, kv_head, next), *next_values = value_at(a, kv_head, next);
    int64_t dim = a->dim, value_dim = a->value_dim;
    vec dots[READERS][PAGE_VECTORS] = {0};
    for (int64_t d = 0; d < dim; d++) {
        __builtin_prefetch(next_keys + d * PAGE, 0, 2);
        __builtin_prefetch(next_values + d * PAGE, 0, 2);
        vec key[PAGE_VECTORS];
        for (int v = 0; v < PAGE_VECTORS; v++) key[v] = load_scalars(keys + d * PAGE + v * LANES);
        for (int r = 0; r < count; r++)
            for (int v = 0; v < PAGE_VECTORS; v++) dots[r][v] += readers[r]->query[d] * key[v];
    }
    float weights[READERS][PAGE];
    int from = PAGE, to = 0;
    for (int r = 0; r < count; r++)
        for (int v = 0; v < PAGE_VECTORS; v++) ((vec *)weights[r])[v] = dots[r][v];
    for (int r = 0; r < count; r++) {
        to_weights(a, readers[r], weights[r]);
        from = min(from, readers[r]->from), to = LARGER(to, readers[r]->to);
    }
    /* An entry that only another reader sees has a weight of 0, and so changes nothing. */
    int64_t d = 0;
    for (; d + 2 * LANES <= value_dim; d += 2 * LANES) {
        vec sums[READERS][2];
        for (int r = 0; r < count; r++)
            for (int v = 0; v < 2; v++) sums[r][v] = ((vec *)(readers[r]->out + d))[v];
        int n = from;
        do { /* `from` is always below `to`. As in tile.h, this is faster than a `for` loop. */
            const scalar *value = values + n * value_dim + d;
            vec low = load_scalars(value), high = load_scalars(value + LANES);
            for (int r = 0; r < count; r++)
                sums[r][0] += weights[r][n] * low, sums[r][1] += weights[r][n] * high;
        } while (++n < to);
        for (int r = 0; r < count; r++)
            for (int v = 0; v < 2; v++) ((vec *)(readers[r]->out + d))[v] = sums[r][v];
    }
    for (int n = from; n < to && d < value_dim; n++)
        for (int r = 0; r < count; r++)
            for (int64_t e = d; e < value_dim; e++)
                readers[r]->out[e] += weights[r][n] * to_float(values[n * value_dim + e]);
}

static void read_page(int count, const Attention *a, Reader *const *readers, int64_t kv_head,
                      int64_t slot, int64_t next) {
    switch (count) {
#define COUNT(n) case n: read_together(n, a, readers, kv_head, slot, next); break;
        COUNT(1) COUNT(2) COUNT(3) COUNT(4) COUNT(5) COUNT(6)
    }
}

/* Attends from the rows [first, first + rows) with the query heads of one KV head. */
static void attend_rows(const Batch *b, const Attention *a, scalar *out, const scalar *query,
                        int64_t kv_head, int64_t first, int64_t rows) {
    int64_t per_kv = a->heads / a->kv_heads, first_page = INT64_MAX, last_page = 0;
    Reader readers[rows][per_kv];
    ALIGNED float queries[rows][per_kv][a->dim], outs[rows][per_kv][a->value_dim];
    memset(outs, 0, sizeof outs);
    for (int64_t r = 0, row = first; r < rows; r++, row++) {
        first_page = min(first_page, a->earliest[row] / PAGE);
        last_page = LARGER(last_page, b->positions[row] / PAGE);
        for (int64_t h = 0, head = kv_head * per_kv; h < per_kv; h++, head++) {
            to_floats(queries[r][h], query + (row * a->heads + head) * a->dim, a->dim);
            readers[r][h] = (Reader){{a->sinks != NULL}, queries[r][h], outs[r][h],
                                     a->sinks ? a->sinks[head] : -INFINITY};
        }
    }
    for (int64_t page = first_page; page <= last_page; page++) {
        Reader *waiting[READERS]; /* These all need the page that starts at `slot`. */
        int64_t count = 0, slot = 0, next = 0;
        for (int64_t r = 0, row = first; r < rows; r++, row++) {
            int64_t from = a->earliest[row] - page * PAGE, to = b->positions[row] + 1 - page * PAGE;
            if (from >= PAGE || to <= 0) continue;
            const int64_t *pages = b->page_tables + b->sequences[row] * b->table_width;
            for (int64_t h = 0; h < per_kv; h++) {
                if (count == READERS || pages[page] * PAGE != slot)
                    read_page(count, a, waiting, kv_head, slot, next), count = 0;
                slot = pages[page] * PAGE, next = pages[page + (to > PAGE)] * PAGE;
                readers[r][h].from = LARGER(from, 0), readers[r][h].to = min(to, PAGE);
                waiting[count++] = &readers[r][h];
            }
        }
        read_page(count, a, waiting, kv_head, slot, next);
    }
    for (int64_t r = 0; r < rows; r++)
        for (int64_t h = 0; h < per_kv; h++) {
            scalar *line = out + ((first + r) * a->heads + kv_head * per_kv + h) * a->value_dim;
            float total = 0;
            for (int n = 0; n < PAGE; n++) total += readers[r][h].totals[n];
            for (int64_t d = 0; d < a->value_dim; d++) line[d] = to_scalar(outs[r][h][d] / total);
        }
}

/* Computes attention from query[rows][heads][dim] into out[rows][heads][value_dim]. */
static void parallel_attention(const Batch *b, const Attention *a, scalar *out,
                               const scalar *query) {
    int64_t height = min(TASK_ROWS, 1 + b->rows * a->kv_heads / (4 * b->threads));
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t kv_head = 0; kv_head < a->kv_heads; kv_head++)
        for (int64_t first = 0; first < b->rows; first += height)
            attend_rows(b, a, out, query, kv_head, first, min(height, b->rows - first));
}

void attend(const Batch *b, const Attention *a, scalar *out, const scalar *query) {
#pragma omp parallel num_threads(b->threads)
    parallel_attention(b, a, out, query);
}

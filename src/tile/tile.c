/* Distance and kernel tiles, in the compiler's vector types. Compiled once for each instruction set. */
#include "tile.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A register tile is TALL vectors by WIDE descriptors, sized to the register file. The tiles of two panels
 * take turns on DEPTH entries, which stay in the first-level cache. AVX-512 has only two, and runs straight through. */
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 8, TALL = 2, WIDE = 8, DEPTH = 1 << 30 };
#define NAME "AVX-512"
#define INTRINSIC(op) _mm512_##op##_pd
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 4, TALL = 2, WIDE = 4, DEPTH = 96 };
#define NAME "AVX2"
#define INTRINSIC(op) _mm256_##op##_pd
#elif defined(__SSE2__)
#include <emmintrin.h>
enum { LANES = 2, TALL = 2, WIDE = 4, DEPTH = 96 };
#define NAME "SSE2"
#define INTRINSIC(op) _mm_##op##_pd
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 2, TALL = 4, WIDE = 4, DEPTH = 96 };
#define NAME "NEON"
#define INTRINSIC(op) v##op##q_f64
#else
#error "onekernel supports x86-64 and 64-bit Arm"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef double Vector __attribute__((vector_size(8 * LANES)));
typedef int64_t Bits __attribute__((vector_size(8 * LANES)));

INLINE Vector load(const double *from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}
INLINE void store(double *to, Vector x) { memcpy(to, &x, sizeof x); }
INLINE Vector splat(double x) { return x - (Vector){0}; }
INLINE Vector least(Vector a, Vector b) { return INTRINSIC(min)(a, b); }
INLINE Vector most(Vector a, Vector b) { return INTRINSIC(max)(a, b); }
INLINE Vector magnitude(Vector x) { return (Vector)((Bits)x & INT64_MAX); }

/* On Zen, minima and sums queue for the same two units. A sum is a fused multiplication by one, and
 * non-negative doubles order as integers do, so either can move to units that would stand idle. */
#ifdef __FMA__
INLINE Vector add_elsewhere(Vector a, Vector b) { return INTRINSIC(fmadd)(a, splat(1), b); }
#else
INLINE Vector add_elsewhere(Vector a, Vector b) { return a + b; }
#endif

INLINE Vector add_minimum(Vector a, Vector b, Vector total) {
#ifdef __AVX512F__
    return (Vector)_mm512_min_epi64((__m512i)a, (__m512i)b) + total;
#else
    return add_elsewhere(least(a, b), total);
#endif
}

/* exp(-x) for x >= 0, as 2^k exp(r) with |r| <= ln(2) / 2. Gives 0 below 1e-304, where subnormals begin. */
INLINE Vector decay(Vector x) {
    static const double taylor[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                                    1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1};
    const double round_to_integer = 0x1.8p52, ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
    Bits in_range = x < 700;
    x = least(x, splat(700));
    Vector shifted = round_to_integer - x * 0x1.71547652b82fep0;
    Vector k = shifted - round_to_integer;
    Vector r = -x - k * ln2_high - k * ln2_low;
    Vector sum = splat(taylor[0]);
    UNROLL for (int i = 1; i < 14; i++) sum = sum * r + taylor[i];
    return (Vector)(((Bits)sum + ((Bits)shifted << 52)) & in_range);
}

/* One column of a tile while it is in the first-level cache, and the extreme distances of the rows so far. */
typedef struct {
    double nearest[MAX_ROWS], farthest[MAX_ROWS];
    double strip[PANEL][MAX_ROWS + 8];  /* the padding keeps its columns in different cache sets */
} Workspace;

static Workspace *new_workspace(void) {
    Workspace *work = aligned_alloc(64, sizeof *work);
    for (int i = 0; work && i < MAX_ROWS; i++) work->nearest[i] = INFINITY, work->farthest[i] = 0;
    return work;
}

INLINE void finish_as(Shape shape, double *column, int64_t rows, double sigma, Workspace *work) {
    for (int64_t i = 0; i < rows; i += LANES) {
        Vector distance = load(column + i), x = distance * (1 / sigma);
        store(work->nearest + i, least(load(work->nearest + i), distance));
        store(work->farthest + i, most(load(work->farthest + i), distance));
        if (shape == LAPLACIAN) store(column + i, decay(x));
        if (shape == GAUSSIAN) store(column + i, decay(0.5 * x * x));
        if (shape == MATERN) {
            x = least(x * sqrt(3), splat(700));
            store(column + i, (1 + x) * decay(x));
        }
    }
}

/* Distances to kernel values, in place. */
static void finish(double *column, int64_t rows, const Output *output, Workspace *work) {
    switch (output->shape) {
        case LAPLACIAN: finish_as(LAPLACIAN, column, rows, output->sigma, work); break;
        case GAUSSIAN: finish_as(GAUSSIAN, column, rows, output->sigma, work); break;
        case MATERN: finish_as(MATERN, column, rows, output->sigma, work); break;
        default: finish_as(DISTANCE, column, rows, 1, work);
    }
}

static void report_extremes(const Workspace *work, int64_t rows, const int64_t *order, const Output *output) {
    for (int64_t i = 0; output->nearest && i < rows; i++) {
        int64_t row = order ? order[i] : i;
        output->nearest[row] = fmin(output->nearest[row], work->nearest[i]);
        output->farthest[row] = fmax(output->farthest[row], work->farthest[i]);
    }
}

/* Up to DEPTH consecutive entries of two panels. A panel that stores nothing there reads `zeros`, with a step of 0. */
typedef struct {
    const double *a, *b;
    int64_t a_step, b_step, length;
} Segment;

static const double zeros[PANEL];

/* Lines up the runs of two panels: the entries that both store, or else those that either does. */
static int64_t line_up(const Block *a, int64_t p, const Block *b, int64_t q, int both, Segment *segments) {
    const Run *x = a->runs + a->first_run[p], *x_end = a->runs + a->first_run[p + 1];
    const Run *y = b->runs + b->first_run[q], *y_end = b->runs + b->first_run[q + 1];
    int64_t count = 0, at = 0;
    while (x < x_end || y < y_end) {
        int in_a = x < x_end && x->start <= at, in_b = y < y_end && y->start <= at;
        int64_t a_edge = x == x_end ? INT64_MAX : in_a ? x->stop : x->start;
        int64_t b_edge = y == y_end ? INT64_MAX : in_b ? y->stop : y->start;
        int64_t edge = a_edge < b_edge ? a_edge : b_edge;
        if (both ? in_a && in_b : in_a || in_b) {
            if (edge > at + DEPTH) edge = at + DEPTH;
            segments[count++] = (Segment){in_a ? a->values + (x->offset + at - x->start) * PANEL : zeros,
                                          in_b ? b->values + (y->offset + at - y->start) * PANEL : zeros,
                                          in_a * PANEL, in_b * PANEL, edge - at};
        }
        at = edge;
        x += in_a && at == x->stop;
        y += in_b && at == y->stop;
    }
    return count;
}

/* Adds the segments' minima, or else their absolute differences, to the totals of two panels. */
INLINE void accumulate(int by_minimum, const Segment *first, const Segment *end, double totals[PANEL][PANEL]) {
    for (int i = 0; i < PANEL; i += TALL * LANES)
        for (int j = 0; j < PANEL; j += WIDE) {
            Vector total[WIDE][TALL];
            UNROLL for (int w = 0; w < WIDE; w++) UNROLL for (int t = 0; t < TALL; t++)
                total[w][t] = load(&totals[j + w][i + t * LANES]);
            for (const Segment *s = first; s < end; s++) {
                const double *a = s->a + i, *b = s->b + j;
                for (int64_t k = s->length; k > 0; k--, a += s->a_step, b += s->b_step)
                    UNROLL for (int w = 0; w < WIDE; w++) UNROLL for (int t = 0; t < TALL; t++) {
                        Vector x = load(a + t * LANES), y = splat(b[w]);
                        total[w][t] = by_minimum ? add_minimum(x, y, total[w][t])
                                                 : add_elsewhere(magnitude(x - y), total[w][t]);
                    }
            }
            UNROLL for (int w = 0; w < WIDE; w++) UNROLL for (int t = 0; t < TALL; t++)
                store(&totals[j + w][i + t * LANES], total[w][t]);
        }
}

/* L1 distances between two panels, into rows `row` and up of the strip.
 *
 * With `by_minimum`, |a - b| = a + b - 2 min(a, b): two instructions an entry instead of three, and none
 * where either side is zero. Returns whether that cancelled too many digits in some distance. */
INLINE int panel_distances(int by_minimum, const Segment *segments, int64_t count, const double *a_sums,
                           const double *b_sums, Workspace *work, int64_t row) {
    _Alignas(64) double totals[PANEL][PANEL] = {0};
    for (const Segment *first = segments, *end = first; first < segments + count; first = end) {
        for (int64_t depth = 0; end < segments + count && (depth += end->length) <= DEPTH;) end++;
        accumulate(by_minimum, first, end, totals);
    }
    Bits cancelled = {0};
    for (int j = 0; j < PANEL; j++)
        for (int i = 0; i < PANEL; i += LANES) {
            Vector distance = load(&totals[j][i]);
            if (by_minimum) {
                Vector sums = load(a_sums + i) + b_sums[j];
                distance = sums - 2 * distance;
                cancelled |= ~(distance >= sums * 1e-3);
            }
            store(&work->strip[j][row + i], distance);
        }
    int any = 0;
    for (int lane = 0; lane < LANES; lane++) any |= cancelled[lane] != 0;
    return any;
}

static int64_t panels(const Block *block) { return (block->count + PANEL - 1) / PANEL; }

static int manhattan(const Block *a, const Block *b, const Output *output) {
    Workspace *work = new_workspace();
    Segment *segments = malloc((a->length + b->length + 1) * sizeof *segments);
    int failed = !work || !segments, non_negative = !a->has_negative && !b->has_negative;
    for (int64_t q = 0; !failed && q < panels(b); q++) {
        for (int64_t p = 0; p < panels(a); p++) {
            const double *a_sums = a->sums + p * PANEL, *b_sums = b->sums + q * PANEL;
            if (!non_negative ||
                panel_distances(1, segments, line_up(a, p, b, q, 1, segments), a_sums, b_sums, work, p * PANEL))
                panel_distances(0, segments, line_up(a, p, b, q, 0, segments), a_sums, b_sums, work, p * PANEL);
        }
        for (int64_t j = q * PANEL; j < (q + 1) * PANEL && j < b->count; j++) {
            double *column = work->strip[j % PANEL], *out = output->out + b->order[j] * output->stride;
            finish(column, a->count, output, work);
            for (int64_t i = 0; i < a->count; i++) out[a->order[i]] = column[i];
        }
    }
    if (!failed) report_extremes(work, a->count, a->order, output);
    free(work);
    free(segments);
    return failed;
}

static int add_products(int64_t length, const Entries *a, const Entries *b, const Output *output) {
    int64_t rows[MAX_ROWS];
    double factors[MAX_ROWS];
    for (int64_t k = 0; k < length; k++) {
        const double *x = a->values + a->chosen[k] * a->count, *y = b->values + b->chosen[k] * b->count;
        int64_t found = 0;
        for (int64_t i = 0; i < a->count; i++) rows[found] = i, factors[found] = x[i], found += x[i] != 0;
        for (int64_t j = 0; j < b->count; j++) {
            double *out = output->out + j * output->stride, factor = y[j];
            if (factor != 0)
                for (int64_t i = 0; i < found; i++) out[rows[i]] += factors[i] * factor;
        }
    }
    return 0;
}

static int in_place(int64_t rows, int64_t columns, const double *a, const double *b, const Output *output) {
    Workspace *work = new_workspace();
    if (!work) return 1;
    double *column = memset(work->strip[0], 0, sizeof work->strip[0]);
    for (int64_t j = 0; j < columns; j++) {
        double *out = output->out + j * output->stride;
        if (a) {
            for (int64_t i = 0; i < rows; i++) column[i] = a[i] + b[j] - 2 * out[i];
            for (int64_t i = 0; i < rows; i += LANES)
                store(column + i, INTRINSIC(sqrt)(most(load(column + i), splat(0))));
        } else {
            memcpy(column, out, rows * sizeof *out);
        }
        finish(column, rows, output, work);
        memcpy(out, column, rows * sizeof *out);
    }
    report_extremes(work, rows, NULL, output);
    free(work);
    return 0;
}

const Variant VARIANT = {NAME, manhattan, add_products, in_place};

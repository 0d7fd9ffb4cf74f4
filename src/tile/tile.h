/* The distance and kernel tile. onekernel/methods/tile.py packs its input and mirrors these types. */
#pragma once
#include <stdint.h>

enum { PANEL = 16 };       /* descriptors in a panel */
enum { MAX_ROWS = 1024 };  /* descriptors in the first block of a tile */

typedef enum { DISTANCE, LAPLACIAN, GAUSSIAN, MATERN } Shape;

/* Descriptor entries start <= k < stop, which are not zero throughout a panel. */
typedef struct {
    int64_t start, stop;
    int64_t offset;  /* of entry `start` in Block.values, in units of PANEL doubles */
} Run;

/* Descriptors in panels. A panel stores only its runs, one entry of all its descriptors after another. */
typedef struct {
    int64_t count;
    int64_t length;  /* of a descriptor */
    int64_t has_negative;
    const double *values;
    const double *sums;        /* of each descriptor, in packed order and padded to whole panels */
    const int64_t *order;      /* each packed descriptor's place in the tile */
    const Run *runs;
    const int64_t *first_run;  /* of each panel, and one past the last */
} Block;

/* Some entries of `count` descriptors. Entry k of them all starts at values + chosen[k] * count. */
typedef struct {
    int64_t count;
    const double *values;
    const int64_t *chosen;
} Entries;

/* What to make of the distances, and where to put it. */
typedef struct {
    int64_t shape;
    double sigma;
    double *out;  /* column-major */
    int64_t stride;
    double *nearest, *farthest;  /* for each row, updated in place; or both null */
} Output;

typedef struct {
    const char *name;
    /* Rows from a and columns from b, by L1 distance. Returns nonzero when out of memory. */
    int (*manhattan)(const Block *a, const Block *b, const Output *output);
    /* Adds the products of `length` entries, which are mostly zeros, to a tile of dot products. */
    int (*add_products)(int64_t length, const Entries *a, const Entries *b, const Output *output);
    /* Finishes a tile in place. It holds dot products of vectors with squared norms a and b, or else
     * (a and b null) distances. */
    int (*in_place)(int64_t rows, int64_t columns, const double *a, const double *b, const Output *output);
} Variant;

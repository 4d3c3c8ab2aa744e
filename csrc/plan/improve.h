/* The search for a lower plan of one independent part of a problem. */
#pragma once

#include "packers.h"

enum { WEIGHTS = 3 };

typedef struct {
    Problem problem;
    int64_t base;    /* of the part in the arena; all else is relative to it */
    int64_t *offset; /* the best plan so far */
    int64_t height;  /* of that plan */
    int64_t bound;   /* no lower plan can be found */
    float *blame;    /* WEIGHTS for each section, kept from turn to turn */
    int32_t turns;
    int64_t rival, unit; /* for reports of progress: the top of the other parts, and the bytes in a unit */
} Part;

/* Give the part a turn at reaching the height `enough`. Each turn is longer than the one before. */
void improve(Job *job, Part *part, int64_t enough);

/* The items that still wait for a place, in some order of preference. */
#pragma once

#include "problem.h"

typedef struct Waiting Waiting;

/* NULL if the job was stopped. */
Waiting *waiting_new(Job *job, const Problem *problem);

/* Make every item wait. */
void waiting_fill(Waiting *waiting, const int32_t *order);

/* Take out the earliest item of the order that lies within a stretch, or return NONE. */
int32_t waiting_take(Waiting *waiting, Stretch within);

/* Prototypes of the simulated driver's entry points, for the simulator and for C programs linked against it. */
#ifndef SIM_API_H
#define SIM_API_H

#include "cuda_types.h"

#define CALL(name, suffix, since, ...) __attribute__((visibility("default"))) CUresult name##suffix(__VA_ARGS__);
#define ALSO(name, suffix, since, ...) __attribute__((visibility("default"))) CUresult name##suffix(__VA_ARGS__);
#include "calls.inc"
#undef CALL
#undef ALSO

#endif

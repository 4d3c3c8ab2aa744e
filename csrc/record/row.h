/* One recorded event. */
#ifndef CUPOOL_RECORD_ROW_H
#define CUPOOL_RECORD_ROW_H
#include "../core/observer.h"

typedef struct {
    uint64_t nanoseconds; /* since a midnight */
    uint64_t address, size, stream;
    uint64_t held, host; /* by the device's pools, afterwards */
    uint32_t stack, thread;
    uint8_t action; /* a cp_action */
    uint8_t device;
    bool earlier; /* the block was live when the recording began */
} cp_row;

#endif

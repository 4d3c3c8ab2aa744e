/* The stream captures that are open in this process, as far as callers have announced them.
 *
 * A query or a wait at the wrong moment ruins a capture, and asking the driver first leaves a gap in which another
 * thread can begin one. So such calls are made while holding the list, and an announcement waits for them. */
#pragma once
#include "driver.h"

typedef struct cp_capture {
    uintptr_t stream;
    int device;
    uint32_t thread;
    uint64_t group; /* of graphs that share scratch memory; 0 for none */
    struct cp_capture *next;
} cp_capture;

extern atomic_int cp_open_captures;

/* Returns the list, to which nothing is added until it is let go. Holds nest. */
const cp_capture *cp_captures_hold(void);
void cp_captures_let_go(void);
/* The group of the capture that began on `stream`, or 0. */
uint64_t cp_capture_group(uintptr_t stream);

/* Whether `stream`, in the current context, may be queried, recorded or waited on. The list must be held. */
bool cp_stream_is_plain(uintptr_t stream);
/* CP_CAPTURING if a capture is announced, or the default streams of the current context show one. The list must be
 * held. */
cp_status cp_check_no_capture(void);

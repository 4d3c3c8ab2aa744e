/* Small uploads, kept for a dry run. Nothing is kept until cusim_keep_uploads has been called. */
#ifndef SIM_UPLOADS_H
#define SIM_UPLOADS_H

#include "work.h"

#pragma GCC visibility push(default)
/* `is_alone` runs on the reading thread, outside the lock. It says whether all of the allocation that holds `address`
 * lies above `below` and below `above`. */
void cusim_keep_uploads(int (*is_alone)(uint64_t address, uint64_t below, uint64_t above));
/* This thread's next kernel touches only the allocations that hold these addresses. */
void cusim_declare_kernel(const uint64_t *addresses, size_t count);
#pragma GCC visibility pop

/* These three need the lock. */
void sim_uploads_see_transfer(const struct transfer *transfer);
void sim_uploads_see_kernel(void);
void sim_forget_uploads(void);

/* Without the lock, once a copy to the host has run: puts the uploaded bytes there, if they are known to be intact. */
bool sim_uploads_serve(const struct transfer *read);

#endif

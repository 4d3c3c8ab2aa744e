/* The way out of a call that took the lock: eager streams run their work, and dead user objects are destroyed. */
#include "work.h"

void sim_leave(int *scope) {
    if (!sim_thread.in_callback) {
        if (sim_options.streams == CUSIM_EAGER) sim_run_ready();
        sim_run_destructors();
    }
    sim_unlock(scope);
}

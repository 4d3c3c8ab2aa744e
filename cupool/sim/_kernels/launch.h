/* What the simulated driver and a kernel compiled for the host know of each other. */
#ifndef CUSIM_LAUNCH_H
#define CUSIM_LAUNCH_H

enum { CUSIM_WARP = 32, CUSIM_MAX_THREADS = 1024, CUSIM_SHARED_BYTES = 227 << 10 };

struct cusim_xyz {
    unsigned x, y, z;
};

/* The block of threads that is running. Its threads are numbered from 0, with x varying fastest. */
struct cusim_block {
    struct cusim_xyz grid, shape, index;
    unsigned started, threads;
    void **arguments;
    /* Suspends a thread until those lanes of its warp wait too, or with 0 the whole block.
     * Returns the lanes that go on together. */
    unsigned (*wait)(unsigned thread, unsigned lanes);
};

struct cusim_kernel {
    const char *name;
    void (*run)(struct cusim_block *block); /* starts thread after thread, until all have started */
    unsigned count;
    const unsigned *sizes; /* of each argument */
};

#endif

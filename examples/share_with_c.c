/* A library that borrows its scratch space from the pool. share_with_c.py builds and calls it. */
#include <cupool.h>
#include <stdio.h>

int work_with_scratch(size_t size, int device, void *stream) {
    void *scratch;
    if (cupool_malloc(&scratch, size, device, stream) != CUPOOL_SUCCESS) {
        fprintf(stderr, "%s\n", cupool_last_error());
        return -1;
    }
    /* Launch kernels on `stream` here. There is no need to wait for them before the free. */
    return cupool_free(scratch, device, stream);
}

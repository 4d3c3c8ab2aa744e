/* A C library that uses cupool.h from threads of its own. */
#include <cupool.h>
#include <pthread.h>
#include <stdatomic.h>

#include "churn.h"

enum { THREADS = 4 };

static void *take(size_t size, void *stream) {
    void *pointer;
    return cupool_malloc(&pointer, size, 0, stream) || (uintptr_t)pointer % 512 ? NULL : pointer;
}

static int give(void *pointer, size_t size, void *stream) {
    (void)size;
    return cupool_free(pointer, 0, stream);
}

static atomic_long total;
static atomic_uint seeds;
static int count;
static void **shared;

static long in_threads(void *(*work)(void *)) {
    pthread_t threads[THREADS];
    total = 0;
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return total;
}

static void *churn_one(void *unused) {
    total += churn(++seeds, count);
    return unused;
}

/* Returns the number of faults. */
long churn_in_threads(int rounds) {
    count = rounds;
    return in_threads(churn_one);
}

static void *free_all(void *unused) {
    for (int i = 0; i < count; i++) {
        cupool_record_stream(shared[i], 0, NULL);
        total += cupool_free(shared[i], 0, NULL) == CUPOOL_SUCCESS;
    }
    return unused;
}

/* Every thread tries to free every block. Returns the number of frees that succeeded. */
long race_to_free(void **blocks, int how_many) {
    shared = blocks;
    count = how_many;
    return in_threads(free_all);
}

static void *kept;

void free_at_exit(void *pointer) { kept = pointer; }

/* Exits with 42 if the free succeeds without a call to the driver, which may have shut down by now. */
__attribute__((destructor)) static void unload(void) {
    if (!kept) return;
    uint64_t before = 0, after = 0;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    const char *(*name)(int) = (const char *(*)(int))dlsym(driver, "cusim_call_name");
    uint64_t (*calls)(int) = (uint64_t (*)(int))dlsym(driver, "cusim_call_count");
    for (int i = 0; name(i); i++) before += calls(i);
    cupool_status status = cupool_free(kept, 0, NULL);
    for (int i = 0; name(i); i++) after += calls(i);
    _Exit(status || after != before ? 1 : 42);
}

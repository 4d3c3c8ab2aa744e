/* One thread's work: blocks come and go on a stream of its own, each filled with a number that is checked at the end
 * of its life. The includer defines take() and give(). Valid as C and as C++. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static void *take(size_t size, void *stream);
static int give(void *pointer, size_t size, void *stream);

enum { SLOTS = 24, NON_BLOCKING = 1 };

/* Calls the driver, which is loaded already. */
#define CU(name, parameters, ...)                                                                                      \
    ((int(*) parameters)dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), #name))(__VA_ARGS__)

/* Returns the number of things that went wrong. */
static long churn(unsigned seed, int rounds) {
    void *context, *stream, *blocks[SLOTS] = {0};
    size_t sizes[SLOTS] = {0};
    unsigned marks[SLOTS] = {0}, *wanted, *found, reads = 0;
    long faults = CU(cuDevicePrimaryCtxRetain, (void **, int), &context, 0) || CU(cuCtxSetCurrent, (void *), context) ||
                  CU(cuStreamCreate, (void **, unsigned), &stream, NON_BLOCKING) ||
                  CU(cuMemHostAlloc, (unsigned **, size_t, unsigned), &found, 4 * sizeof *found * (size_t)rounds, 0);
    if (faults) return faults;
    wanted = found + 2 * rounds;
    for (int round = 0; round < rounds + SLOTS; round++) {
        int slot = round < rounds ? rand_r(&seed) % SLOTS : round - rounds;
        for (int end = 0; blocks[slot] && end < 2; end++) {
            char *word = (char *)blocks[slot] + (end ? sizes[slot] - 4 : 0);
            faults += !!CU(cuMemcpyDtoHAsync_v2, (void *, void *, size_t, void *), found + reads, word, 4, stream);
            wanted[reads++] = marks[slot];
        }
        if (blocks[slot]) faults += !!give(blocks[slot], sizes[slot], stream);
        if (round >= rounds) continue;
        sizes[slot] = 4 * (1 + (size_t)rand_r(&seed) % (round % 16 ? 4096 : 1 << 19));
        marks[slot] = (unsigned)rand_r(&seed) % 256 * 0x01010101u;
        faults += !(blocks[slot] = take(sizes[slot], stream));
        for (int end = 0; blocks[slot] && end < 2; end++) {
            char *word = (char *)blocks[slot] + (end ? sizes[slot] - 4 : 0);
            faults += !!CU(cuMemsetD8Async, (void *, uint8_t, size_t, void *), word, marks[slot] & 255, 4, stream);
        }
        if (rand_r(&seed) % 50 == 0) faults += !!CU(cuStreamSynchronize, (void *), stream);
    }
    faults += !!CU(cuStreamSynchronize, (void *), stream);
    for (unsigned i = 0; i < reads; i++) faults += found[i] != wanted[i];
    faults += !!CU(cuMemFreeHost, (void *), found);
    return faults + !!CU(cuStreamDestroy_v2, (void *), stream);
}

// A simulated stream holds its work back anyway, so there the time is always up.
__device__ bool has_passed(unsigned long long nanoseconds, unsigned long long *start) {
#ifdef SIMULATED
    return true;
#else
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (!*start) *start = now;
    return now - *start >= nanoseconds;
#endif
}

// Keeps a stream busy, so that work queued after it is still waiting when the host goes on.
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start = 0;
    while (!has_passed(nanoseconds, &start)) {}
}

// As spin, but it reads and writes the memory all the while. Each word ends as it began.
extern "C" __global__ void stir(volatile unsigned *words, unsigned long long count, unsigned long long nanoseconds) {
    unsigned long long start = 0;
    do {
        for (unsigned long long i = threadIdx.x; i < count; i += blockDim.x) words[i] = words[i] + 1;
        for (unsigned long long i = threadIdx.x; i < count; i += blockDim.x) words[i] = words[i] - 1;
    } while (!has_passed(nanoseconds, &start));
}

// Adds to every word, which tells one pass over the memory from two, and from none.
extern "C" __global__ void add(unsigned *words, unsigned long long count, unsigned amount) {
    unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    for (unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
        words[i] += amount;
}

// Thread t of every block adds 1 to the word at t * spacing, so all the blocks contend for the same words.
extern "C" __global__ void tally(unsigned *words, unsigned long long spacing) {
    atomicAdd(words + threadIdx.x * spacing, 1u);
}

#ifndef SIMULATED // the simulator has no textures
// Both copy a texture to plain memory, with one thread for each word.
extern "C" __global__ void fetch_linear(cudaTextureObject_t texture, unsigned *out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = tex1Dfetch<unsigned>(texture, i);
}

extern "C" __global__ void fetch_pitched(cudaTextureObject_t texture, unsigned *out) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = tex2D<unsigned>(texture, threadIdx.x + 0.5f, blockIdx.x + 0.5f);
}
#endif

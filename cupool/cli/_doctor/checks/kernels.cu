// Keeps a stream busy, so that work queued after it is still waiting when the host goes on.
extern "C" __global__ void spin(unsigned long long nanoseconds) {
#ifndef SIMULATED // a simulated stream holds its work back anyway
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
#endif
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

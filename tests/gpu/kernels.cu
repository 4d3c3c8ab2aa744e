// Keeps a stream busy, so that work queued after it is still waiting when the host goes on.
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}

// Adds to every word, which tells one pass over the memory from two, and from none.
extern "C" __global__ void add(unsigned *words, unsigned long long count, unsigned amount) {
    unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    for (unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
        words[i] += amount;
}

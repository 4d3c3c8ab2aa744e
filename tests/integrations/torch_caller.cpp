// Calls the entry points as PyTorch does: from C++, through std::function, with no check for null.
#include <cupool.h>

#include <atomic>
#include <cstdio>
#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "churn.h"

static const std::function<void *(size_t, int, void *)> allocate = cupool_torch_alloc;
static const std::function<void(void *, size_t, int, void *)> release = cupool_torch_free;

static void *take(size_t size, void *stream) { return allocate(size, 0, stream); }

static int give(void *pointer, size_t size, void *stream) {
    release(pointer, size, 0, stream);
    return 0;
}

// Returns the block, or null with the exception's text in `message`.
extern "C" void *try_allocate(size_t size, int device, char *message, size_t room) {
    try {
        return allocate(size, device, nullptr);
    } catch (const std::runtime_error &error) {
        std::snprintf(message, room, "%s", error.what());
        return nullptr;
    }
}

// Each thread also runs out of memory, again and again. Returns the number of faults.
extern "C" long churn_in_threads(int rounds) {
    static std::atomic<unsigned> seeds{100};
    std::atomic<long> faults{0};
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++)
        threads.emplace_back([&] {
            for (int part = 0; part < 4; part++) {
                char message[512] = "";
                faults += churn(++seeds, rounds / 4);
                faults +=
                    try_allocate(size_t{1} << 40, 0, message, sizeof message) || !strstr(message, "out of memory");
                cupool_torch_reset();
            }
        });
    for (std::thread &thread : threads) thread.join();
    return faults;
}

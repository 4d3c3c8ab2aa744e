// replay memory|time|scan < trace.csv: replays an RMM-format log and prints the numbers of one CSV row.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend.h"
#include "mock_cuda.h"

constexpr size_t kUnlimited = size_t(1) << 42;
constexpr size_t kFirstStream = 0x1000; // a trace's streams are labels, and 1 and 2 are special handles to CUDA
constexpr double kStep = 1.0025;

struct Event {
    bool alloc;
    size_t slot, size;
    cudaStream_t stream;
};
struct Outcome {
    bool completed;
    size_t peak, calls;
};

static std::vector<Event> events, leftovers; // leftovers: frees for what the trace never frees
static std::vector<void *> slots;
static size_t peak_live;

[[noreturn]] static void die(const char *why) {
    fprintf(stderr, "replay: %s\n", why);
    _exit(2);
}

// Skips the header, failed and empty allocations, and frees of pointers that are not live.
static void read_trace() {
    std::unordered_map<size_t, Event> live;
    size_t live_bytes = 0, pointer, size, stream;
    char line[512], action[32];
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "%*[^,],%*[^,],%31[^,],%zx,%zu,%zx", action, &pointer, &size, &stream) != 4) continue;
        if (stream) stream += kFirstStream;
        if (!strcmp(action, "allocate") && size) {
            events.push_back({true, slots.size(), size, (cudaStream_t)stream});
            slots.push_back(nullptr);
            if (!live.emplace(pointer, events.back()).second) die("pointer allocated twice");
            peak_live = std::max(peak_live, live_bytes += size);
        } else if (auto it = live.find(pointer); !strcmp(action, "free") && it != live.end()) {
            events.push_back({false, it->second.slot, it->second.size, (cudaStream_t)stream});
            live_bytes -= it->second.size;
            live.erase(it);
        }
    }
    if (events.empty()) die("empty trace");
    for (auto &[_, e] : live) leftovers.push_back({false, e.slot, e.size, e.stream});
}

static bool apply(const Event &e) {
    if (e.alloc) return (slots[e.slot] = backend_alloc(e.size, e.stream));
    backend_free(slots[e.slot], e.size, e.stream);
    return true;
}

static void check_disjoint(const Event &e) {
    static std::map<size_t, size_t> live; // start -> end
    size_t start = (size_t)slots[e.slot];
    if (!e.alloc) return (void)live.erase(start);
    auto next = live.lower_bound(start + e.size);
    if (next != live.begin() && std::prev(next)->second > start) die("live blocks overlap");
    live[start] = start + e.size;
}

// One replay on a fresh allocator, in a child process.
static Outcome run(size_t capacity) {
    static auto *out = (Outcome *)mmap(0, sizeof(Outcome), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *out = {};
    if (!fork()) {
        mock_device.capacity = capacity;
        backend_init();
        for (size_t i = 0; i < events.size(); i++) {
            if (!apply(events[i])) _exit(0);
            if (capacity == kUnlimited) check_disjoint(events[i]);
        }
        // The two counts may differ only by page rounding.
        size_t reserved = backend_reserved();
        if (reserved > mock_device.used || mock_device.used - reserved > mock_device.calls * (2 << 20))
            die("the allocator and the mock disagree on bytes held");
        *out = {true, mock_device.peak, mock_device.calls};
        _exit(0);
    }
    int status;
    if (wait(&status) < 0 || status) die("replay crashed");
    if (capacity == kUnlimited && !out->completed) die("out of memory with unlimited capacity");
    return *out;
}

static void report_memory() {
    Outcome free_run = run(kUnlimited);
    size_t low = peak_live, high = free_run.peak;
    while (!run(high).completed) low = high, high *= 1.1;
    while (high > low * kStep) {
        size_t middle = low + (high - low) / 2;
        (run(middle).completed ? high : low) = middle;
    }
    printf("%zu,%.4f,%.4f,%zu\n", peak_live, double(free_run.peak) / peak_live, double(high) / peak_live,
           free_run.calls);
}

// Success is not monotonic in capacity: try every 0.25% step up to the unconstrained peak.
static void report_scan() {
    size_t peak = run(kUnlimited).peak;
    double first = 0, safe = 0;
    for (double ratio = 1;; ratio *= kStep) {
        bool ok = run(ratio * peak_live).completed;
        if (ok && !first) first = ratio;
        if (!ok)
            safe = 0;
        else if (!safe)
            safe = ratio;
        if (ok && ratio * peak_live >= peak) break;
    }
    printf("%.4f,%.4f\n", first, safe);
}

// Best of 7 replays after 2 that warm the cache, in CPU time.
static void report_time() {
    mock_device.capacity = kUnlimited;
    backend_init();
    auto now = [] {
        timespec t;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
        return t.tv_sec * 1e9 + t.tv_nsec;
    };
    double best = 1e300;
    for (int pass = 0; pass < 9; pass++) {
        double start = now();
        for (auto &e : events)
            if (!apply(e)) die("out of memory with unlimited capacity");
        for (auto &e : leftovers) apply(e);
        if (pass >= 2) best = std::min(best, now() - start);
    }
    printf("%.0f\n", best / slots.size());
}

int main(int argc, char **argv) {
    std::string mode = argc == 2 ? argv[1] : "";
    auto report = mode == "memory" ? report_memory
                  : mode == "scan" ? report_scan
                  : mode == "time" ? report_time
                                   : nullptr;
    if (!report) die("usage: replay memory|time|scan < trace.csv");
    read_trace();
    report();
}

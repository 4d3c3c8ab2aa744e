/* 32 threads call the core at once, with nothing like the GIL between them. Two more only free. */
#include "harness.h"

#include <unistd.h>

enum { THREADS = 32, STRANGERS = 2, DEVICES = 3, REGISTRIES = 10, MAILBOXES = 16 };
#define CAPACITY (160 * CP_MIB)

static pthread_barrier_t barrier;
static cp_options options;
static cp_registry *registry;
static cp_pool *found[THREADS];
static int steps;
static atomic_ulong allocated, refused, handed_over, graphs, by_callbacks, by_strangers;
static _Thread_local bool is_stranger;

/* Blocks on their way to the thread that will free them. */
static struct mailbox {
    pthread_mutex_t lock;
    block block;
    CUevent written;
} mailboxes[MAILBOXES];

typedef struct {
    uint64_t random;
    cp_pool *pool;
    cp_stream_name stream;
    read_log *reads;
    block blocks[3];
} worker;

/* A count that orders nothing, and so hides no race. */
static void count_one(atomic_ulong *counter) { atomic_fetch_add_explicit(counter, 1, memory_order_relaxed); }

static block take(worker *self, uint64_t size) {
    block taken = allocate(self->pool, self->stream, size);
    CHECK(taken.status == CP_OK || taken.status == CP_NO_MEMORY);
    count_one(taken.status ? &refused : &allocated);
    return taken;
}

static void drop(worker *self, block *mine) {
    queue_read(self->reads, *mine, self->stream);
    release(self->pool, *mine, self->stream);
    *mine = (block){0};
}

static void change_stream(worker *self) {
    for (size_t i = 0; i < COUNT(self->blocks); i++) drop(self, &self->blocks[i]);
    destroy_stream(self->stream);
    uint64_t kind = next_random(&self->random) % 6;
    self->stream = kind == 0 ? LEGACY : kind == 1 ? PER_THREAD : new_stream(kind > 2);
}

static void swap_with_mailbox(worker *self, block *mine) {
    struct mailbox *box = &mailboxes[next_random(&self->random) % MAILBOXES];
    if (mine->record) OK(cp_pool_record(self->pool, mine->record, 0, self->stream, false));
    pthread_mutex_lock(&box->lock);
    block theirs = box->block;
    OK(cuStreamWaitEvent(handle_of(self->stream), box->written, 0));
    OK(cuEventRecord(box->written, handle_of(self->stream)));
    box->block = *mine;
    pthread_mutex_unlock(&box->lock);
    if (theirs.record) count_one(&handed_over);
    *mine = theirs;
}

static void run_a_graph(worker *self, block *input) {
    if (self->stream.handle <= CU_STREAM_PER_THREAD_HANDLE) return; /* others use the legacy stream, which that bars */
    OK(begin_capture(self->stream, (CUstreamCaptureMode)(next_random(&self->random) % 3), 0));
    block temporary = take(self, 5000);
    drop(self, &temporary);
    block output = take(self, 2 * CP_MIB);
    drop(self, input);
    CUgraphExec graph = end_capture(self->stream);
    CHECK(graph);
    OK(cuGraphLaunch(graph, handle_of(self->stream)));
    drop(self, &output);
    OK(cuGraphExecDestroy(graph));
    count_one(&graphs);
}

/* Frees by threads that the core does not know */

static _Atomic(cp_block *) abandoned[MAILBOXES];
static atomic_bool all_done;

static void free_as_stranger(void *record) {
    is_stranger = true;
    cp_pool_free(registry->pools[0], record, NULL, 0);
}

static void free_in_callback(void *record) {
    free_as_stranger(record);
    count_one(&by_callbacks);
}

static void leave_to_a_stranger(worker *self, block *mine, bool callback) {
    if (!mine->record) return;
    OK(cp_pool_record(self->pool, mine->record, 0, self->stream, false));
    queue_read(self->reads, *mine, self->stream);
    cp_block *none = NULL;
    if (callback)
        OK(cuLaunchHostFunc(handle_of(self->stream), free_in_callback, mine->record));
    else if (!atomic_compare_exchange_strong(&abandoned[next_random(&self->random) % MAILBOXES], &none, mine->record))
        return;
    *mine = (block){0};
}

static void *collect(void *unused) {
    for (bool last = false; !last; usleep(200)) {
        last = all_done;
        for (int i = 0; i < MAILBOXES; i++) {
            cp_block *record = atomic_exchange(&abandoned[i], NULL);
            if (!record) continue;
            free_as_stranger(record);
            count_one(&by_strangers);
        }
    }
    return unused;
}

/* Giving way inside the calls that hold the pool's lock longest lets frees arrive meanwhile. */
static int watch_call(const char *call) {
    if (call == HOST_ALLOCATION) return 0;
    CHECK(!is_stranger);
    if (!strncmp(call, "cuMem", 5) || !strcmp(call, "cuCtxSynchronize")) sched_yield();
    return 0;
}

/* The program */

static void step(worker *self) {
    static const uint64_t sizes[] = {1, 700, 4096, 4096, 300000, CP_MIB, 3 * CP_MIB, 11 * CP_MIB};
    block *mine = &self->blocks[next_random(&self->random) % COUNT(self->blocks)];
    cp_counters counters;
    cp_survey survey;
    switch (next_random(&self->random) % 48) {
    case 0: OK(cp_pool_trim(self->pool, NULL)); break;
    case 1: change_stream(self); break;
    case 2: run_a_graph(self, mine); break;
    case 3: check_pool(self->pool); break;
    case 4:
        OK(cp_pool_survey(self->pool, &survey));
        counters = counters_of(self->pool);
        CHECK(counters.live_bytes <= counters.held_bytes && counters.held_bytes <= CAPACITY);
        break;
    case 5 ... 8: swap_with_mailbox(self, mine); break;
    case 9 ... 14: finish(self->stream); break;
    case 15: leave_to_a_stranger(self, mine, true); break;
    case 16 ... 18: leave_to_a_stranger(self, mine, false); break;
    default:
        if (mine->record)
            drop(self, mine);
        else
            *mine = take(self, sizes[next_random(&self->random) % COUNT(sizes)]);
    }
}

static void close_registry(void) {
    CHECK(cp_registry_close(registry));
    cp_registry_destroy(registry);
}

/* Everyone asks a new registry for a pool at the same moment. The first round also races to start the driver. */
static void race_to_create(int index) {
    int devices = options.backend == CP_PINNED ? 1 : DEVICES - 1;
    for (int round = 0; round < REGISTRIES; round++) {
        pthread_barrier_wait(&barrier);
        OK(cp_registry_pool(registry, index % devices, &found[index]));
        if (pthread_barrier_wait(&barrier) != PTHREAD_BARRIER_SERIAL_THREAD) continue;
        for (int i = 0; i < THREADS; i++) CHECK(found[i] && found[i] == cp_registry_find(registry, i % devices));
        CHECK(!cp_registry_find(registry, DEVICES - 1) && !(cp_active_devices() >> (DEVICES - 1)));
        close_registry();
        CHECK((registry = cp_registry_new(&options)));
    }
}

static void prepare(void) {
    intercept(watch_call);
    for (int i = 0; i < MAILBOXES; i++) {
        pthread_mutex_init(&mailboxes[i].lock, NULL);
        OK(cuEventCreate(&mailboxes[i].written, 0));
    }
}

static void *work(void *argument) {
    int index = (int)(intptr_t)argument;
    race_to_create(index);
    use_device(0);
    worker self = {.random = (uint64_t)index, .stream = LEGACY, .reads = new_log()};
    if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD) prepare();
    pthread_barrier_wait(&barrier);
    OK(cp_registry_pool(registry, 0, &self.pool));
    change_stream(&self);
    for (int i = 0; i < steps; i++) step(&self);
    change_stream(&self);
    pthread_barrier_wait(&barrier);
    if (index < MAILBOXES) {
        OK(cuStreamWaitEvent(handle_of(self.stream), mailboxes[index].written, 0));
        OK(cuEventDestroy_v2(mailboxes[index].written));
        drop(&self, &mailboxes[index].block);
    }
    destroy_stream(self.stream);
    cusim_drain();
    CHECK(!wrong_reads(self.reads));
    free_log(self.reads);
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 4);
    options = options_for((cp_backend)atoi(arguments[1]));
    options.cache_limit = strtoull(arguments[2], NULL, 10);
    if (options.backend == CP_MANAGED || options.backend == CP_PINNED) options.limit = CAPACITY;
    steps = atoi(arguments[3]);
    configure(DEVICES, CAPACITY);
    struct cusim_stats before = stats();
    CHECK((registry = cp_registry_new(&options)));
    pthread_t threads[THREADS], strangers[STRANGERS];
    OK(pthread_barrier_init(&barrier, NULL, THREADS));
    for (intptr_t i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, work, (void *)i));
    for (int i = 0; i < STRANGERS; i++) OK(pthread_create(&strangers[i], NULL, collect, NULL));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    all_done = true;
    for (int i = 0; i < STRANGERS; i++) OK(pthread_join(strangers[i], NULL));
    check_pool(registry->pools[0]);
    close_registry();
    CHECK(cp_markers_clear());
    check_no_leak(before);
    CHECK(!report_violations());
    CHECK(allocated && handed_over && graphs && by_callbacks && by_strangers);
    printf("%lu blocks, %lu refused, %lu handed over, %lu graphs\n", allocated, refused, handed_over, graphs);
}

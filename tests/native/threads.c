/* 32 threads call the core at once, with nothing like the GIL between them. */
#include "harness.h"

enum { THREADS = 32, DEVICES = 3, REGISTRIES = 20, MAILBOXES = 16 };
#define CAPACITY (160 * CP_MIB)

static pthread_barrier_t barrier;
static cp_options options;
static cp_registry *registry;
static cp_pool *found[THREADS];
static int steps;
static atomic_ulong allocated, refused, handed_over, graphs;

/* Blocks on their way to the thread that will free them. */
static struct mailbox {
    pthread_mutex_t lock;
    block block;
    CUevent written;
} mailboxes[MAILBOXES];

/* Stands for a CuPy stream: it is destroyed when both its thread and the pool have let go. */
typedef struct {
    cp_stream stream;
    atomic_int references;
} stream_object;

typedef struct {
    uint64_t random;
    cp_pool *pool;
    stream_object *current;
    read_log *reads;
    block blocks[3];
} worker;

static void let_go(stream_object *object) {
    if (!object || --object->references) return;
    if (object->stream.handle > CU_STREAM_PER_THREAD_HANDLE) OK(cuStreamDestroy_v2(handle_of(object->stream)));
    free(object);
}

static cp_stream add_allocation(worker *self) {
    cp_stream stream = self->current->stream;
    self->current->references++;
    stream.stream_ref = self->current;
    return stream;
}

static void collect_stream_refs(cp_pool *pool) {
    for (stream_object *object; (object = cp_pool_next_stream_ref(pool));) let_go(object);
}

static block take(worker *self, uint64_t size) {
    cp_stream stream = add_allocation(self);
    cp_span *span = cp_pool_try_allocate(self->pool, size, stream.handle, 0);
    cp_status status = span ? CP_OK : cp_pool_allocate(self->pool, size, &stream, 0, CP_FIRST_TRY, &span);
    let_go(stream.stream_ref);
    collect_stream_refs(self->pool);
    CHECK(status == CP_OK || status == CP_NO_MEMORY);
    atomic_fetch_add_explicit(status ? &refused : &allocated, 1, memory_order_relaxed);
    block taken = block_of(status ? NULL : span, size);
    fill(taken, stream, options.backend == CP_PINNED);
    return taken;
}

static void drop(worker *self, block *block) {
    if (!block->span) return;
    cp_stream stream = add_allocation(self);
    queue_read(self->reads, *block, stream);
    if (!cp_pool_try_free(self->pool, block->span, stream.handle)) cp_pool_free(self->pool, block->span, &stream, 1);
    let_go(stream.stream_ref);
    block->span = NULL;
}

static void change_stream(worker *self) {
    for (size_t i = 0; i < COUNT(self->blocks); i++) drop(self, &self->blocks[i]);
    let_go(self->current);
    uint64_t kind = next_random(&self->random) % 6;
    CHECK((self->current = calloc(1, sizeof *self->current)));
    self->current->references = 1;
    self->current->stream = kind < 2 ? (cp_stream){.handle = 2 * kind} : new_stream(kind > 2, CU_STREAM_NON_BLOCKING);
}

static void swap_with_mailbox(worker *self, block *mine) {
    struct mailbox *box = &mailboxes[next_random(&self->random) % MAILBOXES];
    CUstream stream = handle_of(self->current->stream);
    if (mine->span) {
        cp_stream named = add_allocation(self);
        OK(cp_pool_record(self->pool, mine->span, 0, &named));
        let_go(named.stream_ref);
    }
    pthread_mutex_lock(&box->lock);
    block theirs = box->block;
    OK(cuStreamWaitEvent(stream, box->written, 0));
    OK(cuEventRecord(box->written, stream));
    box->block = *mine;
    pthread_mutex_unlock(&box->lock);
    if (theirs.span) atomic_fetch_add_explicit(&handed_over, 1, memory_order_relaxed);
    *mine = theirs;
}

static void run_a_graph(worker *self, block *input) {
    cp_stream stream = self->current->stream;
    if (stream.handle <= CU_STREAM_PER_THREAD_HANDLE) return; /* others use the legacy stream, which that would bar */
    begin_capture(stream, (CUstreamCaptureMode)(next_random(&self->random) % 3));
    block temporary = take(self, 5000);
    drop(self, &temporary);
    block output = take(self, 2 * CP_MIB);
    drop(self, input);
    CUgraphExec graph = end_capture(stream);
    CHECK(graph);
    OK(cuGraphLaunch(graph, handle_of(stream)));
    drop(self, &output);
    OK(cuGraphExecDestroy(graph));
    atomic_fetch_add_explicit(&graphs, 1, memory_order_relaxed);
}

static void step(worker *self) {
    static const uint64_t sizes[] = {1, 700, 4096, 4096, 300000, CP_MIB, 3 * CP_MIB, 11 * CP_MIB};
    block *block = &self->blocks[next_random(&self->random) % COUNT(self->blocks)];
    cp_counters counters;
    cp_survey survey;
    switch (next_random(&self->random) % 48) {
    case 0: OK(cp_pool_trim(self->pool, NULL)); break;
    case 1: change_stream(self); break;
    case 2: run_a_graph(self, block); break;
    case 3: check_pool(self->pool); break;
    case 4:
        OK(cp_pool_survey(self->pool, &survey));
        OK(cp_pool_counters(self->pool, &counters));
        CHECK(counters.live_bytes <= counters.held_bytes && counters.held_bytes <= CAPACITY);
        break;
    case 5 ... 8: swap_with_mailbox(self, block); break;
    case 9 ... 14: OK(cusim_drain_stream(handle_of(self->current->stream))); break;
    default:
        if (block->span)
            drop(self, block);
        else
            *block = take(self, sizes[next_random(&self->random) % COUNT(sizes)]);
    }
}

static void close_registry(void) {
    CHECK(cp_registry_close(registry));
    for (int device = 0; device < DEVICES; device++)
        if (registry->pools[device]) collect_stream_refs(registry->pools[device]);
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

static int (*real_unmap)(uint64_t, size_t), (*real_free)(uint64_t);

static int unmap_outside_captures(uint64_t address, size_t size) {
    sched_yield();
    CHECK(!cp_open_captures);
    return real_unmap(address, size);
}

static int free_outside_captures(uint64_t address) {
    sched_yield();
    CHECK(!cp_open_captures);
    return real_free(address);
}

static void prepare(void) {
    real_unmap = cp_cu.MemUnmap, cp_cu.MemUnmap = unmap_outside_captures;
    real_free = cp_cu.MemFree, cp_cu.MemFree = free_outside_captures;
    for (int i = 0; i < MAILBOXES; i++) {
        pthread_mutex_init(&mailboxes[i].lock, NULL);
        OK(cuEventCreate(&mailboxes[i].written, 0));
    }
}

static void *work(void *argument) {
    int index = (int)(intptr_t)argument;
    race_to_create(index);
    use_device(0);
    worker self = {.random = (uint64_t)index, .reads = new_log()};
    if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD) prepare();
    pthread_barrier_wait(&barrier);
    OK(cp_registry_pool(registry, 0, &self.pool));
    change_stream(&self);
    for (int i = 0; i < steps; i++) step(&self);
    change_stream(&self);
    pthread_barrier_wait(&barrier);
    if (index < MAILBOXES) {
        OK(cuStreamWaitEvent(handle_of(self.current->stream), mailboxes[index].written, 0));
        OK(cuEventDestroy_v2(mailboxes[index].written));
        drop(&self, &mailboxes[index].block);
    }
    let_go(self.current);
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
    CHECK((registry = cp_registry_new(&options)));
    pthread_t threads[THREADS];
    OK(pthread_barrier_init(&barrier, NULL, THREADS));
    for (intptr_t i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, work, (void *)i));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    check_pool(registry->pools[0]);
    close_registry();
    struct cusim_stats left;
    cusim_get_stats(&left);
    CHECK(!left.held[0] && !left.pinned && !left.reserved && !left.streams && !left.events && !left.user_objects);
    CHECK(!report_violations());
    CHECK(allocated && handed_over && graphs);
    printf("%lu blocks, %lu refused, %lu handed over, %lu graphs\n", allocated, refused, handed_over, graphs);
}

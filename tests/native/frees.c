/* A free is safe anywhere. One that waited for a lock would hang these programs, until the alarm ends them. */
#include "harness.h"

#include <semaphore.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 120, MOST_BLOCKS = 1024, FREERS = 3 };

static cp_pool *pool;
static read_log *reads;
static cp_stream_name first, second;
static int steps;

static block take(cp_stream_name stream, uint64_t size) {
    block taken = allocate(pool, stream, size);
    OK(taken.status);
    queue_read(reads, taken, stream);
    return taken;
}

static void on_a_new_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, function, argument));
    OK(pthread_join(thread, NULL));
}

/* A thread that the core has never seen frees blocks during each of its driver calls in turn */

static block doomed[MOST_BLOCKS];
static size_t doomed_count;
static _Thread_local bool must_not_call;
static bool interrupting;

static void *free_as_stranger(void *one) {
    must_not_call = true;
    if (doomed_count % 2)
        release_blindly(pool, *(block *)one);
    else
        release(pool, *(block *)one, first);
    return NULL;
}

static int interrupt_call(const char *call) {
    if (call == HOST_ALLOCATION) return 0;
    CHECK(!must_not_call);
    if (interrupting && doomed_count) on_a_new_thread(free_as_stranger, &doomed[--doomed_count]);
    return 0;
}

static void during_every_driver_call(void) {
    for (; doomed_count < MOST_BLOCKS; doomed_count++) {
        block *one = &doomed[doomed_count];
        *one = take(doomed_count % 3 ? first : LEGACY, 512);
        if (doomed_count % 48 == 1) OK(cp_pool_record(pool, one->record, 0, second, false));
    }
    intercept(interrupt_call);
    interrupting = true;
    block shared = take(first, 3 * CP_PAGE);
    OK(cp_pool_record(pool, shared.record, 0, second, false));
    order_after(second, first);
    queue_read(reads, shared, second);
    release(pool, shared, first);
    release(pool, take(first, 5 * CP_PAGE), first);
    release(pool, take(second, 6 * CP_PAGE), second); /* it must wait for the device */
    OK(cp_pool_trim(pool, NULL));
    interrupting = false;
    CHECK(doomed_count < MOST_BLOCKS - 50);
    CHECK(doomed_count || pool->device < 0); /* there each free leads to more calls */
    CHECK(counters_of(pool).live_bytes == 512 * doomed_count);
    while (doomed_count) release(pool, doomed[--doomed_count], first);
}

/* The GPU waits for a host callback, which frees, while the pool waits for the GPU */

static void free_in_callback(void *one) { release_blindly(pool, *(block *)one); }

static void in_a_callback_that_the_pool_waits_for(void) {
    block held = take(first, CP_PAGE);
    release(pool, take(first, 4 * CP_PAGE), first);
    OK(cuLaunchHostFunc(handle_of(first), free_in_callback, &held));
    OK(cp_pool_trim(pool, NULL));
    CHECK(counters_of(pool).live_bytes == 0);
}

/* cuMemFree waits for the GPU with the pool's lock held. This puts the callback just before it. */
static block *freed_by_callback;

static int add_callback(const char *call) {
    if (!freed_by_callback ||
        (strcmp(call, "cuMemFree") && strcmp(call, "cuMemFreeHost") && strcmp(call, "cuMemUnmap")))
        return 0;
    OK(cuLaunchHostFunc(handle_of(first), free_in_callback, freed_by_callback));
    freed_by_callback = NULL;
    finish(first);
    return 0;
}

static void in_a_callback_while_the_lock_is_held(void) {
    block held = take(first, CP_PAGE);
    release(pool, take(first, 4 * CP_PAGE), first);
    freed_by_callback = &held;
    intercept(add_callback);
    OK(cp_pool_trim(pool, NULL));
    CHECK(!freed_by_callback && counters_of(pool).live_bytes == 0);
}

/* One of the program's own threads frees while another is in the driver */

static sem_t ready, in_driver, freed;

static void *free_when_told(void *unused) {
    use_device(0);
    block own = allocate(pool, second, 512), shared = allocate(pool, second, 512);
    OK(own.status || shared.status || cp_pool_record(pool, shared.record, 0, first, false));
    OK(sem_post(&ready));
    OK(sem_wait(&in_driver));
    must_not_call = true;
    release(pool, own, second);
    release(pool, shared, LEGACY);
    OK(sem_post(&freed));
    return unused;
}

static int stall_in_memory_call(const char *call) {
    if (call == HOST_ALLOCATION) return 0;
    CHECK(!must_not_call);
    if (strcmp(call, "cuMemCreate") && strcmp(call, "cuMemAlloc") && strcmp(call, "cuMemHostAlloc")) return 0;
    if (!interrupting) return 0;
    interrupting = false;
    OK(sem_post(&in_driver));
    OK(sem_wait(&freed));
    return 0;
}

static void in_a_known_thread_while_another_is_in_the_driver(void) {
    pthread_t thread;
    OK(sem_init(&ready, 0, 0) || sem_init(&in_driver, 0, 0) || sem_init(&freed, 0, 0));
    intercept(stall_in_memory_call);
    OK(pthread_create(&thread, NULL, free_when_told, NULL));
    OK(sem_wait(&ready));
    interrupting = true;
    release(pool, take(first, 2 * CP_PAGE), first);
    CHECK(!interrupting);
    OK(pthread_join(thread, NULL));
}

/* One thread allocates one size again and again, and others free. The legacy stream needs no driver call, so no lock
 * of the simulator's orders these threads. */

static _Atomic(cp_block *) passed[FREERS];
static atomic_bool finished;

static void *free_what_is_passed(void *argument) {
    _Atomic(cp_block *) *slot = argument;
    for (bool last = false; !last; sched_yield()) {
        last = finished;
        cp_block *record = atomic_exchange(slot, NULL);
        if (!record) continue;
        CHECK(record->site == 7 && record->size == 512);
        if (!cp_pool_try_free(pool, record, 0)) cp_pool_free(pool, record, NULL, 0);
    }
    return NULL;
}

static cp_block *take_unwritten(void) {
    cp_block *record = cp_pool_try_allocate(pool, 512, 0, 7);
    if (!record) OK(cp_pool_allocate(pool, 512, LEGACY, 7, CP_FIRST_TRY, &record));
    return record;
}

static void racing_with_the_latest_block(void) {
    pthread_t threads[FREERS];
    for (int i = 0; i < FREERS; i++) OK(pthread_create(&threads[i], NULL, free_what_is_passed, &passed[i]));
    uint64_t random = 0, total = 100 * (uint64_t)steps;
    for (uint64_t step = 0; step < total; step++) {
        cp_block *record = take_unwritten();
        for (int i = 0; i < FREERS; i++) CHECK(record != passed[i]);
        uint64_t choice = next_random(&random) % (2 * FREERS);
        if (choice < FREERS) record = atomic_exchange(&passed[choice], record);
        if (record && !cp_pool_try_free(pool, record, 0)) cp_pool_free(pool, record, &LEGACY, 1);
        if (step % 64 == 0) sched_yield();
        if (step % 1024 == 0) check_pool(pool);
    }
    finished = true;
    for (int i = 0; i < FREERS; i++) OK(pthread_join(threads[i], NULL));
    cp_counters counters = counters_of(pool);
    CHECK(counters.live_bytes == 0 && counters.hits + counters.misses == total);
    CHECK(counters.peak_live_bytes <= 512 * (2 * FREERS + 2));
}

int main(int count, char **arguments) {
    const test_case cases[] = {
        CASE(during_every_driver_call),
        CASE(in_a_callback_that_the_pool_waits_for),
        CASE(in_a_callback_while_the_lock_is_held),
        CASE(in_a_known_thread_while_another_is_in_the_driver),
        CASE(racing_with_the_latest_block),
    };
    CHECK(count == 4);
    alarm(PATIENCE_SECONDS);
    steps = atoi(arguments[3]);
    configure(1, 8 * CP_PAGE);
    use_device(0);
    reads = new_log();
    struct cusim_stats before = stats();
    cp_options options = options_for((cp_backend)atoi(arguments[2]));
    if (options.backend == CP_PINNED) options.limit = 8 * CP_PAGE;
    pool = open_pool(options);
    first = new_stream(LASTING), second = new_stream(LASTING);
    find_case(cases, COUNT(cases), arguments[1]).run();
    check_pool(pool);
    cusim_drain();
    CHECK(!wrong_reads(reads));
    destroy_stream(first), destroy_stream(second);
    close_pool(pool);
    CHECK(cp_markers_clear());
    check_no_leak(before);
    CHECK(!report_violations());
    free_log(reads);
}

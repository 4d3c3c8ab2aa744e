/* Pools append rows to one buffer while the recorder's own thread writes out the other.
 *
 * When both buffers are full the pool waits, so memory stays bounded and no row is lost. That cannot deadlock: locks
 * are taken in the order GIL, pool, `lock`, and the recorder's thread takes only the last. */
#include "api.h"

#include "stacks.h"
#include "usage.h"
#include "writer.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { BUFFER_ROWS = 1 << 15, MAX_POOLS = 256, FLUSH_NANOSECONDS = 200000000 };

typedef struct {
    const cp_pool *pool;
    int device;
    bool unlisted; /* its events are ignored until its live blocks have been listed */
    int64_t blocks;
    uint64_t held, host;
} pool_state;

struct cp_recorder {
    /* Under `lock`. */
    cp_recorder *next;
    cp_row *filling;
    size_t filled, pool_count;
    uint64_t allocations, failures;
    bool stopping, used;
    /* The thread's. */
    cp_row *writing;
    cp_writer *writer;
    uint64_t rows;
    int error;
    /* Fixed. */
    cp_recorder_options options;
    char name[512];
    uint64_t clock_offset;
    unsigned generation;
    pthread_t thread;
    sem_t wake;
    pool_state pools[MAX_POOLS];
    cp_row buffers[2][BUFFER_ROWS];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t room = PTHREAD_COND_INITIALIZER;
static cp_recorder *recorders;
static unsigned stack_keepers;
static _Thread_local uint32_t thread_id;

static uint64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* Taking events. All of this runs under `lock`. */

static uint32_t nameless_site(void) { return CP_NAMELESS_SITE; }

static void choose_site_function(void) {
    bool sites = stack_keepers > 0;
    for (const cp_recorder *recorder = recorders; recorder; recorder = recorder->next) sites |= recorder->options.sites;
    cp_site_of_caller = sites ? cp_current_stack : recorders ? nameless_site : NULL;
}

/* Also adds to `row` what the other pools on the event's device hold. A pool with no live block is forgotten, as it may
 * give back its memory with no event to show it. */
static pool_state *find_pool(cp_recorder *recorder, const cp_event *event, cp_row *row) {
    pool_state *found = NULL, *spare = NULL;
    for (pool_state *state = recorder->pools; state < recorder->pools + recorder->pool_count; state++) {
        if (state->pool == event->pool) {
            found = state;
        } else if (state->blocks <= 0 && !state->unlisted) {
            spare = state;
        } else if (state->device == event->device) {
            row->held += state->held;
            row->host += state->host;
        }
    }
    if (found) return found;
    if (!spare && recorder->pool_count < MAX_POOLS) spare = &recorder->pools[recorder->pool_count++];
    if (spare) *spare = (pool_state){.pool = event->pool};
    return spare;
}

static void append(cp_recorder *recorder, const cp_event *event, bool earlier) {
    if (!thread_id) thread_id = (uint32_t)syscall(SYS_gettid);
    cp_row *row = &recorder->filling[recorder->filled];
    *row = (cp_row){
        .nanoseconds = recorder->writer ? now(CLOCK_MONOTONIC) + recorder->clock_offset : 0,
        .address = event->block.address,
        .size = event->block.size,
        .stream = event->block.stream,
        .held = event->held_bytes,
        .host = event->host_bytes,
        .stack = recorder->options.sites && event->block.site != CP_NAMELESS_SITE ? event->block.site : 0,
        .thread = thread_id,
        .action = (uint8_t)event->action,
        .device = (uint8_t)event->device,
        .earlier = earlier,
    };
    pool_state *state = find_pool(recorder, event, row);
    if (state && state->unlisted && !earlier) return;
    if (state) {
        state->device = event->device;
        state->held = event->held_bytes;
        state->host = event->host_bytes;
        state->blocks += (event->action == CP_ALLOCATED) - (event->action == CP_FREED);
    }
    /* Written at once, so that the run's summary can list this process even if it is killed later. */
    if (!recorder->used && recorder->options.ledger >= 0) dprintf(recorder->options.ledger, "%d\tused\n", getpid());
    recorder->used = true;
    recorder->allocations += event->action == CP_ALLOCATED;
    recorder->failures += event->action == CP_FAILED;
    recorder->filled++;
    if (recorder->filled == BUFFER_ROWS / 2) sem_post(&recorder->wake);
}

static void lock_with_room(void) {
    pthread_mutex_lock(&lock);
    for (const cp_recorder *recorder = recorders; recorder;) {
        if (recorder->filled < BUFFER_ROWS) {
            recorder = recorder->next;
        } else {
            pthread_cond_wait(&room, &lock);
            recorder = recorders;
        }
    }
}

static void append_to_all(const cp_event *event) {
    lock_with_room();
    for (cp_recorder *recorder = recorders; recorder; recorder = recorder->next) append(recorder, event, false);
    pthread_mutex_unlock(&lock);
}

/* A request with a site came from CuPy, and is tried again after a garbage collection. It has failed only once
 * Python says so. */
static _Thread_local cp_event last_refusal;

static void observe(const cp_event *event) {
    if (event->action == CP_FAILED && event->block.site)
        last_refusal = *event;
    else
        append_to_all(event);
}

void cp_record_failure(void) {
    if (last_refusal.pool) append_to_all(&last_refusal);
    last_refusal.pool = NULL;
}

typedef struct {
    cp_recorder *recorder;
    pool_state *state;
} listing;

static void list_block(const cp_event *event, void *context) {
    listing *list = context;
    lock_with_room();
    if (event)
        append(list->recorder, event, true);
    else
        list->state->unlisted = false;
    pthread_mutex_unlock(&lock);
}

/* SIGTERM is how multiprocessing ends its workers, and a scheduler its jobs. Where it would have killed the process,
 * the recorder's thread first writes out its rows, and then sends the signal again. */

static _Atomic(cp_recorder *) guarded;
static atomic_bool terminated;

static void on_sigterm(int number) {
    int saved = errno;
    cp_recorder *recorder = guarded;
    terminated = true;
    if (recorder)
        sem_post(&recorder->wake);
    else
        raise(number);
    errno = saved;
}

static void swap_sigterm(void (*from)(int), void (*to)(int)) {
    struct sigaction action;
    if (sigaction(SIGTERM, NULL, &action) || action.sa_handler != from) return;
    action = (struct sigaction){.sa_handler = to, .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    sigaction(SIGTERM, &action, NULL);
}

static void unguard(void) {
    swap_sigterm(on_sigterm, SIG_DFL);
    guarded = NULL;
}

static void obey_sigterm(void) {
    if (!terminated) return;
    signal(SIGTERM, SIG_DFL);
    kill(getpid(), SIGTERM);
}

/* The thread */

/* Returns whether this was the last flush. */
static bool flush(cp_recorder *recorder) {
    pthread_mutex_lock(&lock);
    cp_row *rows = recorder->filling;
    size_t count = recorder->filled;
    bool last = recorder->stopping || (terminated && recorder->options.flush_on_sigterm);
    recorder->filling = recorder->writing;
    recorder->filled = 0;
    pthread_cond_broadcast(&room);
    pthread_mutex_unlock(&lock);

    recorder->writing = rows;
    recorder->rows += count;
    if (recorder->options.usage) cp_usage_add(recorder->options.usage, rows, count);
    if (!recorder->writer || recorder->error) return last;
    recorder->error = cp_writer_write(recorder->writer, rows, count);
    if (recorder->error)
        dprintf(STDERR_FILENO, "cupool: warning: recording to %s has stopped (%s); the job goes on\n", recorder->name,
                strerror(recorder->error));
    return last;
}

static void *keep_flushing(void *argument) {
    cp_recorder *recorder = argument;
    do {
        uint64_t until = now(CLOCK_REALTIME) + FLUSH_NANOSECONDS;
        sem_timedwait(&recorder->wake, &(struct timespec){(time_t)(until / 1000000000), (long)(until % 1000000000)});
    } while (!flush(recorder));
    if (recorder->options.ledger >= 0) cp_usage_write(recorder->options.usage, recorder->options.ledger);
    if (recorder->options.flush_on_sigterm) obey_sigterm();
    return NULL;
}

/* The thread starts with every signal blocked, so that the program's handlers run where they would have. */
static int start_thread(cp_recorder *recorder) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&recorder->thread, NULL, keep_flushing, recorder);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

/* Starting and stopping */

/* The child has none of the threads, and its parent's files are not its to write. */
static void forget_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&room, NULL);
    recorders = NULL;
    cp_observer = NULL;
    choose_site_function();
    if (guarded) unguard();
    terminated = false;
    thread_id = 0;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_after_fork); }

static void destroy(cp_recorder *recorder) {
    cp_writer_close(recorder->writer);
    sem_destroy(&recorder->wake);
    free(recorder);
}

int cp_recorder_start(const cp_recorder_options *options, cp_pool **pools, size_t count, cp_recorder **started) {
    cp_recorder *recorder = calloc(1, sizeof *recorder);
    if (!recorder) return ENOMEM;
    recorder->options = *options;
    snprintf(recorder->name, sizeof recorder->name, "%s", options->name);
    recorder->filling = recorder->buffers[0];
    recorder->writing = recorder->buffers[1];
    recorder->clock_offset = (uint64_t)(options->time_of_day * 1e9) - now(CLOCK_MONOTONIC);
    recorder->generation = cp_generation;
    count = CP_MIN(count, (size_t)MAX_POOLS);
    recorder->pool_count = count;
    for (size_t i = 0; i < count; i++) recorder->pools[i] = (pool_state){.pool = pools[i], .unlisted = true};
    sem_init(&recorder->wake, 0, 0);

    int error = options->trace < 0 ? 0 : cp_writer_open(options->trace, options->gzip, &recorder->writer);
    if (!error) error = start_thread(recorder);
    if (error) {
        destroy(recorder);
        return error;
    }
    if (options->flush_on_sigterm) {
        guarded = recorder;
        swap_sigterm(SIG_DFL, on_sigterm);
    }
    pthread_mutex_lock(&lock);
    recorder->next = recorders;
    recorders = recorder;
    cp_observer = observe;
    choose_site_function();
    pthread_mutex_unlock(&lock);
    for (size_t i = 0; i < count; i++) cp_pool_visit(pools[i], list_block, &(listing){recorder, &recorder->pools[i]});
    *started = recorder;
    return 0;
}

int cp_recorder_stop(cp_recorder *recorder, uint64_t *rows) {
    *rows = 0;
    if (recorder->generation != cp_generation) return 0;
    pthread_mutex_lock(&lock);
    cp_recorder **link = &recorders;
    while (*link != recorder) link = &(*link)->next;
    *link = recorder->next;
    if (!recorders) cp_observer = NULL;
    choose_site_function();
    recorder->stopping = true;
    pthread_mutex_unlock(&lock);
    sem_post(&recorder->wake);
    pthread_join(recorder->thread, NULL);
    if (guarded == recorder) {
        unguard();
        obey_sigterm();
    }
    int error = recorder->error;
    *rows = recorder->rows;
    destroy(recorder);
    return error;
}

void cp_keep_stacks(bool keep) {
    pthread_mutex_lock(&lock);
    if (keep)
        stack_keepers++;
    else if (stack_keepers > 0)
        stack_keepers--;
    choose_site_function();
    pthread_mutex_unlock(&lock);
}

cp_requests cp_recorder_requests(cp_recorder *recorder) {
    pthread_mutex_lock(&lock);
    cp_requests requests = {.served = recorder->allocations, .failed = recorder->failures};
    pthread_mutex_unlock(&lock);
    return requests;
}

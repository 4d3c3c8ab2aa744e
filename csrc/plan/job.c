#define _POSIX_C_SOURCE 200809L
#include "job.h"

#include <stdlib.h>
#include <time.h>

enum { WORK_PER_GLANCE = 20000, SHORT_SORT = 48 };

struct Scratch {
    Scratch *earlier;
    max_align_t data[];
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Apart from job_run, so that no variable changes between setjmp and longjmp in the frame that holds it. */
static bool completes(Job *job, void (*body)(Job *, void *), void *argument) {
    if (setjmp(job->out_of_memory)) return false;
    body(job, argument);
    return true;
}

int job_run(double seconds, plan_progress *progress, void (*body)(Job *, void *), void *argument) {
    plan_progress unwatched = {0};
    Job job = {.progress = progress ? progress : &unwatched, .deadline = now() + seconds};
    bool completed = completes(&job, body, argument);
    job_release(&job, NULL);
    return completed || job.answered ? PLAN_OK : PLAN_NO_MEMORY;
}

void *job_take(Job *job, size_t count, size_t size) {
    Scratch *scratch = calloc(1, sizeof(Scratch) + count * size);
    if (!scratch) longjmp(job->out_of_memory, 1);
    scratch->earlier = job->scratch;
    job->scratch = scratch;
    return scratch->data;
}

void job_release(Job *job, Scratch *mark) {
    while (job->scratch != mark) {
        Scratch *last = job->scratch;
        job->scratch = last->earlier;
        free(last);
    }
}

bool job_glance(Job *job) {
    job->next_glance = job->work + WORK_PER_GLANCE;
    return job->over = job->progress->stop || now() >= job->deadline;
}

static void insertion_sort(int32_t *order, int32_t count, const int64_t *key) {
    for (int32_t i = 1; i < count; i++) {
        int32_t moved = order[i], at = i;
        for (; at > 0 && key[order[at - 1]] > key[moved]; at--) order[at] = order[at - 1];
        order[at] = moved;
    }
}

/* A radix sort over only those bits in which the keys differ. */
void sort_by(Job *job, int32_t *order, int32_t count, const int64_t *key) {
    job->work += 12 * (int64_t)count;
    if (count <= SHORT_SORT) {
        insertion_sort(order, count, key);
        return;
    }
    Scratch *mark = job->scratch;
    uint64_t *keys = TAKE(job, uint64_t, count), *next_keys = TAKE(job, uint64_t, count), differing = 0;
    int32_t *from = order, *to = TAKE(job, int32_t, count);
    bool sorted = true;
    for (int32_t i = 0; i < count; i++) {
        keys[i] = (uint64_t)key[order[i]] ^ (uint64_t)1 << 63;
        differing |= keys[i] ^ keys[0];
        sorted &= i == 0 || keys[i - 1] <= keys[i];
    }
    int32_t digits = count < 4096 ? 1 << 8 : 1 << 11, start[1 << 11];
    uint64_t mask = (uint64_t)digits - 1;
    while (!sorted && differing) {
        int shift = __builtin_ctzll(differing);
        differing &= ~(mask << shift);
        memset(start, 0, (size_t)digits * sizeof *start);
        for (int32_t i = 0; i < count; i++) start[keys[i] >> shift & mask]++;
        for (int32_t digit = 0, total = 0; digit < digits; digit++) {
            total += start[digit];
            start[digit] = total - start[digit];
        }
        for (int32_t i = 0; i < count; i++) {
            int32_t at = start[keys[i] >> shift & mask]++;
            next_keys[at] = keys[i];
            to[at] = from[i];
        }
        uint64_t *spare_keys = keys;
        int32_t *spare = from;
        keys = next_keys, next_keys = spare_keys, from = to, to = spare;
    }
    if (from != order) memcpy(order, from, (size_t)count * sizeof *order);
    job_release(job, mark);
}

int32_t *sorted_indices(Job *job, int32_t count, const int64_t *key) {
    int32_t *order = TAKE(job, int32_t, count);
    for (int32_t i = 0; i < count; i++) order[i] = i;
    if (key) sort_by(job, order, count, key);
    return order;
}

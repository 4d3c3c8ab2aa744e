/* Queuing work, and running it on demand. */
#include "compute.h"
#include "work.h"

#include <pthread.h>

struct stream *sim_new_stream(CUcontext context, unsigned flags) {
    struct stream *stream = malloc(sizeof *stream);
    if (!stream) return NULL;
    uint64_t id = sim_new_id();
    *stream = (struct stream){
        .references = 1, .id = id, .seen_idle = id, .context = context, .context_id = context->id, .flags = flags};
    return stream;
}

void sim_drop_stream(struct stream *stream) {
    if (stream && !--stream->references) free(stream);
}

static void unlink_pending(struct stream *stream) {
    *stream->pending_link = stream->next_pending;
    if (stream->next_pending) stream->next_pending->pending_link = stream->pending_link;
    stream->pending_link = NULL;
    stream->changed = false;
}

static void lead_pending(struct stream *stream) {
    if (stream->pending_link)
        unlink_pending(stream);
    else
        stream->references++;
    stream->pending_link = &stream->context->pending;
    stream->next_pending = stream->context->pending;
    if (stream->next_pending) stream->next_pending->pending_link = &stream->next_pending;
    stream->context->pending = stream;
    stream->changed = true;
}

CUresult sim_append(struct stream *stream, const struct op *model) {
    if (model) {
        struct op *op = malloc(sizeof *op);
        if (!op) return CUDA_ERROR_OUT_OF_MEMORY;
        *op = *model;
        op->next = NULL;
        op->number = stream->queued + 1;
        *(stream->first ? &stream->last->next : &stream->first) = op;
        stream->last = op;
    }
    stream->queued++;
    if (!stream->changed) lead_pending(stream);
    return CUDA_SUCCESS;
}

CUresult sim_queue_wait(struct stream *stream, struct stream *other, uint64_t number) {
    if (other == stream || other->finished >= number) return CUDA_SUCCESS;
    TRY(sim_append(stream, &(struct op){.type = OP_WAIT, .wait = {other, number}}));
    other->references++;
    return CUDA_SUCCESS;
}

static CUresult wait_once(struct stream *stream, struct stream *other, uint64_t *awaited) {
    if (*awaited < other->queued) TRY(sim_queue_wait(stream, other, other->queued));
    *awaited = other->queued;
    return CUDA_SUCCESS;
}

CUresult sim_order(struct stream *stream) {
    TRY(wait_once(stream, stream->context->gate, &stream->awaited_gate));
    if (!sim_is_blocking(stream)) return CUDA_SUCCESS;
    if (!sim_is_legacy(stream)) return wait_once(stream, stream->context->legacy, &stream->awaited_legacy);
    for (struct stream *other = stream->context->pending; other; other = other->next_pending)
        if (sim_is_blocking(other)) TRY(wait_once(stream, other, &other->awaited_by_legacy));
    return CUDA_SUCCESS;
}

CUresult sim_summarise(CUcontext context) {
    struct stream *summary = context->summary;
    /* The summary moves to the head of the list as it grows, which is behind this loop. */
    for (struct stream *stream = context->pending; stream && stream->changed; stream = stream->next_pending)
        TRY(sim_queue_wait(summary, stream, stream->queued));
    if (sim_options.streams == CUSIM_BUSY) TRY(sim_append(summary, NULL));
    for (struct stream *stream = context->pending; stream && stream->changed; stream = stream->next_pending)
        stream->changed = false;
    return CUDA_SUCCESS;
}

static void *call(void *argument) {
    const struct op *op = argument;
    sim_thread.in_callback = true;
    if (op->callback.function) op->callback.function(op->callback.argument);
    if (op->callback.with_stream) op->callback.with_stream(op->callback.stream, CUDA_SUCCESS, op->callback.argument);
    return NULL;
}

/* As on a GPU, a callback has none of the program's thread-local state, and needs the GIL for itself. */
static void call_on_own_thread(struct op *op) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, call, op))
        call(op);
    else
        pthread_join(thread, NULL);
}

static void run(struct stream *stream, struct op *op) {
    switch (op->type) {
    case OP_WAIT: sim_drop_stream(op->wait.stream); break;
    case OP_END_OF_LAUNCH: sim_drop_graph(op->graph); break;
    case OP_TRANSFER:
        sim_run_transfer(&op->transfer);
        free(op->transfer.staging);
        break;
    case OP_TASK:
        stream->in_callback = true; /* a library's work drops the lock, as a callback does */
        sim_run_task(op->compute.task, op->compute.launched);
        stream->in_callback = false;
        if (!op->compute.launched) free(op->compute.task);
        break;
    case OP_CALLBACK:
        stream->in_callback = true;
        sim_begin_callback();
        call_on_own_thread(op);
        sim_end_callback();
        stream->in_callback = false;
        break;
    }
}

/* Runs the stream's work up to `number`. Returns false if it met a callback that another thread is running. */
static bool advance(struct stream *stream, uint64_t number) {
    stream->references++;
    bool blocked = false;
    while (stream->finished < number && !blocked) {
        struct op *op = stream->first;
        if (!op || op->number > number) {
            stream->finished = number;
        } else if (stream->in_callback) {
            blocked = true;
        } else if (op->type == OP_WAIT && op->wait.stream->finished < op->wait.number) {
            blocked = !advance(op->wait.stream, op->wait.number);
        } else {
            run(stream, op);
            stream->first = op->next;
            stream->finished = op->number;
            free(op);
        }
    }
    if (stream->finished == stream->queued && stream->pending_link) {
        unlink_pending(stream);
        stream->references--;
    }
    sim_drop_stream(stream);
    return !blocked;
}

void sim_finish(struct stream *stream, uint64_t number) {
    stream->references++;
    while (!advance(stream, number)) sim_await_callback();
    sim_drop_stream(stream);
}

void sim_finish_context(CUcontext context) {
    while (context->pending) sim_finish(context->pending, context->pending->queued);
    context->synced = sim_new_id();
}

bool sim_has_finished(struct stream *stream, uint64_t number) {
    stream->references++;
    while (stream->finished < number) {
        const struct op *op = stream->first;
        bool is_next = op && op->number == stream->finished + 1;
        if (!is_next || op->type != OP_WAIT || !sim_has_finished(op->wait.stream, op->wait.number)) break;
        advance(stream, op->number);
    }
    bool finished = stream->finished >= number;
    sim_drop_stream(stream);
    return finished;
}

static bool is_on(CUcontext context, int device) { return device == ANY_DEVICE || sim_device_of(context) == device; }

void sim_finish_device(int device) {
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        if (is_on(context, device)) sim_finish_context(context);
}

bool sim_is_idle(int device) {
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        while (is_on(context, device) && context->pending)
            if (!sim_has_finished(context->pending, context->pending->queued)) return false;
    return true;
}

/* Whatever is left over is run by the callback's thread, when it leaves the driver. */
void sim_run_ready(void) {
    for (CUcontext context = sim_contexts; context < sim_contexts_end;) {
        struct stream *stream = context->pending;
        /* While a callback ran, work may have been left in a context already passed. */
        context = stream && advance(stream, stream->queued) ? sim_contexts : context + 1;
    }
}

/* The table of contexts, each thread's stack of them, and the calls that need nothing else. */
#include "sim.h"

enum { MAX_DEPTH = 64 };

struct CUctx_st sim_contexts[MAX_CONTEXTS];
CUcontext sim_contexts_end = sim_contexts + CUSIM_MAX_DEVICES;

static _Thread_local struct {
    int depth;
    CUcontext entries[MAX_DEPTH];
} stack;

bool sim_is_context(CUcontext context) {
    uintptr_t offset = (uintptr_t)context - (uintptr_t)sim_contexts;
    return offset < sizeof sim_contexts && offset % sizeof *context == 0;
}

CUcontext sim_top_context(void) { return stack.depth ? stack.entries[stack.depth - 1] : NULL; }

void sim_pop_context(void) {
    if (stack.depth) stack.depth--;
}

bool sim_push_context(CUcontext context) {
    if (stack.depth == MAX_DEPTH) return false;
    stack.entries[stack.depth++] = context;
    return true;
}

void sim_set_context(CUcontext context) {
    sim_pop_context();
    if (context) sim_push_context(context);
}

CUresult sim_need_context(CUcontext *context) {
    *context = sim_top_context();
    REQUIRE(*context, CUDA_ERROR_INVALID_CONTEXT, "the calling thread has no current context");
    REQUIRE((*context)->id, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context has been reset or released");
    return CUDA_SUCCESS;
}

/* For a call that only names a context, or asks about one. A primary context that was reset and is still retained, and
 * this thread's own context, then answer CONTEXT_IS_DESTROYED. Naming any other dead context is a violation. */
static CUresult check_alive(CUcontext context) {
    REQUIRE(sim_is_context(context), CUDA_ERROR_INVALID_CONTEXT, "%p is not a context", (void *)context);
    if (context->id) return CUDA_SUCCESS;
    REQUIRE(context->retains || context == sim_top_context(), CUDA_ERROR_CONTEXT_IS_DESTROYED,
            "context %p was destroyed or released, so any call on it is undefined", (void *)context);
    return CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult sim_find_context(CUcontext *context) {
    if (!*context) return sim_need_context(context);
    REQUIRE(sim_is_context(*context), CUDA_ERROR_INVALID_CONTEXT, "%p is not a context", (void *)*context);
    REQUIRE((*context)->id, CUDA_ERROR_CONTEXT_IS_DESTROYED, "context %p was destroyed, reset or released",
            (void *)*context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER_UNLOCKED(cuCtxGetCurrent);
    *context = sim_top_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER_UNLOCKED(cuCtxSetCurrent);
    if (context) TRY(check_alive(context));
    sim_set_context(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER_UNLOCKED(cuCtxPushCurrent);
    TRY(check_alive(context));
    REQUIRE(sim_push_context(context), CUDA_ERROR_OUT_OF_MEMORY, "%d contexts were pushed and not popped", MAX_DEPTH);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER_UNLOCKED(cuCtxPopCurrent);
    REQUIRE(stack.depth, CUDA_ERROR_INVALID_CONTEXT, "the calling thread has no current context");
    if (context) *context = sim_top_context();
    stack.depth--;
    return CUDA_SUCCESS;
}

/* cuCtxGetDevice and cuCtxGetId are how a thread asks whether it has a context, so having none is no violation. */
static CUresult ask_about(CUcontext *context) {
    if (!*context) *context = sim_top_context();
    return *context ? check_alive(*context) : CUDA_ERROR_INVALID_CONTEXT;
}

static CUresult get_device(CUdevice *device, CUcontext context) {
    ENTER_UNLOCKED(cuCtxGetDevice);
    TRY(ask_about(&context));
    *device = sim_device_of(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return get_device(device, NULL); }

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    TRY(sim_need_version(13000));
    return get_device(device, context);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER_UNLOCKED(cuCtxGetId);
    TRY(ask_about(&context));
    *id = atomic_load_explicit(&context->id, memory_order_relaxed);
    return *id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED; /* another thread may just have reset it */
}

/* Entry points that libraries find by dlsym and expect to exist. Each refuses, whatever its arguments.
 * NVRTC crashes on a driver that has cuInit and no cuGetExportTable. */
#include "sim.h"

#define UNSUPPORTED(name, suffix)                                                                                      \
    __attribute__((visibility("default"))) CUresult name##suffix(void) { return sim_unsupported(#name); }

UNSUPPORTED(cuGetExportTable, )
UNSUPPORTED(cuCtxCreate, _v2)
UNSUPPORTED(cuCtxDestroy, _v2)
UNSUPPORTED(cuIpcOpenMemHandle, _v2)
UNSUPPORTED(cuLinkCreate, _v2)
UNSUPPORTED(cuMemAllocAsync, )
UNSUPPORTED(cuModuleGetGlobal, _v2)

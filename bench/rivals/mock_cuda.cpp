// A stand-in libcudart.so.13: one device, fake addresses, no memory touched, nothing asynchronous.
// A function that is not here ends the process when called; none is silently ignored.
#include "mock_cuda.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

MockDevice mock_device;

namespace {
constexpr size_t kPage = 2 << 20, kSmallLimit = 1 << 20, kSmallAlign = 512;
using Ranges = std::map<size_t, size_t>; // address -> size

Ranges large;                      // cudaMalloc blocks with pages of their own
std::map<size_t, Ranges> shared;   // 2 MiB page -> the small blocks in it
std::map<size_t, size_t> handles;  // cuMemCreate handle -> size
std::map<size_t, size_t> mappings; // address -> handle
std::map<size_t, int> handle_refs; // memory goes back once released and unmapped
size_t next_address = size_t(1) << 40, next_id = 16;
cudaError_t last_error = cudaSuccess;

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

[[noreturn]] void die(const char *why) {
    fprintf(stderr, "mock_cuda: %s\n", why);
    abort();
}

bool charge(size_t n) {
    if (n > mock_device.capacity - mock_device.used) return false;
    mock_device.used += n;
    if (mock_device.used > mock_device.peak) mock_device.peak = mock_device.used;
    return true;
}

size_t new_address(size_t n) { return (next_address += n) - n; }

size_t malloc_large(size_t n) {
    if (!charge(n)) return 0;
    return large.emplace(new_address(n), n).first->first;
}

size_t malloc_small(size_t n) { // first fit
    for (auto &[page, blocks] : shared) {
        size_t at = page;
        for (auto [address, size] : blocks) {
            if (address - at >= n) break;
            at = address + size;
        }
        if (at + n <= page + kPage) return blocks.emplace(at, n).first->first;
    }
    if (!charge(kPage)) return 0;
    size_t page = new_address(kPage);
    shared[page][page] = n;
    return page;
}

void unref(size_t handle) {
    if (--handle_refs.at(handle)) return;
    mock_device.used -= handles.at(handle);
    handles.erase(handle);
    handle_refs.erase(handle);
}

// Driver API, handed out by cudaGetDriverEntryPointByVersion.
CUresult address_reserve(CUdeviceptr *p, size_t n, size_t, CUdeviceptr, unsigned long long) {
    *p = new_address(round_up(n, kPage));
    return CUDA_SUCCESS;
}
CUresult mem_create(CUmemGenericAllocationHandle *h, size_t n, const void *, unsigned long long) {
    if (n % kPage) return CUDA_ERROR_INVALID_VALUE;
    if (!charge(n)) return CUDA_ERROR_OUT_OF_MEMORY;
    handles[ *h = next_id++] = n;
    handle_refs[*h] = 1;
    return CUDA_SUCCESS;
}
CUresult mem_map(CUdeviceptr p, size_t n, size_t, CUmemGenericAllocationHandle h, unsigned long long) {
    mock_device.calls++;
    if (handles.at(h) != n || !mappings.emplace(p, h).second) die("bad cuMemMap");
    handle_refs[h]++;
    return CUDA_SUCCESS;
}
CUresult mem_unmap(CUdeviceptr p, size_t n) {
    for (size_t end = p + n; p < end;) {
        size_t handle = mappings.at(p);
        mappings.erase(p);
        p += handles.at(handle);
        unref(handle);
    }
    return CUDA_SUCCESS;
}
CUresult mem_release(CUmemGenericAllocationHandle h) {
    unref(h);
    return CUDA_SUCCESS;
}
CUresult set_access() { return CUDA_SUCCESS; }
CUresult granularity(size_t *n) {
    *n = kPage;
    return CUDA_SUCCESS;
}
CUresult zero(int *value) {
    *value = 0;
    return CUDA_SUCCESS;
}
CUresult succeed() { return CUDA_SUCCESS; }
CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }
void missing() { die("call to a driver function that is not mocked"); }
} // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **fn, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
    static const std::map<std::string, void *> table = {{"cuMemAddressReserve", (void *)address_reserve},
                                                        {"cuMemAddressFree", (void *)succeed},
                                                        {"cuMemCreate", (void *)mem_create},
                                                        {"cuMemRelease", (void *)mem_release},
                                                        {"cuMemMap", (void *)mem_map},
                                                        {"cuMemUnmap", (void *)mem_unmap},
                                                        {"cuMemSetAccess", (void *)set_access},
                                                        {"cuMemGetAllocationGranularity", (void *)granularity},
                                                        {"cuDeviceGet", (void *)zero},
                                                        {"cuDeviceGetAttribute", (void *)zero},
                                                        {"cuLogsRegisterCallback", (void *)unsupported}};
    auto it = table.find(name);
    *fn = it == table.end() ? (void *)missing : it->second;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **p, size_t n) {
    mock_device.calls++;
    *p = (void *)(n < kSmallLimit ? malloc_small(round_up(n, kSmallAlign)) : malloc_large(round_up(n, kPage)));
    return *p ? cudaSuccess : last_error = cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *p) {
    if (!p) return cudaSuccess;
    size_t address = (size_t)p, page = address / kPage * kPage;
    if (auto it = large.find(address); it != large.end()) {
        mock_device.used -= it->second;
        large.erase(it);
    } else if (!shared.at(page).erase(address)) {
        die("bad cudaFree");
    } else if (shared[page].empty()) {
        mock_device.used -= kPage;
        shared.erase(page);
    }
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = mock_device.capacity;
    *free = *total - mock_device.used;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int) {
    *prop = {};
    prop->totalGlobalMem = mock_device.capacity;
    prop->major = 8;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    auto e = last_error;
    last_error = cudaSuccess;
    return e;
}
const char *cudaGetErrorName(cudaError_t) { return "mock error"; }
const char *cudaGetErrorString(cudaError_t) { return "mock error"; }
cudaError_t cudaDriverGetVersion(int *v) {
    *v = 13000;
    return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int *n) {
    *n = 1;
    return cudaSuccess;
}
cudaError_t cudaGetDevice(int *d) {
    *d = 0;
    return cudaSuccess;
}
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = *greatest = 0;
    return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamGetId(cudaStream_t s, unsigned long long *id) {
    *id = (size_t)s;
    return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *s) {
    *s = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned) {
    *e = (cudaEvent_t)next_id++;
    return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

// Also loaded as libnvidia-ml.so.1: torch asks it about NVLink fabric and for its out-of-memory message.
extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *, void **device) {
    *device = nullptr;
    return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) {
    *count = 0;
    return 0;
}
void nvmlDeviceGetNvLinkRemoteDeviceType() { missing(); }
void nvmlDeviceGetNvLinkRemotePciInfo_v2() { missing(); }
void nvmlSystemGetCudaDriverVersion_v2() { missing(); }
}

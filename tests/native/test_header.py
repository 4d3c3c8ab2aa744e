"""The core declares the driver's interface itself. Here that is compared with NVIDIA's header."""

import os
import re
import subprocess
from pathlib import Path

import nvidia

CONSTANTS = {
    "CU_INVALID_VALUE": "CUDA_ERROR_INVALID_VALUE",
    "CU_STREAM_NO_IMPLICIT_WAITS": "CU_STREAM_NON_BLOCKING",
    "CU_POINTER_DEVICE_ADDRESS": "CU_POINTER_ATTRIBUTE_DEVICE_POINTER",
    "CU_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "CU_NOT_INITIALIZED": "CUDA_ERROR_NOT_INITIALIZED",
    "CU_TOO_MANY_PEERS": "CUDA_ERROR_TOO_MANY_PEERS",
    "CU_ATTRIBUTE_HOST_NODE": "CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID",
    "CU_LOCATION_HOST_NODE": "CU_MEM_LOCATION_TYPE_HOST_NUMA",
    "CU_UNSUPPORTED": "CUDA_ERROR_NOT_SUPPORTED",
    "CU_NOT_READY": "CUDA_ERROR_NOT_READY",
    "CU_STREAM_LEGACY_HANDLE": "(size_t)CU_STREAM_LEGACY",
    "CU_STREAM_PER_THREAD_HANDLE": "(size_t)CU_STREAM_PER_THREAD",
    "CU_CAPTURE_ACTIVE": "CU_STREAM_CAPTURE_STATUS_ACTIVE",
    "CU_CAPTURE_MODE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "CU_ATTRIBUTE_VMM": "CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
    "CU_ATTRIBUTE_VMM_RDMA": "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED",
    "CU_EVENT_NO_TIMING": "CU_EVENT_DISABLE_TIMING",
    "CU_ATTACH_GLOBAL": "CU_MEM_ATTACH_GLOBAL",
    "CU_HOST_PORTABLE": "CU_MEMHOSTALLOC_PORTABLE",
    "CU_ALLOCATION_PINNED": "CU_MEM_ALLOCATION_TYPE_PINNED",
    "CU_LOCATION_DEVICE": "CU_MEM_LOCATION_TYPE_DEVICE",
    "CU_ACCESS_READ_WRITE": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
    "CU_USER_OBJECT_NO_SYNC": "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC",
    "CU_USER_OBJECT_MOVE": "CU_GRAPH_USER_OBJECT_MOVE",
}
LAYOUTS = {
    "sizeof(cu_properties)": "sizeof(CUmemAllocationProp)",
    "offsetof(cu_properties, location_type)": "offsetof(CUmemAllocationProp, location.type)",
    "offsetof(cu_properties, device)": "offsetof(CUmemAllocationProp, location.id)",
    "offsetof(cu_properties, rdma)": "offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)",
    "sizeof(cu_access)": "sizeof(CUmemAccessDesc)",
    "offsetof(cu_access, device)": "offsetof(CUmemAccessDesc, location.id)",
    "offsetof(cu_access, flags)": "offsetof(CUmemAccessDesc, flags)",
}


def test_the_cores_declarations_match_cuda_h(csrc):
    header = next(path for folder in nvidia.__path__ for path in Path(folder).glob("*/include/cuda.h"))
    theirs, ours = (
        re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL),
        (csrc / "platform/driver.h").read_text(),
    )
    assert set(re.findall(r"^ +(CU_\w+) =", ours, re.MULTILINE)) == set(CONSTANTS)
    source = f'#include "{header}"\n#include "{csrc}/platform/driver.h"\n'
    source += "".join(f'_Static_assert((int){a} == (int){b}, "{a}");\n' for a, b in (CONSTANTS | LAYOUTS).items())
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert not result.returncode, result.stderr

    for name, suffix, parameters in re.findall(r"^ +X\((\w+), (\w*), \((.*)\)\)", ours, re.MULTILINE):
        # The header declares a call under its plain name, and a macro turns that into the current symbol.
        renamed = re.search(rf"#define cu{name}\s+(?:\w+\()?(cu{name}\w*)", theirs)
        symbol, current = f"cu{name}{suffix}", renamed[1] if renamed else f"cu{name}"
        assert symbol == current or (name, suffix) == ("StreamGetCaptureInfo", "_v2")  # CUDA 12.0 has no later one
        declared = re.search(rf"CUDAAPI {f'cu{name}' if symbol == current else symbol}\((.*?)\);", theirs, re.DOTALL)
        assert declared[1].count(",") == parameters.count(","), symbol

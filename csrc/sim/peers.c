/* Which devices may reach each other. A device has room for eight peers. */
#include "sim.h"

enum { MAX_PEERS = 8 };

/* How many mappings and contexts rely on each pair. Symmetric. */
static unsigned links[CUSIM_MAX_DEVICES][CUSIM_MAX_DEVICES];

bool sim_can_be_peers(int device, int peer) {
    bool apart = (sim_options.not_peers[device] >> peer & 1) || (sim_options.not_peers[peer] >> device & 1);
    return sim_options.peers && device != peer && !apart;
}

static bool has_room(int device) {
    int peers = 0;
    for (int peer = 0; peer < CUSIM_MAX_DEVICES; peer++) peers += links[device][peer] != 0;
    return peers < MAX_PEERS;
}

CUresult sim_link_peer(int device, int peer) {
    if (!links[device][peer] && !(has_room(device) && has_room(peer))) return CUDA_ERROR_TOO_MANY_PEERS;
    links[device][peer]++;
    links[peer][device]++;
    return CUDA_SUCCESS;
}

void sim_unlink_peers(int device, unsigned peers) {
    for (; peers; peers &= peers - 1) {
        int peer = __builtin_ctz(peers);
        links[device][peer]--;
        links[peer][device]--;
    }
}

bool sim_peer_is_enabled(int device, int peer) {
    for (CUcontext context = sim_contexts; context < sim_contexts_end; context++)
        if (sim_device_of(context) == device && context->enabled_peers >> peer & 1) return true;
    return false;
}

static CUresult set_peer_access(CUcontext peer_context, bool enable) {
    CUcontext context;
    TRY(sim_need_context(&context));
    REQUIRE(peer_context && peer_context != context, CUDA_ERROR_INVALID_CONTEXT, "the peer is not another context");
    TRY(sim_find_context(&peer_context));
    int device = sim_device_of(context), peer = sim_device_of(peer_context);
    unsigned bit = 1u << peer;
    if (enable && !sim_can_be_peers(device, peer)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (enable == ((context->enabled_peers & bit) != 0))
        return enable ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    if (enable) TRY(sim_link_peer(device, peer));
    if (!enable) sim_unlink_peers(device, bit);
    context->enabled_peers ^= bit;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(cuCtxEnablePeerAccess);
    REQUIRE_VALUE(flags == 0, "flags must be 0");
    return set_peer_access(peer, true);
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    ENTER(cuCtxDisablePeerAccess);
    return set_peer_access(peer, false);
}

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

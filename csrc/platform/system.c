#include "system.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#define MARGIN (256 * CP_MIB) /* or a twentieth of the whole, if that is more */

static const char *root = "";

void cp_set_system_root(const char *folder) { root = folder ? folder : ""; }

/* Finds the first line that contains `key`, and copies what follows that. */
static bool read_field(const char *folder, const char *name, const char *key, char value[PATH_MAX]) {
    char path[3 * PATH_MAX], line[PATH_MAX];
    snprintf(path, sizeof path, "%s%s/%s", root, folder, name);
    FILE *file = fopen(path, "re");
    const char *found = NULL;
    while (file && !found && fgets(line, sizeof line, file)) found = strstr(line, key);
    if (file) fclose(file);
    return found && sscanf(found + strlen(key), "%4095s", value) == 1;
}

static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t otherwise) {
    char value[PATH_MAX];
    unsigned long long number;
    return read_field(folder, name, key, value) && sscanf(value, "%llu", &number) == 1 ? number : otherwise;
}

uint64_t cp_addresses_left(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
    return cp_excess(limit.rlim_cur, 1024 * read_number("/proc/self", "status", "VmSize:", 0));
}

static uint64_t less_margin(uint64_t left, uint64_t whole) { return cp_excess(left, CP_MAX(MARGIN, whole / 20)); }

typedef struct {
    const char *key, *mount, *limit, *usage, *cache;
} cgroup_version;

/* The tightest of the process's group and those above it. Their file cache gives way, so it counts as free. */
static uint64_t left_in_cgroups(cgroup_version version, uint64_t uncharged) {
    char group[PATH_MAX], folder[2 * PATH_MAX];
    uint64_t least = UINT64_MAX;
    if (!read_field("/proc/self", "cgroup", version.key, group)) return least;
    for (;;) {
        snprintf(folder, sizeof folder, "%s%s", version.mount, group);
        uint64_t limit = read_number(folder, version.limit, "", UINT64_MAX);
        uint64_t cache = read_number(folder, "memory.stat", version.cache, 0);
        uint64_t used = cp_excess(read_number(folder, version.usage, "", 0), cache) + uncharged;
        least = CP_MIN(least, less_margin(cp_excess(limit, used), limit));
        char *slash = strrchr(group, '/');
        if (!slash) return least;
        *slash = 0;
    }
}

uint64_t cp_host_memory_left(uint64_t uncharged) {
    static const cgroup_version versions[] = {
        {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"},
        {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"},
    };
    uint64_t available = 1024 * read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX / 1024);
    uint64_t left = less_margin(available, 1024 * read_number("/proc", "meminfo", "MemTotal:", 0));
    for (int i = 0; i < 2; i++) {
        uint64_t in_group = left_in_cgroups(versions[i], uncharged);
        left = CP_MIN(left, in_group);
    }
    return left;
}

uint64_t cp_node_memory_left(int node, uint64_t otherwise) {
    char folder[PATH_MAX], cpus[PATH_MAX];
    snprintf(folder, sizeof folder, "/sys/devices/system/node/node%d", node);
    uint64_t total = 1024 * read_number(folder, "meminfo", "MemTotal:", 0);
    if (!total) return otherwise;
    if (!read_field(folder, "cpulist", "", cpus)) return 0;
    uint64_t cache = read_number(folder, "meminfo", "Inactive(file):", 0);
    return less_margin(1024 * (read_number(folder, "meminfo", "MemFree:", 0) + cache), total);
}

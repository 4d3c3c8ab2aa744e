#include "recover.h"

#include "api.h"

void cp_pool_shortfall(cp_pool *pool, uint64_t size, cp_shortfall *shortfall) {
    cp_counters now = {0};
    cp_survey survey = {0};
    cp_pool_counters(pool, &now);
    cp_pool_survey(pool, &survey);
    uint64_t over_limit = now.limit ? cp_excess(now.held_bytes, now.limit) : 0;
    shortfall->lacking = CP_MAX(cp_excess(size, survey.available_bytes), 1) + over_limit;
    shortfall->compactable = cp_pool_compactable(pool);
    shortfall->room_on_host = cp_excess(now.overflow, now.host_bytes);
}

/* Too little room, a capture or a lack of host chunks is one more reason for the shortage. Any other failure is news.
 */
static cp_status ignore_obstacle(cp_status status) {
    return cp_is_shortage(status) || status == CP_CAPTURING || status == CP_NO_HOST_MEMORY ? CP_OK : status;
}

cp_status cp_allocate(cp_pool *pool, uint64_t size, cp_stream_name stream, uint32_t site, cp_room_maker maker,
                      cp_block **block) {
    cp_status status = cp_pool_allocate(pool, size, stream, site, CP_FIRST_TRY, block);
    for (int round = 0; status == CP_NO_MEMORY && maker.make_room(maker.context, pool->device, size, round); round++)
        status = cp_pool_allocate(pool, size, stream, site, CP_FIRST_TRY, block);
    cp_counters now = {0};
    if (status != CP_NO_MEMORY || cp_pool_counters(pool, &now)) return status;

    /* The first round copies only as much as is lacking. */
    for (int round = 0; round < 2 && status == CP_NO_MEMORY && now.always_compact; round++) {
        cp_shortfall gap;
        uint64_t gained;
        cp_pool_shortfall(pool, size, &gap);
        if (!gap.compactable || gap.compactable + gap.room_on_host < gap.lacking) break;
        CP_TRY(ignore_obstacle(cp_pool_compact(pool, round ? UINT64_MAX : cp_round_up(gap.lacking, CP_PAGE), &gained)));
        status = cp_pool_allocate(pool, size, stream, site, CP_FIRST_TRY, block);
    }
    if (status != CP_NO_MEMORY || !now.overflow) return status;
    if (now.always_compact) CP_TRY(ignore_obstacle(cp_pool_make_headroom(pool)));
    return cp_pool_allocate(pool, size, stream, site, CP_LAST_TRY, block);
}

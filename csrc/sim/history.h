/* Whether an address still holds the memory that some work was issued on.
 *
 * Queued work must find the very mapping that it was issued on. A graph holds only addresses, so between its launches
 * an address may be mapped again. It is then the same memory in two cases:
 *
 * - It has the page back that it had at the capture.
 * - It has a page to which that page was copied after the capture, directly or by way of other mapped pages.
 *
 * Each address is judged by itself, so this holds for every alias of a chunk. Moments are ids from sim_new_id.
 */
#ifndef SIM_HISTORY_H
#define SIM_HISTORY_H

#include "memory.h"

/* The history is kept only while a graph exists. */
void sim_history_add_graph(void);
void sim_history_drop_graph(void);
/* Some work has just been added to a graph. */
void sim_history_see_capture(void);
void sim_history_see_unmap(const struct region *region);
/* A copy has run, from one region to another. Both ranges lie within their regions. */
void sim_history_see_copy(const struct region *to, uint64_t to_address, const struct region *from,
                          uint64_t from_address, uint64_t size);

/* Whether work may use this range, which lies in the region. The work was issued or captured at the moment `issued`.
 * Its graph was launched at the moment `launched`, which is 0 outside a graph. */
bool sim_is_same_memory(const struct region *region, uint64_t address, uint64_t size, uint64_t issued,
                        uint64_t launched);

#endif

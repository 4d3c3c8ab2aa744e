/* Each gives NULL, or the first invariant that is broken. */
#pragma once
#include "../core/heap.h"
#include "api.h"

const char *cp_heap_check(const cp_heap *heap);
const char *cp_list_check(const cp_free_list *list);

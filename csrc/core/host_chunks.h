/* Whether host memory can stand in for device memory here. No attribute tells, so it is tried, with checked copies. */
#pragma once
#include "space.h"

/* CP_UNSUPPORTED, with the reason, if it cannot. Once it has been shown to work, this makes no call. */
cp_status cp_space_test_host_chunks(cp_space *space);

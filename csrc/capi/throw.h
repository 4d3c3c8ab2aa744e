/* Throws a C++ exception from C, through the C++ runtime of the caller, so that cupool builds without one. */
#pragma once
#include <stdbool.h>

/* A c10::OutOfMemoryError if `out_of_memory` and PyTorch is loaded, or else a std::runtime_error. It returns only in a
 * process with no C++ runtime, where nobody could catch either. No lock may be held. */
void cp_throw(const char *message, bool out_of_memory);

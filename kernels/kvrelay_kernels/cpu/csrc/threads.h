#pragma once

#include <stddef.h>

typedef void Task(const void *job, int index);

// Runs `task` for each index below `count`, on up to `threads` threads, of which the caller is one.
// A task writes only its own outputs, so the result does not depend on which thread runs it.
void parallel_for(int threads, int count, Task *task, const void *job);

// Returns uninitialized memory that is aligned for any vector, to be given to `free`.
void *allocate(size_t bytes);

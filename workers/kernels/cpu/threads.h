/* The pool of threads that the kernels share their work with. */
#pragma once
#include "simd.h"

/* Runs tasks [first, end). `thread` is below the `threads` of the call, and no two threads have the same. */
typedef void Tasks(const void *context, int64_t first, int64_t end, int thread);

/* Returns when tasks [0, count) have run. The caller works too, and never waits for a thread that holds no task. */
INTERNAL void run_tasks(Tasks *tasks, const void *context, int64_t count, int threads);

/* The threads that are worth using for one pass over so many values. */
INLINE int threads_for(int64_t values, int threads) { return values > 16384 ? threads : 1; }

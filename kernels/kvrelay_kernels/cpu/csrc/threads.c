// A pool of threads that can share its cores with another process's pool.
//
// There is no barrier for every thread to reach. A helper that has no core when a job opens takes
// no part in it, and the others take its tasks. An idle helper offers its core to any other thread.
#define _POSIX_C_SOURCE 200809L
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "vector.h"

enum { MAX_THREADS = 256, SPINS_BEFORE_YIELDING = 100000 };
// This covers the Python between two ops, since waking a sleeping helper takes longer than many do.
static const double AWAKE_SECONDS = 300e-6;

// Each thread starts on a range of its own, so that it reads weights in one long stream.
typedef struct {
  atomic_int next;
  int end;
} ALIGNED Range;

static struct {
  pthread_mutex_t caller, sleep;
  pthread_cond_t opened;
  int helpers;
  // The caller writes these only while no job is open and no helper is working.
  int threads;
  Task *task;
  const void *job;
  Range ranges[MAX_THREADS];
  ALIGNED atomic_uint epoch;  // odd while a job is open
  ALIGNED atomic_int working, sleeping;
} pool;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void run_tasks(int thread) {
  for (int offset = 0; offset < pool.threads; offset++) {
    Range *range = &pool.ranges[(thread + offset) % pool.threads];
    for (int index; range->next < range->end && (index = range->next++) < range->end;)
      pool.task(pool.job, index);
  }
}

static bool has_new_job(unsigned seen) {
  unsigned epoch = pool.epoch;
  return epoch % 2 && epoch != seen;
}

static void *help(void *number) {
  int thread = (intptr_t)number;
  for (unsigned seen = 0;;) {
    for (double deadline = now() + AWAKE_SECONDS; !has_new_job(seen); sched_yield()) {
      if (now() < deadline) continue;
      pthread_mutex_lock(&pool.sleep);
      pool.sleeping++;
      if (!has_new_job(seen)) pthread_cond_wait(&pool.opened, &pool.sleep);
      pool.sleeping--;
      pthread_mutex_unlock(&pool.sleep);
      deadline = now() + AWAKE_SECONDS;
    }
    pool.working++;  // before the epoch is read, so that an open job stays valid
    seen = pool.epoch;
    if (seen % 2 && thread < pool.threads) run_tasks(thread);
    pool.working--;
  }
  return NULL;
}

static void reset_pool(void) {
  memset(&pool, 0, sizeof pool);
  pthread_mutex_init(&pool.caller, NULL);
  pthread_mutex_init(&pool.sleep, NULL);
  pthread_cond_init(&pool.opened, NULL);
}

__attribute__((constructor)) static void start_pool(void) {
  reset_pool();
  pthread_atfork(NULL, NULL, reset_pool);  // a forked child has none of the helpers
}

void parallel_for(int threads, int count, Task *task, const void *job) {
  threads = MIN(MIN(threads, count), MAX_THREADS);
  if (threads < 2) {
    for (int index = 0; index < count; index++) task(job, index);
    return;
  }
  pthread_mutex_lock(&pool.caller);
  for (pthread_t helper; pool.helpers + 1 < threads; pool.helpers++)
    if (pthread_create(&helper, NULL, help, (void *)(intptr_t)(pool.helpers + 1))) break;
  pool.threads = threads, pool.task = task, pool.job = job;
  for (int thread = 0; thread < threads; thread++) {
    pool.ranges[thread].next = (int64_t)count * thread / threads;
    pool.ranges[thread].end = (int64_t)count * (thread + 1) / threads;
  }
  pool.epoch++;
  if (pool.sleeping) {
    pthread_mutex_lock(&pool.sleep);
    pthread_cond_broadcast(&pool.opened);
    pthread_mutex_unlock(&pool.sleep);
  }
  run_tasks(0);
  pool.epoch++;
  for (int64_t spins = 0; pool.working; spins++)
    if (spins > SPINS_BEFORE_YIELDING) sched_yield();
  pthread_mutex_unlock(&pool.caller);
}

void *allocate(size_t bytes) {
  void *memory;
  if (posix_memalign(&memory, 64, MAX(bytes, 1))) {
    fprintf(stderr, "the CPU kernels could not allocate %zu bytes\n", bytes);
    abort();
  }
  return memory;
}

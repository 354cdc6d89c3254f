/* Threads take tasks as they come free, so one that shares its core with another program just takes fewer.
 *
 * There is no barrier. A waiting thread polls for about as long as Python takes between two kernels, and then sleeps.
 */
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#define POLL_NANOSECONDS 200000
#define SHARES_PER_THREAD 4 /* of the tasks that are left; smaller ones cost more atomics and prefetch less */
#define THREADS_SHIFT 48

typedef struct {
    /* The call's threads in the high bits, and its tasks that nobody has taken in the low. In one word, so that a
     * thread that was held up cannot take tasks on the terms of an earlier call. */
    _Alignas(CACHE_LINE) _Atomic uint64_t offer;
    _Atomic int64_t unfinished;
    /* A thread reads these only while it holds tasks, which keeps the call from ending. */
    Tasks *tasks;
    const void *context;
    int64_t count;
    _Alignas(CACHE_LINE) atomic_int num_asleep, is_caller_asleep;
    int num_workers;
    pthread_mutex_t caller_lock, sleep_lock;
    pthread_cond_t offered, finished;
} Pool;

#define EMPTY_POOL                                                                     \
    {.caller_lock = PTHREAD_MUTEX_INITIALIZER, .sleep_lock = PTHREAD_MUTEX_INITIALIZER, \
     .offered = PTHREAD_COND_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER}

static Pool pool = EMPTY_POOL;

static void forget_workers(void) { pool = (Pool)EMPTY_POOL; }

/* A forked process has none of its parent's threads. */
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

INLINE int64_t tasks_for(uint64_t offer, int thread) {
    return thread < (int)(offer >> THREADS_SHIFT) ? offer & ((UINT64_C(1) << THREADS_SHIFT) - 1) : 0;
}

static void wake(pthread_cond_t *condition) {
    pthread_mutex_lock(&pool.sleep_lock);
    pthread_mutex_unlock(&pool.sleep_lock);
    pthread_cond_broadcast(condition);
}

static void take_tasks(int thread) {
    uint64_t offer = pool.offer;
    for (int64_t left; (left = tasks_for(offer, thread));) {
        const int64_t share = DIVIDE_UP(left, SHARES_PER_THREAD * (int64_t)(offer >> THREADS_SHIFT));
        if (!atomic_compare_exchange_weak(&pool.offer, &offer, offer - share)) continue;
        const int64_t first = pool.count - left;
        pool.tasks(pool.context, first, first + share, thread);
        if (!(pool.unfinished -= share) && pool.is_caller_asleep) wake(&pool.finished);
        offer = pool.offer;
    }
}

static void *work(void *number) {
    for (const int thread = (intptr_t)number;; take_tasks(thread)) {
        /* It yields, so that a neighbour gets this core now, and not while tasks are held. */
        const int64_t deadline = nanoseconds() + POLL_NANOSECONDS;
        while (!tasks_for(pool.offer, thread) && nanoseconds() < deadline) sched_yield();
        if (tasks_for(pool.offer, thread)) continue;
        pthread_mutex_lock(&pool.sleep_lock);
        pool.num_asleep++;
        if (!tasks_for(pool.offer, thread)) pthread_cond_wait(&pool.offered, &pool.sleep_lock);
        pool.num_asleep--;
        pthread_mutex_unlock(&pool.sleep_lock);
    }
    return NULL;
}

/* Once the caller sleeps, the system can move a worker that was preempted to the caller's core. */
static void wait_for_workers(void) {
    const int64_t deadline = nanoseconds() + POLL_NANOSECONDS;
    while (pool.unfinished && nanoseconds() < deadline) continue;
    if (!pool.unfinished) return;
    pthread_mutex_lock(&pool.sleep_lock);
    pool.is_caller_asleep = 1;
    while (pool.unfinished) pthread_cond_wait(&pool.finished, &pool.sleep_lock);
    pool.is_caller_asleep = 0;
    pthread_mutex_unlock(&pool.sleep_lock);
}

/* If the system refuses a thread, the others do its work. */
static void start_workers(int count) {
    for (pthread_t thread; pool.num_workers < count; pool.num_workers++) {
        if (pthread_create(&thread, NULL, work, (void *)(intptr_t)(pool.num_workers + 1))) return;
        pthread_detach(thread);
    }
}

void run_tasks(Tasks *tasks, const void *context, int64_t count, int threads) {
    if (threads < 2 || count < 2 || pthread_mutex_trylock(&pool.caller_lock)) { /* or another caller has the pool */
        if (count) tasks(context, 0, count, 0);
        return;
    }
    start_workers(threads - 1);
    pool.tasks = tasks, pool.context = context, pool.unfinished = pool.count = count;
    pool.offer = (uint64_t)threads << THREADS_SHIFT | count;
    if (pool.num_asleep) wake(&pool.offered);
    take_tasks(0);
    wait_for_workers();
    pthread_mutex_unlock(&pool.caller_lock);
}

/* The windows that keep a slot after its lease has ended, and the thread that watches them. */
#include "client/lib/handle.h"
#include "client/lib/thread.h"
#include "client/lib/windows.h"
#include "common/clock.h"

/*
 * The thread looks at each tick. If waiters woke it instead, a pipeline whose producer is always
 * waiting would pay for a wake-up with each message.
 */
#define TICK_NS (4 * SB_MS)
#define TICKS_WHEN_WANTED 2 /* at least one whole tick, in which a busy loop drops its view */
/* For those who want the slot without waiting: a poll, a smaller size, `abandon_after`. */
#define MOST_TICKS 25
#define IDLE_TICKS                                                                                 \
    25 /* with nothing lingering, after which the thread sleeps until it is needed                 \
        */

static pthread_mutex_t copying = PTHREAD_MUTEX_INITIALIZER; /* taken first */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;   /* all below, and window->lingering */
static pthread_cond_t changed;
static TAILQ_HEAD(, sb_window) oldest_first = TAILQ_HEAD_INITIALIZER(oldest_first);
static _Atomic size_t count; /* of the list; read without the mutex, to skip it when empty */
static uint64_t ticks;
static uint64_t last_linger_tick;
static enum {
    ABSENT,
    TICKING,
    ASLEEP,
    STOPPING
} watcher_state;
static pthread_t watcher;

/* Which windows to detach. */
struct choice {
    bool (*includes)(const struct sb_window *window, struct slotbag *pool);
    struct slotbag *pool;
    bool no_writers;
};

static bool is_overdue(const struct sb_window *window, struct slotbag *unused)
{
    (void)unused;
    uint64_t age = ticks - window->lingering.tick;
    return age >= MOST_TICKS || (age >= TICKS_WHEN_WANTED &&
                                 sb_cells_demand(&sb_handle_of(window->lingering.pool)->bag));
}

static bool is_of_handle(const struct sb_window *window, struct slotbag *pool)
{
    return !pool || window->lingering.pool == pool;
}

static bool is_of_pool(const struct sb_window *window, struct slotbag *pool)
{
    return sb_handle_of(window->lingering.pool)->join.pool_id == sb_handle_of(pool)->join.pool_id;
}

static void unlist(struct sb_window *window)
{
    TAILQ_REMOVE(&oldest_first, window, lingering.link);
    count--;
}

/* Detaches the oldest of them, and returns its slot. -ENOENT if there is none. */
static int detach_one(const struct choice *choice)
{
    pthread_mutex_lock(&copying);
    pthread_mutex_lock(&mutex);
    struct sb_window *window = TAILQ_FIRST(&oldest_first);
    while (window && !choice->includes(window, choice->pool))
        window = TAILQ_NEXT(window, lingering.link);
    int rc = -ENOENT;
    if (window) {
        window->lingering.state = SB_BEING_COPIED;
        pthread_mutex_unlock(&mutex);
        if ((rc = sb_window_detach(window, choice->no_writers)) == 0)
            slotbag_return(window->lingering.pool, &window->lingering.lease);
        pthread_mutex_lock(&mutex);
        bool is_closed = window->lingering.state == SB_CLOSED_WHILE_COPIED;
        window->lingering.state = rc == 0 || is_closed ? SB_NOT_LINGERING : SB_LINGERING;
        if (is_closed && rc < 0)
            slotbag_return(window->lingering.pool, &window->lingering.lease);
        if (is_closed || rc == 0)
            unlist(window);
        if (is_closed)
            sb_window_close(window);
    }
    pthread_mutex_unlock(&mutex);
    pthread_mutex_unlock(&copying);
    return rc;
}

static bool detach_all(const struct choice *choice)
{
    int rc = 0;
    while (rc == 0)
        rc = detach_one(choice);
    return rc == -ENOENT;
}

static void *watch(void *unused)
{
    pthread_setname_np(pthread_self(), "slotbag-views");
    pthread_mutex_lock(&mutex);
    while (watcher_state != STOPPING) {
        if (watcher_state == ASLEEP) {
            pthread_cond_wait(&changed, &mutex);
            continue;
        }
        struct timespec next = sb_timespec(sb_now_ns() + TICK_NS);
        pthread_cond_timedwait(&changed, &mutex, &next);
        ticks++;
        if (count) {
            pthread_mutex_unlock(&mutex);
            detach_all(&(struct choice){.includes = is_overdue});
            pthread_mutex_lock(&mutex);
        } else if (watcher_state == TICKING && ticks - last_linger_tick > IDLE_TICKS) {
            watcher_state = ASLEEP;
        }
    }
    pthread_mutex_unlock(&mutex);
    return unused;
}

/* A child gets private copies, as of the rest of memory. Python warns of a fork beside a thread. */
static void before_fork(void)
{
    pthread_mutex_lock(&mutex);
    bool stops = watcher_state == TICKING || watcher_state == ASLEEP;
    if (stops)
        watcher_state = STOPPING;
    pthread_mutex_unlock(&mutex);
    if (stops) {
        pthread_cond_signal(&changed);
        pthread_join(watcher, NULL);
        pthread_mutex_lock(&mutex);
        watcher_state = ABSENT;
        pthread_mutex_unlock(&mutex);
    }
    detach_all(&(struct choice){.includes = is_of_handle});
    pthread_mutex_lock(&copying);
    pthread_mutex_lock(&mutex);
}

/* With the mutex. False if there is no thread. */
static bool wake_watcher(void)
{
    if (watcher_state == ASLEEP)
        pthread_cond_signal(&changed);
    else if (watcher_state != TICKING &&
             (watcher_state == STOPPING || sb_start_thread(&watcher, watch, NULL) != 0))
        return false;
    watcher_state = TICKING;
    return true;
}

static void after_fork_in_parent(void)
{
    if (count)
        wake_watcher();
    pthread_mutex_unlock(&mutex);
    pthread_mutex_unlock(&copying);
}

static void make_condition(void)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

static void after_fork_in_child(void)
{
    struct sb_window *window = NULL;
    TAILQ_FOREACH (window, &oldest_first, lingering.link)
        window->lingering.state = SB_NOT_LINGERING;
    TAILQ_INIT(&oldest_first);
    count = 0;
    watcher_state = ABSENT;
    make_condition();
    after_fork_in_parent();
}

/* Later than the fork guard's handlers, so that before_fork() runs first, and may take that guard.
 */
static void watch_forks(void)
{
    make_condition();
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void sb_linger(struct slotbag *pool, const struct slotbag_lease *lease, struct sb_window *window)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    window->has_lingered = true;
    window->lingering.pool = pool;
    window->lingering.lease = *lease;
    sb_consume(pool, &window->lingering.lease);
    pthread_mutex_lock(&mutex);
    window->lingering.state = SB_LINGERING;
    window->lingering.tick = last_linger_tick = ticks;
    TAILQ_INSERT_TAIL(&oldest_first, window, lingering.link);
    count++;
    bool is_watched = wake_watcher();
    pthread_mutex_unlock(&mutex);
    if (!is_watched)
        detach_all(&(struct choice){.includes = is_of_handle});
}

void sb_lingering_close(struct sb_window *window)
{
    enum sb_lingering_state state = SB_NOT_LINGERING;
    if (window->has_lingered) {
        pthread_mutex_lock(&mutex);
        state = window->lingering.state;
        if (state == SB_LINGERING)
            unlist(window);
        window->lingering.state =
            state == SB_BEING_COPIED ? SB_CLOSED_WHILE_COPIED : SB_NOT_LINGERING;
        pthread_mutex_unlock(&mutex);
    }
    if (state == SB_LINGERING)
        slotbag_return(window->lingering.pool, &window->lingering.lease);
    if (state != SB_BEING_COPIED)
        sb_window_close(window);
}

/* Whether the caller and those who wait already want more slots than are free. */
static bool is_short(struct slotbag *pool, size_t wanted)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    /* With one slot, no message can come until that one is free. */
    size_t needed = wanted ? wanted : sb_pool_slot_limit(pool) == 1;
    return (needed || sb_cells_demand(bag)) && sb_pool_is_full(pool, needed, true);
}

void sb_lingering_make_room(struct slotbag *pool, size_t wanted)
{
    while (count && is_short(pool, wanted) &&
           detach_one(&(struct choice){.includes = is_of_pool, .pool = pool}) == 0) {
    }
}

bool sb_lingering_leave(struct slotbag *pool, bool no_writers)
{
    return detach_all(&(struct choice){is_of_handle, pool, no_writers});
}

#include "client/lib/sleeper.h"

#include <sys/param.h>

#include "client/lib/fork_guard.h"
#include "client/lib/thread.h"
#include "common/clock.h"
#include "shm/loop.h"
#include "shm/plan.h"

#define LINGER_NS SB_RECHECK_NS /* so that a busy loop does not start a thread for each wait */
#define NEXT_REQUEST_NS SB_MS   /* the usual patience, which is a request's first timer */
#define FOLLOWER_SLACK_NS (250 * SB_US)   /* so that a burst of requests shares its timers */
#define CROWDED_LINE (SB_MAX_WAITERS / 4) /* every return reads the whole line */
#define NEVER_HELD_BACK 16u               /* of a group, which so keeps its turn at several slots */

/* Holds a mutex until the end of the scope. */
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LOCKED(mutex) __attribute__((cleanup(unlock), unused)) pthread_mutex_t *locked = lock(mutex)

TAILQ_HEAD(requests, sb_pending);

/*
 * One loop's requests for the same thing, oldest first. Whatever a recheck would find for one of
 * them it finds for the oldest. So of those that the sleeper has, only that one rechecks. It is the
 * leader, and the rest are followers.
 */
struct sb_group {
    LIST_ENTRY(sb_group) link;
    uint32_t loop;
    uint32_t queue;
    uint32_t need;
    uint64_t picks; /* the sum of their keys */
    struct requests in_line;
    struct requests held_back;
    uint32_t in_line_count;

    struct sb_pending *leader; /* or NULL */
    int64_t leader_wakes_ns;   /* 0 until its sleep is planned */
    /* Each leader goes on from the last, or none might last until a recheck. */
    int64_t recheck_ns;
    struct sb_unanswered unanswered;
};

struct sb_sleeper {
    struct slotbag *pool;
    pthread_mutex_t mutex; /* for all below, the groups, and the requests' states */
    LIST_HEAD(, sb_group) groups;
    pthread_t thread;
    bool is_joinable;
    bool is_running;
    int64_t wakes_ns;      /* by when the thread will next serve the requests */
    int64_t idle_until_ns; /* without requests, it ends then */
};

static pthread_mutex_t *lock(pthread_mutex_t *mutex)
{
    pthread_mutex_lock(mutex);
    return mutex;
}

static void unlock(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

static const struct sb_bag *bag_of(const struct sb_sleeper *sleeper)
{
    return &sb_handle_of(sleeper->pool)->bag;
}

static uint32_t signal_of(const struct sb_pending *request)
{
    const struct sb_scanner *scanner = &request->wait.scanner;
    return atomic_load(&sb_cell_at(scanner->bag, scanner->cell)->signal);
}

static void tell_owner(struct sb_pending *request)
{
    if (request->group->leader == request)
        request->group->leader = NULL;
    sb_wait_end_watch(&request->wait); /* the loop may be busy for a long time */
    request->state = SB_WITH_OWNER;
    request->on_ready(request->context);
}

static void make_leader(struct sb_group *group, struct sb_pending *request)
{
    group->leader = request;
    group->leader_wakes_ns = 0;
    request->wait.recheck_ns = group->recheck_ns;
    request->wait.unanswered = group->unanswered;
    request->wait.awaits_answer = group->unanswered.count;
}

static bool is_asked_about_offers(const struct sb_scanner *scanner, uint32_t signal)
{
    return (scanner->need > 1 || scanner->pick) && sb_signal_state(signal) == SB_WOKEN &&
           (sb_is_planned(scanner->bag) ||
            sb_next_borrower(scanner->bag, scanner->cell).cell == scanner->cell);
}

/* False if the owner is to be told. */
static bool sleeps_on(struct sb_sleeper *sleeper, struct sb_pending *request, int64_t now)
{
    struct sb_wait *wait = &request->wait;
    struct sb_group *group = request->group;
    bool leads = group->leader == request;
    int64_t due_ns = MIN(wait->deadline_ns, wait->watch_ns);
    if (leads)
        due_ns = group->leader_wakes_ns ?: sb_wait_next_timer(wait);
    uint32_t signal = signal_of(request);
    if (signal == wait->signal && now < due_ns)
        return true;
    if (request->before_answer && is_asked_about_offers(&wait->scanner, signal))
        request->before_answer();
    if (sb_signal_state(signal) == SB_STALLED)
        return false; /* only the loop can show that it is running */
    wait->timed_out = signal == wait->signal;
    int rc = sb_try_in_line(sleeper->pool, wait, NULL);
    if (leads) {
        group->leader_wakes_ns = 0;
        group->recheck_ns = wait->recheck_ns;
        group->unanswered = wait->unanswered;
    }
    return rc == -EAGAIN;
}

/* Gives when the group next needs it, or SB_NEVER if its owner has every request. */
static int64_t serve(struct sb_sleeper *sleeper, struct sb_group *group, int64_t now)
{
    int64_t next_ns = SB_NEVER;
    struct sb_pending *request = NULL;
    TAILQ_FOREACH (request, &group->in_line, link) {
        if (request->state != SB_WITH_SLEEPER)
            continue;
        if (next_ns == SB_NEVER && group->leader != request)
            make_leader(group, request);
        if (!sleeps_on(sleeper, request, now)) {
            /* The next request will then find the thread due soon enough, and not wake it. */
            sleeper->wakes_ns = MIN(sleeper->wakes_ns, now + NEXT_REQUEST_NS);
            sleeper->idle_until_ns = request->wait.is_job ? 0 : now + LINGER_NS;
            tell_owner(request);
        } else if (group->leader == request) {
            next_ns = group->leader_wakes_ns =
                group->leader_wakes_ns ?: sb_wait_plan(&request->wait);
        } else {
            int64_t due_ns = sb_wait_follow(&request->wait, now);
            due_ns = MIN(MAX(due_ns, now + FOLLOWER_SLACK_NS), request->wait.watch_ns);
            next_ns = MIN(next_ns, due_ns);
        }
    }
    return next_ns;
}

/* Gives when to do so again. False if the thread is to end instead. */
static bool serve_all(struct sb_sleeper *sleeper, int64_t *until_ns)
{
    LOCKED(&sleeper->mutex);
    if (!sleeper->is_running || !pthread_equal(sleeper->thread, pthread_self()))
        return false;
    int64_t now = sb_now_ns();
    int64_t next_ns = sleeper->wakes_ns = SB_NEVER;
    struct sb_group *group = NULL;
    LIST_FOREACH (group, &sleeper->groups, link) {
        int64_t due_ns = serve(sleeper, group, now);
        next_ns = MIN(next_ns, due_ns);
    }
    sleeper->is_running = next_ns != SB_NEVER || now < sleeper->idle_until_ns;
    *until_ns = MIN(sleeper->wakes_ns, next_ns == SB_NEVER ? sleeper->idle_until_ns : next_ns);
    sleeper->wakes_ns = *until_ns;
    return sleeper->is_running;
}

static void *run(void *argument)
{
    struct sb_sleeper *sleeper = argument;
    for (int64_t until_ns = 0;;) {
        uint32_t wakeups = sb_loop_wakeups(bag_of(sleeper), sleeper->pool->member);
        if (!serve_all(sleeper, &until_ns))
            return NULL;
        sb_loop_sleep(bag_of(sleeper), sleeper->pool->member, wakeups, until_ns);
    }
}

static void wake_by(struct sb_sleeper *sleeper, int64_t time_ns)
{
    if (!sleeper->is_running || sleeper->wakes_ns <= time_ns)
        return;
    sleeper->wakes_ns = 0;
    sb_loop_wake(bag_of(sleeper), sleeper->pool->member);
}

static int start_thread(struct sb_sleeper *sleeper)
{
    if (sleeper->is_joinable)
        pthread_join(sleeper->thread, NULL); /* it has ended itself, and needs the mutex no more */
    int rc = sb_start_thread(&sleeper->thread, run, sleeper);
    sleeper->is_joinable = sleeper->is_running = rc == 0;
    sleeper->wakes_ns = 0;
    return rc == 0 ? 0 : sb_fail(&sb_last_error, -ENOMEM, "cannot start a thread to wait in");
}

static void unlock_and_stop_if(struct sb_sleeper *sleeper, bool stops)
{
    pthread_t thread = sleeper->thread;
    bool is_joinable = stops && sleeper->is_joinable;
    if (stops) {
        wake_by(sleeper, 0);
        sleeper->is_joinable = sleeper->is_running = false;
    }
    pthread_mutex_unlock(&sleeper->mutex);
    if (is_joinable)
        pthread_join(thread, NULL);
}

static int hand_over(struct sb_sleeper *sleeper, struct sb_pending *request)
{
    int rc = sleeper->is_running ? 0 : start_thread(sleeper);
    if (rc < 0)
        return rc;
    request->state = SB_WITH_SLEEPER;
    /* The thread passed over a wake-up that came between the owner's scan and now. */
    if (signal_of(request) != request->wait.signal)
        wake_by(sleeper, 0);
    wake_by(sleeper, sb_wait_next_timer(&request->wait));
    if (!request->group->leader)
        wake_by(sleeper, request->group->recheck_ns);
    return 0;
}

int sb_sleeper_hand_over(struct slotbag *pool, struct sb_pending *request)
{
    LOCKED(&pool->sleeper->mutex);
    return hand_over(pool->sleeper, request);
}

bool sb_sleeper_has(struct slotbag *pool, const struct sb_pending *request)
{
    LOCKED(&pool->sleeper->mutex);
    return request->state != SB_WITH_OWNER;
}

static struct sb_sleeper *sleeper_of(struct slotbag *pool)
{
    struct sb_sleeper *found = atomic_load(&pool->sleeper);
    struct sb_sleeper *made = found ? NULL : malloc(sizeof(*made));
    if (!made)
        return found;
    *made = (struct sb_sleeper){.pool = pool, .mutex = PTHREAD_MUTEX_INITIALIZER};
    if (atomic_compare_exchange_strong(&pool->sleeper, &found, made))
        return made;
    free(made);
    return found;
}

static struct sb_group *group_for(struct sb_sleeper *sleeper, const struct sb_wait *wait)
{
    uint64_t picks = 0;
    for (uint32_t i = 0; wait->scanner.pick && i < wait->scanner.pick->count; i++)
        picks += wait->scanner.pick->keys[i];
    struct sb_group *group = NULL;
    LIST_FOREACH (group, &sleeper->groups, link)
        if (group->loop == wait->loop && group->picks == picks &&
            group->queue == wait->scanner.queue && group->need == wait->scanner.need)
            return group;
    if (!(group = malloc(sizeof(*group))))
        return NULL;
    *group = (struct sb_group){.loop = wait->loop,
                               .queue = wait->scanner.queue,
                               .need = wait->scanner.need,
                               .picks = picks,
                               .recheck_ns = sb_now_ns() + SB_RECHECK_NS};
    TAILQ_INIT(&group->in_line);
    TAILQ_INIT(&group->held_back);
    LIST_INSERT_HEAD(&sleeper->groups, group, link);
    return group;
}

static void free_if_empty(struct sb_group *group)
{
    if (!TAILQ_EMPTY(&group->in_line) || !TAILQ_EMPTY(&group->held_back))
        return;
    LIST_REMOVE(group, link);
    free(group);
}

static bool is_line_long(const struct sb_bag *bag)
{
    uint32_t count = 0;
    for (uint32_t row = 0, rows = sb_cell_high_water(bag) / 64; row < rows; row++)
        count += (uint32_t)__builtin_popcountll(atomic_load(&sb_header(bag)->wait_list[row]));
    return count >= CROWDED_LINE;
}

/* A pool with a `max_waiters` of its own wants those beyond it refused. */
static bool is_crowded(const struct sb_sleeper *sleeper, const struct sb_group *group)
{
    const struct sb_bag *bag = bag_of(sleeper);
    return group->in_line_count >= NEVER_HELD_BACK && is_line_long(bag) &&
           atomic_load(&sb_header(bag)->max_waiters) % SB_MAX_WAITERS == 0;
}

static int join_line(struct sb_sleeper *sleeper, struct sb_pending *request)
{
    int rc = sb_join_line(sleeper->pool, &request->wait, request->timeout_ms, 0);
    if (rc == 0) {
        TAILQ_INSERT_TAIL(&request->group->in_line, request, link);
        request->group->in_line_count++;
    }
    return rc;
}

int sb_sleeper_add(struct slotbag *pool, struct sb_pending *request)
{
    struct sb_sleeper *sleeper = sleeper_of(pool);
    if (!sleeper)
        return sb_fail(&sb_last_error, -ENOMEM, "no memory for a request");
    request->wait.loop = sb_loop_number(pool->member, (uint32_t)gettid());
    LOCKED(&sleeper->mutex);
    struct sb_group *group = request->group = group_for(sleeper, &request->wait);
    if (!group)
        return sb_fail(&sb_last_error, -ENOMEM, "no memory for a request");
    if (request->may_hold_back && (!TAILQ_EMPTY(&group->held_back) || is_crowded(sleeper, group))) {
        sb_wait_take_ticket(&request->wait);
        request->state = SB_HELD_BACK;
        TAILQ_INSERT_TAIL(&group->held_back, request, link);
        return 0;
    }
    int rc = join_line(sleeper, request);
    free_if_empty(group);
    return rc;
}

static void admit_held_back(struct sb_sleeper *sleeper, struct sb_group *group)
{
    struct sb_pending *request = NULL;
    while ((request = TAILQ_FIRST(&group->held_back)) && !is_crowded(sleeper, group)) {
        TAILQ_REMOVE(&group->held_back, request, link);
        request->error = join_line(sleeper, request);
        if (request->error || sb_try_in_line(sleeper->pool, &request->wait, NULL) != -EAGAIN ||
            hand_over(sleeper, request) < 0)
            tell_owner(request);
    }
}

void sb_sleeper_remove(struct slotbag *pool, struct sb_pending *request, int outcome)
{
    struct sb_sleeper *sleeper = pool->sleeper;
    struct sb_group *group = request->group;
    pthread_mutex_lock(&sleeper->mutex);
    if (request->error) { /* it is in no group */
        pthread_mutex_unlock(&sleeper->mutex);
        return;
    }
    if (request->state == SB_HELD_BACK) {
        TAILQ_REMOVE(&group->held_back, request, link);
    } else {
        TAILQ_REMOVE(&group->in_line, request, link);
        group->in_line_count--;
        sb_wait_leave(&request->wait, outcome);
    }
    if (group->leader == request) {
        group->leader = NULL;
        sleeper->idle_until_ns = sb_now_ns() + LINGER_NS;
        wake_by(sleeper, group->in_line_count ? group->recheck_ns : sleeper->idle_until_ns);
    }
    admit_held_back(sleeper, group);
    free_if_empty(group);
    /* A job's keeper goes on to fork. */
    unlock_and_stop_if(sleeper, LIST_EMPTY(&sleeper->groups) && request->wait.is_job);
}

void sb_end_idle_sleeper(struct slotbag *pool)
{
    struct sb_sleeper *sleeper = pool->sleeper;
    if (!sleeper)
        return;
    pthread_mutex_lock(&sleeper->mutex);
    unlock_and_stop_if(sleeper, LIST_EMPTY(&sleeper->groups));
}

void sb_sleeper_free(struct slotbag *pool)
{
    struct sb_sleeper *sleeper = pool->sleeper;
    if (!sleeper)
        return;
    SB_NO_CANCEL;
    pthread_mutex_lock(&sleeper->mutex);
    unlock_and_stop_if(sleeper, true);
    free(sleeper);
}

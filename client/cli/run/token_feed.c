#include "client/cli/run/token_feed.h"

#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <sys/syscall.h>

#include "client/cli/cli.h"
#include "client/cli/run/job_count.h"
#include "client/cli/run/note.h"
#include "common/clock.h"
#include "common/text.h"

#define UNREAD_NS (20 * SB_MS)     /* a token that nobody reads for this long is spare */
#define UNWANTED_NS (200 * SB_MS)  /* the same, if nobody waits: time for ninja to start */
#define CHECK_NS (50 * SB_MS)      /* a new waiter, a pause or a larger pool raises no event */
#define COMPETITOR_NS (10 * SB_MS) /* another build is out of line between its requests */
#define LONGEST_BACKOFF_NS (32 * UNREAD_NS)
#define SHORTEST_RESERVE_NS SB_SECOND
#define LONGEST_RESERVE_NS (120 * SB_SECOND)
#define FIRST_COUNT_NS (50 * SB_MS)
#define LONGEST_COUNT_NS SB_SECOND
#define UNCOUNTED_JOBS 1 /* such as a compiler's cache server, or tee */
#define SLICE_NS (100 * SB_US)

static struct {
    struct job *job;
    _Atomic enum feed_stage stage;
    volatile sig_atomic_t was_read; /* SIGIO has said that somebody read the FIFO, or tried to */
    bool hears_reads;
    bool is_in_cluster; /* where the waiters of other hosts cannot be seen */
    int64_t now_ns;

    struct slotbag_lease extra[MAX_TOKENS];
    size_t extra_count;
    struct slotbag_request *request; /* for one more */

    size_t unread;        /* the tokens in the FIFO, at the last check */
    size_t fewest_unread; /* since `unread_since_ns` */
    int64_t unread_since_ns;
    bool awaits_signal; /* of a read whose effect has been seen */

    /* Ninja tries again only when one of its jobs ends, so a token must wait for it until then. */
    int64_t failed_read_ns;
    int64_t reserved_until_ns;

    struct sb_competition competition;
    int64_t competition_ns;
    size_t fair_extra; /* what the build may keep, by that */
    int64_t paid_ns;   /* when it last gave up a slot that it owed */
    int64_t backoff_ns;
    int64_t ask_ns;

    int64_t count_every_ns;
    int64_t count_ns;
    bool was_over;
    bool has_warned;
} feed;

static size_t tokens_lent(void)
{
    return feed.job->lease_count - 1 + feed.extra_count;
}

static void return_slots(size_t count)
{
    for (; count > 0; count--)
        slotbag_return(feed.job->pool, &feed.extra[--feed.extra_count]);
}

static void offer(size_t count)
{
    tokens_write(feed.job->pipes.offered, count);
    feed.unread += count;
}

static void on_read(int signal)
{
    (void)signal;
    feed.was_read = true;
}

/* ppoll() leaves the signal pending if a descriptor is ready too. */
static bool take_read_signal(void)
{
    sigset_t set = signal_set(SIGIO, SIGIO);
    bool was_read = feed.was_read;
    feed.was_read = false;
    return (feed.hears_reads && sigtimedwait(&set, NULL, &(struct timespec){0}) > 0) || was_read;
}

/* Gives how many it got, since the build may read them first. */
static size_t take_back(size_t most)
{
    if (!most)
        return 0;
    size_t count = tokens_read(feed.job->pipes.offered, most);
    take_read_signal(); /* our own */
    feed.unread = tokens_count(feed.job->pipes.offered);
    feed.fewest_unread = MIN(feed.fewest_unread, feed.unread);
    return count;
}

static void leave_line(void)
{
    slotbag_request_close(feed.request);
    feed.request = NULL;
}

static bool could_hold_more(void)
{
    const struct job *job = feed.job;
    size_t held = job->lease_count + feed.extra_count;
    uint32_t limit = sb_pool_slot_limit(job->pool);
    uint32_t cap = sb_pool_max_per_user(job->pool);
    return held < MAX_TOKENS &&
           held + job->membership.held_by_enclosing_jobs < (cap ? MIN(cap, limit) : limit);
}

static void borrow_free_slots(void)
{
    struct slotbag *pool = feed.job->pool;
    size_t before = feed.extra_count;
    /* A borrow that fails costs system calls. */
    if (!could_hold_more() || sb_pool_is_full(pool, 1, false))
        return;
    while (could_hold_more() && slotbag_borrow_many(pool, 1, 0, &feed.extra[feed.extra_count]) == 0)
        feed.extra_count++;
    offer(feed.extra_count - before);
}

static void back_off(void)
{
    feed.backoff_ns = MIN(2 * MAX(feed.backoff_ns, UNREAD_NS), LONGEST_BACKOFF_NS);
    feed.ask_ns = feed.now_ns + feed.backoff_ns;
}

static void finish_request(void)
{
    int rc = slotbag_request_finish(feed.request, &feed.extra[feed.extra_count]);
    if (rc == -EAGAIN)
        return;
    leave_line();
    if (rc < 0) { /* such as a pool that was destroyed: the build goes on with what it has */
        back_off();
        return;
    }
    feed.extra_count++;
    offer(1);
    borrow_free_slots();
}

static void ask_for_more(bool request_is_ready)
{
    bool is_ahead = feed.competition.exists && feed.competition.lead > 0;
    if (is_ahead || feed.stage != FEED_BUILDING || !could_hold_more()) {
        leave_line();
    } else if (feed.request) {
        if (request_is_ready)
            finish_request();
    } else if (!feed.unread && (!feed.is_in_cluster || feed.now_ns >= feed.ask_ns)) {
        borrow_free_slots();
        if (!feed.unread && feed.now_ns >= feed.ask_ns &&
            slotbag_request_borrow(feed.job->pool, 1, &feed.request) < 0)
            back_off();
    }
}

/* Learns from the FIFO whether the build wants tokens. */
static void check_fifo(bool some_returned)
{
    bool was_read = take_read_signal();
    size_t before = feed.unread;
    feed.unread = tokens_count(feed.job->pipes.offered);
    feed.fewest_unread = MIN(feed.fewest_unread, feed.unread);
    /* The history counts the slots in use, since the rest are there for whoever asks. */
    job_note_holding(feed.job->lease_count + feed.extra_count - MIN(feed.unread, feed.extra_count));
    bool failed = was_read && !feed.awaits_signal && !before && !feed.unread;
    feed.awaits_signal = !was_read && feed.unread < before;
    if (failed || some_returned || feed.unread < before)
        feed.backoff_ns = feed.ask_ns = 0;
    if (some_returned || (feed.unread && feed.unread != before))
        feed.reserved_until_ns = 0;
    if (!failed || some_returned)
        return;
    int64_t between_ns = feed.now_ns - feed.failed_read_ns; /* about as long as its jobs take */
    feed.failed_read_ns = feed.now_ns;
    feed.reserved_until_ns =
        MAX(feed.reserved_until_ns,
            feed.now_ns + MIN(MAX(2 * between_ns, SHORTEST_RESERVE_NS), LONGEST_RESERVE_NS));
}

static void check_competition(void)
{
    struct sb_competition now = sb_competition(feed.job->pool, (uint32_t)feed.job->lease_count);
    if (!now.exists && !now.returns_would_idle && feed.now_ns < feed.competition_ns + COMPETITOR_NS)
        return;
    size_t surplus = now.exists && now.lead > 0 ? (size_t)now.lead / 2 : 0;
    feed.competition = now;
    feed.competition_ns = now.exists ? feed.now_ns : 0;
    feed.fair_extra = surplus ? feed.extra_count - MIN(surplus, feed.extra_count) : MAX_TOKENS;
}

/* How many slots should go back as their tokens do. Puts the recalled ones next to go. */
static size_t slots_owed(void)
{
    if (feed.stage != FEED_BUILDING)
        return feed.extra_count;
    size_t kept = feed.extra_count;
    for (size_t i = kept; i-- > 0;) {
        if (sb_lease_is_recalled(feed.job->pool, &feed.extra[i])) {
            struct slotbag_lease recalled = feed.extra[i];
            feed.extra[i] = feed.extra[--kept];
            feed.extra[kept] = recalled;
        }
    }
    return feed.extra_count - MIN(kept, feed.fair_extra);
}

/* Each token that has come back pays for a slot that is owed, or is offered again. */
static void pass_on(size_t in_hand)
{
    /* More than were lent are of the build's own making. */
    if (feed.unread > tokens_lent())
        take_back(feed.unread - tokens_lent());
    in_hand = MIN(in_hand, tokens_lent() - MIN(feed.unread, tokens_lent()));
    size_t owed = slots_owed();
    if (owed > in_hand)
        in_hand += take_back(MIN(owed - in_hand, feed.unread));
    size_t paid = MIN(owed, in_hand);
    if (paid) {
        leave_line(); /* or the slot might be offered to us */
        feed.paid_ns = feed.now_ns;
    }
    return_slots(paid);
    offer(in_hand - paid);
}

static size_t spare_to_keep(void)
{
    if (feed.now_ns < feed.reserved_until_ns || feed.competition.returns_would_idle)
        return MAX_TOKENS;
    return !feed.competition.exists && !feed.is_in_cluster;
}

static void return_spare_slots(void)
{
    if (feed.now_ns < feed.unread_since_ns + (feed.competition.exists ? UNREAD_NS : UNWANTED_NS))
        return;
    size_t spare = feed.fewest_unread;
    if (spare)
        leave_line();
    if (spare > spare_to_keep()) {
        return_slots(take_back(MIN(spare - spare_to_keep(), feed.extra_count)));
        if (!feed.unread)
            back_off();
    }
    feed.unread_since_ns = feed.now_ns;
    feed.fewest_unread = feed.unread;
}

/* Warns of a tool that takes no tokens, and frees the slots of tokens that died with the build. */
static void compare_with_processes(void)
{
    if (feed.now_ns < feed.count_ns || (feed.has_warned && feed.stage == FEED_BUILDING))
        return;
    const struct job *job = feed.job;
    size_t in_use = 1 + tokens_lent() - MIN(feed.unread, tokens_lent());
    struct job_count count = count_jobs(&job->tree, in_use + UNCOUNTED_JOBS);
    in_use += feed.unread - MIN(tokens_count(job->pipes.offered), feed.unread);
    bool is_over = count.jobs > in_use + UNCOUNTED_JOBS;
    if (feed.stage != FEED_BUILDING) {
        if (count.processes && in_use > count.processes)
            return_slots(MIN(in_use - count.processes, feed.extra_count));
    } else if (is_over && feed.was_over) {
        cli_say(
            "the build runs %zu recipes on %zu slot%s of '%s': '%s' does not use the jobserver. "
            "Remove -j from make or ninja 1.13, and run any other tool under --take N instead",
            count.jobs, in_use, sb_plural(in_use), job->join.request.name,
            *count.busiest ? count.busiest : job->command[0]);
        feed.has_warned = true;
    }
    feed.count_every_ns = MIN(feed.count_every_ns + feed.count_every_ns / 2, LONGEST_COUNT_NS);
    feed.count_ns =
        feed.now_ns + (is_over && !feed.was_over ? FIRST_COUNT_NS : feed.count_every_ns);
    feed.was_over = is_over;
}

/* A lone build that has every slot need not wake the keeper at each read. */
static void listen_for_reads(void)
{
    bool wanted = could_hold_more();
    if (wanted == feed.hears_reads)
        return;
    fcntl(feed.job->pipes.offered, F_SETFL, O_NONBLOCK | (wanted ? O_ASYNC : 0));
    feed.hears_reads = wanted;
}

/*
 * Ninja takes its token back some microseconds after it has written it. Since Linux 6.12, a thread
 * with a short slice usually runs as soon as it is woken, and so gets there first.
 */
static void shorten_time_slice(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) < 0)
        return;
    attributes.runtime = SLICE_NS;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void step(const sigset_t *mask)
{
    const struct token_pipes *pipes = &feed.job->pipes;
    size_t owed = slots_owed();
    struct pollfd ready[] = {
        {.fd = pipes->returned, .events = POLLIN},
        {.fd = owed ? pipes->offered : -1, .events = POLLIN},
        {.fd = feed.request ? slotbag_request_fd(feed.request) : -1, .events = POLLIN}};
    sb_set_has_spare(feed.job->pool, feed.extra_count && feed.unread);
    /* Soon, if it has a token that others may want, or has just been reckoning with a waiter. */
    bool is_unsettled = feed.competition.exists &&
                        ((feed.extra_count && feed.unread > spare_to_keep()) ||
                         feed.competition_ns != feed.now_ns || feed.paid_ns == feed.now_ns);
    struct timespec timeout = sb_timespec(is_unsettled ? COMPETITOR_NS : CHECK_NS);
    ppoll(ready, SB_LENGTH(ready), &timeout, mask);

    size_t in_hand = ready[1].revents ? take_back(owed) : 0;
    size_t returned = ready[0].revents ? tokens_read(pipes->returned, MAX_TOKENS) : 0;
    feed.now_ns = sb_now_ns();
    check_fifo(returned);
    check_competition();
    pass_on(in_hand + returned);
    return_spare_slots();
    listen_for_reads();
    ask_for_more(ready[2].revents);
    compare_with_processes();
}

void token_feed_init(struct job *job)
{
    feed.job = job;
    feed.is_in_cluster = sb_pool_is_in_cluster(job->pool);
    offer(tokens_lent());
    borrow_free_slots();
}

void *token_feed_run(void *unused)
{
    sigaction(SIGIO, &(struct sigaction){.sa_handler = on_read}, NULL);
    fcntl(feed.job->pipes.offered, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, gettid()});
    shorten_time_slice();
    sigset_t mask;
    sigfillset(&mask);
    sigdelset(&mask, SIGIO);
    feed.unread_since_ns = feed.failed_read_ns = sb_now_ns();
    feed.count_every_ns = FIRST_COUNT_NS;
    feed.count_ns = feed.unread_since_ns + FIRST_COUNT_NS;
    feed.fair_extra = MAX_TOKENS;
    listen_for_reads();
    pthread_kill(pthread_self(), SIGIO); /* so the first step does not sleep */
    feed.awaits_signal = true;
    while (feed.stage == FEED_BUILDING)
        step(&mask);
    /* No more warnings, and whoever reads the job's errors waits for their end. */
    dup2(feed.job->pipes.returned, STDERR_FILENO);
    while (feed.stage == FEED_LEFTOVERS)
        step(&mask);
    leave_line();
    return unused;
}

void token_feed_set_stage(pthread_t feeder, enum feed_stage stage)
{
    feed.stage = stage;
    pthread_kill(feeder, SIGIO);
}

void token_feed_return_all(void)
{
    return_slots(feed.extra_count);
}

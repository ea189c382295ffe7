#include "daemon/pool/leftovers.h"

#include <signal.h>
#include <string.h>
#include <sys/pidfd.h>

#include "common/cleanup.h"
#include "daemon/pool/reclaim.h"
#include "daemon/store/store.h"

#define REST_PER_SEARCH 2 /* reading all of /proc takes at most a third of the loop's time */
#define SHOWN_FOR_NS SB_SECOND

/*
 * One living process is enough to keep the slots, so only one has a pidfd. That only brings the
 * news early: /proc decides, and the sweep asks too.
 */
struct leftovers {
    struct member *member;
    struct watcher pidfd;
    pid_t watched;
    struct timer search_again;
    int64_t searched_ns;
    size_t count;
    struct sb_descendant found[LEFTOVERS_LISTED];
};

static int64_t rest_until_ns;

static void on_pidfd(struct watcher *watcher)
{
    loop_close_watcher(watcher);
    settle_soon(CONTAINER_OF(watcher, struct leftovers, pidfd)->member);
}

static void on_search_again(struct timer *timer)
{
    settle_soon(CONTAINER_OF(timer, struct leftovers, search_again)->member);
}

static struct sb_job_search search_for(const struct member *member)
{
    return (struct sb_job_search){.mark = member->entry.job_mark,
                                  .uid = member->entry.uid,
                                  .since_ticks =
                                      process_identity(member->process.process)->start_ticks};
}

/* Without those that have gone since the last search. NULL if there is no memory. */
static struct leftovers *known_leftovers(struct member *member)
{
    if (!member->leftovers && (member->leftovers = malloc(sizeof(*member->leftovers))))
        *member->leftovers = (struct leftovers){.member = member,
                                                .pidfd = {.fd = -1, .on_ready = on_pidfd},
                                                .search_again.on_time = on_search_again};
    struct leftovers *known = member->leftovers;
    struct sb_job_search search = search_for(member);
    for (size_t i = known ? known->count : 0; i-- > 0;)
        if (!sb_job_search_one(&search, &known->found[i]))
            known->found[i] = known->found[--known->count];
    return known;
}

/* False if it is too soon, or the result is not certain. */
static bool search_anew(struct leftovers *known)
{
    int64_t began_ns = sb_now_ns();
    if (began_ns < rest_until_ns)
        return false;
    struct sb_job_search search = search_for(known->member);
    int count = sb_job_search_all(&search, known->found, LEFTOVERS_LISTED);
    known->count = count > 0 ? (size_t)count : 0;
    known->searched_ns = sb_now_ns();
    rest_until_ns = known->searched_ns + (known->searched_ns - began_ns) * REST_PER_SEARCH;
    return count >= 0;
}

static void watch_first(struct leftovers *known)
{
    if (known->watched == known->found[0].pid)
        return;
    loop_close_watcher(&known->pidfd);
    known->watched = known->found[0].pid;
    known->pidfd.fd = pidfd_open(known->watched, 0);
    struct sb_error ignored;
    if (known->pidfd.fd < 0)
        timer_start(&known->search_again, 0); /* it may have gone already */
    else if (descriptors_check(known->pidfd.fd, &ignored) < 0 || loop_watch(&known->pidfd) < 0)
        sb_close(&known->pidfd.fd);
}

bool leftovers_remain(struct member *member)
{
    struct leftovers *known = known_leftovers(member);
    if (!known)
        return true;
    if (!known->count && !search_anew(known)) {
        timer_start(&known->search_again, rest_until_ns - sb_now_ns());
        return true;
    }
    for (size_t i = 0; member->is_abandoned && i < known->count; i++)
        sb_descendant_signal(&known->found[i], SIGKILL);
    if (known->count)
        watch_first(known);
    return known->count;
}

size_t leftovers_list(struct member *member, struct sb_descendant found[LEFTOVERS_LISTED])
{
    const struct process *keeper = member->process.process;
    if (!member_is_job(member) || process_state(member_main_process(member)) < PROCESS_EXITED ||
        member_has_left(member))
        return 0;
    if (process_state(keeper) == PROCESS_RUNNING) {
        struct sb_job_tree tree = {process_identity(keeper)->pid, member->entry.job_mark, false};
        return tree.root && sb_proc_is_ours() ? sb_job_tree_list(&tree, found, LEFTOVERS_LISTED)
                                              : 0;
    }
    struct leftovers *known = member->entry.job_mark ? known_leftovers(member) : NULL;
    if (!known)
        return 0;
    if (sb_now_ns() - known->searched_ns > SHOWN_FOR_NS)
        search_anew(known);
    memcpy(found, known->found, known->count * sizeof(*found));
    return known->count;
}

void leftovers_forget(struct member *member)
{
    if (!member->leftovers)
        return;
    loop_close_watcher(&member->leftovers->pidfd);
    timer_stop(&member->leftovers->search_again);
    free(member->leftovers);
    member->leftovers = NULL;
}

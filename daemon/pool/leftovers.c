#include "daemon/pool/leftovers.h"

#include <signal.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/pidfd.h"
#include "daemon/os/descriptors.h"

#define REST_PER_SEARCH 2 /* reading all of /proc takes at most a third of the loop's time */
#define SHOWN_FOR_NS SB_SECOND

struct search_result {
    int64_t searched_ns;
    size_t count;
    struct sb_descendant found[LEFTOVERS_LISTED];
};

/*
 * One living process is enough to keep the slots, so only one has a pidfd. The pidfd only makes
 * its exit known sooner: /proc decides, and the sweep asks too.
 */
struct leftovers {
    struct sb_job_search search;
    struct watcher pidfd;
    pid_t watched;
    struct timer *on_change;
    struct search_result kept;
    struct search_result shown; /* apart, so that a status request never delays a reclaim */
};

static void on_pidfd(struct watcher *watcher)
{
    loop_close_watcher(watcher);
    timer_start(CONTAINER_OF(watcher, struct leftovers, pidfd)->on_change, 0);
}

struct leftovers *leftovers_new(struct sb_job_search search, struct timer *on_change)
{
    struct leftovers *known = malloc(sizeof(*known));
    if (known)
        *known = (struct leftovers){
            .search = search, .pidfd = {.fd = -1, .on_ready = on_pidfd}, .on_change = on_change};
    return known;
}

void leftovers_free(struct leftovers *known)
{
    if (known)
        loop_close_watcher(&known->pidfd);
    free(known);
}

static void drop_exited(struct leftovers *known, struct search_result *result)
{
    for (size_t i = result->count; i-- > 0;)
        if (!sb_job_search_one(&known->search, &result->found[i]))
            result->found[i] = result->found[--result->count];
}

/* False if it is too soon, or the result is not certain. */
static bool search_anew(struct leftovers *known, struct search_result *result, int64_t *next_ns)
{
    int64_t began_ns = sb_now_ns();
    if (began_ns < *next_ns)
        return false;
    int count = sb_job_search_all(&known->search, result->found, LEFTOVERS_LISTED);
    result->count = count > 0 ? (size_t)count : 0;
    result->searched_ns = sb_now_ns();
    *next_ns = result->searched_ns + (result->searched_ns - began_ns) * REST_PER_SEARCH;
    return count >= 0;
}

static void watch_first(struct leftovers *known)
{
    if (known->watched == known->kept.found[0].pid)
        return;
    loop_close_watcher(&known->pidfd);
    known->watched = known->kept.found[0].pid;
    known->pidfd.fd = pidfd_open(known->watched, 0);
    struct sb_error ignored;
    if (known->pidfd.fd < 0)
        timer_start(known->on_change, 0); /* it may have gone already */
    else if (descriptors_check(known->pidfd.fd, &ignored) < 0 || loop_watch(&known->pidfd) < 0)
        sb_close(&known->pidfd.fd);
}

bool leftovers_remain(struct leftovers *known, bool kill)
{
    static int64_t next_ns;
    struct search_result *kept = &known->kept;
    drop_exited(known, kept);
    if (!kept->count && !search_anew(known, kept, &next_ns)) {
        timer_start(known->on_change, next_ns - sb_now_ns());
        return true;
    }
    for (size_t i = 0; kill && i < kept->count; i++)
        sb_descendant_signal(&kept->found[i], SIGKILL);
    if (kept->count)
        watch_first(known);
    return kept->count;
}

size_t leftovers_list(struct leftovers *known, struct sb_descendant found[LEFTOVERS_LISTED])
{
    static int64_t next_ns;
    struct search_result *shown = &known->shown;
    if (known->kept.searched_ns > shown->searched_ns)
        *shown = known->kept;
    drop_exited(known, shown);
    if (sb_now_ns() - shown->searched_ns > SHOWN_FOR_NS)
        search_anew(known, shown, &next_ns);
    memcpy(found, shown->found, shown->count * sizeof(*found));
    return shown->count;
}

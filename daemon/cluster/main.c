/* slotbag-cluster, which the daemon starts for each pool in a cluster. helper.h has the protocol.
 */
#include <signal.h>
#include <sys/param.h>
#include <sys/prctl.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/values.h"
#include "daemon/cluster/claims.h"
#include "daemon/cluster/lease.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/listen.h"
#include "daemon/cluster/login.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/recovery.h"
#include "daemon/cluster/requests.h"
#include "daemon/cluster/session.h"
#include "daemon/cluster/shared_tasks.h"
#include "daemon/cluster/text.h"
#include "daemon/os/privileges.h"

#define EXIT_USAGE 2
#define FIRST_RETRY_NS (20 * SB_MS)
#define LAST_RETRY_NS SB_SECOND
#define WATCH_PATIENCE_NS (2 * SB_SECOND)
#define ENDING_NS SB_SECOND
#define FLUSH_NS (5 * SB_MS)

static struct login login;
static struct helper the_helper = {.channel.fd = STDIN_FILENO, .self = NO_HOST};

static void on_mirror_change(struct etcd_mirror *mirror)
{
    (void)mirror;
    the_helper.is_view_old = true;
}

static void list_again(struct helper *helper)
{
    struct etcd_mirror *mirror = &helper->mirror;
    /* A restored etcd counts its revisions anew. What is still under way is conditional. */
    if (helper->write)
        etcd_cancel(helper->write);
    helper->write = NULL;
    helper->written_revision = 0;
    if (login_read_files(&login, &mirror->error) == 0)
        etcd_mirror_start(mirror);
    else
        mirror->outcome = ETCD_REFUSED;
}

static void keep_mirror(struct helper *helper)
{
    static int64_t delay_ns;
    static int64_t next_ns;
    struct etcd_mirror *mirror = &helper->mirror;
    if (mirror->is_current && helper->now_ns > next_ns + LAST_RETRY_NS)
        delay_ns = 0;
    bool lags = mirror->is_current && !helper->write &&
                mirror->revision < helper->written_revision &&
                has_come(helper, helper->written_ns + WATCH_PATIENCE_NS);
    if (!lags && (!etcd_mirror_has_failed(mirror) || !has_come(helper, next_ns)))
        return;
    delay_ns = MIN(MAX(2 * delay_ns, FIRST_RETRY_NS), LAST_RETRY_NS);
    next_ns = helper->now_ns + delay_ns;
    has_come(helper, next_ns);
    list_again(helper);
}

static void update_view(struct helper *helper)
{
    if (helper->view.listings != helper->mirror.listings)
        helper->definition_revision = 0;
    view_update(&helper->view, &helper->mirror, &helper->definition, helper->now_ns);
    helper->self = view_find(&helper->view, helper->start.host_id);
    helper->is_view_old = false;
}

static struct cluster_state present_state(const struct helper *helper, bool has_joined)
{
    const struct trouble troubles[] = {{helper->mirror.outcome, helper->mirror.error},
                                       helper->lease_trouble,
                                       helper->write_trouble};
    struct cluster_state state = {.state = has_joined ? CLUSTER_JOINED : CLUSTER_JOINING};
    for (size_t i = 0; i < SB_LENGTH(troubles); i++) {
        if (troubles[i].outcome == ETCD_DONE)
            continue;
        state.state = troubles[i].outcome == ETCD_REFUSED ? CLUSTER_REFUSED : CLUSTER_UNREACHABLE;
        snprintf(state.why.text, sizeof(state.why.text), "%s", troubles[i].error.text);
        return state;
    }
    return *helper->obstacle.why.text ? helper->obstacle : state;
}

static void tell_state(struct helper *helper, bool has_joined)
{
    /* A new session, as for another host_timeout, takes a moment and is not news. */
    struct cluster_state state =
        present_state(helper, has_joined || helper->state.state == CLUSTER_JOINED);
    bool is_news =
        state.state != helper->state.state || strcmp(state.why.text, helper->state.why.text) != 0;
    tell_hosts(helper, is_news);
    helper->state = state;
    if (is_news)
        tell(helper, CLUSTER_STATE, &state, sizeof(state));
}

/* True if the view and the definition can be acted on. */
static bool prepare(struct helper *helper)
{
    helper->is_in_session = false;
    if (!helper->mirror.is_current)
        return false;
    if (helper->is_view_old)
        update_view(helper);
    helper->is_view_partial = !recovery_check(helper);
    if (helper->is_view_partial || !follow_definition(helper)) {
        helper->lease.is_reconciled = false;
        return false;
    }
    if (!requests_include_leaving(helper))
        keep_session(helper);
    if (helper->is_in_session) {
        int64_t session = helper->memory.session;
        recovery_remember(helper);
        tell_memory(helper, session != helper->memory.session);
        helper->lease.is_reconciled = claims_reconcile(helper);
    }
    return true;
}

/* Everything follows from the mirror and from what the daemon has said, whatever came before. */
static void act(struct helper *helper)
{
    helper->obstacle = (struct cluster_state){0};
    keep_mirror(helper);
    bool is_ready = prepare(helper);
    if (!helper->is_ending) {
        if (!helper->has_left)
            lease_keep(helper);
        requests_serve(helper, is_ready);
    }
    if (helper->is_in_session && !helper->is_ending) {
        answer_questions(helper);
        do_shared_tasks(helper);
    }
    bool has_joined =
        helper->is_in_session && helper->lease.is_reconciled && lease_is_settled(helper);
    if (has_joined && !helper->view.is_recovering) {
        claims_adopt(helper);
        claims_move(helper);
    } else {
        claims_stay(helper);
    }
    if (can_write(helper)) /* so it has no more need of the write that failed */
        helper->write_trouble = (struct trouble){0};
    tell_state(helper, has_joined);
}

static void await_event(struct helper *helper)
{
    if (cluster_has_unsent(&helper->channel) && cluster_flush(&helper->channel) == 0)
        has_come(helper, helper->now_ns + FLUSH_NS);
    etcd_wait(helper->etcd, helper->is_ending ? -1 : helper->channel.fd,
              sb_ms_until(helper->wake_ns));
    helper->now_ns = sb_now_ns();
    helper->wake_ns = helper->now_ns + 60 * SB_SECOND;
}

/* It begins no session now, so its successor can fence it out at any moment. */
static void finish(struct helper *helper)
{
    int64_t end_ns = helper->now_ns + ENDING_NS;
    for (act(helper); helper->is_in_session && !can_write(helper) && !has_come(helper, end_ns);
         act(helper))
        await_event(helper);
    if (helper->held_count && !helper->has_left)
        return;
    for (lease_revoke(helper); helper->lease.call && !has_come(helper, end_ns);)
        await_event(helper);
}

/* The daemon would only start it again, so it stays, and says why it cannot work. */
static void refuse(struct helper *helper, const struct sb_error *error)
{
    set_obstacle(helper, CLUSTER_REFUSED, "%s", error->text);
    tell_state(helper, false);
    for (char ignored[256]; read(helper->channel.fd, ignored, sizeof(ignored)) > 0;) {
    }
}

/* Its argument is the pool's name, which is there only for process lists. */
int main(void)
{
    struct helper *helper = &the_helper;
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGPIPE, SIG_IGN);
    struct sb_error error;
    int rc = listen_for_start(helper, &login.settings, &error);
    if (rc == -EPROTO) {
        fprintf(stderr, "%s\n", error.text);
        return EXIT_USAGE;
    }
    if (rc < 0 || privileges_drop(helper->start.user, &error) < 0 ||
        login_open(&login, &helper->etcd, &error) < 0) {
        refuse(helper, &error);
        return EXIT_FAILURE;
    }
    helper->id = random_id();
    helper->kind = helper->definition.head.kind;
    helper->address = sb_value_hash(login.settings.text[SB_SET_CLUSTER]);
    helper->mirror = (struct etcd_mirror){
        .etcd = helper->etcd,
        .prefix = formatted("%s/%s/", login.address.prefix, helper->start.pool),
        .on_change = on_mirror_change};
    helper->now_ns = sb_now_ns();
    helper->wake_ns = helper->now_ns + SB_SECOND;
    /*
     * The socket is read between hearing from etcd and acting. So a write that begins a session is
     * conditional on what etcd held before any successor was started, however long this is stopped.
     */
    for (listen_to_daemon(helper); !helper->is_ending; listen_to_daemon(helper)) {
        act(helper);
        await_event(helper);
    }
    finish(helper);
    return EXIT_SUCCESS;
}

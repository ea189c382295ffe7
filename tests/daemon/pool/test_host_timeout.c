/* A host that is cut off from etcd has stopped using its slots when another host gets them. */
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>

#include "shm/bag_ops.h"
#include "shm/deadline.h"
#include "tests/support/cluster.h"
#include "tests/support/connections.h"
#include "tests/support/container.h"
#include "tests/support/daemon.h"
#include "tests/support/history.h"
#include "tests/support/token_commands.h"

#define TIMEOUT "host_timeout=4s"
#define TIMEOUT_NS (4 * SB_SECOND)
#define REASON "has not reached etcd in time for host_timeout"
#define MAX_RELAYED 512

static struct etcd_servers *etcd;
static struct etcd_servers by_proxy; /* the same server */
static pid_t proxy;                  /* stopping it cuts those hosts off */

/* Each odd descriptor is relayed to the next, and back. The first is the listener. */
static _Noreturn void relay(int listener, const struct server_address *server)
{
    static struct pollfd fds[1 + MAX_RELAYED];
    static char bytes[65536];
    fds[0] = (struct pollfd){.fd = listener, .events = POLLIN};
    for (nfds_t count = 1;;) {
        poll(fds, count, -1);
        for (nfds_t i = 1; i < count; i++) {
            struct pollfd *other = &fds[i % 2 ? i + 1 : i - 1];
            if (fds[i].fd < 0 || !fds[i].revents)
                continue;
            ssize_t length = read(fds[i].fd, bytes, sizeof(bytes));
            if (length > 0 && send(other->fd, bytes, (size_t)length, MSG_NOSIGNAL) == length)
                continue;
            sb_close(&fds[i].fd);
            sb_close(&other->fd);
        }
        if (!fds[0].revents)
            continue;
        nfds_t pair = 1;
        while (pair < count && fds[pair].fd >= 0)
            pair += 2;
        assert_true(pair < MAX_RELAYED);
        count += pair == count ? 2 : 0;
        fds[pair] = (struct pollfd){.fd = accept(listener, NULL, NULL), .events = POLLIN};
        fds[pair + 1] = (struct pollfd){.fd = connect_to(server), .events = POLLIN};
    }
}

static void start_etcd_and_proxy(void)
{
    setenv("SLOTBAG_BPF", "off", true); /* many daemons, and nothing here depends on probes */
    etcd = start_etcd((struct etcd_server_options){0});
    struct server_address own = reserve_address(AF_INET);
    struct server_address server = own;
    ((struct sockaddr_in *)&server.sockaddr)->sin_port =
        htons((uint16_t)strtoul(strchr(etcd->endpoints[0], ':') + 1, NULL, 10));
    SB_AUTO_CLOSE int listener = listen_at(&own);
    if ((proxy = fork_child()) == 0)
        relay(listener, &server);
    by_proxy = *etcd;
    by_proxy.setting = format("cluster=etcd://127.0.0.1:%u", own.port);
}

static const struct scenario {
    const char *host;
    enum {
        DAEMON_RUNS,
        DAEMON_CRASHES,
        DAEMON_STAYS_DEAD,
        DAEMON_IS_STOPPED
    } daemon;
    bool is_stopped; /* the holder, or a job's keeper */
    bool has_own_clock;
    bool is_job;
} scenarios[] = {
    {"running", DAEMON_RUNS, false, false, false},
    {"stopped-holder", DAEMON_RUNS, .is_stopped = true},
    {"crashed", DAEMON_CRASHES, false, false, false},
    {"dead", DAEMON_STAYS_DEAD, false, false, false},
    {"stopped-daemon", DAEMON_IS_STOPPED, .has_own_clock = true},
    {"job", DAEMON_RUNS, .is_stopped = true, .is_job = true},
    {"job-alone", DAEMON_IS_STOPPED, .is_stopped = true, .is_job = true},
};

struct user {
    pid_t pid;    /* of the process that uses the slot */
    pid_t member; /* the same, or its keeper */
    pid_t daemon;
    uint32_t index;
    const char *value;
};

static struct user start_job(const char *host)
{
    const char *path = sandbox_path(format("%s.job", host));
    struct program job =
        START(built("bin/slotbag"), "run", "p", "--", "sh", "-c",
              "setsid sleep 600 & echo $! $SLOTBAG_INDEX $SLOTBAG_VALUE > \"$0\"; wait", path);
    AWAIT_TEXT(path, "\n");
    char *rest = read_file(path);
    struct user user = {.member = child_of(job.pid, 0)};
    user.pid = (pid_t)strtol(rest, &rest, 10);
    user.index = (uint32_t)strtoul(rest, &rest, 10);
    user.value = strtok(rest, " \n");
    return user;
}

static struct user start_member(bool has_own_clock)
{
    struct child child = has_own_clock ? child_in(CLONE_NEWTIME) : child_start(NULL);
    EXPECT_STEP(child, step_open, "p");
    struct step_result got = EXPECT_STEP(child, step_borrow, DEADLINE_MS);
    return (struct user){child.pid, child.pid, 0, got.index, format("%s", got.value)};
}

static void disable(const struct scenario *scenario, const struct user *user)
{
    on_host(scenario->host);
    if (scenario->is_stopped)
        stop_process(user->member);
    if (scenario->daemon == DAEMON_STAYS_DEAD)
        supervise_daemon();
    if (scenario->daemon == DAEMON_IS_STOPPED)
        stop_process(user->daemon);
    else if (scenario->daemon != DAEMON_RUNS)
        kill_process(user->daemon);
}

/* Gives the users, each of which has one slot on a host of its own. The host "far" has none. */
static struct user *cut_off_hosts(size_t count, const char *const settings[])
{
    static struct user users[SB_LENGTH(scenarios)];
    start_etcd_and_proxy();
    succeeded(create_on_host("far", etcd, settings));
    for (size_t i = 0; i < count; i++) {
        succeeded(create_on_host(scenarios[i].host, &by_proxy, settings));
        users[i] = scenarios[i].is_job ? start_job(scenarios[i].host)
                                       : start_member(scenarios[i].has_own_clock);
        users[i].daemon = daemon_pid();
    }
    for (size_t i = 0; i < count; i++)
        assert_false(has_exited(users[i].pid));
    stop_process(proxy);
    for (size_t i = 0; i < count; i++)
        disable(&scenarios[i], &users[i]);
    on_host("far");
    return users;
}

#define SETTINGS(...) ((const char *const[]){TIMEOUT, __VA_ARGS__, NULL})

/* The far host borrows every slot, and as it gets each, its old user must have finished with it. */
static void expect_each_ended_first(const struct user users[], bool by_value)
{
    struct slotbag *far = open_pool("p");
    for (size_t taken = 0; taken < SB_LENGTH(scenarios); taken++) {
        struct slotbag_lease lease = borrowed(far);
        size_t i = 0;
        while (i < SB_LENGTH(scenarios) && (by_value ? strcmp(users[i].value, lease.value) != 0
                                                     : users[i].index != lease.index))
            i++;
        assert_true(i < SB_LENGTH(scenarios));
        bool is_destroyed = users[i].value[0] == '/' && !exists(users[i].value);
        if (!has_exited(users[i].pid) && !is_destroyed)
            fail_msg("the host '%s' still uses its slot", scenarios[i].host);
    }
}

static void test_counts(void **state)
{
    (void)state;
    expect_each_ended_first(cut_off_hosts(SB_LENGTH(scenarios), SETTINGS("slots=7")), false);
    on_host("running");
    EXPECT_LOG("past host_timeout, so it is killed");
    on_host("job");
    await_job(0, "host_timeout");
}

static void test_given_tokens(void **state)
{
    (void)state;
    expect_each_ended_first(cut_off_hosts(SB_LENGTH(scenarios), SETTINGS("values=a,b,c,d,e,f,g")),
                            true);
}

static void test_made_tokens(void **state)
{
    (void)state;
    const struct user *users =
        cut_off_hosts(SB_LENGTH(scenarios), SETTINGS("slots=7", MAKE, DESTROY));
    expect_each_ended_first(users, false);
    for (size_t i = 0; i < SB_LENGTH(scenarios); i++)
        if (scenarios[i].daemon == DAEMON_RUNS)
            assert_true(!exists(users[i].value) && !has_exited(users[i].pid));
}

static void test_connections(void **state)
{
    (void)state;
    enum {
        HOSTS = 5
    }; /* jobs have no use for them */
    struct mock *server = echo_server();
    const struct user *users =
        cut_off_hosts(HOSTS, SETTINGS("slots=5", pool_server.setting, PATIENT));
    struct slotbag *far = open_pool("p");
    for (int i = 0; i < HOSTS; i++)
        assert_true(echoes(borrowed(far).fd));
    assert_int_equal(server->most_live, HOSTS);
    for (int i = 0; i < HOSTS; i++)
        assert_false(has_exited(users[i].pid));
}

static void test_the_holder_of_a_token_that_cannot_be_destroyed_is_killed(void **state)
{
    (void)state;
    create_flag("destroy.fails");
    const struct user *users = cut_off_hosts(2, SETTINGS("slots=2", MAKE, DESTROY));
    struct slotbag *far = open_pool("p");
    borrowed(far);
    borrowed(far);
    assert_true(has_exited(users[0].pid) && has_exited(users[1].pid));
    remove_flag("destroy.fails");
}

static void test_a_host_closes_its_idle_connections_and_goes_on_when_it_is_back(void **state)
{
    (void)state;
    struct mock *server = echo_server();
    start_etcd_and_proxy();
    JOIN_CLUSTER("near", &by_proxy, TIMEOUT, "slots=1", pool_server.setting, PATIENT);
    struct child member = member_with_copies(1);
    EVENTUALLY(server->accepted == 1);
    stop_process(proxy);
    EVENTUALLY(server->live == 0);
    ASSERT_CONTAINS(child_do(member, step_borrow, 0).errmsg, REASON);
    member = child_in_line("p", step_borrow, -1);
    EVENTUALLY(!*succeeded(ETCDCTL(etcd, "get", "--prefix", "/slotbag/p/alive/")).out);
    assert_int_equal(server->accepted, 1);

    continue_process(proxy);

    EXPECT_DONE(member);
    EXPECT_STEP(member, step_echo, 0);
}

/* Until renewals have carried the host well past the deadline that it has now. */
static void outlast_deadline(const struct sb_bag *bag)
{
    int64_t due_ns = sb_deadline_due_ns(bag, SB_MEMBERS_END_LEASES);
    EVENTUALLY(sb_deadline_due_ns(bag, SB_MEMBERS_END_LEASES) > due_ns + TIMEOUT_NS);
}

static void test_neither_a_crash_of_the_daemon_nor_destroy_costs_a_lease(void **state)
{
    (void)state;
    start_etcd_and_proxy();
    JOIN_CLUSTER("near", &by_proxy, TIMEOUT, "slots=2");
    struct sb_bag bag = map_segment("p");
    struct user users[] = {start_job("near"), start_member(false)};
    stop_process(users[1].pid);

    kill_process(daemon_pid());
    outlast_deadline(&bag);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    outlast_deadline(&bag);

    assert_false(has_exited(users[0].pid) || has_exited(users[1].pid));
    stop_process(proxy);
    EVENTUALLY(has_exited(users[0].pid) && has_exited(users[1].pid));
}

static void test_a_lease_from_before_the_setting_keeps_its_host_from_timing_out(void **state)
{
    (void)state;
    start_etcd_and_proxy();
    JOIN_CLUSTER("near", &by_proxy, "slots=2");
    struct sb_bag bag = map_segment("p");
    struct child old = holder("p", 1);

    succeeded(SLOTBAG("set", "p", "--host-timeout", "4s"));

    EVENTUALLY(sb_rules(&bag) & SB_RULES_DEADLINE_IS_NEW);
    let_daemon_sweep();
    const char *obeys = "4000000000";
    assert_null(strstr(ETCDCTL(etcd, "get", "--prefix", "/slotbag/p/hosts/").out, obeys));
    EXPECT_STEP(old, step_borrow, DEADLINE_MS);
    EVENTUALLY(strstr(ETCDCTL(etcd, "get", "--prefix", "/slotbag/p/hosts/").out, obeys));
    EVENTUALLY(!(sb_rules(&bag) & SB_RULES_DEADLINE_IS_NEW));
    stop_process(daemon_pid());
    EVENTUALLY(has_exited(old.pid));
}

static void test_unset_ends_the_deadline(void **state)
{
    (void)state;
    start_etcd_and_proxy();
    JOIN_CLUSTER("near", &by_proxy, TIMEOUT, "slots=2");
    struct sb_bag bag = map_segment("p");
    struct child member = holder("p", 1);
    assert_true(sb_has_deadline(&bag));
    succeeded(SLOTBAG("set", "p", "--unset", "host_timeout"));
    EVENTUALLY(!sb_has_deadline(&bag));
    EXPECT_STEP(member, step_borrow, DEADLINE_MS);
}

static int step_export(struct child_state *state, long ticket)
{
    return slotbag_export(state->pool, &state->leases[--state->held], (void *)ticket);
}

static void test_a_ticket_does_not_outlive_the_deadline(void **state)
{
    (void)state;
    struct slotbag_ticket *tickets = shared_memory(2 * sizeof(*tickets));
    start_etcd_and_proxy();
    JOIN_CLUSTER("far", etcd, TIMEOUT, "slots=2", "handoff_timeout=0");
    JOIN_CLUSTER("near", &by_proxy, TIMEOUT, "slots=2", "handoff_timeout=0");
    struct sb_bag bag = map_segment("p");
    struct child exporters[] = {holder("p", 1), holder("p", 1)};
    for (int i = 0; i < 2; i++)
        EXPECT_STEP(exporters[i], step_export, &tickets[i]);
    kill_process(exporters[1].pid);
    struct slotbag *near = open_pool("p");
    stop_process(proxy);
    on_host("far");
    holder("p", 2);

    continue_process(proxy);

    EVENTUALLY(!sb_deadline_has_passed(&bag, SB_STOP_LENDING));
    for (int i = 0; i < 2; i++)
        EXPECT_ERROR(slotbag_import(near, &tickets[i], &(struct slotbag_lease){0}), -ESTALE,
                     "took it back");
    assert_false(has_exited(exporters[0].pid));
}

/* It would wipe what another host's holder is using. */
static void test_no_command_works_on_a_given_token_past_the_deadline(void **state)
{
    (void)state;
    start_etcd_and_proxy();
    JOIN_CLUSTER("near", &by_proxy, TIMEOUT, "values=x,y", RESET, "command_timeout=1h");
    struct sb_bag bag = map_segment("p");
    struct child member = holder("p", 2);
    remove_flag("reset.runs");
    create_flag("reset.shut");
    EXPECT_STEP(member, step_return, 0);
    pid_t reset = first_run_of("reset");

    stop_process(proxy);

    EVENTUALLY(has_exited(member.pid) && has_exited(reset));
    EVENTUALLY(sb_count_usage(&bag).held == 0);
    restart_daemon();
    let_daemon_sweep();
    assert_int_equal(runs_of("reset"), 1);
    remove_flag("reset.shut");
    continue_process(proxy);
    holder("p", 2);
    assert_int_equal(runs_of("reset"), 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_counts),
        TEST(test_given_tokens),
        TOKEN_TEST(test_made_tokens),
        TEST(test_connections),
        TOKEN_TEST(test_the_holder_of_a_token_that_cannot_be_destroyed_is_killed),
        TEST(test_a_host_closes_its_idle_connections_and_goes_on_when_it_is_back),
        TEST(test_neither_a_crash_of_the_daemon_nor_destroy_costs_a_lease),
        TEST(test_a_lease_from_before_the_setting_keeps_its_host_from_timing_out),
        TEST(test_unset_ends_the_deadline),
        TEST(test_a_ticket_does_not_outlive_the_deadline),
        TOKEN_TEST(test_no_command_works_on_a_given_token_past_the_deadline),
    };
    return RUN_ONCE(tests);
}

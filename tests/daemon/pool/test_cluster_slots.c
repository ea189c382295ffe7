/* Each kind of slot, and each way to ask for one, when the slots are on another host. */
#include "shm/bag_ops.h"
#include "tests/support/cluster.h"
#include "tests/support/connections.h"
#include "tests/support/token_commands.h"

static struct etcd_servers *etcd;

#define TWO_HOSTS(...)                                                                             \
    (etcd = start_etcd((struct etcd_server_options){0}), JOIN_CLUSTER("b", etcd, __VA_ARGS__),     \
     JOIN_CLUSTER("a", etcd, __VA_ARGS__))

static struct child holder_on(const char *host, size_t slots)
{
    on_host(host);
    return holder("p", slots);
}

static struct child waiter_on(const char *host, size_t slots)
{
    on_host(host);
    return waiter("p", slots);
}

static int step_pick(struct child_state *state, long value)
{
    const char *const values[] = {(const char *)value, NULL};
    return slotbag_borrow_values(state->pool, values, 1, -1, &state->leases[state->held++]);
}

static struct child picker_on(const char *host, const char *value)
{
    on_host(host);
    struct child child = child_start("p");
    child_begin(child, step_pick, (long)value);
    return child;
}

static void test_a_held_slot_moves_only_when_it_is_returned(void **state)
{
    (void)state;
    TWO_HOSTS("values=x");
    struct child first = holder_on("a", 1);
    struct child second = waiter_on("b", 1);
    expect_timeout_for(open_pool("p"), "this host has 0 of the cluster's 1; a has 1");
    assert_false(child_is_done(second));

    EXPECT_STEP(first, step_return, 0);
    assert_string_equal(EXPECT_DONE(second).value, "x");

    child_begin(first, step_borrow, -1);
    kill_process(second.pid);
    assert_string_equal(EXPECT_DONE(first).value, "x");
}

static int step_cycle(struct child_state *state, long times)
{
    struct slotbag_lease lease;
    int rc = 0;
    while (rc == 0 && times-- && (rc = slotbag_borrow(state->pool, -1, &lease)) == 0)
        rc = slotbag_return(state->pool, &lease);
    return rc;
}

/* Keeps its host's demand up, until another has taken the slots for good. */
static int step_cycle_pairs(struct child_state *state, long unused)
{
    int rc = 0;
    while (rc == 0 && (rc = step_return_all(state, unused)) == 0)
        rc = step_borrow_many(state, 2);
    return rc;
}

static void test_a_biased_slot_moves(void **state)
{
    (void)state;
    setenv("SLOTBAG_BIAS", "always", true);
    TWO_HOSTS("slots=1");
    struct child owner = child_start("p");
    unsetenv("SLOTBAG_BIAS");
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(child_do(owner, step_cycle, 100).rc == 0 &&
               sb_word_state(*sb_word_at(&bag, 0)) == SB_BIASED);

    holder_on("b", 1);

    assert_int_equal(child_do(owner, step_borrow, 0).rc, -EAGAIN);
}

static void test_a_borrower_that_does_not_wait_gets_a_slot_by_asking_again(void **state)
{
    (void)state;
    TWO_HOSTS("slots=2");
    EXPECT_STEP(holder_on("a", 2), step_return_all, 0);
    on_host("b");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[2];

    EVENTUALLY(slotbag_borrow_many(pool, 2, 0, leases) == 0);
}

/* As a busy server that sheds load: it is always being refused, and its slot is hardly ever idle.
 */
static int step_poll_for_ever(struct child_state *state, long unused)
{
    for (;;) {
        while (step_borrow(state, 0) == 0) {
        }
        if (!state->held)
            continue;
        usleep(2000);
        step_return_all(state, unused);
    }
    return 0;
}

static void test_borrowers_that_do_not_wait_starve_no_other_host(void **state)
{
    (void)state;
    TWO_HOSTS("slots=2");
    JOIN_CLUSTER("c", etcd, "slots=2");
    holder_on("c", 1);
    on_host("a");
    struct sb_bag bag = map_segment("p");
    child_begin(child_start("p"), step_poll_for_ever, 0);
    on_host("b");
    struct child patient = child_start("p");

    for (int turn = 0; turn < 3; turn++) {
        EVENTUALLY(sb_read_word(&bag, 0).is_out || sb_read_word(&bag, 1).is_out);
        EXPECT_STEP(patient, step_cycle, 1);
    }
}

static void test_a_pollable_request_brings_a_slot(void **state)
{
    (void)state;
    TWO_HOSTS("slots=1");
    struct slotbag_request *request = NULL;
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_request_borrow(open_pool("p"), 1, &request));

    int rc = -EAGAIN;
    while (rc == -EAGAIN && becomes_readable(slotbag_request_fd(request)))
        rc = slotbag_request_finish(request, &lease);

    ASSERT_OK(rc);
    slotbag_request_close(request);
}

static void test_a_request_for_several_lets_others_by_and_is_served(void **state)
{
    (void)state;
    TWO_HOSTS("slots=3");
    struct child far = holder_on("b", 1);
    struct child all = waiter_on("a", 3);

    EXPECT_STEP(child_start("p"), step_cycle, 3);

    assert_false(child_is_done(all));
    EXPECT_STEP(far, step_return, 0);
    EXPECT_DONE(all);
}

static void test_requests_for_all_on_two_hosts_take_turns(void **state)
{
    (void)state;
    TWO_HOSTS("slots=4");
    struct child halves[] = {holder_on("a", 2), holder_on("b", 2)};
    struct child wholes[] = {waiter_on("a", 4), waiter_on("b", 4)};

    EXPECT_STEP(halves[0], step_return_all, 0);
    EXPECT_STEP(halves[1], step_return_all, 0);

    EVENTUALLY(child_is_done(wholes[0]) || child_is_done(wholes[1]));
    int first = child_is_done(wholes[1]);
    EXPECT_DONE(wholes[first]);
    assert_false(child_is_done(wholes[!first]));
    EXPECT_STEP(wholes[first], step_return_all, 0);
    EXPECT_DONE(wholes[!first]);
}

static void test_an_inner_job_goes_before_another_hosts_request_for_several(void **state)
{
    (void)state;
    TWO_HOSTS("slots=2");
    const char *slotbag = built("bin/slotbag");
    struct program outer =
        START(slotbag, "run", "p", "--", "sh", "-c",
              "touch $1/in; until test -e $1/go; do sleep 0.01; done; $0 run p -- true", slotbag,
              sandbox_root());
    EVENTUALLY(exists(sandbox_path("in")));
    struct child all = waiter_on("b", 2);
    EVENTUALLY(strstr(ETCDCTL(etcd, "get", "--prefix", "/slotbag/p/demand/").out, "\"need\":2"));

    write_file(sandbox_path("go"), "");

    EXPECT_DONE(all);
    succeeded(program_finish(outer));
}

/* The daemon may look just when the waiter has the slot and has yet to leave the line. */
static void test_a_waiter_that_is_being_served_brings_no_second_slot(void **state)
{
    (void)state;
    TWO_HOSTS("slots=64");
    struct child member = child_start("p");
    for (int held = 1; held <= 16; held++) {
        EXPECT_STEP(member, step_borrow, -1);
        succeeded(SLOTBAG("resume", "p")); /* whatever the helper was writing is written */
        assert_int_equal(pool_number("p", "free"), 0);
    }
}

static void check_picks(const char *setting)
{
    TWO_HOSTS(setting);
    struct child owner = picker_on("a", "1");
    EXPECT_DONE(owner);
    struct child blocked = picker_on("b", "1");

    assert_int_equal(EXPECT_DONE(picker_on("b", "2")).index, 2);

    assert_false(child_is_done(blocked));
    EXPECT_STEP(owner, step_return, 0);
    assert_int_equal(EXPECT_DONE(blocked).index, 1);
}

static void test_picked_values_move(void **state)
{
    (void)state;
    check_picks("values=0-3");
}

static void test_picked_numbers_move(void **state)
{
    (void)state;
    check_picks("slots=4");
}

static void test_waiters_for_what_is_drained_hold_up_no_other(void **state)
{
    (void)state;
    TWO_HOSTS("values=x,y,z");
    succeeded(SLOTBAG("drain", "p", "x"));
    struct sb_bag bag = map_segment("p");
    picker_on("a", "x");
    EVENTUALLY(waiters_in(&bag) == 1);
    waiter_on("a", 3);
    struct child far = holder_on("b", 2);
    struct child pair = waiter_on("a", 2);

    child_begin(far, step_cycle_pairs, 0);

    EXPECT_DONE(pair);
}

static void test_a_values_shares_are_the_total_for_all_hosts(void **state)
{
    (void)state;
    TWO_HOSTS("values=x,x,y");
    struct child first = picker_on("a", "x");
    EXPECT_DONE(first);
    EXPECT_DONE(picker_on("b", "x"));
    struct child two_values = waiter_on("a", 2);
    let_daemon_sweep();
    assert_false(child_is_done(two_values));

    EXPECT_STEP(first, step_return, 0);

    EXPECT_DONE(two_values);
    on_host("b");
    expect_timeout_for(open_pool("p"), "a has 2");
}

static void test_a_waiter_at_its_users_cap_takes_nothing_from_other_hosts(void **state)
{
    (void)state;
    TWO_HOSTS("slots=3", "max_per_user=1", "fair=users");
    struct child first = holder_on("a", 1);
    struct child capped = waiter_on("a", 1);
    holder_on("b", 1);
    let_daemon_sweep();

    assert_int_equal(
        count_of(ETCDCTL(etcd, "get", "--prefix", "/slotbag/p/claims/").out, "/claims/"), 2);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(capped);
}

static void test_a_stopped_waiter_keeps_no_slot_from_other_hosts(void **state)
{
    (void)state;
    TWO_HOSTS("slots=1");
    struct child first = holder_on("a", 1);
    struct child stopped = waiter_on("b", 1);
    stop_process(stopped.pid);
    struct sb_bag bag = map_segment("p");
    EXPECT_STEP(first, step_return, 0);
    EVENTUALLY(sb_read_word(&bag, 0).state != SB_PARKED);

    EXPECT_STEP(first, step_cycle, 1);

    continue_process(stopped.pid);
    EXPECT_DONE(stopped);
}

static void test_a_build_gets_slots_from_other_hosts(void **state)
{
    (void)state;
    TWO_HOSTS("slots=2");
    EXPECT_STEP(holder_on("b", 2), step_return_all, 0);
    on_host("a");
    /* Each target waits for the other to start. */
    write_file(sandbox_path("Makefile"),
               "all: x y\nx y:\n\ttouch $@; until test -e x -a -e y; do sleep 0.01; done\n");

    succeeded(SLOTBAG("run", "p", "--jobserver", "--", "env", "-u", "MAKELEVEL", "make", "-C",
                      sandbox_root()));
}

static void test_a_builds_spare_slot_goes_to_another_host(void **state)
{
    (void)state;
    TWO_HOSTS("slots=4");
    struct child other = holder_on("b", 2);
    on_host("a");
    START(built("bin/slotbag"), "run", "p", "--jobserver", "--", "sleep", "100");
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(sb_count_usage(&bag).held == 2);

    EVENTUALLY(sb_count_usage(&bag).held == 1);
    EXPECT_STEP(other, step_borrow, DEADLINE_MS);
}

static void test_a_token_is_destroyed_before_another_host_makes_one(void **state)
{
    (void)state;
    TWO_HOSTS("slots=1", MAKE, DESTROY);
    const char *old = use_once(open_pool("p"));
    create_flag("destroy.shut");

    struct child next = waiter_on("b", 1);
    EVENTUALLY(runs_of("destroy") == 1);
    let_daemon_sweep();
    assert_int_equal(runs_of("create"), 1);
    remove_flag("destroy.shut");

    EXPECT_DONE(next);
    assert_false(exists(old));
    assert_int_equal(tokens_in_existence(), 1);
}

static void test_only_the_host_that_has_a_given_token_resets_it(void **state)
{
    (void)state;
    TWO_HOSTS("values=x", RESET);
    struct child first = holder_on("a", 1);
    assert_int_equal(runs_of("reset"), 1);
    struct child next = waiter_on("b", 1);
    create_flag("reset.shut");

    EXPECT_STEP(first, step_return, 0);
    EVENTUALLY(runs_of("reset") == 2);
    let_daemon_sweep();
    assert_int_equal(runs_of("reset"), 2);
    remove_flag("reset.shut");

    EXPECT_DONE(next);
}

static void test_a_host_that_cannot_make_slots_gives_them_up(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, "slots=1", "create=echo made");
    JOIN_CLUSTER("a", etcd, "slots=1", "create=echo no such luck >&2; false");
    waiter_on("a", 1);
    EXPECT_LOG("no such luck");

    holder_on("b", 1);
}

static void check_failing_host(const char *values, const char *pick)
{
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, values, "validate=true");
    EXPECT_STEP(holder("p", 1 + !!pick), step_return_all, 0);
    JOIN_CLUSTER("a", etcd, values, "validate=echo no such luck >&2; test ! -e /");
    if (pick)
        picker_on("a", pick);
    else
        waiter_on("a", 1);
    EXPECT_LOG("no such luck");

    EXPECT_DONE(picker_on("b", "x"));
}

static void test_a_host_on_which_every_check_fails_gives_the_values_up(void **state)
{
    (void)state;
    check_failing_host("values=x", NULL);
}

static void test_a_host_gives_up_a_picked_value_whose_check_fails_there(void **state)
{
    (void)state;
    check_failing_host("values=x,y", "x");
}

static void test_a_request_for_several_gets_different_values(void **state)
{
    (void)state;
    TWO_HOSTS("values=x,x,y");
    struct child y = picker_on("b", "y");
    EXPECT_DONE(y);
    struct child pair = waiter_on("a", 2);
    let_daemon_sweep();

    EXPECT_STEP(y, step_return, 0);

    EXPECT_DONE(pair);
}

static void test_a_borrower_of_several_that_does_not_wait_gets_different_values(void **state)
{
    (void)state;
    TWO_HOSTS("values=x,x,y");
    struct child shares[] = {picker_on("a", "x"), picker_on("a", "x")};
    for (size_t i = 0; i < SB_LENGTH(shares); i++)
        EXPECT_DONE(shares[i]);
    for (size_t i = 0; i < SB_LENGTH(shares); i++)
        EXPECT_STEP(shares[i], step_return, 0);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[2];

    EVENTUALLY(slotbag_borrow_many(pool, 2, 0, leases) == 0);
}

static void test_a_request_that_the_pool_shrinks_below_holds_up_no_other(void **state)
{
    (void)state;
    TWO_HOSTS("slots=4");
    struct child far = holder_on("b", 1);
    struct child all = waiter_on("a", 4);
    EVENTUALLY(count_of(ETCDCTL(etcd, "get", "--prefix", "/slotbag/p/claims/").out, "/claims/") ==
               4);

    succeeded(SLOTBAG("set", "p", "slots=2"));

    assert_true(child_finish(all).rc < 0);
    EXPECT_STEP(far, step_return, 0);
    EXPECT_STEP(far, step_borrow_many, 2);
}

static void test_a_server_has_closed_a_connection_before_another_host_dials(void **state)
{
    (void)state;
    struct mock *server = echo_server();
    TWO_HOSTS("slots=1", pool_server.setting, PATIENT);
    struct child first = holder_on("a", 1);
    EXPECT_STEP(first, step_echo, 0);
    server->lingers = true;
    struct child next = waiter_on("b", 1);

    EXPECT_STEP(first, step_return, 0);
    EVENTUALLY(server->lingering == 1);
    let_daemon_sweep();
    server->lingers = false;

    EXPECT_DONE(next);
    EXPECT_STEP(next, step_echo, 0);
    assert_int_equal(server->most_live, 1);
}

static void check_next_host_hears_how_a_lease_ended(const char *setting, uint32_t after_return)
{
    TWO_HOSTS("values=x", setting);
    EXPECT_STEP(holder_on("b", 1), step_return, 0);
    struct child first = holder_on("a", 1);
    struct child second = waiter_on("b", 1);

    kill_process(first.pid);
    assert_int_equal(EXPECT_DONE(second).flags, SLOTBAG_OWNER_DIED);

    struct child third = waiter_on("a", 1);
    EXPECT_STEP(second, step_return, 0);
    assert_int_equal(EXPECT_DONE(third).flags, after_return);

    EXPECT_STEP(third, step_discard, 0);
    assert_int_equal(EXPECT_STEP(second, step_borrow, -1).flags, SLOTBAG_FRESH);
}

static void test_the_next_host_hears_how_a_lease_ended(void **state)
{
    (void)state;
    check_next_host_hears_how_a_lease_ended("order=lifo", 0);
}

static void test_the_next_host_hears_of_a_death_in_a_pool_with_a_lifecycle(void **state)
{
    (void)state;
    check_next_host_hears_how_a_lease_ended("abandon_after=1h", SLOTBAG_FRESH);
}

static void test_a_login_is_tried_in_a_slot_from_another_host(void **state)
{
    (void)state;
    struct server_address redis = reserve_address(AF_INET);
    start_redis(&redis, "requirepass right\n");
    etcd = start_etcd((struct etcd_server_options){0});
#define REDIS "slots=1", redis.setting, "protocol=redis", "check_login=yes"
    JOIN_CLUSTER("a", etcd, REDIS, "password=right");
    EXPECT_STEP(holder("p", 1), step_return, 0);

    EXPECT_REFUSED(TRY_TO_JOIN("b", etcd, REDIS, "password=wrong"), "WRONGPASS");
    JOIN_CLUSTER("b", etcd, REDIS, "password=right");

    holder("p", 1);
}

static void test_a_request_that_needs_another_hosts_drained_token_holds_up_no_other(void **state)
{
    (void)state;
    TWO_HOSTS("slots=3", MAKE, DESTROY);
    succeeded(SLOTBAG("drain", "p", use_once(open_pool("p"))));
    struct child all = waiter_on("b", 3);
    let_daemon_sweep();

    EXPECT_STEP(holder_on("a", 2), step_return_all, 0);

    assert_false(child_is_done(all));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_held_slot_moves_only_when_it_is_returned),
        TEST(test_a_biased_slot_moves),
        TEST(test_a_borrower_that_does_not_wait_gets_a_slot_by_asking_again),
        TEST(test_borrowers_that_do_not_wait_starve_no_other_host),
        TEST(test_a_pollable_request_brings_a_slot),
        TEST(test_a_request_for_several_lets_others_by_and_is_served),
        TEST(test_requests_for_all_on_two_hosts_take_turns),
        TEST(test_an_inner_job_goes_before_another_hosts_request_for_several),
        TEST(test_a_waiter_that_is_being_served_brings_no_second_slot),
        TEST(test_picked_values_move),
        TEST(test_picked_numbers_move),
        TEST(test_waiters_for_what_is_drained_hold_up_no_other),
        TEST(test_a_values_shares_are_the_total_for_all_hosts),
        TEST(test_a_waiter_at_its_users_cap_takes_nothing_from_other_hosts),
        TEST(test_a_stopped_waiter_keeps_no_slot_from_other_hosts),
        TEST(test_a_build_gets_slots_from_other_hosts),
        TEST(test_a_builds_spare_slot_goes_to_another_host),
        TOKEN_TEST(test_a_token_is_destroyed_before_another_host_makes_one),
        TOKEN_TEST(test_only_the_host_that_has_a_given_token_resets_it),
        TEST(test_a_host_that_cannot_make_slots_gives_them_up),
        TEST(test_a_host_on_which_every_check_fails_gives_the_values_up),
        TEST(test_a_host_gives_up_a_picked_value_whose_check_fails_there),
        TEST(test_a_request_for_several_gets_different_values),
        TEST(test_a_borrower_of_several_that_does_not_wait_gets_different_values),
        TEST(test_a_request_that_the_pool_shrinks_below_holds_up_no_other),
        TEST(test_a_server_has_closed_a_connection_before_another_host_dials),
        TEST(test_the_next_host_hears_how_a_lease_ended),
        TEST(test_the_next_host_hears_of_a_death_in_a_pool_with_a_lifecycle),
        TEST(test_a_login_is_tried_in_a_slot_from_another_host),
        TOKEN_TEST(test_a_request_that_needs_another_hosts_drained_token_holds_up_no_other),
    };
    return RUN_ONCE(tests);
}

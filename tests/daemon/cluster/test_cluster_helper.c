/* slotbag-cluster against real etcd, with the test as its daemon. */

#include <inttypes.h>
#include <stdio.h>

#include "daemon/cluster/etcd.h"
#include "tests/daemon/cluster/played_daemon.h"
#include "tests/support/random.h"

static const char *key_of(const char *folder, const struct played *host)
{
    return format(KEYS "%s/%016" PRIx64, folder, host->start.host_id);
}

/* As when its lease runs out, which takes ten seconds. */
static void end_lease(const struct etcd_servers *etcd, const struct played *host)
{
    const char *field =
        strstr(ETCDCTL(etcd, "get", "-wjson", key_of("alive", host)).out, "\"lease\":");
    assert_non_null(field);
    succeeded(ETCDCTL(etcd, "lease", "revoke", format("%llx", strtoull(field + 8, NULL, 10))));
}

static void test_slots_move_until_shares_are_fair(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=300\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    assert_string_equal(b->settings, "slots=300\n");
    borrow_played(a, 300); /* more than one transaction holds */
    a->demand.waiting = b->demand.waiting = 1000;
    PLAY_UNTIL(seen_by(a, b) && seen_by(a, b)->demand && a->order.count == 150);
    assert_int_equal(b->claim_count, 0);
    return_played(a, 300);
    PLAY_UNTIL(a->demand.held == 150 && b->demand.held == 150);
    a->demand.waiting = 0;
    return_played(a, 150);
    PLAY_UNTIL(b->demand.held == 300 && seen_by(a, b)->claims == 300);
}

static void test_a_picked_value_moves_whatever_its_text(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    const char *settings = "values=x,x,ü%41#/\n";
    struct played *a = join_played("a", etcd, settings);
    struct played *b = join_played("b", etcd, settings);
    assert_string_equal(b->settings, settings);
    borrow_played(a, 3);
    return_played(a, 3);
    b->pick = "ü%41#/";
    borrow_played(b, 1);
    assert_int_equal(a->claim_count, 2);
    b->pick = "x";
    borrow_played(b, 2);
}

static void test_waiters_behind_one_for_a_held_value_get_their_turns(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "values=x,y\n");
    struct played *b = join_played("b", etcd, "values=x,y\n");
    struct played *c = join_played("c", etcd, "values=x,y\n");
    a->pick = "x";
    borrow_played(a, 1);
    borrow_played(c, 1);
    b->vain_pick = "x";
    b->demand.waiting = c->demand.waiting = 1000;
    for (int turn = 0; turn < 4; turn++) {
        struct played *from = turn % 2 ? b : c;
        struct played *to = turn % 2 ? c : b;
        PLAY_UNTIL((return_played(from, from->demand.held), to->demand.held));
    }
}

static void test_a_helper_that_is_killed_at_any_moment_loses_and_doubles_nothing(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct etcd_servers *etcd = plain_etcd();
    struct played *hosts[] = {join_played("a", etcd, "slots=2\n"),
                              join_played("b", etcd, "slots=2\n"),
                              join_played("c", etcd, "slots=2\n")};
    for (int round = 0; round < 30; round++) {
        struct played *victim = hosts[rng_below(&rng, SB_LENGTH(hosts))];
        PLAY_UNTIL(IS_WELL(victim));
        for (size_t i = 0; i < SB_LENGTH(hosts); i++) {
            return_played(hosts[i], hosts[i]->demand.held);
            hosts[i]->demand.waiting = rng_below(&rng, 3);
        }
        uint32_t steps = rng_below(&rng, 6);
        PLAY_UNTIL(!steps--);
        kill_helper(victim);
        start_helper(victim);
    }
    for (size_t i = 0; i < SB_LENGTH(hosts); i++) {
        return_played(hosts[i], hosts[i]->demand.held);
        hosts[i]->demand.waiting = 0;
    }
    borrow_played(hosts[0], 2);
    assert_int_equal(hosts[0]->lost_count + hosts[1]->lost_count + hosts[2]->lost_count, 0);
}

static void check_that_a_waiting_host_swallows_nothing(bool is_dead)
{
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    borrow_played(a, 1);
    b->demand.waiting = 1;
    PLAY_UNTIL(a->order.count);
    int64_t asked_ns = sb_now_ns();
    if (is_dead)
        kill_helper(b);
    b->is_stopped = true;
    PLAY_UNTIL(sb_now_ns() > asked_ns + 150 * SB_MS); /* one that has only just asked is trusted */
    return_played(a, 1);
    PLAY_UNTIL(!a->claim_count);
    borrow_played(a, 1);
    if (is_dead)
        start_helper(b);
    b->is_stopped = false;
    return_played(a, 1);
    PLAY_UNTIL(b->demand.held);
}

static void test_a_host_that_dies_while_it_waits_swallows_nothing(void **state)
{
    (void)state;
    check_that_a_waiting_host_swallows_nothing(true);
}

static void test_a_daemon_that_stops_while_it_waits_swallows_nothing(void **state)
{
    (void)state;
    check_that_a_waiting_host_swallows_nothing(false);
}

static void test_an_offer_that_is_withdrawn_still_says_that_a_holder_died(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    borrow_played(a, 1);
    b->demand.waiting = 1;
    PLAY_UNTIL(a->order.count);
    int64_t asked_ns = sb_now_ns();
    kill_helper(b);
    PLAY_UNTIL(sb_now_ns() > asked_ns + 150 * SB_MS); /* or it would be given, and not offered */
    a->claims[0].claim.last_lease = CLUSTER_HOLDER_DIED;
    return_played(a, 1);
    PLAY_UNTIL(!a->claim_count);
    borrow_played(a, 1);
    assert_int_equal(a->claims[0].claim.last_lease, CLUSTER_HOLDER_DIED);
}

static void test_a_forgotten_host_keeps_what_is_free_and_loses_the_rest(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=2\n");
    struct played *b = join_played("b", etcd, "slots=2\n");
    borrow_played(a, 2);
    assert_int_equal(ask_played(b, CLUSTER_FORGET, false, "a"), -EBUSY);
    assert_int_equal(ask_played(b, CLUSTER_FORGET, false, "z"), -ENOENT);
    stop_process(a->helper);
    end_lease(etcd, a);
    b->demand.waiting = 1;
    PLAY_UNTIL(seen_by(b, a)->silent_since && seen_by(b, b)->demand);
    assert_int_equal(b->claim_count, 0);
    a->may_overlap = true;
    assert_int_equal(ask_played(b, CLUSTER_FORGET, false, "a"), 0);
    PLAY_UNTIL(b->demand.held);
    continue_process(a->helper);
    PLAY_UNTIL(a->lost_count && seen_by(b, a) && seen_by(b, a)->claims == 1);
    assert_int_equal(a->claim_count, 1);
    assert_int_not_equal(a->claims[0].claim.number, b->claims[0].claim.number);
}

static void test_a_timeout_frees_claims_only_after_the_deadline(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    borrow_played(a, 1);
    a->is_stopped = true;
    assert_int_equal(ask_played(b, CLUSTER_CHANGE, false, "slots=1\nhost_timeout=2s\n"), 0);
    PLAY_UNTIL(strstr(ETCDCTL(etcd, "get", key_of("hosts", b)).out, ":2000000000"));
    ASSERT_CONTAINS(ETCDCTL(etcd, "get", key_of("hosts", a)).out, "\"host_timeout_ns\":0");
    a->is_stopped = false;
    PLAY_UNTIL(strstr(ETCDCTL(etcd, "get", key_of("hosts", a)).out, ":2000000000"));
    int64_t first_ns = a->deadline.expires_ns;
    PLAY_UNTIL(a->deadline.expires_ns > first_ns + SB_SECOND / 2);

    stop_process(a->helper);
    a->may_overlap = true;
    borrow_played(b, 1);
    assert_true(etcd_now_ns() > a->deadline.expires_ns);
    continue_process(a->helper);
    PLAY_UNTIL(a->deadline.expires_ns > etcd_now_ns());
    assert_int_equal(a->lost_count, 1);
    assert_int_equal(ask_played(a, CLUSTER_CHANGE, false, "slots=1\n"), 0);
    PLAY_UNTIL(!a->deadline.timeout_ns && !b->deadline.timeout_ns);
    ASSERT_CONTAINS(ETCDCTL(etcd, "get", key_of("hosts", a)).out, "\"host_timeout_ns\":0");
}

/* As a leader of etcd's does that has hung, and has yet to learn that it was deposed. */
static void test_a_lease_that_etcd_ends_early_frees_nothing_before_the_deadline(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\nhost_timeout=2s\n");
    struct played *b = join_played("b", etcd, "slots=1\nhost_timeout=2s\n");
    borrow_played(a, 1);
    int64_t first_ns = a->deadline.expires_ns;
    PLAY_UNTIL(a->deadline.expires_ns > first_ns);
    stop_process(a->helper);
    end_lease(etcd, a);
    a->may_overlap = true;
    borrow_played(b, 1);
    assert_true(etcd_now_ns() > a->deadline.expires_ns);
}

static void test_a_shorter_timeout_does_not_begin_nearly_over(void **state)
{
    (void)state;
    struct played *a = join_played("a", plain_etcd(), "slots=1\nhost_timeout=60s\n");
    PLAY_UNTIL(etcd_now_ns() > a->deadline.expires_ns - 59 * SB_SECOND);
    int64_t changed_ns = etcd_now_ns();
    a->soonest_deadline_ns = INT64_MAX;
    assert_int_equal(ask_played(a, CLUSTER_CHANGE, false, "slots=1\nhost_timeout=2s\n"), 0);
    PLAY_UNTIL(a->deadline.timeout_ns == 2 * SB_SECOND);
    assert_true(a->soonest_deadline_ns > changed_ns + SB_SECOND);
}

static void test_every_kind_of_pool_comes_back_from_etcd_as_it_was(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    const enum sb_kind kinds[] = {SB_COUNT_POOL, SB_GIVEN_TOKEN_POOL, SB_MADE_TOKEN_POOL,
                                  SB_CONNECTION_POOL};
    for (size_t i = 0; i < SB_LENGTH(kinds); i++) {
        struct played *a =
            new_played("a", etcd, kinds[i] == SB_GIVEN_TOKEN_POOL ? "values=x\n" : "slots=1\n");
        a->definition.kind = kinds[i];
        snprintf(a->start.pool, sizeof(a->start.pool), "p%zu", i);
        start_helper(a);
        PLAY_UNTIL(IS_WELL(a));
        assert_int_equal(a->definition.kind, kinds[i]);
    }
}

static void test_a_reboot_frees_its_claims_and_a_clone_does_not(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    borrow_played(a, 1);
    struct played *clone = new_played("a", etcd, "slots=1\n");
    clone->start.instance = 99;
    clone->demand.waiting = 1;
    start_helper(clone);
    PLAY_UNTIL(clone->state.state == CLUSTER_REFUSED && SAYS(a, "another machine"));
    assert_true(SAYS(clone, "destroy --local p"));

    kill_helper(a);
    end_lease(etcd, a);
    kill_helper(clone);
    start_helper(clone);
    PLAY_UNTIL(SAYS(clone, "another machine") && seen_by(b, a)->silent_since);
    assert_int_equal(seen_by(b, a)->claims, 1);
    reboot_played(a);
    start_helper(a);
    borrow_played(b, 1);
}

static void test_a_copy_of_a_running_host_displaces_it(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    borrow_played(a, 1);
    a->may_overlap = true;
    struct played *copy = join_played("a", etcd, "slots=1\n");
    PLAY_UNTIL(a->lost_count && a->state.state == CLUSTER_REFUSED && copy->claim_count);
    assert_int_equal(ask_played(a, CLUSTER_LEAVE, false, ""), 0);
    ASSERT_CONTAINS(ETCDCTL(etcd, "get", key_of("hosts", copy)).out, "epoch");
}

static void test_a_change_reaches_every_host_and_a_stale_one_is_refused(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    assert_int_equal(ask_played(a, CLUSTER_CHANGE, false, "slots=2\n"), 0);
    assert_string_equal(a->settings, "slots=2\n");
    borrow_played(b, 2);
    b->definition.revision--;
    assert_int_equal(ask_played(b, CLUSTER_CHANGE, false, "slots=3\n"), -EAGAIN);
    assert_int_equal(ask_played(a, CLUSTER_CHANGE, false, "slots=20000\n"), -EINVAL);
    assert_int_equal(ask_played(a, CLUSTER_CHANGE, false, "slots=1\n"), 0);
    return_played(b, 2);
    give_up_played(b);
    PLAY_UNTIL(!*ETCDCTL(etcd, "get", "--prefix", KEYS "claims/").out);
}

static void test_a_name_is_free_once_every_host_has_left_its_destroyed_pool(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    b->demand.members = 1;
    borrow_played(b, 1);
    assert_int_equal(ask_played(a, CLUSTER_DESTROY, false, ""), -EBUSY);
    ASSERT_CONTAINS(a->answer.message.text, "in use on host 'b'");
    b->demand.members = 0;
    return_played(b, 1);
    PLAY_UNTIL(!b->told_demand.members);
    assert_int_equal(ask_played(a, CLUSTER_DESTROY, false, ""), 0);
    assert_int_equal(ask_played(a, CLUSTER_LEAVE, false, ""), 0);

    struct played *c = new_played("c", etcd, "slots=5\n");
    start_helper(c);
    PLAY_UNTIL(b->definition.is_destroyed && SAYS(c, "host 'b' has yet to leave"));
    give_up_played(b);
    assert_int_equal(ask_played(b, CLUSTER_LEAVE, false, ""), 0);
    borrow_played(c, 5);
    assert_int_equal(c->host_count, 1);
}

static void test_a_helper_writes_what_was_given_up_before_it_exits(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=2\n");
    struct played *b = join_played("b", etcd, "slots=2\n");
    borrow_played(a, 2);
    return_played(a, 2);
    stop_process(a->helper);
    give_up_played(a);
    cluster_channel_close(&a->channel);
    continue_process(a->helper);
    assert_int_equal(await_exit(a->helper), 0);
    borrow_played(b, 2);
}

static void test_slots_move_while_the_leader_is_stopped_and_after_it_is_killed(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){.members = 3});
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    borrow_played(a, 1);
    pid_t leader = etcd->pids[etcd_leader(etcd)];
    stop_process(leader);
    return_played(a, 1);
    borrow_played(b, 1);
    continue_process(leader);
    kill_process(etcd->pids[etcd_leader(etcd)]);
    return_played(b, 1);
    borrow_played(a, 1);
}

static void test_a_full_database_is_explained_and_outlasted(void **state)
{
    (void)state;
    struct etcd_servers *etcd =
        start_etcd((struct etcd_server_options){.flag = "--quota-backend-bytes=200000"});
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    borrow_played(a, 1);
    PLAY_UNTIL(ETCDCTL(etcd, "put", "other", format("%100000d", 0)).status != 0);
    return_played(a, 1);
    b->demand.waiting = 1;
    PLAY_UNTIL(b->state.state == CLUSTER_REFUSED && SAYS(b, "space exceeded"));
    const char *revision = strstr(ETCDCTL(etcd, "del", "other", "-wjson").out, "\"revision\":");
    assert_non_null(revision);
    succeeded(
        ETCDCTL(etcd, "compact", "--physical", format("%ld", strtol(revision + 11, NULL, 10))));
    succeeded(ETCDCTL(etcd, "defrag"));
    succeeded(ETCDCTL(etcd, "alarm", "disarm"));
    PLAY_UNTIL(b->demand.held && IS_WELL(b));
}

static void test_a_login_for_the_prefix_is_enough_and_a_password_file_can_be_mended(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){.wants_login = true});
    const char *path = sandbox_path("password");
    struct played *a = new_played("a", etcd, "slots=1\nhost_timeout=30s\n");
    a->login =
        format("%scluster_username=" ETCD_USER "\ncluster_password_file=%s\n", a->login, path);
    start_helper(a);
    PLAY_UNTIL(SAYS(a, "cluster_password_file: cannot read"));
    write_file(path, "wrong\n");
    PLAY_UNTIL(a->state.state == CLUSTER_REFUSED && SAYS(a, "invalid user ID or password"));
    write_file(path, "Latin-1: \xe4\n");
    PLAY_UNTIL(SAYS(a, "UTF-8"));
    write_file(path, ETCD_PASSWORD "\n");
    borrow_played(a, 1);
    succeeded(ETCDCTL(etcd, "role", "add", "any-change-makes-tokens-old"));
    assert_int_equal(ask_played(a, CLUSTER_DESTROY, false, ""), 0);
    assert_int_equal(ask_played(a, CLUSTER_LEAVE, false, ""), 0);
}

static void test_a_password_is_rotated_while_the_watch_stays_open(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){.wants_login = true});
    const char *path = sandbox_path("password");
    write_file(path, ETCD_PASSWORD);
    struct played *a = new_played("a", etcd, "slots=2\n");
    a->login =
        format("%scluster_username=" ETCD_USER "\ncluster_password_file=%s\n", a->login, path);
    start_helper(a);
    borrow_played(a, 1);
    write_file(path, "next");
    succeeded(ETCDCTL(etcd, "user", "del", ETCD_USER));
    succeeded(ETCDCTL(etcd, "user", "add", ETCD_USER ":next"));
    succeeded(ETCDCTL(etcd, "user", "grant-role", ETCD_USER, ETCD_USER));
    borrow_played(a, 1);
}

static void test_a_key_with_a_passphrase_is_refused_and_nobody_is_asked(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){.uses_tls = true});
    const char *key = sandbox_path("locked.key");
    succeeded(RUN("openssl", "pkey", "-in", etcd->client.key, "-out", key, "-aes128", "-passout",
                  "pass:phrase"));
    struct played *a = new_played("a", etcd, "slots=1\n");
    a->login = format("%scluster_ca_file=%s\ncluster_cert_file=%s\ncluster_key_file=%s\n", a->login,
                      etcd->ca.file, etcd->client.file, key);
    start_helper(a);
    PLAY_UNTIL(a->state.state == CLUSTER_REFUSED && SAYS(a, "locked.key"));
}

static void test_tls_needs_the_client_certificate(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){.uses_tls = true});
    struct played *a = new_played("a", etcd, "slots=1\n");
    a->login = format("%scluster_ca_file=%s\n", a->login, etcd->ca.file);
    start_helper(a);
    PLAY_UNTIL(a->state.state == CLUSTER_REFUSED && SAYS(a, "cluster_cert_file"));
    kill_helper(a);
    a->login = format("%scluster_cert_file=%s\ncluster_key_file=%s\n", a->login, etcd->client.file,
                      etcd->client.key);
    start_helper(a);
    borrow_played(a, 1);
}

static void test_keys_that_it_did_not_write_harm_nothing(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    const char *good = ETCDCTL(etcd, "get", "--print-value-only", KEYS "definition").out;
    const char *const keys[] = {"hosts/x", "hosts/0000000000000001", "demand/0000000000000001",
                                "claims/0", "definition"};
    for (size_t i = 0; i < SB_LENGTH(keys); i++)
        succeeded(ETCDCTL(etcd, "put", format(KEYS "%s", keys[i]), "[\"nonsense"));
    PLAY_UNTIL(a->state.state == CLUSTER_REFUSED && SAYS(a, "definition cannot be used"));
    succeeded(ETCDCTL(etcd, "put", KEYS "definition", good));
    borrow_played(a, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_slots_move_until_shares_are_fair),
        TEST(test_a_picked_value_moves_whatever_its_text),
        TEST(test_waiters_behind_one_for_a_held_value_get_their_turns),
        TEST(test_a_helper_that_is_killed_at_any_moment_loses_and_doubles_nothing),
        TEST(test_a_host_that_dies_while_it_waits_swallows_nothing),
        TEST(test_a_daemon_that_stops_while_it_waits_swallows_nothing),
        TEST(test_an_offer_that_is_withdrawn_still_says_that_a_holder_died),
        TEST(test_a_forgotten_host_keeps_what_is_free_and_loses_the_rest),
        TEST(test_a_timeout_frees_claims_only_after_the_deadline),
        TEST(test_a_lease_that_etcd_ends_early_frees_nothing_before_the_deadline),
        TEST(test_a_shorter_timeout_does_not_begin_nearly_over),
        TEST(test_every_kind_of_pool_comes_back_from_etcd_as_it_was),
        TEST(test_a_reboot_frees_its_claims_and_a_clone_does_not),
        TEST(test_a_copy_of_a_running_host_displaces_it),
        TEST(test_a_change_reaches_every_host_and_a_stale_one_is_refused),
        TEST(test_a_name_is_free_once_every_host_has_left_its_destroyed_pool),
        TEST(test_a_helper_writes_what_was_given_up_before_it_exits),
        TEST(test_slots_move_while_the_leader_is_stopped_and_after_it_is_killed),
        TEST(test_a_full_database_is_explained_and_outlasted),
        TEST(test_a_login_for_the_prefix_is_enough_and_a_password_file_can_be_mended),
        TEST(test_a_password_is_rotated_while_the_watch_stays_open),
        TEST(test_a_key_with_a_passphrase_is_refused_and_nobody_is_asked),
        TEST(test_tls_needs_the_client_certificate),
        TEST(test_keys_that_it_did_not_write_harm_nothing),
    };
    return RUN_ONCE(tests);
}

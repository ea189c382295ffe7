/* slotbag-cluster when etcd is restored from a backup or emptied, with the test as its daemon. */
#include "tests/daemon/cluster/played_daemon.h"

static void test_nothing_is_lent_twice_after_a_restore_from_a_backup(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=3\n");
    struct played *b = join_played("b", etcd, "slots=3\n");
    borrow_played(a, 1);
    const char *backup = sandbox_path("backup");
    stop_process(etcd->pids[0]);
    succeeded(RUN("cp", "-r", "--sparse=always", etcd->directories[0], backup));
    continue_process(etcd->pids[0]);
    return_played(a, 1);
    struct played *c = join_played("c", etcd, "slots=3\n");
    assert_int_equal(ask_played(c, CLUSTER_CHANGE, false, "slots=4\n"), 0);
    borrow_played(b, 2);
    borrow_played(c, 2);
    PLAY_UNTIL(seen_by(a, c) && seen_by(a, c)->claims == 2);
    kill_helper(b);
    kill_helper(c);

    kill_process(etcd->pids[0]);
    a->demand.waiting = 1;
    PLAY_UNTIL(a->state.state == CLUSTER_UNREACHABLE);
    etcd->directories[0] = backup;
    restart_etcd_member(etcd, 0);
    PLAY_UNTIL(SAYS(a, "until host"));
    start_helper(b);
    PLAY_UNTIL(SAYS(a, "until host 'c'"));
    start_helper(c);
    PLAY_UNTIL(IS_WELL(a) && IS_WELL(b) && IS_WELL(c));
    assert_string_equal(a->settings, "slots=4\n");
    assert_int_equal(b->claim_count + c->claim_count, 4);
    return_played(c, 1);
    PLAY_UNTIL(a->demand.held);
}

static void test_hosts_fill_an_emptied_etcd_again(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=2\n");
    struct played *b = join_played("b", etcd, "slots=2\n");
    borrow_played(b, 1);
    PLAY_UNTIL(seen_by(a, b) && seen_by(a, b)->claims);
    kill_helper(b);
    succeeded(ETCDCTL(etcd, "del", "--prefix", KEYS));
    a->demand.waiting = 2;
    PLAY_UNTIL(SAYS(a, "until host 'b'"));
    assert_int_equal(a->claim_count, 0);
    b->may_overlap = true;
    assert_int_equal(ask_played(a, CLUSTER_FORGET, false, "b"), 0);
    PLAY_UNTIL(a->demand.held == 2);
    start_helper(b);
    PLAY_UNTIL(IS_WELL(b));
    assert_int_equal(b->lost_count, 1);
    assert_int_equal(a->lost_count, 0);
}

static void test_a_host_keeps_out_of_another_kind_of_pool_in_an_emptied_etcd(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    borrow_played(a, 1);
    kill_helper(a);
    succeeded(ETCDCTL(etcd, "del", "--prefix", KEYS));
    struct played *b = join_played("b", etcd, "values=x\n");

    start_helper(a);

    PLAY_UNTIL(a->state.state == CLUSTER_REFUSED && SAYS(a, "another kind"));
    assert_string_equal(ETCDCTL(etcd, "get", "--prefix", KEYS "claims/").out, "");
    assert_int_equal(ask_played(a, CLUSTER_LEAVE, false, ""), 0);
    PLAY_UNTIL(SAYS(b, "has had time"));
}

static void test_a_newcomer_to_an_emptied_etcd_has_missed_no_destroy(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *old = join_played("old", etcd, "slots=1\n");
    assert_int_equal(ask_played(old, CLUSTER_DESTROY, true, ""), 0);
    assert_int_equal(ask_played(old, CLUSTER_LEAVE, false, ""), 0);
    kill_helper(old);
    struct played *a = join_played("a", etcd, "slots=2\n");
    stop_process(a->helper);
    succeeded(ETCDCTL(etcd, "del", "--prefix", KEYS));
    struct played *b = join_played("b", etcd, "slots=1\n");

    continue_process(a->helper);

    PLAY_UNTIL(b->definition.revision == a->definition.revision);
    assert_false(b->definition.is_destroyed);
}

static void test_a_second_loss_is_noticed_though_a_rebooted_host_came_first(void **state)
{
    (void)state;
    struct etcd_servers *etcd = plain_etcd();
    struct played *a = join_played("a", etcd, "slots=1\n");
    struct played *b = join_played("b", etcd, "slots=1\n");
    struct played *c = join_played("c", etcd, "slots=1\n");
    borrow_played(c, 1);
    succeeded(ETCDCTL(etcd, "del", "--prefix", KEYS));
    PLAY_UNTIL(SAYS(b, "has had time"));
    PLAY_UNTIL(IS_WELL(b) && seen_by(b, c));
    kill_helper(a);
    kill_helper(b);
    kill_helper(c);
    succeeded(ETCDCTL(etcd, "del", "--prefix", KEYS));
    reboot_played(a);
    start_helper(a);
    PLAY_UNTIL(SAYS(a, "has had time"));

    start_helper(b);

    PLAY_UNTIL(SAYS(a, "until host 'c'"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_nothing_is_lent_twice_after_a_restore_from_a_backup),
        TEST(test_hosts_fill_an_emptied_etcd_again),
        TEST(test_a_host_keeps_out_of_another_kind_of_pool_in_an_emptied_etcd),
        TEST(test_a_newcomer_to_an_emptied_etcd_has_missed_no_destroy),
        TEST(test_a_second_loss_is_noticed_though_a_rebooted_host_came_first),
    };
    return RUN_ONCE(tests);
}

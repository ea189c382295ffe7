/* Who may see, use and change a pool: real users on a private host. */
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/users.h"

#define TEAM "61100"

static const struct user in_team = {61003, 61100, 0};
static const struct user also_in_team = {61004, 61004, 61100};

/* A letter each for Alice, the two of the team and Bob: may use, may only see, or neither. */
static void assert_rights(const char *pool, const char *expected)
{
    static const struct user *const users[] = {&alice, &in_team, &also_in_team, &bob};
    char rights[SB_LENGTH(users) + 1] = "";
    for (size_t i = 0; i < SB_LENGTH(users); i++) {
        int rc = try_pool(users[i], pool).rc;
        assert_true(rc == 0 || rc == -EACCES);
        bool sees = strstr(succeeded(SLOTBAG_AS(users[i], "status", "--json")).out, pool);
        rights[i] = "-s?u"[2 * (rc == 0) + sees];
    }
    assert_string_equal(rights, expected);
}

static void test_user_group_and_mode_decide_who_sees_and_uses_a_pool(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "by_default", "--slots", "1");
    ADMINISTER("create", "for_alice", "--slots", "1", "--user", ALICE);
    ADMINISTER("create", "for_team", "--slots", "1", "--group", TEAM);
    ADMINISTER("create", "for_all", "--slots", "1", "--mode", "666");
    ADMINISTER("create", "graded", "--slots", "1", "--user", ALICE, "--group", TEAM, "--mode",
               "640");
    ADMINISTER("create", "but_team", "--slots", "1", "--group", TEAM, "--mode", "606");

    assert_rights("by_default", "----");
    assert_rights("for_alice", "u---");
    assert_rights("for_team", "-uu-");
    assert_rights("for_all", "uuuu");
    assert_rights("graded", "uss-");
    assert_rights("but_team", "u--u");
}

static void test_changed_rights_outlast_the_daemon(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = system_daemon();
    ADMINISTER("create", "shared_pool", "--slots", "1", "--mode", "666");

    ADMINISTER("set", "shared_pool", "--group", TEAM, "--mode", "660");
    assert_rights("shared_pool", "-uu-");

    kill_process(daemon);
    system_daemon();
    assert_rights("shared_pool", "-uu-");
}

static void test_one_users_death_serves_another(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--values", "gpu0", "--mode", "666");
    struct child victim = holder_as(&alice, "p");
    struct child next = child_as(&bob);
    EXPECT_STEP(next, step_open, "p");
    assert_int_equal(child_do(next, step_borrow, 0).rc, -EAGAIN);

    kill_process(victim.pid);

    struct step_result served = EXPECT_STEP(next, step_borrow, -1);
    assert_int_equal(served.flags, SLOTBAG_OWNER_DIED);
}

static int step_become(struct child_state *state, long user)
{
    (void)state;
    become_user((const struct user *)user);
    return 0;
}

static void test_a_forked_child_that_becomes_another_user_is_refused(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--slots", "2", "--user", ALICE);
    struct slotbag *roots_handle = open_pool("p");
    const struct user *const users[] = {&alice, &bob};
    for (size_t i = 0; i < SB_LENGTH(users); i++) {
        struct child child = child_start(NULL);
        EXPECT_STEP(child, step_use_handle, roots_handle);
        EXPECT_STEP(child, step_become, users[i]);
        assert_int_equal(child_do(child, step_borrow, 0).rc, users[i] == &alice ? 0 : -EACCES);
    }
}

/* Not even the pool's own user. */
static void test_only_the_daemons_owner_manages_pools(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = system_daemon();
    ADMINISTER("create", "p", "--values", "gpu0", "--user", ALICE, "--mode", "666");
    static const char *const commands[][5] = {{"create", "new", "--slots", "1"},
                                              {"set", "p", "--values", "other"},
                                              {"set", "p", "--mode", "600"},
                                              {"pause", "p"},
                                              {"resume", "p"},
                                              {"destroy", "p", "--force"},
                                              {"shutdown"}};
    for (size_t i = 0; i < SB_LENGTH(commands); i++) {
        EXPECT_REFUSED(slotbag_in(SB_SYSTEM_DIR, &alice, commands[i]), "only the owner");
        EXPECT_REFUSED(slotbag_in(SB_SYSTEM_DIR, &bob, commands[i]), "only the owner");
    }

    assert_gets(&bob, "p", "gpu0");
    assert_int_equal(try_pool(&alice, "new").rc, -ENOENT);
    ADMINISTER("destroy", "p");
    ADMINISTER("shutdown");
    assert_int_equal(await_exit(daemon), 0);
}

/* Gives the daemon's answer to a join that would create its pool, as `slotbag run` sends. */
static int step_join_with_settings(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    struct {
        struct sb_control_request request;
        char settings[sizeof("slots=1")];
    } packet = {request_for(SB_OP_JOIN, "new"), "slots=1"};
    SB_AUTO_CLOSE int socket = dial_daemon();
    struct sb_control_reply reply;
    assert_int_equal(send(socket, &packet, sizeof(packet), 0), sizeof(packet));
    assert_int_equal(recv(socket, &reply, sizeof(reply), 0), sizeof(reply));
    return reply.status;
}

static void test_joining_is_no_way_for_others_to_create_a_pool(void **state)
{
    (void)state;
    private_host();
    system_daemon();

    assert_int_equal(child_do(child_as(&bob), step_join_with_settings, 0).rc, -EACCES);
    assert_int_equal(child_do(child_as(&service), step_join_with_settings, 0).rc, 0);
}

static int step_become_root_of_a_namespace(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    const char *map = format("0 %u 1", geteuid());
    if (unshare(CLONE_NEWUSER) < 0)
        return -errno;
    SB_AUTO_CLOSE int fd = open("/proc/self/uid_map", O_WRONLY | O_CLOEXEC);
    return write(fd, map, strlen(map)) < 0 ? -errno : (int)geteuid();
}

static void test_root_of_a_user_namespace_is_still_a_stranger(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--slots", "1", "--user", "0");
    struct child impostor = child_as(&bob);
    if (child_do(impostor, step_become_root_of_a_namespace, 0).rc != 0)
        lacking("user namespaces for ordinary users");

    assert_int_equal(child_do(impostor, step_open, (long)"p").rc, -EACCES);
    assert_int_equal(child_do(impostor, step_join_with_settings, 0).rc, -EACCES);
}

/* All that Bob is told by `status`, however he asks. */
static const char *bobs_view(const char *pool)
{
    struct result results[] = {SLOTBAG_AS(&bob, "status", pool),
                               SLOTBAG_AS(&bob, "status", "--json", pool),
                               SLOTBAG_IN(SB_SYSTEM_DIR, &bob, "status", pool)};
    const char *view = "";
    for (size_t i = 0; i < SB_LENGTH(results); i++)
        view = format("%s%d %s%s", view, results[i].status, results[i].out, results[i].err);
    return view;
}

static void check_outsider_learns_nothing(const char *asking_about)
{
    private_host();
    system_daemon();
    const char *before = bobs_view(asking_about);

    ADMINISTER("create", "secret", "--values", "hidden", "--user", ALICE);
    holder_as(&alice, "secret");

    ASSERT_CONTAINS(SLOTBAG_AS(&alice, "status", "--json", asking_about).out, "hidden");
    assert_string_equal(bobs_view(asking_about), before);
}

static void test_outsider_learns_nothing_from_status(void **state)
{
    (void)state;
    check_outsider_learns_nothing(NULL);
}

static void test_outsider_learns_nothing_by_naming_the_pool(void **state)
{
    (void)state;
    check_outsider_learns_nothing("secret");
}

static int step_unprotect_value(struct child_state *state, long unused)
{
    (void)unused;
    const char *value = state->leases[0].value;
    void *page = (void *)(value - (uintptr_t)value % (size_t)getpagesize());
    return mprotect(page, 1, PROT_READ | PROT_WRITE) < 0 ? -errno : 0;
}

static void test_member_cannot_write_the_daemons_records(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--values", "gpu0", "--user", ALICE);
    struct child member = holder_as(&alice, "p");

    assert_cannot_open(&alice, SB_SYSTEM_DIR "/pools/*");
    assert_cannot_open(&alice, SB_SYSTEM_DIR "/" SB_LOCK_FILE);
    assert_int_equal(child_do(member, step_unprotect_value, 0).rc, -EACCES);
}

static void test_a_member_has_its_password_tried_but_not_kept(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    struct mock *mock = mock_server("", "ok");
    ADMINISTER("create", "p", "slots=1", "min_idle=1", "user=61001", pool_server.setting, PATIENT,
               "handshake_send={password}", "handshake_expect=ok", "password=owners",
               "check_login=yes");
    const char *const create[] = {"create",
                                  "p",
                                  "slots=1",
                                  pool_server.setting,
                                  "handshake_send={password}",
                                  "handshake_expect=ok",
                                  "password=members",
                                  NULL};
    assert_int_not_equal(slotbag_in(SB_SYSTEM_DIR, &bob, create).status, 0);
    assert_string_equal(mock->heard, "owners");
    succeeded(slotbag_in(SB_SYSTEM_DIR, &alice, create));
    assert_string_equal(mock->heard, "members");

    assert_int_not_equal(SLOTBAG_IN(SB_SYSTEM_DIR, &alice, "refresh", "p").status, 0);
    ADMINISTER("refresh", "p");
    EVENTUALLY(!strcmp(mock->heard, "owners"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_user_group_and_mode_decide_who_sees_and_uses_a_pool),
        TEST(test_changed_rights_outlast_the_daemon),
        TEST(test_one_users_death_serves_another),
        TEST(test_a_forked_child_that_becomes_another_user_is_refused),
        TEST(test_only_the_daemons_owner_manages_pools),
        TEST(test_joining_is_no_way_for_others_to_create_a_pool),
        TEST(test_root_of_a_user_namespace_is_still_a_stranger),
        TEST(test_outsider_learns_nothing_from_status),
        TEST(test_outsider_learns_nothing_by_naming_the_pool),
        TEST(test_member_cannot_write_the_daemons_records),
        TEST(test_a_member_has_its_password_tried_but_not_kept),
    };
    return RUN_ONCE(tests);
}

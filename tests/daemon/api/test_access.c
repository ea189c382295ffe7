/* Who may find, see, use and change a pool: real users, in the default places of a private host. */
#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/run_dir.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"

#define ALICE "61001"
#define TEAM "61100"
#define ALICES_DIR "/tmp/slotbag-" ALICE
#define ALICES_SEGMENTS "/dev/shm/slotbag-" ALICE "-*"

static const struct user service = {61000, 61000, 0}; /* runs the system's daemon */
static const struct user alice = {61001, 61001, 0};
static const struct user bob = {61002, 61002, 0};
static const struct user in_team = {61003, 61100, 0};
static const struct user also_in_team = {61004, 61004, 61100};

static void become_service(void)
{
    become_user(&service);
}

static pid_t system_daemon(void)
{
    mkdir(SB_SYSTEM_DIR, 0755);
    assert_int_equal(chown(SB_SYSTEM_DIR, service.uid, service.gid), 0);
    return launch_daemon(become_service);
}

static struct result slotbag_in(const char *directory, const struct user *user,
                                const char *const arguments[])
{
    setenv(SB_DIR_VARIABLE, directory, true);
    struct result result = slotbag_as(user, arguments);
    unsetenv(SB_DIR_VARIABLE);
    return result;
}

#define SLOTBAG_IN(directory, user, ...)                                                           \
    slotbag_in(directory, user, (const char *const[]){__VA_ARGS__, NULL})
#define ADMINISTER(...) succeeded(SLOTBAG_IN(SB_SYSTEM_DIR, &service, __VA_ARGS__))

/* Opens the pool, borrows without waiting and returns: the first failure, or the lease. */
static struct step_result try_pool(const struct user *user, const char *pool)
{
    struct child child = child_as(user);
    struct step_result report = child_do(child, step_open, (long)pool);
    if (report.rc == 0)
        report = child_do(child, step_borrow, 0);
    child_do(child, step_close, 0);
    return report;
}

static void assert_gets(const struct user *user, const char *pool, const char *value)
{
    struct step_result report = try_pool(user, pool);
    EXPECT_SUCCESS(report);
    assert_string_equal(report.value, value);
}

static struct child holder_as(const struct user *user, const char *pool)
{
    struct child child = child_as(user);
    EXPECT_STEP(child, step_open, pool);
    EXPECT_STEP(child, step_borrow, 0);
    return child;
}

static pid_t alices_daemon(void)
{
    const char *status = succeeded(SLOTBAG_AS(&alice, "status", "--json")).out;
    json_t *json = json_loads(status, 0, NULL);
    json_int_t pid = json_integer_value(json_object_get(json_object_get(json, "daemon"), "pid"));
    json_decref(json);
    return (pid_t)pid;
}

/* How many of the files the child can open. */
static int step_count_openable(struct child_state *state, long paths)
{
    (void)state;
    const glob_t *found = (const glob_t *)paths;
    int opened = 0;
    for (size_t i = 0; i < found->gl_pathc; i++) {
        SB_AUTO_CLOSE int reading = open(found->gl_pathv[i], O_RDONLY | O_CLOEXEC);
        SB_AUTO_CLOSE int writing = open(found->gl_pathv[i], O_WRONLY | O_CLOEXEC);
        opened += reading >= 0 || writing >= 0;
    }
    return opened;
}

static void assert_cannot_open(const struct user *user, const char *pattern)
{
    glob_t found = {0};
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    int opened = child_do(child_as(user), step_count_openable, (long)&found).rc;
    globfree(&found);
    assert_int_equal(opened, 0);
}

static void test_users_pools_are_theirs_alone(void **state)
{
    (void)state;
    private_host();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "hers"));

    assert_int_equal(try_pool(&bob, "p").rc, -ENOENT);
    EXPECT_REFUSED(SLOTBAG_IN(ALICES_DIR, &bob, "status"), "Permission denied");
    assert_cannot_open(&bob, ALICES_DIR "/pools/*");
    assert_cannot_open(&bob, ALICES_SEGMENTS);

    succeeded(SLOTBAG_AS(&bob, "create", "p", "--values", "his"));
    assert_gets(&alice, "p", "hers");
    assert_gets(&bob, "p", "his");
}

static void test_cron_job_and_login_shell_find_the_same_pool(void **state)
{
    (void)state;
    private_host();
    setenv("XDG_RUNTIME_DIR", "/run/user/" ALICE, true);
    setenv("TMPDIR", "/dev/shm", true);
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    holder_as(&alice, "p");
    unsetenv("XDG_RUNTIME_DIR");
    unsetenv("TMPDIR");

    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    assert_int_equal(try_pool(&alice, "p").rc, -EAGAIN);
}

static void test_name_is_looked_up_with_the_users_daemon_then_the_systems(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    succeeded(SLOTBAG_AS(&alice, "create", "own", "--values", "hers"));
    succeeded(SLOTBAG_AS(&alice, "create", "both", "--values", "hers"));
    ADMINISTER("create", "both", "--values", "shared", "--mode", "666");
    ADMINISTER("create", "common", "--values", "shared", "--mode", "666");

    assert_gets(&alice, "own", "hers");
    assert_gets(&alice, "common", "shared");
    assert_gets(&bob, "both", "shared");
    assert_int_equal(try_pool(&alice, "both").rc, -EEXIST);
    assert_int_equal(try_pool(&alice, "neither").rc, -ENOENT);

    kill_process(alices_daemon());
    assert_gets(&alice, "own", "hers");
}

static void test_named_directory_is_the_only_place(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "common", "--slots", "1", "--mode", "666");

    succeeded(SLOTBAG_IN("/tmp/named", &alice, "create", "p", "--slots", "1", "--size", "4K"));

    EXPECT_REFUSED(SLOTBAG_IN("/tmp/named", &alice, "status", "common"), "no pool 'common'");
    assert_int_equal(count_paths(ALICES_DIR) + count_paths(ALICES_SEGMENTS), 0);
}

static void test_system_pool_cannot_be_hidden(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = system_daemon();
    ADMINISTER("create", "gpus", "--values", "0,1", "--mode", "666");

    EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "gpus", "--values", "0-3"), "hide");
    kill_process(daemon);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "gpus", "--values", "0-3"), "hide");

    assert_int_equal(count_paths(ALICES_DIR "/pools/*"), 0);
}

static void make_directory(const char *path, const struct user *owner, mode_t mode)
{
    assert_int_equal(mkdir(path, 0), 0);
    assert_int_equal(chown(path, owner->uid, owner->gid), 0);
    assert_int_equal(chmod(path, mode), 0);
}

static void become_alice(void)
{
    become_user(&alice);
}

static void assert_alices_directory_is_refused(void)
{
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "p", "--slots", "1"), ALICES_DIR);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "status"), ALICES_DIR);
    assert_int_equal(try_pool(&alice, "p").rc, -EACCES);
    const char *const by_hand[] = {getenv("SLOTBAGD"), NULL};
    EXPECT_REFUSED(program_finish(program_start(become_alice, by_hand)), ALICES_DIR);
    assert_int_equal(count_paths(ALICES_DIR "/*"), 0);
    assert_int_equal(remove(ALICES_DIR), 0);
}

static void test_user_directory_that_is_a_symlink_is_refused(void **state)
{
    (void)state;
    private_host();
    make_directory("/tmp/elsewhere", &alice, 0700);
    assert_int_equal(symlink("/tmp/elsewhere", ALICES_DIR), 0);
    assert_int_equal(lchown(ALICES_DIR, alice.uid, alice.gid), 0);

    assert_alices_directory_is_refused();
}

static void test_user_directory_that_is_not_private_is_refused(void **state)
{
    (void)state;
    private_host();
    static const struct {
        const struct user *owner;
        mode_t mode;
    } directories[] = {{&alice, 0770}, {&alice, 0701}, {&bob, 0777}, {&bob, 0700}};
    for (size_t i = 0; i < SB_LENGTH(directories); i++) {
        make_directory(ALICES_DIR, directories[i].owner, directories[i].mode);
        assert_alices_directory_is_refused();
    }
}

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

/* Gives the daemon's verdict on a join that would create its pool, as `slotbag run` sends. */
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

/* As logind does at a user's last logout. */
static void remove_alices_segments(void)
{
    glob_t found = {0};
    assert_int_equal(glob(ALICES_SEGMENTS, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_int_equal(unlink(found.gl_pathv[i]), 0);
    globfree(&found);
}

static struct child holder_of_an_unlinked_pool(void)
{
    private_host();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    struct child job = holder_as(&alice, "p");
    remove_alices_segments();
    return job;
}

static void test_unlinked_segments_go_on_working(void **state)
{
    (void)state;
    struct child job = holder_of_an_unlinked_pool();

    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    assert_int_equal(try_pool(&alice, "p").rc, -EAGAIN);

    kill_process(job.pid);
    EVENTUALLY(try_pool(&alice, "p").rc == 0);
    assert_gets(&alice, "p", "gpu0");
}

static void test_pool_lost_with_its_daemon_stays_shut_until_its_members_are_gone(void **state)
{
    (void)state;
    struct child job = holder_of_an_unlinked_pool();

    /* Twice: the second daemon has only what the first left it, and no segment to go by. */
    for (int deaths = 0; deaths < 2; deaths++) {
        kill_process(alices_daemon());
        EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"), "shut");
        struct step_result refused = try_pool(&alice, "p");
        assert_true(refused.rc < 0);
        ASSERT_CONTAINS(refused.errmsg, "shut");
    }
    ASSERT_CONTAINS(read_file(ALICES_DIR "/" SB_LOG_FILE), "segment was removed");

    kill_process(job.pid);
    EVENTUALLY(try_pool(&alice, "p").rc == 0);
    assert_gets(&alice, "p", "gpu0");
}

/* It has the old segment mapped and has yet to join, so the daemon does not wait for it. */
static int step_carry_on_in_a_child(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    if (fork_child() > 0)
        _exit(0);
    return 0;
}

static void test_forked_child_cannot_borrow_from_a_lost_segment(void **state)
{
    (void)state;
    struct child job = holder_of_an_unlinked_pool();
    EXPECT_STEP(job, step_return, 0);
    kill_process(alices_daemon());
    child_do(job, step_carry_on_in_a_child, 0);
    await_exit(job.pid);

    holder_as(&alice, "p");

    assert_true(child_do(job, step_borrow, 0).rc < 0);
}

/* Where /tmp is on a disk, a record outlives the processes that it names. */
static void test_record_from_another_boot_gives_a_fresh_pool(void **state)
{
    (void)state;
    private_host();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    size_t files = count_paths(ALICES_SEGMENTS);
    struct child job = holder_as(&alice, "p");
    kill_process(alices_daemon());
    kill_process(job.pid);

    write_file("/run/boot_id", "00000000-1111-2222-3333-444444444444\n");
    assert_int_equal(mount("/run/boot_id", "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL),
                     0);

    struct step_result report = try_pool(&alice, "p");
    EXPECT_SUCCESS(report);
    assert_string_equal(report.value, "gpu0");
    assert_int_equal(report.flags, SLOTBAG_FRESH);
    assert_int_equal(count_paths(ALICES_SEGMENTS), files);
}

static void test_a_holder_keeps_its_slot_where_tmp_is_an_overlay(void **state)
{
    (void)state;
    private_host();
    mount_overlay_on_tmp();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--slots", "1", "--size", "4K"));
    struct child first = child_as(&alice);
    EXPECT_STEP(first, step_open, "p");
    EXPECT_STEP(first, step_borrow, 0);

    assert_int_equal(child_do(first, step_borrow, 600).rc, -ETIMEDOUT); /* three sweeps */
    EXPECT_STEP(first, step_return, 0);
}

static void test_a_directory_on_an_overlay_is_refused(void **state)
{
    (void)state;
    private_host();
    mount_overlay_on_tmp();
    struct result result =
        slotbag_in("/tmp/bag", &alice, (const char *const[]){"create", "p", "--slots", "1", NULL});
    ASSERT_CONTAINS(result.err, "overlayfs");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_users_pools_are_theirs_alone),
        TEST(test_cron_job_and_login_shell_find_the_same_pool),
        TEST(test_name_is_looked_up_with_the_users_daemon_then_the_systems),
        TEST(test_named_directory_is_the_only_place),
        TEST(test_system_pool_cannot_be_hidden),
        TEST(test_user_directory_that_is_a_symlink_is_refused),
        TEST(test_user_directory_that_is_not_private_is_refused),
        TEST(test_user_group_and_mode_decide_who_sees_and_uses_a_pool),
        TEST(test_changed_rights_outlast_the_daemon),
        TEST(test_one_users_death_serves_another),
        TEST(test_only_the_daemons_owner_manages_pools),
        TEST(test_joining_is_no_way_for_others_to_create_a_pool),
        TEST(test_root_of_a_user_namespace_is_still_a_stranger),
        TEST(test_outsider_learns_nothing_from_status),
        TEST(test_outsider_learns_nothing_by_naming_the_pool),
        TEST(test_member_cannot_write_the_daemons_records),
        TEST(test_unlinked_segments_go_on_working),
        TEST(test_pool_lost_with_its_daemon_stays_shut_until_its_members_are_gone),
        TEST(test_forked_child_cannot_borrow_from_a_lost_segment),
        TEST(test_record_from_another_boot_gives_a_fresh_pool),
        TEST(test_a_holder_keeps_its_slot_where_tmp_is_an_overlay),
        TEST(test_a_directory_on_an_overlay_is_refused),
    };
    return RUN_ONCE(tests);
}

/* `expire_after`, and what status says of a pool and of its long leases. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"

static bool is_there(const char *name)
{
    return access(bag_path(format("pools/%s.pool", name)), F_OK) == 0;
}

static void make_older(const char *name, time_t seconds)
{
    struct timespec then = {.tv_sec = time(NULL) - seconds};
    assert_int_equal(utimensat(AT_FDCWD, bag_path(format("pools/%s.members", name)),
                               (struct timespec[]){then, then}, 0),
                     0);
}

/* The others were made before "unused", so its end shows that their time has passed too. */
static void test_only_a_pool_that_nobody_needs_expires(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", pool_server.setting, "expire_after=1h");
    struct child member = holder("p", 1);
    CREATE("paused", "slots=1", "expire_after=1h");
    succeeded(SLOTBAG("pause", "paused"));
    CREATE("drained", "slots=1", "expire_after=1h");
    succeeded(SLOTBAG("drain", "drained", "0"));
    CREATE("mail", "slots=1", "size=1", "queues=q", "expire_after=1h");
    struct slotbag *sender = NULL;
    ASSERT_OK(slotbag_open("mail", NULL, &sender));
    struct slotbag_lease lease = borrowed(sender);
    ASSERT_OK(slotbag_send(sender, &lease, 0, 1));
    slotbag_close(sender);
    const char *const needed[] = {"p", "paused", "drained", "mail"};
    for (size_t i = 0; i < SB_LENGTH(needed); i++)
        succeeded(SLOTBAG("set", needed[i], "expire_after=1ms"));
    CREATE("kept", "slots=1", "expire_after=1ms");
    succeeded(SLOTBAG("set", "kept", "expire_after=0"));
    CREATE("unused", "slots=1", "expire_after=1ms");

    EVENTUALLY(!is_there("unused"));
    EXPECT_LOG("pool unused: expired, after 1.0ms with no member");
    for (size_t i = 0; i < SB_LENGTH(needed); i++)
        assert_true(is_there(needed[i]));
    assert_true(is_there("kept"));

    kill_process(member.pid);
    EVENTUALLY(!is_there("p") && mock->live == 0);
}

static void test_the_time_runs_on_through_a_restart(void **state)
{
    (void)state;
    const char *const names[] = {"asked", "joined", "recent", "stale"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        CREATE(names[i], "slots=1", "expire_after=1h");
        make_older(names[i], strcmp(names[i], "recent") ? 3601 : 1800);
    }
    CREATE("asked", "slots=1");
    succeeded(SLOTBAG("run", "joined", "true"));
    restart_daemon();
    EVENTUALLY(!is_there("stale"));
    assert_true(is_there("asked") && is_there("joined") && is_there("recent"));
}

static void test_an_unused_pool_keeps_no_connection_and_stops_dialling(void **state)
{
    (void)state;
    CREATE("down", "slots=1", "min_idle=1", "fail_fast=yes", "expire_after=1h",
           format("connect=unix:%s/absent", sandbox_root()));
    struct mock *mock = echo_server();
    CREATE("p", "slots=2", "min_idle=2", pool_server.setting, "expire_after=1h");
    CREATE("kept", "slots=1", "min_idle=1", pool_server.setting);
    EVENTUALLY(mock->live == 3 && json_object_get(pool_json("down"), "failing"));
    make_older("down", 60);
    make_older("p", 60);
    restart_daemon();
    EVENTUALLY(mock->live == 1 && pool_number("p", "free") == 0 &&
               pool_number("kept", "free") == 1);
    EXPECT_LOG("pool p: nobody uses it");
    EXPECT_LOG("pool down: nobody uses it");
    EVENTUALLY(mock->live == 1 && !json_object_get(pool_json("down"), "failing"));

    assert_int_equal(mock->accepted, 4); /* the new daemon has dialled only for "kept" */

    open_pool("p");
    EVENTUALLY(pool_number("p", "free") == 2);
}

static void test_status_says_what_a_pool_is_for_and_who_keeps_its_slots(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=1", pool_server.setting, "description=the \033[2J shop", "leak_after=1ms");
    const char *server = strchr(pool_server.setting, '=') + 1;
    assert_string_equal(text_field(pool_json("p"), "description"), "the \033[2J shop");
    assert_string_equal(text_field(pool_json("p"), "connect"), server);
    assert_int_equal(pool_number("p", "overdue"), 0);

    struct child subscriber = holder("p", 1);
    EVENTUALLY(pool_number("p", "overdue") == 1);
    char *status = succeeded(SLOTBAG("status")).out;
    ASSERT_CONTAINS(
        status,
        format("1 held for over 1.0ms\n        the \\x1b[2J shop\n        to %s\n", server));
    ASSERT_CONTAINS(succeeded(SLOTBAG("metrics")).out,
                    "overdue_leases{daemon=\"user\",pool=\"p\"} 1");
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "warn  leases");
    struct slotbag_lease lease;
    struct slotbag *pool = open_pool("p");
    EVENTUALLY(slotbag_borrow(pool, 1000, &lease) == -ETIMEDOUT &&
               strstr(slotbag_errmsg(), format("(pid %d) for ", subscriber.pid)));
    waiter("p", 1);
    struct result doctor = SLOTBAG("doctor");
    ASSERT_CONTAINS(doctor.out, "FAIL  leases");
    ASSERT_CONTAINS(doctor.out, format("(pid %d) has held slot 0", subscriber.pid));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_only_a_pool_that_nobody_needs_expires),
        TEST(test_the_time_runs_on_through_a_restart),
        TEST(test_an_unused_pool_keeps_no_connection_and_stops_dialling),
        TEST(test_status_says_what_a_pool_is_for_and_who_keeps_its_slots),
    };
    return RUN_ONCE(tests);
}

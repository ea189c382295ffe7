/* Handing a lease to another process, whichever of the two dies. */

#include <pthread.h>

#include "common/clock.h"
#include "tests/support/daemon.h"
#include "tests/support/messages.h"

/* The ticket is in shared memory. */
static int step_export(struct child_state *state, long ticket)
{
    return slotbag_export(state->pool, &state->leases[--state->held], (void *)ticket);
}

static int step_import(struct child_state *state, long ticket)
{
    int rc = slotbag_import(state->pool, (void *)ticket, &state->leases[state->held]);
    state->held += rc == 0;
    return rc;
}

static struct slotbag_ticket *new_ticket(void)
{
    return shared_memory(sizeof(struct slotbag_ticket));
}

static void assert_handed_over(const char *setting)
{
    CREATE("p", "slots=1", setting);
    struct slotbag_ticket *ticket = new_ticket();
    struct slotbag *pool = open_pool("p");
    struct child worker = child_start("p");
    struct slotbag_lease old;
    for (int uses = 0; uses < 5000; uses++) { /* so that the slot may be biased */
        old = borrowed(pool);
        ASSERT_OK(slotbag_return(pool, &old));
    }
    old = borrowed(pool);
    const char *value = format("%s", old.value ? old.value : "");
    ASSERT_OK(slotbag_export(pool, &old, ticket));
    assert_int_equal(slotbag_return(pool, &old), -ESTALE);
    EXPECT_HOLDS("p", getpid(), 1);

    assert_string_equal(EXPECT_STEP(worker, step_import, ticket).value, value);

    EXPECT_HOLDS("p", worker.pid, 1);
    struct slotbag_lease back;
    struct slotbag_ticket used = *ticket;
    EXPECT_STEP(worker, step_export, ticket);
    EXPECT_ERROR(slotbag_import(pool, &used, &back), -ESTALE, "taken this lease over already");
    ASSERT_OK(slotbag_import(pool, ticket, &back));
    assert_int_equal(slotbag_return(pool, &old), -ESTALE);
    ASSERT_OK(slotbag_export(pool, &back, ticket));
    EXPECT_STEP(worker, step_import, ticket);
    kill_process(worker.pid);
    assert_whole("p", 1);
}

static void test_a_count_goes_there_and_back(void **state)
{
    (void)state;
    assert_handed_over("order=lifo");
}

static void test_a_buffer_goes_there_and_back(void **state)
{
    (void)state;
    assert_handed_over("size=4K");
}

static void test_a_given_token_goes_there_and_back(void **state)
{
    (void)state;
    assert_handed_over("values=a");
}

static void test_a_made_token_goes_there_and_back(void **state)
{
    (void)state;
    assert_handed_over("create=echo made$$");
}

static void test_a_ticket_outlives_its_exporter_and_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct slotbag_ticket *tickets[] = {new_ticket(), new_ticket()};
    for (int closes = 0; closes <= 1; closes++) {
        struct child worker = holder("p", 1);
        EXPECT_STEP(worker, step_fill, 'w');
        EXPECT_STEP(worker, step_export, tickets[closes]);
        if (closes)
            EXPECT_STEP(worker, step_close, 0);
        kill_process(worker.pid);
    }
    EVENTUALLY(pool_number("p", "held") == 0);
    restart_daemon();
    struct slotbag *pool = open_pool("p");
    for (size_t i = 0; i < SB_LENGTH(tickets); i++) {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_import(pool, tickets[i], &lease));
        assert_true(is_all(&lease, 'w'));
        assert_int_equal(lease.flags, 0);
    }
}

static void test_a_ticket_expires_only_after_its_exporter_has_gone(void **state)
{
    (void)state;
    CREATE("p", "values=a", "handoff_timeout=1ms");
    struct slotbag_ticket *ticket = new_ticket();
    struct child exporter = holder("p", 1);
    EXPECT_STEP(exporter, step_export, ticket);
    let_daemon_sweep();
    EXPECT_HOLDS("p", exporter.pid, 1);

    kill_process(exporter.pid);

    EXPECT_LOG("took back 1 lease that nobody took over");
    struct slotbag *pool = open_pool("p");
    EXPECT_ERROR(slotbag_import(pool, ticket, &(struct slotbag_lease){0}), -ESTALE,
                 "handoff_timeout");
    assert_int_equal(borrowed(pool).flags, SLOTBAG_OWNER_DIED);
}

static void test_a_message_that_is_handed_over_is_not_lost_with_either_side(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "redeliver=2", "handoff_timeout=1ms");
    struct slotbag_ticket *ticket = new_ticket();
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    *(int *)lease.data = 7;
    struct slotbag_message message = {
        .size = sizeof(message), .length = sizeof(int), .format = "int"};
    ASSERT_OK(slotbag_send_message(pool, &lease, (int[]){FIRST, SECOND}, 2, &message, 0));

    struct child exporter = receives(FIRST, 7, SLOTBAG_READ_ONLY);
    struct child importer = child_start("p");
    EXPECT_STEP(exporter, step_export, ticket);
    assert_int_equal(EXPECT_STEP(importer, step_import, ticket).flags, SLOTBAG_READ_ONLY);
    kill_process(importer.pid);
    child_begin(exporter, step_receive, FIRST);
    expect_message(exporter, 7, SLOTBAG_READ_ONLY | SLOTBAG_REDELIVERED);
    EXPECT_STEP(exporter, step_export, ticket);
    kill_process(exporter.pid);

    ASSERT_OK(slotbag_recv(pool, FIRST, DEADLINE_MS, &lease));
    ASSERT_OK(slotbag_message_of(pool, &lease, &message));
    assert_string_equal(message.format, "int");
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_int_equal(receive_number(pool, SECOND, 0), 7);
    assert_whole("p", 1);
}

static void test_a_ticket_expires_in_a_pool_that_nobody_has_open(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "handoff_timeout=0");
    struct slotbag_ticket *ticket = new_ticket();
    struct child exporter = holder("p", 1);
    EXPECT_STEP(exporter, step_export, ticket);
    EXPECT_STEP(exporter, step_close, 0);
    EVENTUALLY(pool_number("p", "members") == 0);
    restart_daemon();
    let_daemon_sweep();

    succeeded(SLOTBAG("set", "p", "--handoff-timeout", "1ms"));

    EXPECT_LOG("took back 1 lease");
}

struct import {
    struct slotbag *pool;
    struct slotbag_ticket ticket;
    struct slotbag_lease lease;
    int rc;
};

static void *import_ticket(void *argument)
{
    struct import *import = argument;
    import->rc = slotbag_import(import->pool, &import->ticket, &import->lease);
    return NULL;
}

static void test_a_message_that_a_helper_thread_imports_is_not_waited_for(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct import import = {.pool = open_pool("p")};
    ASSERT_OK(send_number(import.pool, FIRST, 7));
    ASSERT_OK(slotbag_finish(import.pool, FIRST));
    ASSERT_OK(slotbag_recv(import.pool, FIRST, 0, &import.lease));
    ASSERT_OK(slotbag_export(import.pool, &import.lease, &import.ticket));
    assert_int_equal(receive_number(import.pool, FIRST, 0), -EAGAIN);

    pthread_t thread;
    ASSERT_OK(-pthread_create(&thread, NULL, import_ticket, &import));
    pthread_join(thread, NULL);

    ASSERT_OK(import.rc);
    assert_int_equal(receive_number(import.pool, FIRST, 0), -EPIPE);
}

static void test_an_importer_has_all_of_abandon_after(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "abandon_after=1s");
    struct slotbag_ticket *ticket = new_ticket();
    struct child importer = child_start("p");
    struct child exporter = holder("p", 1);
    EXPECT_STEP(exporter, step_export, ticket);
    EXPECT_STEP(exporter, step_close, 0);
    let_daemon_sweep();
    int64_t before_ns = sb_now_ns();

    EXPECT_STEP(importer, step_import, ticket);

    EVENTUALLY(has_exited(importer.pid));
    assert_true(sb_now_ns() - before_ns >= SB_SECOND);
}

static void test_a_destroyed_pools_ticket_gives_no_lease(void **state)
{
    (void)state;
    CREATE("p", "values=gpu0");
    struct slotbag_ticket *ticket = new_ticket();
    struct slotbag *pool = open_pool("p");
    struct child exporter = holder("p", 1);
    EXPECT_STEP(exporter, step_export, ticket);
    EXPECT_STEP(exporter, step_close, 0);

    ASSERT_OK(slotbag_destroy("p", SLOTBAG_FORCE));

    EXPECT_ERROR(slotbag_import(pool, ticket, &(struct slotbag_lease){0}), -ESHUTDOWN, "destroyed");
}

static void test_another_pools_ticket_and_a_connection_are_refused(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    CREATE("q", "slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    struct slotbag_ticket ticket;
    ASSERT_OK(slotbag_export(pool, &lease, &ticket));
    EXPECT_ERROR(slotbag_import(open_pool("q"), &ticket, &lease), -ESTALE, "another pool");

    CREATE("c", "slots=1", format("connect=unix:%s", bag_path("nobody")));
    EXPECT_ERROR(slotbag_export(open_pool("c"), &lease, &ticket), -EINVAL, "a connection cannot");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_count_goes_there_and_back),
        TEST(test_a_buffer_goes_there_and_back),
        TEST(test_a_given_token_goes_there_and_back),
        TEST(test_a_made_token_goes_there_and_back),
        TEST(test_a_ticket_outlives_its_exporter_and_the_daemon),
        TEST(test_a_ticket_expires_only_after_its_exporter_has_gone),
        TEST(test_a_message_that_is_handed_over_is_not_lost_with_either_side),
        TEST(test_a_ticket_expires_in_a_pool_that_nobody_has_open),
        TEST(test_a_message_that_a_helper_thread_imports_is_not_waited_for),
        TEST(test_an_importer_has_all_of_abandon_after),
        TEST(test_a_destroyed_pools_ticket_gives_no_lease),
        TEST(test_another_pools_ticket_and_a_connection_are_refused),
    };
    return RUN_ONCE(tests);
}

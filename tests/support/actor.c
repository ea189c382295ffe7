#include "tests/support/actor.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>

#include "shm/cell.h"

struct order {
    actor_step *step;
    long argument;
};

static _Noreturn void obey(int channel)
{
    struct role role = {0};
    struct order order;
    while (TEMP_FAILURE_RETRY(recv(channel, &order, sizeof(order), 0)) == sizeof(order)) {
        struct report report = {.rc = order.step(&role, order.argument)};
        if (role.held) {
            const struct slotbag_lease *lease = &role.leases[role.held - 1];
            report.index = lease->index;
            report.flags = lease->flags;
            snprintf(report.value, sizeof(report.value), "%s", lease->value ? lease->value : "");
        }
        snprintf(report.errmsg, sizeof(report.errmsg), "%s", slotbag_errmsg());
        send(channel, &report, sizeof(report), MSG_NOSIGNAL);
    }
    _exit(0);
}

static void close_channel(void *channel)
{
    close((int)(intptr_t)channel);
}

static struct report succeed(struct report report)
{
    if (report.rc < 0)
        fail_msg("an actor got %d: %s", report.rc, report.errmsg);
    return report;
}

struct actor actor_start(const char *pool)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    struct actor actor = {.pid = fork_child(), .channel = ends[0]};
    if (actor.pid == 0) {
        close(ends[0]);
        obey(ends[1]);
    }
    close(ends[1]);
    at_test_end(close_channel, (void *)(intptr_t)ends[0]);
    if (pool)
        succeed(actor_do(actor, step_open, (long)pool));
    return actor;
}

void actor_begin(struct actor actor, actor_step *step, long argument)
{
    struct order order = {step, argument};
    assert_int_equal(send(actor.channel, &order, sizeof(order), MSG_NOSIGNAL), sizeof(order));
}

static bool reports_within(struct actor actor, int timeout_ms)
{
    struct pollfd readable = {.fd = actor.channel, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&readable, 1, timeout_ms)) > 0;
}

bool actor_is_done(struct actor actor)
{
    return reports_within(actor, 0);
}

struct report actor_finish(struct actor actor)
{
    struct report report = {0};
    if (!reports_within(actor, DEADLINE_MS))
        fail_msg("actor %d did not finish its step", actor.pid);
    if (recv(actor.channel, &report, sizeof(report), 0) != sizeof(report))
        fail_msg("actor %d died in its step", actor.pid);
    return report;
}

struct report actor_do(struct actor actor, actor_step *step, long argument)
{
    actor_begin(actor, step, argument);
    return actor_finish(actor);
}

int step_open(struct role *role, long name)
{
    return slotbag_open((const char *)name, NULL, &role->pool);
}

int step_borrow(struct role *role, long timeout_ms)
{
    int rc = slotbag_borrow(role->pool, (int)timeout_ms, &role->leases[role->held]);
    role->held += rc == 0;
    return rc;
}

int step_borrow_many(struct role *role, long count)
{
    int rc = slotbag_borrow_many(role->pool, (size_t)count, -1, &role->leases[role->held]);
    role->held += rc == 0 ? (size_t)count : 0;
    return rc;
}

int step_return(struct role *role, long unused)
{
    (void)unused;
    return slotbag_return(role->pool, &role->leases[--role->held]);
}

int step_return_all(struct role *role, long unused)
{
    int rc = 0;
    while (rc == 0 && role->held)
        rc = step_return(role, unused);
    return rc;
}

int step_close(struct role *role, long unused)
{
    (void)unused;
    slotbag_close(role->pool);
    *role = (struct role){0};
    return 0;
}

struct actor holder(const char *pool, size_t slots)
{
    struct actor actor = actor_start(pool);
    for (size_t i = 0; i < slots; i++)
        succeed(actor_do(actor, step_borrow, DEADLINE_MS));
    return actor;
}

uint32_t waiters_in(const struct sb_bag *bag)
{
    uint32_t count = 0;
    for (uint32_t cell = 0; cell < sb_cell_high_water(bag); cell++)
        count += sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal)) != SB_IDLE;
    return count;
}

struct actor actor_in_line(const char *pool, actor_step *step, long argument)
{
    struct sb_bag bag = map_segment(pool);
    struct actor actor = actor_start(pool);
    uint32_t before = waiters_in(&bag);
    actor_begin(actor, step, argument);
    EVENTUALLY(waiters_in(&bag) > before);
    return actor;
}

struct actor waiter(const char *pool, size_t slots)
{
    return actor_in_line(pool, step_borrow_many, (long)slots);
}

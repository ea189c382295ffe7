#include "tests/support/child.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "shm/cell.h"

struct call {
    child_step *step;
    long argument;
};

static _Noreturn void run_steps(int channel)
{
    struct child_state state = {0};
    struct call call;
    while (TEMP_FAILURE_RETRY(recv(channel, &call, sizeof(call), 0)) == sizeof(call)) {
        struct step_result result = {.rc = call.step(&state, call.argument)};
        if (state.held) {
            const struct slotbag_lease *lease = &state.leases[state.held - 1];
            result.index = lease->index;
            result.flags = lease->flags;
            snprintf(result.value, sizeof(result.value), "%s", lease->value ? lease->value : "");
        }
        snprintf(result.errmsg, sizeof(result.errmsg), "%s", slotbag_errmsg());
        send(channel, &result, sizeof(result), MSG_NOSIGNAL);
    }
    _exit(0);
}

static void close_channel(void *channel)
{
    close((int)(intptr_t)channel);
}

static struct step_result succeed(struct step_result result)
{
    if (result.rc < 0)
        fail_msg("a child got %d: %s", result.rc, result.errmsg);
    return result;
}

struct child child_start(const char *pool)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    struct child child = {.pid = fork_child(), .channel = ends[0]};
    if (child.pid == 0) {
        close(ends[0]);
        run_steps(ends[1]);
    }
    close(ends[1]);
    at_test_end(close_channel, (void *)(intptr_t)ends[0]);
    if (pool)
        succeed(child_do(child, step_open, (long)pool));
    return child;
}

void child_begin(struct child child, child_step *step, long argument)
{
    struct call call = {step, argument};
    assert_int_equal(send(child.channel, &call, sizeof(call), MSG_NOSIGNAL), sizeof(call));
}

static bool finishes_within(struct child child, int timeout_ms)
{
    struct pollfd readable = {.fd = child.channel, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&readable, 1, timeout_ms)) > 0;
}

bool child_is_done(struct child child)
{
    return finishes_within(child, 0);
}

struct step_result child_finish(struct child child)
{
    struct step_result result = {0};
    if (!finishes_within(child, DEADLINE_MS))
        fail_msg("child %d did not finish its step", child.pid);
    if (recv(child.channel, &result, sizeof(result), 0) != sizeof(result))
        fail_msg("child %d died in its step", child.pid);
    return result;
}

struct step_result child_do(struct child child, child_step *step, long argument)
{
    child_begin(child, step, argument);
    return child_finish(child);
}

int step_open(struct child_state *state, long name)
{
    return slotbag_open((const char *)name, NULL, &state->pool);
}

int step_borrow(struct child_state *state, long timeout_ms)
{
    int rc = slotbag_borrow(state->pool, (int)timeout_ms, &state->leases[state->held]);
    state->held += rc == 0;
    return rc;
}

int step_borrow_many(struct child_state *state, long count)
{
    int rc = slotbag_borrow_many(state->pool, (size_t)count, -1, &state->leases[state->held]);
    state->held += rc == 0 ? (size_t)count : 0;
    return rc;
}

int step_return(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_return(state->pool, &state->leases[--state->held]);
}

int step_return_all(struct child_state *state, long unused)
{
    int rc = 0;
    while (rc == 0 && state->held)
        rc = step_return(state, unused);
    return rc;
}

int step_close(struct child_state *state, long unused)
{
    (void)unused;
    slotbag_close(state->pool);
    *state = (struct child_state){0};
    return 0;
}

int step_discard(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_discard(state->pool, &state->leases[--state->held]);
}

int step_use_handle(struct child_state *state, long pool)
{
    state->pool = (struct slotbag *)pool;
    return 0;
}

int step_rename(struct child_state *state, long name)
{
    (void)state;
    return prctl(PR_SET_NAME, name) < 0 ? -errno : 0;
}

int step_fill(struct child_state *state, long byte)
{
    const struct slotbag_lease *lease = &state->leases[state->held - 1];
    memset(lease->data, (int)byte, lease->size);
    return 0;
}

int step_is_filled(struct child_state *state, long byte)
{
    const struct slotbag_lease *lease = &state->leases[state->held - 1];
    return lease->size && is_all(lease, (int)byte) ? 0 : -EBADMSG;
}

int step_exit(struct child_state *state, long status)
{
    (void)state;
    _exit((int)status);
}

int step_exec_sleep(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return execlp("sleep", "sleep", "600", NULL);
}

struct child holder(const char *pool, size_t slots)
{
    struct child child = child_start(pool);
    for (size_t i = 0; i < slots; i++)
        succeed(child_do(child, step_borrow, DEADLINE_MS));
    return child;
}

uint32_t waiters_in(const struct sb_bag *bag)
{
    uint32_t count = 0;
    for (uint32_t cell = 0; cell < sb_cell_high_water(bag); cell++)
        count += sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal)) != SB_IDLE;
    return count;
}

struct child child_in_line(const char *pool, child_step *step, long argument)
{
    struct sb_bag bag = map_segment(pool);
    struct child child = child_start(pool);
    uint32_t before = waiters_in(&bag);
    child_begin(child, step, argument);
    EVENTUALLY(waiters_in(&bag) > before);
    return child;
}

struct child waiter(const char *pool, size_t slots)
{
    return child_in_line(pool, step_borrow_many, (long)slots);
}

struct child named(struct child child, const char *name)
{
    succeed(child_do(child, step_rename, (long)name));
    return child;
}

#include "tests/support/ledger.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "tests/support/props.h"

#define LEDGER_POOLS 4

struct ledger {
    _Atomic pid_t doomed;
    _Atomic pid_t holders[LEDGER_POOLS][LEDGER_SLOTS];
};

struct ledger *ledger_open(void)
{
    return memory_for_actors(sizeof(struct ledger));
}

static _Atomic pid_t *entry(struct ledger *ledger, size_t pool, uint32_t index)
{
    if (pool >= LEDGER_POOLS || index >= LEDGER_SLOTS)
        fail_msg("the ledger has no slot %u of pool %zu", index, pool);
    return &ledger->holders[pool][index];
}

/* A holder writes its PID at both ends of a buffer. */
static pid_t *stamp(const struct slotbag_lease *lease, bool last)
{
    return (pid_t *)lease->data + (last ? lease->size / sizeof(pid_t) - 1 : 0);
}

static bool is_stamped(const struct slotbag_lease *lease, pid_t pid)
{
    return !lease->data || (*stamp(lease, false) == pid && *stamp(lease, true) == pid);
}

void ledger_sign(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease, pid_t self)
{
    _Atomic pid_t *holder = entry(ledger, pool, lease->index);
    pid_t last = atomic_load(holder);
    pid_t doomed = 0;
    do /* read in between, since ledger_kill() wipes the entries before it forgets the doomed */
        doomed = atomic_load(&ledger->doomed);
    while (!atomic_compare_exchange_strong(holder, &last, self));
    if (last && last != doomed)
        fail_msg("two holders: slot %u went to %d while %d had it", lease->index, self, last);
    if (lease->flags & SLOTBAG_FRESH && !is_stamped(lease, 0))
        fail_msg("slot %u is said to be fresh, but has been written to", lease->index);
    if (lease->data)
        *stamp(lease, false) = *stamp(lease, true) = self;
}

void ledger_sign_off(struct ledger *ledger, size_t pool, const struct slotbag_lease *lease,
                     pid_t self)
{
    if (!is_stamped(lease, self) || atomic_exchange(entry(ledger, pool, lease->index), 0) != self)
        fail_msg("two holders: another used slot %u while %d had it", lease->index, self);
}

void ledger_kill(struct ledger *ledger, pid_t pid)
{
    assert_true(pid > 1);
    atomic_store(&ledger->doomed, pid);
    assert_int_equal(kill(pid, SIGKILL), 0);
    int status = await_exit(pid);
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
        fail_msg("process %d had ended by itself, with status %#x", pid, status);
    for (size_t pool = 0; pool < LEDGER_POOLS; pool++)
        for (uint32_t index = 0; index < LEDGER_SLOTS; index++)
            atomic_compare_exchange_strong(entry(ledger, pool, index), &(pid_t){pid}, 0);
    atomic_store(&ledger->doomed, 0);
}

pid_t ledger_holder(struct ledger *ledger, size_t pool, uint32_t index)
{
    return atomic_load(entry(ledger, pool, index));
}

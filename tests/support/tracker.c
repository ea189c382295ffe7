#include "tests/support/tracker.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "tests/support/expect.h"

#define TRACKER_POOLS 4

/* A slot's message is its number times PHASES, plus one of these; or 0. */
enum phase {
    SENDING, /* may vanish with its sender */
    SENDING_ON,
    IN_TRANSIT,
    RECEIVED,
    FINISHED, /* may still come again, if its receiver dies short of the return */
    PHASES,
};

struct tracker {
    _Atomic uint64_t last_number;
    _Atomic uint64_t missing;
    _Atomic uint64_t messages[TRACKER_POOLS][TRACKER_SLOTS];
    _Atomic pid_t being_killed;
    _Atomic pid_t holders[TRACKER_POOLS][TRACKER_SLOTS];
};

struct tracker *tracker_open(void)
{
    return shared_memory(sizeof(struct tracker));
}

static _Atomic pid_t *entry(struct tracker *tracker, size_t pool, uint32_t index)
{
    if (pool >= TRACKER_POOLS || index >= TRACKER_SLOTS)
        fail_msg("the tracker has no slot %u of pool %zu", index, pool);
    return &tracker->holders[pool][index];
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

/* A message has its number in each block, so that the loss of any page shows. */
static uint64_t *number_in(const struct slotbag_lease *lease, size_t block)
{
    return (uint64_t *)lease->data + block * (SB_BLOCK / sizeof(uint64_t)) + 1;
}

static size_t blocks_in(const struct slotbag_lease *lease)
{
    return lease->size < SB_BLOCK ? 1 : lease->size / SB_BLOCK;
}

static uint64_t in_phase(uint64_t message, enum phase phase)
{
    return message - message % PHASES + phase;
}

static void note_holder(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                        pid_t self)
{
    _Atomic pid_t *holder = entry(tracker, pool, lease->index);
    pid_t last = atomic_load(holder);
    pid_t being_killed = 0;
    do /* read in between, since tracker_kill() wipes the entries before it clears being_killed */
        being_killed = atomic_load(&tracker->being_killed);
    while (!atomic_compare_exchange_strong(holder, &last, self));
    if (last && last != being_killed)
        fail_msg("two holders: slot %u went to %d while %d had it", lease->index, self, last);
    if (lease->flags & SLOTBAG_FRESH && !is_stamped(lease, 0))
        fail_msg("slot %u is said to be fresh, but has been written to", lease->index);
    if (lease->data)
        *stamp(lease, false) = *stamp(lease, true) = self;
}

void tracker_note_borrow(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self)
{
    note_holder(tracker, pool, lease, self);
    uint64_t phase = atomic_exchange(&tracker->messages[pool][lease->index], 0) % PHASES;
    if (phase != SENDING && phase != FINISHED)
        tracker->missing++;
}

void tracker_note_receive(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                          pid_t self)
{
    note_holder(tracker, pool, lease, self);
    uint64_t number = *number_in(lease, 0);
    for (size_t block = 0; block < blocks_in(lease); block++)
        if (!number || *number_in(lease, block) != number)
            fail_msg("the message in slot %u has lost some of its bytes", lease->index);
    uint64_t was =
        atomic_exchange(&tracker->messages[pool][lease->index], number * PHASES + RECEIVED);
    if (!was || was / PHASES != number)
        fail_msg("slot %u came as a message that nobody sent", lease->index);
    if (was % PHASES >= RECEIVED && !(lease->flags & SLOTBAG_REDELIVERED))
        fail_msg("the message in slot %u came twice", lease->index);
}

int tracker_send(struct tracker *tracker, size_t pool, struct slotbag *handle,
                 struct slotbag_lease *lease, int queue, pid_t self)
{
    _Atomic uint64_t *message = &tracker->messages[pool][lease->index];
    enum phase phase = *message ? SENDING_ON : SENDING;
    uint64_t number = phase == SENDING ? ++tracker->last_number : *number_in(lease, 0);
    for (size_t block = 0; block < blocks_in(lease); block++)
        *number_in(lease, block) = number;
    uint64_t sending = number * PHASES + phase;
    atomic_store(message, sending);
    tracker_note_return(tracker, pool, lease, self);
    int rc = slotbag_send(handle, lease, queue, lease->size);
    /* A new message only: one that is sent on could be on its next leg by now, in this phase. */
    if (phase == SENDING)
        atomic_compare_exchange_strong(message, &sending, in_phase(sending, IN_TRANSIT));
    return rc;
}

bool tracker_is_in_transit(struct tracker *tracker, size_t pool, uint32_t index)
{
    return tracker->messages[pool][index] % PHASES == IN_TRANSIT;
}

uint64_t tracker_messages(struct tracker *tracker)
{
    return tracker->last_number;
}

uint64_t tracker_missing_messages(struct tracker *tracker)
{
    return tracker->missing;
}

void tracker_note_return(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self)
{
    if (!is_stamped(lease, self) || atomic_exchange(entry(tracker, pool, lease->index), 0) != self)
        fail_msg("two holders: another used slot %u while %d had it", lease->index, self);
    _Atomic uint64_t *message = &tracker->messages[pool][lease->index];
    if (*message % PHASES == RECEIVED)
        *message = in_phase(*message, FINISHED);
}

void tracker_kill(struct tracker *tracker, pid_t pid)
{
    assert_true(pid > 1);
    atomic_store(&tracker->being_killed, pid);
    assert_int_equal(kill(pid, SIGKILL), 0);
    int status = await_exit(pid);
    if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
        fail_msg("process %d had ended by itself, with status %#x", pid, status);
    for (size_t pool = 0; pool < TRACKER_POOLS; pool++)
        for (uint32_t index = 0; index < TRACKER_SLOTS; index++)
            atomic_compare_exchange_strong(entry(tracker, pool, index), &(pid_t){pid}, 0);
    atomic_store(&tracker->being_killed, 0);
}

pid_t tracker_holder(struct tracker *tracker, size_t pool, uint32_t index)
{
    return atomic_load(entry(tracker, pool, index));
}

#include "tests/support/tracker.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "tests/support/expect.h"

#define TRACKER_POOLS 8

/* A slot has an entry, and so has each of its deliveries. */
#define ENTRIES (TRACKER_SLOTS + DELIVERY_BUFFERS * DELIVERY_QUEUES)

struct tracker {
    _Atomic pid_t being_killed;
    _Atomic pid_t holders[TRACKER_POOLS][ENTRIES];
    bool has_queues[TRACKER_POOLS];
    struct deliveries deliveries[TRACKER_POOLS];
};

struct tracker *tracker_open(void)
{
    return shared_memory(sizeof(struct tracker));
}

static _Atomic pid_t *entry(struct tracker *tracker, size_t pool, uint32_t index)
{
    if (pool >= TRACKER_POOLS || index >= ENTRIES)
        fail_msg("the tracker has no slot %u of pool %zu", index, pool);
    return &tracker->holders[pool][index];
}

static uint32_t entry_of_delivery(uint32_t buffer, int queue)
{
    return TRACKER_SLOTS + buffer * DELIVERY_QUEUES + (uint32_t)queue;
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

struct deliveries *tracker_expect_messages(struct tracker *tracker, size_t pool, uint32_t lossy)
{
    tracker->has_queues[pool] = true;
    memset(&tracker->deliveries[pool], 0, sizeof(tracker->deliveries[pool]));
    tracker->deliveries[pool].lossy = lossy;
    return &tracker->deliveries[pool];
}

/* Gives whoever had the entry, unless it is being killed. */
static pid_t replace_holder(struct tracker *tracker, _Atomic pid_t *holder, pid_t next)
{
    pid_t last = atomic_load(holder);
    pid_t being_killed = 0;
    do /* read in between, since tracker_kill() wipes the entries before it clears being_killed */
        being_killed = atomic_load(&tracker->being_killed);
    while (!atomic_compare_exchange_strong(holder, &last, next));
    return last == being_killed ? 0 : last;
}

static void take_entry(struct tracker *tracker, size_t pool, uint32_t index, pid_t next,
                       const struct slotbag_lease *lease)
{
    pid_t last = replace_holder(tracker, entry(tracker, pool, index), next);
    if (last)
        fail_msg("two holders: slot %u went to %d while %d had it", lease->index, getpid(), last);
}

void tracker_note_held(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                       int queue, pid_t self)
{
    bool is_shared = lease->flags & SLOTBAG_READ_ONLY;
    take_entry(tracker, pool, lease->index, is_shared ? 0 : self, lease);
    for (int each = 0; tracker->has_queues[pool] && each < DELIVERY_QUEUES; each++)
        if (each == queue || !is_shared)
            take_entry(tracker, pool, entry_of_delivery(lease->index, each),
                       each == queue ? self : 0, lease);
    if (lease->data && !is_shared)
        *stamp(lease, false) = *stamp(lease, true) = self;
}

int tracker_note_not_held(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                          pid_t self)
{
    if (!(lease->flags & SLOTBAG_READ_ONLY) &&
        (!is_stamped(lease, self) ||
         atomic_exchange(entry(tracker, pool, lease->index), 0) != self))
        fail_msg("two holders: another used slot %u while %d had it", lease->index, self);
    for (int queue = 0; tracker->has_queues[pool] && queue < DELIVERY_QUEUES; queue++)
        if (atomic_compare_exchange_strong(
                entry(tracker, pool, entry_of_delivery(lease->index, queue)), &(pid_t){self}, 0))
            return queue;
    if (lease->flags & SLOTBAG_READ_ONLY)
        fail_msg("two holders: another used slot %u while %d was reading it", lease->index, self);
    return NO_QUEUE;
}

void tracker_note_borrow(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self)
{
    bool is_unwritten = is_stamped(lease, 0);
    tracker_note_held(tracker, pool, lease, NO_QUEUE, self);
    if (lease->flags & SLOTBAG_FRESH && !is_unwritten)
        fail_msg("slot %u is said to be fresh, but has been written to", lease->index);
    if (tracker->has_queues[pool])
        deliveries_note_borrow(&tracker->deliveries[pool], lease);
}

void tracker_note_return(struct tracker *tracker, size_t pool, const struct slotbag_lease *lease,
                         pid_t self)
{
    int queue = tracker_note_not_held(tracker, pool, lease, self);
    if (queue != NO_QUEUE)
        deliveries_note_finished(&tracker->deliveries[pool], lease, queue);
}

int tracker_receive(struct tracker *tracker, size_t pool, struct slotbag *handle, int queue,
                    int timeout_ms, struct slotbag_lease *lease, pid_t self)
{
    int rc = slotbag_recv(handle, queue, timeout_ms, lease);
    if (rc == -EPIPE && queue < (int)SB_DEAD_LETTERS)
        deliveries_note_end(&tracker->deliveries[pool], queue);
    if (rc < 0)
        return rc;
    queue %= (int)SB_DEAD_LETTERS;
    tracker_note_held(tracker, pool, lease, queue, self);
    deliveries_note_receive(&tracker->deliveries[pool], handle, lease, queue);
    return 0;
}

int tracker_send(struct tracker *tracker, size_t pool, struct slotbag *handle,
                 struct slotbag_lease *lease, uint32_t queues, int timeout_ms, pid_t self)
{
    struct deliveries *deliveries = &tracker->deliveries[pool];
    int from = tracker_note_not_held(tracker, pool, lease, self);
    int rc = queues == TO(from)
                 ? deliveries_send_again(deliveries, handle, lease, from, timeout_ms)
                 : deliveries_send(deliveries, handle, lease, from, queues, timeout_ms);
    if (rc < 0)
        tracker_note_held(tracker, pool, lease, from, self);
    return rc;
}

int tracker_put_back(struct tracker *tracker, size_t pool, struct slotbag *handle,
                     struct slotbag_lease *lease, unsigned flags, pid_t self)
{
    int from = tracker_note_not_held(tracker, pool, lease, self);
    if (!(flags & SLOTBAG_FAILED))
        deliveries_note_put_back(&tracker->deliveries[pool], lease, from);
    return slotbag_put_back(handle, lease, flags);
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
        for (uint32_t index = 0; index < ENTRIES; index++)
            atomic_compare_exchange_strong(entry(tracker, pool, index), &(pid_t){pid}, 0);
    atomic_store(&tracker->being_killed, 0);
}

pid_t tracker_holder(struct tracker *tracker, size_t pool, uint32_t index)
{
    return atomic_load(entry(tracker, pool, index));
}

uint32_t tracker_count_held(struct tracker *tracker, size_t pool, pid_t pid)
{
    uint32_t count = 0;
    for (uint32_t index = 0; index < ENTRIES; index++) {
        pid_t holder = tracker_holder(tracker, pool, index);
        /* The sole holder of a message has two entries. */
        bool is_second = index >= TRACKER_SLOTS &&
                         tracker_holder(tracker, pool, (index - TRACKER_SLOTS) / DELIVERY_QUEUES);
        count += holder && (holder == pid || !pid) && !is_second;
    }
    return count;
}

#include "tests/support/message_load.h"

#include <stdatomic.h>

struct handover {
    struct slotbag_ticket ticket;
    int queue;
};

/* Anyone may try any of them, so importers race. The version is odd while one is written. */
struct message_load_tickets {
    struct {
        _Atomic uint32_t version;
        struct handover handover;
    } of[MESSAGE_LOAD_WORKERS];
};

struct message_load_tickets *message_load_open_tickets(void)
{
    return shared_memory(sizeof(struct message_load_tickets));
}

static bool one_in(const struct message_load *load, uint32_t count)
{
    return rng_below(load->rng, count) == 0;
}

static bool succeeds(int rc, int allowed)
{
    if (rc != allowed)
        ASSERT_OK(rc);
    return rc == 0;
}

static int refusal(int timeout_ms)
{
    return timeout_ms ? -ETIMEDOUT : -EAGAIN;
}

static void consume(const struct message_load *load, struct slotbag_lease *lease)
{
    tracker_note_return(load->tracker, load->tracked_as, lease, getpid());
    ASSERT_OK((one_in(load, 16) ? slotbag_discard : slotbag_return)(load->pool, lease));
}

static bool import(const struct message_load *load, size_t exporter, struct slotbag_lease *lease,
                   int *queue)
{
    uint32_t version = load->tickets->of[exporter].version;
    struct handover handover = load->tickets->of[exporter].handover;
    atomic_thread_fence(memory_order_acquire); /* pairs with the version's stores in export() */
    if (version % 2 || version != load->tickets->of[exporter].version ||
        !succeeds(slotbag_import(load->pool, &handover.ticket, lease), -ESTALE))
        return false;
    *queue = handover.queue;
    tracker_note_held(load->tracker, load->tracked_as, lease, *queue, getpid());
    return true;
}

static void export(const struct message_load *load, struct slotbag_lease *lease)
{
    struct handover handover = {
        .queue = tracker_note_not_held(load->tracker, load->tracked_as, lease, getpid())};
    ASSERT_OK(slotbag_export(load->pool, lease, &handover.ticket));
    struct slotbag_lease last;
    if (import(load, load->worker, &last, &(int){0}))
        consume(load, &last);
    load->tickets->of[load->worker].version |= 1;
    load->tickets->of[load->worker].handover = handover;
    load->tickets->of[load->worker].version++;
}

/* 0 to consume it. No buffer may come to one queue by two ways. */
static uint32_t choose_queues(const struct message_load *load, const struct slotbag_lease *lease,
                              int from)
{
    if (from == NO_QUEUE)
        return TO(FIRST) | (one_in(load, 3) ? 0 : TO(SECOND));
    if (from == SECOND)
        return TO(THIRD) | (one_in(load, 2) ? 0 : TO(FOURTH));
    return from == FIRST && !(lease->flags & SLOTBAG_READ_ONLY) ? TO(SECOND) : 0;
}

static void send_or_consume(const struct message_load *load, struct slotbag_lease *lease,
                            uint32_t queues)
{
    int timeout_ms = one_in(load, 4);
    if (!queues || !succeeds(tracker_send(load->tracker, load->tracked_as, load->pool, lease,
                                          queues, timeout_ms, getpid()),
                             refusal(timeout_ms)))
        consume(load, lease);
}

static void pass_on(const struct message_load *load, struct slotbag_lease *lease, int from)
{
    if (one_in(load, 32))
        usleep(rng_below(load->rng, 100));
    if (one_in(load, 16))
        export(load, lease);
    else if (from != NO_QUEUE && one_in(load, 8))
        ASSERT_OK(tracker_put_back(load->tracker, load->tracked_as, load->pool, lease,
                                   one_in(load, 4) ? 0 : SLOTBAG_FAILED, getpid()));
    else
        send_or_consume(load, lease, choose_queues(load, lease, from));
}

static bool receive(const struct message_load *load, int queue, int timeout_ms,
                    struct slotbag_lease *lease)
{
    return succeeds(tracker_receive(load->tracker, load->tracked_as, load->pool, queue, timeout_ms,
                                    lease, getpid()),
                    refusal(timeout_ms));
}

bool message_load_step(const struct message_load *load)
{
    struct slotbag_lease lease;
    int from = (int)rng_below(load->rng, NO_QUEUE + 1);
    int timeout_ms = one_in(load, 32);
    if (one_in(load, 256))
        ASSERT_OK(slotbag_purge(load->pool, FOURTH));
    if (one_in(load, 4)) {
        if (!import(load, rng_below(load->rng, MESSAGE_LOAD_WORKERS), &lease, &from))
            return false;
    } else if (from == NO_QUEUE) {
        if (!succeeds(slotbag_borrow(load->pool, timeout_ms, &lease), refusal(timeout_ms)))
            return false;
        tracker_note_borrow(load->tracker, load->tracked_as, &lease, getpid());
    } else if (receive(load, DEAD(from), 0, &lease)) {
        send_or_consume(load, &lease, one_in(load, 2) ? TO(from) : 0);
        return true;
    } else if (!receive(load, from, timeout_ms, &lease)) {
        return false;
    }
    pass_on(load, &lease, from);
    return true;
}

void message_load_drain(const struct message_load *load)
{
    struct slotbag_lease lease;
    for (size_t worker = 0; worker < MESSAGE_LOAD_WORKERS; worker++)
        if (import(load, worker, &lease, &(int){0}))
            consume(load, &lease);
    for (int queue = FIRST; queue <= FOURTH; queue++)
        while (receive(load, queue, 0, &lease) || receive(load, DEAD(queue), 0, &lease))
            consume(load, &lease);
}

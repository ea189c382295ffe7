#include "tests/support/harness_messages.h"

#include "shm/cell.h"
#include "shm/stream.h"

static struct deliveries *deliveries;

static struct handover {
    struct slotbag_ticket ticket;
    bool is_whole;
    int queue;
    pid_t exporter; /* 0 once the ticket has been settled */
} * handover;

void harness_open_messages(bool is_first_in_sandbox)
{
    if (is_first_in_sandbox)
        handover = shared_memory(sizeof(*handover));
    *handover = (struct handover){0};
    deliveries = harness.expected.has_queues
                     ? tracker_expect_messages(harness.tracker, 0, harness.expected.lossy)
                     : NULL;
}

uint64_t harness_missing_messages(void)
{
    return deliveries ? deliveries->missing : 0;
}

int tracked_send(struct child_state *state, long queues)
{
    int rc = tracker_send(harness.tracker, 0, state->pool, &state->leases[state->held - 1],
                          (uint32_t)queues, -1, harness.self);
    state->held -= rc == 0;
    return rc;
}

int tracked_send_new(struct child_state *state, long queues)
{
    int rc = tracked_borrow(state, 0);
    return rc < 0 ? rc : tracked_send(state, queues);
}

static int receive(struct child_state *state, int queue, int timeout_ms)
{
    int rc = tracker_receive(harness.tracker, 0, state->pool, queue, timeout_ms,
                             &state->leases[state->held], harness.self);
    state->held += rc == 0;
    return rc;
}

int tracked_receive(struct child_state *state, long queue)
{
    return receive(state, (int)queue, -1);
}

int tracked_receive_all(struct child_state *state, long at_least)
{
    for (int queue = FIRST; queue <= FOURTH; queue++) {
        for (; receive(state, queue, 0) == 0 || receive(state, DEAD(queue), 0) == 0; at_least--)
            ASSERT_OK(tracked_return(state, 0));
    }
    if (at_least > 0)
        fail_msg("a queued message cannot be received");
    return 0;
}

int tracked_put_back(struct child_state *state, long flags)
{
    return tracker_put_back(harness.tracker, 0, state->pool, &state->leases[--state->held],
                            (unsigned)flags, harness.self);
}

int tracked_finish(struct child_state *state, long queue)
{
    return slotbag_finish(state->pool, (int)queue);
}

int tracked_purge(struct child_state *state, long queue)
{
    int rc = slotbag_purge(state->pool, (int)queue);
    return rc < 0 ? rc : 0;
}

int tracked_export(struct child_state *state, long unused)
{
    (void)unused;
    struct slotbag_lease *lease = &state->leases[--state->held];
    handover->queue = tracker_note_not_held(harness.tracker, 0, lease, harness.self);
    handover->exporter = harness.self;
    int rc = slotbag_export(state->pool, lease, &handover->ticket);
    handover->is_whole = true;
    return rc;
}

int tracked_import(struct child_state *state, long unused)
{
    (void)unused;
    struct slotbag_lease *lease = &state->leases[state->held];
    int rc = slotbag_import(state->pool, &handover->ticket, lease);
    if (rc < 0)
        return rc == -ESTALE || !handover->is_whole ? 0 : rc;
    tracker_note_held(harness.tracker, 0, lease, handover->queue, harness.self);
    state->held++;
    return 0;
}

struct worker *harness_receiver(long queue)
{
    struct worker *worker = harness_holder(0);
    harness_run(worker, tracked_receive, queue);
    return worker;
}

static uint32_t count_queued(uint32_t first_owner, uint32_t last_owner)
{
    uint32_t count = 0;
    for (struct sb_word_walk walk = sb_walk_words(&harness.bag); sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(&harness.bag, walk.index);
        count += word.state == SB_QUEUED && word.owner >= first_owner && word.owner <= last_owner;
    }
    return count;
}

void harness_settle_ticket(void)
{
    if (!handover->exporter || harness.daemon_stopped || harness_is_stopped(handover->exporter))
        return;
    handover->exporter = 0;
    harness_run(harness_any_idle_worker(), tracked_import, 0);
    EVENTUALLY(!count_queued(SB_ORPHANED, SB_EXPIRED));
    harness_await_idle();
}

static bool has_message(uint32_t line)
{
    for (struct sb_word_walk walk = sb_walk_words(&harness.bag); sb_walk_next(&walk);)
        if (sb_word_is(atomic_load(sb_word_at(&harness.bag, walk.index)), SB_QUEUED, line) &&
            (harness_nobody_is_stopped() ||
             (line < SB_DEAD_LETTERS &&
              deliveries_is_in_transit(deliveries, sb_buffer_index(&harness.bag, walk.index),
                                       (int)line))))
            return true;
    return false;
}

/* Only a sweep gives back the room that a dead sender had taken. */
static bool has_unused_room(uint32_t queue)
{
    if (!harness_nobody_is_stopped() || has_message(queue))
        return false;
    if (!harness.someone_died)
        return true;
    EVENTUALLY(has_message(queue));
    harness_await_idle();
    return false;
}

const char *harness_fault_in_message_line(uint32_t line)
{
    if (line >= SB_ROOM)
        return has_unused_room(line - SB_ROOM) ? "a sender sleeps beside room" : NULL;
    if (has_message(line))
        return "a receiver sleeps beside a message";
    if (sb_queue_is_finished(&harness.bag, line) && harness_nobody_is_stopped() &&
        !tracker_count_held(harness.tracker, 0, 0))
        return "a receiver sleeps beside the end of its stream";
    return NULL;
}

const char *harness_fault_in_references(void)
{
    uint32_t referenced = 0;
    uint32_t fanned_out = 0;
    for (struct sb_word_walk walk = sb_walk_words(&harness.bag); sb_walk_next(&walk);) {
        struct sb_word word = sb_read_word(&harness.bag, walk.index);
        bool is_reference = sb_is_reference(&harness.bag, walk.index);
        bool is_fanned_out = word.state == SB_QUEUED && word.owner >= SB_FANNED_OUT;
        if (word.state == SB_LEAVING || (is_reference && is_fanned_out))
            return "a send or a return was left half done";
        referenced |= (uint32_t)(is_reference && word.is_out)
                      << sb_buffer_index(&harness.bag, walk.index);
        fanned_out |= is_fanned_out ? 1U << walk.index : 0;
    }
    if (fanned_out & ~referenced)
        return "a buffer that nobody reads was not freed";
    return referenced & ~fanned_out ? "a buffer was freed while a queue had it" : NULL;
}

/* The pool must have redeliver=0. */
static int step_make_dead_letter(struct child_state *state, long queue)
{
    ASSERT_OK(tracked_send_new(state, TO(queue)));
    ASSERT_OK(tracked_receive(state, queue));
    return tracked_put_back(state, SLOTBAG_FAILED);
}

bool harness_move_messages(void)
{
    if (count_queued(0, SB_ROOM - 1)) {
        harness_run(harness_any_idle_worker(), tracked_receive_all, 1);
        return true;
    }
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++) {
        uint32_t line = sb_cell_queue(&harness.bag, cell);
        if (!sb_cell_read_owner(&harness.bag, cell, &who) || line >= SB_ROOM)
            continue;
        if (line < SB_DEAD_LETTERS)
            harness_run(harness_any_idle_worker(), tracked_send_new, TO(line));
        else
            harness_run(harness_any_idle_worker(), step_make_dead_letter, line - SB_DEAD_LETTERS);
        return true;
    }
    return false;
}

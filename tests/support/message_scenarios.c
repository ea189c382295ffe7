#include "tests/support/scenarios.h"
#include "tests/support/stepper.h"

#define BOTH (TO(FIRST) | TO(SECOND))
#define LATER_TWO (TO(THIRD) | TO(FOURTH))

struct worker *sender;

void another_sends(void)
{
    harness_run(sender, tracked_send_new, TO(FIRST));
}

static void another_receives(void)
{
    harness_run(harness_idle_member(), tracked_receive, FIRST);
}

static struct worker *is_idle(void)
{
    return harness_holder(0);
}

static struct worker *holds_one_with_two_receivers(void)
{
    harness_receiver(FIRST);
    harness_receiver(FIRST);
    return harness_holder(1);
}

static struct worker *finds_two_messages(void)
{
    another_sends();
    another_sends();
    return harness_holder(0);
}

static struct worker *has_received_one(void)
{
    another_sends();
    struct worker *victim = harness_receiver(FIRST);
    harness_receiver(FIRST);
    return victim;
}

static struct worker *is_between_two_queues(void)
{
    struct worker *victim = has_received_one();
    harness_receiver(SECOND);
    return victim;
}

static struct worker *finds_a_dead_receivers_message(void)
{
    another_sends();
    harness_kill(harness_receiver(FIRST));
    harness_await_reclaims();
    return harness_holder(0);
}

static struct worker *holds_one_with_a_receiver_at_each(void)
{
    harness_receiver(FIRST);
    harness_receiver(SECOND);
    return harness_holder(1);
}

static struct worker *reads_with_another(void)
{
    harness_run(sender, tracked_send_new, BOTH);
    harness_receiver(FIRST);
    return harness_receiver(SECOND);
}

static struct worker *reads_with_a_receiver_next(void)
{
    struct worker *victim = reads_with_another();
    harness_receiver(THIRD);
    return victim;
}

static struct worker *reads_with_a_receiver_behind(void)
{
    struct worker *victim = reads_with_another();
    harness_receiver(SECOND);
    return victim;
}

/* The pool has one buffer. */
static struct worker *reads_with_a_borrower_waiting(void)
{
    struct worker *victim = reads_with_another();
    harness_waiter(1);
    sender->may_give = -EAGAIN;
    return victim;
}

static struct worker *reads_last(void)
{
    struct worker *victim = reads_with_a_borrower_waiting();
    assert_true(harness_return_one());
    return victim;
}

static struct worker *finds_a_dead_readers_reference(void)
{
    harness_kill(reads_with_another());
    harness_await_reclaims();
    return harness_holder(0);
}

static struct worker *reads_with_dead_letters_awaited(void)
{
    struct worker *victim = reads_with_another();
    harness_receiver(DEAD(SECOND));
    return victim;
}

static struct worker *has_a_dead_letter(void)
{
    struct worker *victim = reads_with_another();
    harness_run(victim, tracked_put_back, SLOTBAG_FAILED);
    harness_run(victim, tracked_receive, DEAD(SECOND));
    harness_receiver(SECOND);
    return victim;
}

static struct worker *holds_one_and_finds_one_queued(void)
{
    harness_run(sender, tracked_send_new, BOTH);
    return harness_holder(1);
}

static struct worker *finds_a_sender_waiting(void)
{
    harness_run(holds_one_and_finds_one_queued(), tracked_send, TO(FIRST));
    return harness_holder(0);
}

/* Of the two messages in the first queue, the second queue still has the newer. */
static struct worker *finds_two_references(void)
{
    harness_run(sender, tracked_send_new, BOTH);
    harness_run(sender, tracked_send_new, BOTH);
    harness_receiver(SECOND);
    assert_true(harness_return_one());
    return harness_holder(0);
}

static void await_the_end(long queue)
{
    harness_receiver(queue)->may_give = -EPIPE;
}

static struct worker *finds_two_awaiting_the_end(void)
{
    await_the_end(SECOND);
    await_the_end(SECOND);
    return harness_holder(0);
}

static struct worker *holds_the_last_of_a_stream(void)
{
    struct worker *victim = reads_with_another();
    harness_run(sender, tracked_finish, SECOND);
    await_the_end(SECOND);
    await_the_end(SECOND);
    return victim;
}

static struct worker *holds_one_with_one_waiting(void)
{
    struct worker *victim = harness_holder(2);
    harness_waiter(1);
    return victim;
}

static struct worker *finds_a_ticket(void)
{
    harness_run(holds_one_with_one_waiting(), tracked_export, 0);
    return harness_holder(0);
}

static struct worker *has_exported_a_reference(void)
{
    struct worker *exporter = reads_with_a_receiver_behind();
    harness_run(exporter, tracked_export, 0);
    return exporter;
}

static struct worker *finds_a_dead_exporters_ticket(void)
{
    harness_kill(has_exported_a_reference());
    harness_await_reclaims();
    return harness_holder(0);
}

static void another_imports(void)
{
    harness_run(harness_idle_member(), tracked_import, 0);
}

static bool has_committed_a_reference(void)
{
    for (struct sb_word_walk walk = sb_walk_words(&harness.bag); sb_walk_next(&walk);)
        if (sb_is_reference(&harness.bag, walk.index) &&
            sb_word_is(sb_load_word(&harness.bag, walk.index), SB_QUEUED, SB_FANNED_OUT))
            return true;
    return false;
}

static struct worker *has_only_committed(void)
{
    struct worker *victim = reads_with_a_receiver_next();
    struct stepper stepper;
    harness_stop_daemon(); /* its sweep could complete the send before the commit is seen */
    stepper_begin_until(&stepper, victim->child, tracked_send, LATER_TWO,
                        has_committed_a_reference);
    victim->stopped = true;
    harness_continue_daemon();
    return victim;
}

#define QUEUED(slots, ...)                                                                         \
    .settings = {"slots=" #slots, "size=64", FOUR_QUEUES, __VA_ARGS__},                            \
    .expected = {slots, .has_queues = true}
#define PAGED(...)                                                                                 \
    .settings = {"slots=3", "size=68K", FOUR_QUEUES, __VA_ARGS__},                                 \
    .expected = {3, .has_queues = true}
#define LOSSY(...)                                                                                 \
    .settings = {"slots=3", "size=64", FOUR_QUEUES, __VA_ARGS__},                                  \
    .expected = {3, .has_queues = true, .lossy = TO(FIRST)}
#define STRICT "fair=strict"
#define SOON "handoff_timeout=1ms"

const struct scenario message_scenarios[] = {
    {"send", QUEUED(3), holds_one_with_two_receivers, tracked_send, TO(FIRST)},
    {"send_on", QUEUED(3, STRICT), is_between_two_queues, tracked_send, TO(SECOND)},
    {"receive", QUEUED(3), finds_two_messages, tracked_receive, FIRST},
    {"receive_renewing_pages", PAGED("redeliver=2"), finds_a_dead_receivers_message,
     tracked_receive, FIRST},
    {"receive_waiting", QUEUED(3, STRICT), is_idle, tracked_receive, FIRST,
     .on_sleep = {another_receives, another_sends}},

    {"fan_out", QUEUED(3), holds_one_with_a_receiver_at_each, tracked_send, BOTH},
    {"fan_out_again", QUEUED(3), reads_with_a_receiver_next, tracked_send, LATER_TWO},
    {"reference_sent_on", QUEUED(3), reads_with_a_receiver_next, tracked_send, TO(THIRD)},
    {"reference_received_again", PAGED(), finds_a_dead_readers_reference, tracked_receive, SECOND},
    {"reference_returned", QUEUED(1), reads_with_a_borrower_waiting, tracked_return},
    {"reference_returned_last", QUEUED(1), reads_last, tracked_return},
    {"reference_returned_wiping",
     {"slots=1", "size=64", FOUR_QUEUES, "wipe=yes", "min_idle=1"},
     {1, .has_queues = true, .is_clean = is_wiped},
     .set_up = reads_last,
     tracked_return},

    {"put_back", QUEUED(3), reads_with_a_receiver_behind, tracked_put_back},
    {"dead_letter", QUEUED(3, "redeliver=0"), reads_with_dead_letters_awaited, tracked_put_back,
     SLOTBAG_FAILED},
    {"dead_letter_sent_again", QUEUED(3, "redeliver=0"), has_a_dead_letter, tracked_send,
     TO(SECOND)},
    {"bounded_send", QUEUED(4, "max_depth=first:1"), holds_one_and_finds_one_queued, tracked_send,
     BOTH, .on_sleep = {another_receives}},
    {"bounded_receive", QUEUED(4, "max_depth=first:1"), finds_a_sender_waiting, tracked_receive,
     FIRST},
    {"keep_latest", LOSSY("keep_latest=first"), holds_one_and_finds_one_queued, tracked_send, BOTH},
    {"purge", LOSSY(), finds_two_references, tracked_purge, FIRST},
    {"stream_finished", QUEUED(3), finds_two_awaiting_the_end, tracked_finish, SECOND},
    {"stream_ends", QUEUED(3), holds_the_last_of_a_stream, tracked_return},

    {"export", TOKENS(SOON), holds_one_with_one_waiting, tracked_export},
    {"export_a_reference", QUEUED(3, SOON), reads_with_a_receiver_behind, tracked_export},
    {"import", BUFFERS(), finds_a_ticket, tracked_import, .meanwhile = another_imports},
    {"import_an_orphan", QUEUED(3), finds_a_dead_exporters_ticket, tracked_import,
     .meanwhile = another_imports},

    {"daemon_redelivers", QUEUED(3, "redeliver=1"), has_received_one},
    {"daemon_completes_a_fan_out", QUEUED(3), has_only_committed},
    {"daemon_drops_a_message",
     {"slots=3", "size=64", FOUR_QUEUES, "redeliver=0", "dead_letters=drop"},
     {3, .has_queues = true, .may_drop = true},
     .set_up = has_received_one,
     .is_extra = true},
    {"daemon_frees_a_fanned_out_buffer",
     {"slots=1", "size=64", FOUR_QUEUES, "redeliver=0", "dead_letters=drop"},
     {1, .has_queues = true, .lossy = TO(SECOND)},
     .set_up = reads_last},
    {"daemon_keeps_a_ticket", QUEUED(3), has_exported_a_reference, .meanwhile = another_imports,
     .is_extra = true},
};

const size_t message_scenario_count = SB_LENGTH(message_scenarios);

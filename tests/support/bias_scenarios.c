/* The scenarios of biased slots and of turns. Each asserts that its slot was biased, or its turn
 * taken. */
#include "shm/cell.h"
#include "shm/seat.h"
#include "tests/support/biases.h"
#include "tests/support/expect.h"
#include "tests/support/scenarios.h"
#include "tests/support/threads.h"
#include "tests/support/turns.h"

static struct worker *owner; /* of a bias, or of a turn */
static uint32_t watcher_signal;

static int step_earn(struct child_state *state, long slots)
{
    int borrows = earn_bias(state->pool, &harness.bag, (size_t)slots);
    return borrows < 0 ? borrows : 0;
}

static struct worker *owner_of(long idle, long held)
{
    owner = harness_holder(0);
    harness_run(owner, step_earn, idle + held);
    for (long i = 0; i < held; i++)
        harness_run(owner, tracked_borrow, 0);
    assert_int_equal(count_biased(&harness.bag), idle + held);
    return owner;
}

static struct worker *owns_one_idle(void)
{
    harness_holder(1);
    return owner_of(1, 0);
}

static struct worker *owns_one_held(void)
{
    harness_holder(1);
    return owner_of(0, 1);
}

static struct worker *owns_one_of_each(void)
{
    return owner_of(1, 1);
}

static struct worker *holds_one_unbiased(void)
{
    harness_holder(1);
    struct worker *victim = harness_holder(1);
    assert_int_equal(count_biased(&harness.bag), 0);
    return victim;
}

/* What a revoker leaves if it dies after its first step. */
static struct worker *with_revocation_begun(struct worker *victim)
{
    assert_true(is_biased(&harness.bag, 1));
    sb_slot_want(&harness.bag, 1);
    return victim;
}

static struct worker *is_being_revoked_idle(void)
{
    return with_revocation_begun(owns_one_idle());
}

static struct worker *is_being_revoked_holding(void)
{
    return with_revocation_begun(owns_one_held());
}

static struct worker *has_lost_its_idle_slot(void)
{
    owns_one_idle();
    harness_holder(1);
    assert_int_equal(count_biased(&harness.bag), 0);
    return owner;
}

static struct worker *has_lost_its_bias_to_a_waiter(void)
{
    owns_one_held();
    harness_waiter(1);
    assert_int_equal(count_biased(&harness.bag), 0);
    return owner;
}

static struct worker *finds_one_idle_biased(void)
{
    owns_one_idle();
    return harness_holder(0);
}

static struct worker *finds_one_held_biased(void)
{
    owns_one_held();
    return harness_holder(0);
}

static struct worker *finds_both_held_biased(void)
{
    owner_of(0, 2);
    return harness_holder(0);
}

static struct worker *has_an_owner_of_each(void)
{
    owns_one_of_each();
    return NULL;
}

static _Atomic bool thread_holds;

static void *holds_biased_and_idles(void *state)
{
    ASSERT_OK(step_earn(state, 1));
    ASSERT_OK(tracked_borrow(state, 0));
    thread_holds = true;
    return thread_idles(NULL);
}

static int step_borrow_in_a_thread(struct child_state *state, long unused)
{
    (void)unused;
    thread_running(holds_biased_and_idles, state);
    while (!thread_holds)
        sched_yield();
    return 0;
}

static struct worker *has_another_threads_lease(void)
{
    harness_holder(1);
    struct worker *victim = harness_holder(0);
    harness_run(victim, step_borrow_in_a_thread, 0);
    assert_int_equal(count_biased(&harness.bag), 1);
    return victim;
}

static int step_end_thread(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    run_thread_destructors();
    return 0;
}

/* It ends by holding a slot if it can, under a later bias of the same seat. */
static int step_cycle(struct child_state *state, long rounds)
{
    int rc = 0;
    while (rounds-- > 0 && (rc == 0 || rc == -EAGAIN)) {
        rc = state->held ? tracked_return(state, 0) : 0;
        rc = rc ? rc : tracked_borrow(state, 0);
    }
    return rc == -EAGAIN ? 0 : rc;
}

static void owner_cycles(void)
{
    harness_run(owner, step_cycle, 4);
}

static void owner_returns(void)
{
    harness_run(owner, tracked_return, 0);
}

static bool is_biased_with_no_barrier(void)
{
    return count_biased(&harness.bag) == 1 && !count_barriers(&harness.bag);
}

static bool owner_gave_up_its_seats(void)
{
    return !count_biased(&harness.bag) && !count_seats_taken(&harness.bag);
}

static bool took_one_barrier(void)
{
    return !count_biased(&harness.bag) && count_barriers(&harness.bag) == 1;
}

static bool took_barriers(void)
{
    return !count_biased(&harness.bag) && count_barriers(&harness.bag);
}

static bool reclaimed_only_the_held_one(void)
{
    return owner_gave_up_its_seats() && !count_barriers(&harness.bag) &&
           atomic_load(&sb_header(&harness.bag)->counters.reclaimed) == 1;
}

/* Gives the other of the two, which is idle. */
static struct worker *finds_another_in_its_turn(void)
{
    owner = harness_holder(0);
    struct worker *other = harness_holder(0);
    harness_stop_daemon(); /* its sweep would end the watch */
    earn_turns_quickly(owner);
    earn_turns_quickly(other);
    harness_run(other, tracked_borrow, 0);
    harness_run(owner, tracked_borrow, -1);
    harness_run(other, tracked_return, 0);
    assert_false(owner->busy);
    harness_pass_time(TURN_HOLD_NS);
    return other;
}

static uint32_t first_signal(void)
{
    return atomic_load(&sb_cell_at(&harness.bag, 0)->signal);
}

static struct worker *is_in_its_turn(void)
{
    harness_run(finds_another_in_its_turn(), tracked_borrow, -1);
    assert_true(sb_cells_are_watched(&harness.bag));
    watcher_signal = first_signal();
    return owner;
}

static bool woke_nobody(void)
{
    return harness_count_words(SB_FREE) == 1 && first_signal() == watcher_signal;
}

static void owner_returns_quietly(void)
{
    watcher_signal = first_signal();
    owner_returns();
    assert_true(woke_nobody());
}

static void anyone_returns(void)
{
    harness_return_one();
}

static void turn_passes(void)
{
    harness_pass_time(HARNESS_TURN_NS);
}

/* A watcher that sees no change stops watching. */
static void watch_lapses(void)
{
    for (int turns = 0; turns < 4 && sb_cells_are_watched(&harness.bag); turns++)
        turn_passes();
}

static bool slot_is_held(void)
{
    return harness_count_words(SB_HELD) == 1;
}

#define BIASED(check) .forces_bias = true, .is_brief = true, .ends_with = (check)
#define OWNER(check) BIASED(check), .meanwhile = another_queues
#define REVOKER(check) BIASED(check), .meanwhile = owner_cycles
/* So patient that no timer but the watcher's can make up for a wake-up. */
#define TURNS .is_brief = true, .settings = {"slots=1", "patience=10s"}, .expected = {.slots = 1}

const struct scenario bias_scenarios[] = {
    {"bias_earned", BUFFERS(), holds_one_unbiased, tracked_return,
     OWNER(is_biased_with_no_barrier)},
    {"bias_borrow", BUFFERS(), owns_one_idle, tracked_borrow, -1, OWNER(is_biased_with_no_barrier)},
    {"bias_return", TOKENS(), owns_one_held, tracked_return, OWNER(is_biased_with_no_barrier)},
    {"bias_borrow_settling", BUFFERS(), is_being_revoked_idle, tracked_borrow, -1,
     OWNER(owner_gave_up_its_seats)},
    {"bias_return_settling", BUFFERS(), is_being_revoked_holding, tracked_return,
     OWNER(owner_gave_up_its_seats)},
    {"bias_borrow_revoked", COUNT(), has_lost_its_idle_slot, tracked_borrow, -1,
     .on_sleep = {anyone_returns}, BIASED(owner_gave_up_its_seats)},
    {"bias_return_revoked", COUNT(), has_lost_its_bias_to_a_waiter, tracked_return,
     BIASED(owner_gave_up_its_seats)},
    {"bias_thread_ends", BUFFERS(), owns_one_of_each, step_end_thread,
     BIASED(owner_gave_up_its_seats)},
    {"bias_leave", COUNT(), owns_one_of_each, tracked_leave, BIASED(owner_gave_up_its_seats)},

    {"bias_revoke_idle", BUFFERS(), finds_one_idle_biased, tracked_borrow, -1,
     REVOKER(took_one_barrier)},
    {"bias_revoke_held", TOKENS(), finds_one_held_biased, tracked_borrow, 0, .gives = -EAGAIN,
     REVOKER(took_one_barrier)},
    {"bias_revoke_all", COUNT(), finds_both_held_biased, tracked_borrow, -1,
     .on_sleep = {owner_returns}, REVOKER(took_one_barrier)},
    {"bias_return_by_another_thread", BUFFERS(), has_another_threads_lease, tracked_return,
     BIASED(took_one_barrier)},

    {"bias_daemon_parks", COUNT(), has_an_owner_of_each, .command = {"pause"},
     REVOKER(took_barriers)},
    {"bias_daemon_reclaims", COUNT(), owns_one_of_each, BIASED(reclaimed_only_the_held_one)},

    {"turn_return", TURNS, is_in_its_turn, tracked_return, .meanwhile = watch_lapses,
     .ends_with = woke_nobody},
    {"turn_watch", TURNS, finds_another_in_its_turn, tracked_borrow, -1,
     .on_sleep = {another_queues, owner_returns_quietly, turn_passes}, .meanwhile = anyone_returns,
     .ends_with = slot_is_held},
};

const size_t bias_scenario_count = SB_LENGTH(bias_scenarios);

#include "tests/support/scenarios.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

static struct worker *holds_one_with_two_waiting(void)
{
    struct worker *victim = harness_holder(1);
    harness_holder(1);
    harness_waiter(1);
    harness_waiter(1);
    return victim;
}

static struct worker *holds_both_with_two_waiting(void)
{
    struct worker *victim = harness_holder(2);
    harness_waiter(1);
    harness_waiter(1);
    return victim;
}

static struct worker *holds_one_with_a_multi_slot_waiter_waiting(void)
{
    struct worker *victim = harness_holder(1);
    harness_waiter(2);
    harness_waiter(1);
    return victim;
}

static struct worker *holds_one_unwanted(void)
{
    harness_holder(1);
    struct worker *victim = harness_holder(1);
    assert_false(atomic_load(sb_word_at(&harness.bag, 1)) & SB_WANTED);
    return victim;
}

static struct worker *has_returned_one(void)
{
    struct worker *victim = holds_one_unwanted();
    harness_run(victim, tracked_return, 0);
    return victim;
}

static struct worker *finds_one_held(void)
{
    harness_holder(1);
    return harness_holder(0);
}

static struct worker *finds_both_held(void)
{
    harness_holder(2);
    return harness_holder(0);
}

static struct worker *finds_all_free(void)
{
    return harness_holder(0);
}

static struct worker *is_outside(void)
{
    harness_holder(2);
    harness_waiter(1);
    return harness_non_member();
}

static struct worker *has_not_answered_an_offer(void)
{
    harness_holder(2);
    struct worker *victim = harness_waiter(1);
    harness_waiter(1);
    stop_process(victim->child.pid);
    victim->stopped = true;
    harness_return_one();
    return victim;
}

static struct worker *all_held_and_one_waiting(void)
{
    harness_holder(2);
    harness_waiter(1);
    return NULL;
}

static struct worker *one_held(void)
{
    harness_holder(1);
    return NULL;
}

static struct worker *paused_with_two_waiting(void)
{
    harness_holder(1);
    succeeded(SLOTBAG("pause", harness.pool));
    harness_waiter(1);
    harness_waiter(1);
    return NULL;
}

void another_queues(void)
{
    harness_run(harness_idle_member(), tracked_borrow, -1);
}

static void one_returns(void)
{
    assert_true(harness_return_one());
}

static bool one_is_claimed(void)
{
    return harness_count_words(SB_HELD) == 1;
}

bool is_wiped(const struct slotbag_lease *lease)
{
    static const char zeroes[64];
    return !memcmp(lease->data, zeroes, sizeof(zeroes));
}

static bool is_unworn(const struct slotbag_lease *lease)
{
    return lease->flags & (SLOTBAG_FRESH | SLOTBAG_OWNER_DIED);
}

/* Each holder adds a byte to its token's file, which RESET empties. */
static bool is_reset(const struct slotbag_lease *lease)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/used-%s", getenv("SLOTBAG_DIR"), lease->value);
    SB_AUTO_CLOSE int used = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    return write(used, "", 1) == 1 && lseek(used, 0, SEEK_CUR) == 1;
}

#define RESET "reset=: > \"$SLOTBAG_DIR/used-$SLOTBAG_VALUE\""
#define MADE(check, ...)                                                                           \
    .settings = {"slots=2", "size=64", "min_idle=2", __VA_ARGS__},                                 \
    .expected = {2, .is_clean = (check)}
#define STRICT "fair=strict"

#define BY_USER "fair=users", "max_per_user=2"

const struct scenario scenarios[] = {
    {"borrow_fast", BUFFERS(), has_returned_one, tracked_borrow, -1},
    {"borrow_hinted", TOKENS(), finds_one_held, tracked_borrow, -1},
    {"return_fast", COUNT(), holds_one_unwanted, tracked_return},
    {"return_waking", BUFFERS(), holds_one_with_two_waiting, tracked_return},
    {"return_offering", COUNT(STRICT), holds_one_with_two_waiting, tracked_return},
    {"return_to_multi_slot_waiter", TOKENS(), holds_one_with_a_multi_slot_waiter_waiting,
     tracked_return},
    {"discard", BUFFERS(), holds_one_with_two_waiting, tracked_discard},
    {"wait", BUFFERS(), finds_both_held, tracked_borrow, -1,
     .on_sleep = {another_queues, one_returns}},
    {"hand_off", TOKENS(), finds_both_held, tracked_borrow, -1,
     .on_sleep = {another_queues, harness_recheck, one_returns}},
    {"timeout", COUNT(STRICT), finds_both_held, tracked_borrow, 10, .gives = -ETIMEDOUT,
     .on_sleep = {another_queues, harness_recheck}},
    {"many_at_once", BUFFERS(), finds_all_free, tracked_borrow_many, 2},
    {"many_gathering", TOKENS(), finds_both_held, tracked_borrow_many, 2,
     .on_sleep = {another_queues, one_returns, one_returns}},
    {"many_rolling_back", COUNT(), finds_all_free, tracked_borrow_many, 2,
     .on_sleep = {one_returns}, .overtaken_when = one_is_claimed},
    {"join", BUFFERS(), is_outside, tracked_join, .needs_daemon = true},
    {"leave", BUFFERS(), holds_both_with_two_waiting, tracked_leave},

    {"return_wiping", MADE(is_wiped, "wipe=yes"), holds_one_with_two_waiting, tracked_return},
    {"return_worn_out", MADE(is_unworn, "max_uses=1"), holds_one_with_two_waiting, tracked_return},
    {"return_handing_in",
     {"values=0,1", RESET},
     {2, 0x3, .is_clean = is_reset},
     .set_up = holds_one_with_two_waiting,
     tracked_return},

    {"planned_return", COUNT(BY_USER), holds_one_with_two_waiting, tracked_return},
    {"planned_return_handing_in",
     {"values=0,1", RESET, BY_USER},
     {2, 0x3, .is_clean = is_reset},
     .set_up = holds_one_with_two_waiting,
     tracked_return,
     .is_extra = true},
    {"planned_borrow", COUNT(BY_USER), finds_all_free, tracked_borrow, -1, .is_extra = true},
    {"planned_wait", COUNT(BY_USER), finds_both_held, tracked_borrow, -1,
     .on_sleep = {another_queues, one_returns}, .is_extra = true},
    {"planned_many", TOKENS(BY_USER), finds_both_held, tracked_borrow_many, 2,
     .on_sleep = {another_queues, one_returns, one_returns}, .is_extra = true},
    {"daemon_reclaims_planned", TOKENS(BY_USER), holds_one_with_two_waiting, .is_extra = true},
    {"daemon_turns_on_fair_users", COUNT(), all_held_and_one_waiting,
     .command = {"set", "--fair", "users"}, .expected_after = {.slots = 2}, .is_extra = true},

    {"daemon_reclaims_buffers", BUFFERS(), holds_both_with_two_waiting},
    {"daemon_reclaims_a_token", TOKENS(STRICT), holds_one_with_two_waiting},
    {"daemon_passes_on_an_offer", COUNT(STRICT), has_not_answered_an_offer},
    {"daemon_grows", BUFFERS(), all_held_and_one_waiting, .command = {"set", "--slots", "3"},
     .expected_after = {.slots = 3}},
    {"daemon_shrinks", BUFFERS(), one_held, .command = {"set", "--slots", "1"},
     .expected_after = {.slots = 1}},
    {"daemon_changes_values", TOKENS(), one_held, .command = {"set", "--values", "2,3"},
     .expected_after = {.slots = 2, .values = 0xc}},
    {"daemon_pauses", COUNT(), one_held, .command = {"pause"}},
    {"daemon_resumes", COUNT(), paused_with_two_waiting, .command = {"resume"},
     .expected_after = {.slots = 2}},
};

const size_t scenario_count = SB_LENGTH(scenarios);

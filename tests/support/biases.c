#include "tests/support/biases.h"

#include "shm/seat.h"
#include "tests/support/expect.h"

#define MOST_ROUNDS 4000000 /* more than a thread needs after any number of revocations */

static void stop_forcing(void *unused)
{
    (void)unused;
    unsetenv("SLOTBAG_BIAS");
}

void force_bias(void)
{
    if (!getenv("SLOTBAG_BIAS"))
        at_test_end(stop_forcing, NULL);
    setenv("SLOTBAG_BIAS", "always", true);
}

static bool makes_plain_calls;
static typeof(slotbag_borrow) *volatile plain_borrow = slotbag_borrow;
static typeof(slotbag_return) *volatile plain_return = slotbag_return;

int borrow_either_way(struct slotbag *pool, int timeout_ms, struct slotbag_lease *lease)
{
    return makes_plain_calls ? plain_borrow(pool, timeout_ms, lease)
                             : slotbag_borrow(pool, timeout_ms, lease);
}

int return_either_way(struct slotbag *pool, struct slotbag_lease *lease)
{
    return makes_plain_calls ? plain_return(pool, lease) : slotbag_return(pool, lease);
}

int run_both_ways(const char *name, const struct CMUnitTest tests[], size_t count)
{
    int failed = run_suite(name, tests, count, false);
    makes_plain_calls = true;
    print_message("By plain calls: ");
    return run_suite(name, tests, count, false) || failed;
}

bool is_biased(const struct sb_bag *bag, uint32_t index)
{
    return sb_word_state(atomic_load(sb_word_at(bag, index))) == SB_BIASED;
}

uint32_t count_biased(const struct sb_bag *bag)
{
    uint32_t count = 0;
    for (uint32_t index = 0; index < sb_slot_count(bag); index++)
        count += is_biased(bag, index);
    return count;
}

uint32_t count_seats_taken(const struct sb_bag *bag)
{
    uint32_t count = 0;
    for (uint32_t seat = 0; seat < sb_seat_high_water(bag); seat++)
        count += sb_seat_member(bag, seat) != SB_NONE;
    return count;
}

/* A seat's serial number counts its biases. */
uint64_t count_biases_begun(const struct sb_bag *bag)
{
    uint64_t count = 0;
    for (uint32_t seat = 0; seat < sb_seat_high_water(bag); seat++)
        count += sb_word_generation(atomic_load(&sb_seat_at(bag, seat)->biased));
    return count;
}

uint64_t count_barriers(const struct sb_bag *bag)
{
    return atomic_load(&sb_header(bag)->counters.revocations);
}

int earn_bias(struct slotbag *pool, const struct sb_bag *bag, size_t slots)
{
    for (int round = 1; round <= MOST_ROUNDS; round++) {
        struct slotbag_lease leases[slots];
        int rc = 0;
        for (size_t i = 0; rc == 0 && i < slots; i++)
            rc = borrow_either_way(pool, DEADLINE_MS, &leases[i]);
        bool all_biased = true;
        for (size_t i = slots; rc == 0 && i-- > 0;) {
            rc = return_either_way(pool, &leases[i]);
            all_biased &= is_biased(bag, leases[i].index);
        }
        if (rc < 0 || all_biased)
            return rc < 0 ? rc : round * (int)slots;
    }
    return -ETIME;
}

struct slotbag_lease biased_lease(struct slotbag *pool, const struct sb_bag *bag)
{
    struct slotbag_lease lease = {0};
    ASSERT_OK(earn_bias(pool, bag, 1));
    ASSERT_OK(borrow_either_way(pool, 0, &lease));
    assert_true(is_biased(bag, lease.index));
    return lease;
}

static struct sb_bag owners_bag; /* a child inherits it */

static int step_earn_bias(struct child_state *state, long slots)
{
    return earn_bias(state->pool, &owners_bag, (size_t)slots);
}

struct child bias_owner(const char *pool, size_t idle, size_t held)
{
    force_bias();
    owners_bag = map_segment(pool);
    struct child owner = child_start(pool);
    EXPECT_STEP(owner, step_earn_bias, idle + held);
    while (held--)
        assert_true(is_biased(&owners_bag, EXPECT_STEP(owner, step_borrow, 0).index));
    return owner;
}

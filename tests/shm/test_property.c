/*
 * Random sequences of operations, done to a real pool and to a reference that is a plain array.
 * The real pool may lend any slot that the reference allows; everything else must agree.
 */
#include <string.h>

#include "tests/support/biases.h"
#include "tests/support/expect.h"
#include "tests/support/random.h"

#ifdef __SANITIZE_ADDRESS__
#define OPERATIONS 150 /* many of them start a program, which is slow there */
#else
#define OPERATIONS 750
#endif
#define MEMBERS 3
#define MAX_SLOTS 6
#define MAX_AT_ONCE 4
#define VALUES 4 /* few, so that lists repeat some */
#define OLD_LEASES 16
#define LEAST_BIASED_GRANTS 10

enum kind {
    COUNT,
    BUFFERS,
    TOKENS,
};

/* A lease with what its pointers showed, since they mean nothing outside its holder. */
struct lease_copy {
    struct slotbag_lease lease;
    int value;   /* or -1 */
    int content; /* every byte of a buffer; -1 if they differ, or it is no buffer */
};

struct slot {
    struct child *holder;
    struct lease_copy lease_copy;
    uint32_t flags; /* for its next holder */
    int content;
    bool disturbed; /* the pool has been changed since its last grant, and may take it back */
};

static struct reference {
    enum kind kind;
    uint32_t limit;
    uint32_t shares[VALUES];
    bool paused;
    struct slot slots[MAX_SLOTS];
} model;

/* How leases get to and from a member. */
static struct exchange {
    struct lease_copy copies[MAX_AT_ONCE];
    int timeout_ms;
    int fill;
} * exchange;

static struct rng rng;
static struct child members[MEMBERS];
static struct slotbag_lease old_leases[OLD_LEASES];
static size_t old_lease_count;
static struct sb_bag bag;
static int biased_grants;
static const char *doing;
static int operation_number;

static int step_lend(struct child_state *state, long count)
{
    struct slotbag_lease leases[MAX_AT_ONCE];
    int rc = count == 1
                 ? slotbag_borrow(state->pool, exchange->timeout_ms, leases)
                 : slotbag_borrow_many(state->pool, (size_t)count, exchange->timeout_ms, leases);
    for (long i = 0; rc == 0 && i < count; i++) {
        unsigned char *bytes = leases[i].data;
        bool even = bytes && !memcmp(bytes, bytes + 1, leases[i].size - 1);
        exchange->copies[i] =
            (struct lease_copy){.lease = leases[i],
                                .value = leases[i].value ? *leases[i].value - 'a' : -1,
                                .content = even ? bytes[0] : -1};
        if (bytes)
            memset(bytes, exchange->fill, leases[i].size);
    }
    return rc;
}

static int step_end_lease(struct child_state *state, long discard)
{
    return (discard ? slotbag_discard : slotbag_return)(state->pool, &exchange->copies[0].lease);
}

static void expect(struct step_result report, int rc)
{
    if (report.rc != rc)
        fail_msg("got %d where the reference gives %d; last error: %s", report.rc, rc,
                 report.errmsg);
}

static struct child *any_member(void)
{
    return &members[rng_below(&rng, MEMBERS)];
}

static uint32_t count_held(void)
{
    uint32_t held = 0;
    for (size_t i = 0; i < MAX_SLOTS; i++)
        held += model.slots[i].holder != NULL;
    return held;
}

static uint32_t count_free(void)
{
    return model.paused || count_held() > model.limit ? 0 : model.limit - count_held();
}

/* While it is, a slot may go through the daemon on its way to the next holder. */
static bool is_draining(void)
{
    for (size_t i = 0; i < MAX_SLOTS; i++)
        if (model.slots[i].holder && model.slots[i].disturbed)
            return true;
    return false;
}

static bool status_agrees(void)
{
    json_t *pool = pool_json("p");
    return number_field(pool, "slots") == model.limit &&
           number_field(pool, "held") == count_held() && number_field(pool, "free") == count_free();
}

/* Also starts a daemon, if the last was killed. */
static void await_daemon(void)
{
    EVENTUALLY(status_agrees());
}

static bool has_free_share(int value)
{
    assert_in_range(value, 0, VALUES - 1);
    uint32_t holders = 0;
    for (size_t i = 0; i < MAX_SLOTS; i++)
        holders += model.slots[i].holder && model.slots[i].lease_copy.value == value;
    return holders < model.shares[value];
}

static uint32_t count_values(bool only_free)
{
    uint32_t count = 0;
    for (int value = 0; value < VALUES; value++)
        count += only_free ? has_free_share(value) : model.shares[value] > 0;
    return count;
}

static void grant(struct child *member, const struct lease_copy *lease_copy)
{
    assert_in_range(lease_copy->lease.index, 0,
                    (model.kind == TOKENS ? MAX_SLOTS : model.limit) - 1);
    struct slot *slot = &model.slots[lease_copy->lease.index];
    assert_null(slot->holder);
    bool remade =
        slot->disturbed && model.kind != COUNT && lease_copy->lease.flags == SLOTBAG_FRESH;
    if (!remade)
        assert_int_equal(lease_copy->lease.flags, slot->flags);
    if (model.kind == BUFFERS)
        assert_int_equal(lease_copy->content,
                         lease_copy->lease.flags & SLOTBAG_FRESH ? 0 : slot->content);
    if (model.kind == TOKENS)
        assert_true(has_free_share(lease_copy->value));
    biased_grants += is_biased(&bag, lease_copy->lease.index);
    *slot = (struct slot){.holder = member, .lease_copy = *lease_copy, .content = exchange->fill};
}

static void borrow_some(struct child *member, uint32_t count)
{
    bool must_differ = count > 1 && count <= count_values(false);
    bool lacks = count > count_free() || (must_differ && count > count_values(true));
    /* The reference does not know which values have a slot until the withdrawn ones are back. */
    if (!lacks && must_differ && count_values(false) < model.limit && is_draining())
        return;
    int rc = count > 1 && count > model.limit ? -EINVAL : lacks ? -EAGAIN : 0;
    bool waits = rng_below(&rng, 8) == 0;
    if (rc == -EAGAIN && waits)
        rc = -ETIMEDOUT;
    exchange->timeout_ms = rc == -ETIMEDOUT ? 1 : rc == 0 && (waits || is_draining()) ? -1 : 0;
    exchange->fill = 1 + (int)rng_below(&rng, 255);
    expect(child_do(*member, step_lend, count), rc);
    for (uint32_t i = 0; rc == 0 && i < count; i++) {
        grant(member, &exchange->copies[i]);
        for (uint32_t j = 0; must_differ && j < i; j++)
            assert_int_not_equal(exchange->copies[i].value, exchange->copies[j].value);
    }
}

static void borrow(void)
{
    borrow_some(any_member(), 1);
}

static void borrow_many(void)
{
    borrow_some(any_member(), 2 + rng_below(&rng, MAX_AT_ONCE - 1));
}

static void release(struct slot *slot, uint32_t flags)
{
    old_leases[old_lease_count++ % OLD_LEASES] = slot->lease_copy.lease;
    slot->holder = NULL;
    slot->flags = flags;
}

static struct slot *any_held_slot(void)
{
    uint32_t skip = rng_below(&rng, count_held());
    for (size_t i = 0; i < MAX_SLOTS; i++)
        if (model.slots[i].holder && skip-- == 0)
            return &model.slots[i];
    return NULL;
}

static void end_lease(struct slot *slot, bool discard)
{
    if (!slot)
        return;
    bool draining = is_draining();
    exchange->copies[0] = slot->lease_copy;
    expect(child_do(*slot->holder, step_end_lease, discard), 0);
    release(slot, discard ? SLOTBAG_FRESH : 0);
    if (draining)
        await_daemon();
}

static void give_back(void)
{
    end_lease(any_held_slot(), false);
}

static void discard(void)
{
    end_lease(any_held_slot(), true);
}

/* A holder comes straight back, which is when a bias is used. */
static void reuse(void)
{
    struct slot *slot = any_held_slot();
    struct child *member = slot ? slot->holder : any_member();
    end_lease(slot, false);
    borrow_some(member, 1);
}

static void end_wrongly(struct child *member, struct slotbag_lease lease)
{
    exchange->copies[0].lease = lease;
    expect(child_do(*member, step_end_lease, rng_below(&rng, 2)), -ESTALE);
}

static void end_an_old_lease(void)
{
    size_t kept = old_lease_count < OLD_LEASES ? old_lease_count : OLD_LEASES;
    struct child *member = any_member();
    if (kept)
        end_wrongly(member, old_leases[rng_below(&rng, kept)]);
}

static void end_anothers_lease(void)
{
    struct slot *slot = any_held_slot();
    struct child *member = any_member();
    if (slot && slot->holder != member)
        end_wrongly(member, slot->lease_copy.lease);
}

static void release_all(const struct child *member, uint32_t flags)
{
    for (size_t i = 0; i < MAX_SLOTS; i++)
        if (model.slots[i].holder == member)
            release(&model.slots[i], flags);
    await_daemon();
}

static void close_and_open(void)
{
    struct child *member = any_member();
    expect(child_do(*member, step_close, 0), 0);
    release_all(member, SLOTBAG_FRESH);
    expect(child_do(*member, step_open, (long)"p"), 0);
}

static void kill_member(void)
{
    struct child *member = any_member();
    kill_process(member->pid);
    release_all(member, SLOTBAG_OWNER_DIED);
    *member = child_start("p");
}

static void kill_daemon(void)
{
    kill_process(daemon_pid());
}

/* Gives the setting's text. */
static char *choose_slots(void)
{
    model.limit = 1 + rng_below(&rng, MAX_SLOTS);
    if (model.kind != TOKENS)
        return format("slots=%u", model.limit);
    memset(model.shares, 0, sizeof(model.shares));
    char *text = "values";
    for (uint32_t i = 0; i < model.limit; i++) {
        uint32_t value = rng_below(&rng, VALUES);
        model.shares[value]++;
        text = format("%s%c%c", text, i ? ',' : '=', 'a' + value);
    }
    return text;
}

static void disturb(struct result result)
{
    succeeded(result);
    for (size_t i = 0; i < MAX_SLOTS; i++)
        model.slots[i].disturbed = true;
    assert_true(status_agrees());
}

static void set(void)
{
    disturb(SLOTBAG("set", "p", format("--%s", choose_slots())));
}

static void pause_lending(void)
{
    model.paused = true;
    disturb(SLOTBAG("pause", "p"));
}

static void resume_lending(void)
{
    model.paused = false;
    disturb(SLOTBAG("resume", "p"));
}

static const struct operation {
    const char *name;
    void (*run)(void);
    unsigned weight;
} operations[] = {
    {"borrow", borrow, 100},
    {"borrow_many", borrow_many, 50},
    {"return", give_back, 100},
    {"reuse", reuse, 60},
    {"discard", discard, 25},
    {"end an old lease", end_an_old_lease, 30},
    {"end another's lease", end_anothers_lease, 10},
    {"close", close_and_open, 8},
    {"kill a member", kill_member, 10},
    {"kill the daemon", kill_daemon, 2},
    {"set", set, 12},
    {"pause", pause_lending, 2},
    {"resume", resume_lending, 8},
};

static void say_where(void *unused)
{
    (void)unused;
    if (doing)
        print_error("at operation %d (%s): limit %u, %u held%s\n", operation_number, doing,
                    model.limit, count_held(), model.paused ? ", paused" : "");
    doing = NULL;
}

static void compare_with_reference(enum kind kind, bool forces_bias)
{
    if (forces_bias)
        force_bias();
    biased_grants = 0;
    rng = rng_for_test();
    model = (struct reference){.kind = kind};
    for (size_t i = 0; i < MAX_SLOTS; i++)
        model.slots[i].flags = SLOTBAG_FRESH;
    old_lease_count = 0;
    exchange = shared_memory(sizeof(*exchange));
    at_test_end(say_where, NULL);
    const char *fair = rng_below(&rng, 2) ? "fair=strict" : "fair=eventual";
    CREATE("p", choose_slots(), fair, kind == BUFFERS ? "size=5000" : NULL);
    bag = map_segment("p");
    for (size_t i = 0; i < MEMBERS; i++)
        members[i] = child_start("p");

    for (operation_number = 0;
         operation_number < OPERATIONS || (forces_bias && biased_grants < LEAST_BIASED_GRANTS);
         operation_number++) {
        assert_true(operation_number < 100 * OPERATIONS);
        const struct operation *operation = RNG_PICK(&rng, operations);
        doing = operation->name;
        operation->run();
    }

    doing = "the end";
    resume_lending();
    while (count_held())
        give_back();
    assert_whole("p", model.limit);
    doing = NULL;
}

static void test_count_pool_agrees_with_the_reference(void **state)
{
    (void)state;
    compare_with_reference(COUNT, false);
}

static void test_buffer_pool_agrees_with_the_reference(void **state)
{
    (void)state;
    compare_with_reference(BUFFERS, false);
}

static void test_token_pool_agrees_with_the_reference(void **state)
{
    (void)state;
    compare_with_reference(TOKENS, false);
}

static void test_count_pool_agrees_with_bias_forced_on(void **state)
{
    (void)state;
    compare_with_reference(COUNT, true);
}

static void test_buffer_pool_agrees_with_bias_forced_on(void **state)
{
    (void)state;
    compare_with_reference(BUFFERS, true);
}

static void test_token_pool_agrees_with_bias_forced_on(void **state)
{
    (void)state;
    compare_with_reference(TOKENS, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_count_pool_agrees_with_the_reference),
        TEST(test_buffer_pool_agrees_with_the_reference),
        TEST(test_token_pool_agrees_with_the_reference),
        TEST(test_count_pool_agrees_with_bias_forced_on),
        TEST(test_buffer_pool_agrees_with_bias_forced_on),
        TEST(test_token_pool_agrees_with_bias_forced_on),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}

/*
 * Workers of three users borrow at random from a pool with shares, fair=users and a cap, while they
 * and the daemon are killed and stopped, and the pool is drained, paused and changed. The checker
 * knows nothing of the segment: it has only what each worker says that it holds, which is never
 * more than it does.
 */
#include <signal.h>
#include <stdlib.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/random.h"
#include "tests/support/users.h"

#define USERS 3
#define WORKERS 9
#define SLOTS 6
#define CAP 3
#define ROUNDS 24
#define NO_TIMEOUT (-1)

static const struct user users[USERS] = {{61001, 61001, 0}, {61002, 61002, 0}, {61003, 61003, 0}};
static const char *const picks[][4] = {{"a"}, {"c"}, {"a", "b"}, {"b", "c"}, {"a", "b", "c"}};
static const char *const lists[] = {"a,a,a,b,b,c", "c,c,c,b,a,a", "c,b,b,a"};

struct record {
    _Atomic uint64_t holders; /* for each slot a byte: its worker, plus one. So one CAS sees all */
    _Atomic uint64_t served[WORKERS];
    const char *_Atomic fault;
};

static struct record *record;
static pid_t workers[WORKERS];
static struct rng rng;

static uint32_t holder_of(uint64_t holders, uint32_t slot)
{
    return (uint8_t)(holders >> 8 * slot);
}

static void note_held(uint32_t worker, uint32_t slot)
{
    uint64_t before = atomic_fetch_or(&record->holders, (uint64_t)(worker + 1) << 8 * slot);
    uint32_t by_user = 1;
    for (uint32_t other = 0; other < SLOTS; other++)
        by_user +=
            holder_of(before, other) && (holder_of(before, other) - 1) % USERS == worker % USERS;
    if (holder_of(before, slot))
        record->fault = "two holders";
    if (by_user > CAP)
        record->fault = "a user is over the cap";
}

static void note_returned(uint32_t slot)
{
    atomic_fetch_and(&record->holders, ~(UINT64_C(0xff) << 8 * slot));
}

static size_t count_values(const char *const list[], const char *only)
{
    size_t count = 0;
    for (; *list; list++)
        count += !only || !strcmp(*list, only);
    return count;
}

static void check_values(const struct slotbag_lease leases[], size_t n, const char *const pick[])
{
    for (size_t i = 0; i < n; i++) {
        if (pick && !count_values(pick, leases[i].value))
            record->fault = "a value that was not picked";
        for (size_t j = 0; j < i; j++)
            if (!strcmp(leases[i].value, leases[j].value))
                record->fault = "one value twice";
    }
}

static void borrow_and_return(struct slotbag *pool, uint32_t worker, struct rng *own)
{
    static const int timeouts[] = {0, 1, NO_TIMEOUT, NO_TIMEOUT};
    const char *const *pick = rng_below(own, 2) ? picks[rng_below(own, SB_LENGTH(picks))] : NULL;
    size_t n = 1 + rng_below(own, pick ? count_values(pick, NULL) : 3);
    int timeout_ms = timeouts[rng_below(own, SB_LENGTH(timeouts))];
    struct slotbag_lease leases[CAP];
    int rc = pick ? slotbag_borrow_values(pool, pick, n, timeout_ms, leases)
                  : slotbag_borrow_many(pool, n, timeout_ms, leases);
    if (rc < 0 && (timeout_ms == NO_TIMEOUT || (rc != -EAGAIN && rc != -ETIMEDOUT)))
        record->fault = "a borrow failed";
    if (rc < 0)
        return;
    check_values(leases, n, pick);
    for (size_t i = 0; i < n; i++)
        note_held(worker, leases[i].index);
    for (uint32_t yields = rng_below(own, 3); yields; yields--)
        usleep(1);
    for (size_t i = 0; i < n; i++) {
        note_returned(leases[i].index);
        if (slotbag_return(pool, &leases[i]) < 0)
            record->fault = "a return failed";
    }
    record->served[worker]++;
}

static void start_worker(uint32_t worker)
{
    struct rng own = rng_split(&rng);
    if ((workers[worker] = fork_child()))
        return;
    become_user(&users[worker % USERS]);
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    for (;;)
        borrow_and_return(pool, worker, &own);
}

/* It is stopped first, so that the record is cleared before the daemon can take its slots. */
static void kill_worker(uint32_t worker)
{
    stop_process(workers[worker]);
    for (uint32_t slot = 0; slot < SLOTS; slot++)
        if (holder_of(record->holders, slot) == worker + 1)
            note_returned(slot);
    kill_process(workers[worker]);
    await_exit(workers[worker]);
}

/* No request starves, whatever it asks for. */
static void expect_progress_of_all_but(uint32_t idle)
{
    for (uint32_t worker = 0; worker < WORKERS; worker++) {
        uint64_t before = record->served[worker];
        EVENTUALLY(worker == idle || record->fault || record->served[worker] > before);
    }
    if (record->fault)
        fail_msg("%s", record->fault);
}

static json_t *pool_in(const json_t *status)
{
    return json_array_get(json_object_get(status, "pools"), 0);
}

static json_t *fetch_status(void)
{
    return json_loads(ADMINISTER("status", "p", "--json").out, 0, NULL);
}

static long long lost_wake_ups(void)
{
    json_t *status = fetch_status();
    long long rescues = number_field(pool_in(status), "rescues");
    json_decref(status);
    return rescues;
}

/* The daemon says who holds what, since a worker may be stopped before it has told the record. */
static bool holds_any(pid_t pid)
{
    json_t *status = fetch_status();
    json_t *holders = json_object_get(pool_in(status), "holders");
    assert_non_null(holders);
    bool holds = false;
    for (size_t i = 0; i < json_array_size(holders); i++)
        holds |= number_field(json_array_get(holders, i), "pid") == pid;
    json_decref(status);
    return holds;
}

/* A stopped holder rightly keeps others waiting. */
static void stop_between_leases(uint32_t worker)
{
    for (stop_process(workers[worker]); holds_any(workers[worker]); stop_process(workers[worker]))
        continue_process(workers[worker]);
}

static void disturb_and_expect_progress(const char *setting)
{
    private_host();
    pid_t daemon = system_daemon();
    ADMINISTER("create", "p", "--mode", "666", "--values", lists[0], "--fair", "users",
               "--max-per-user", "3", setting);
    rng = rng_for_test();
    record = shared_memory(sizeof(*record));
    for (uint32_t worker = 0; worker < WORKERS; worker++)
        start_worker(worker);
    for (int round = 0; round < ROUNDS; round++)
        expect_progress_of_all_but(WORKERS);
    assert_int_equal(lost_wake_ups(), 0); /* later, a death or a stop may rightly cause one */
    for (int round = 0; round < ROUNDS; round++) {
        uint32_t worker = rng_below(&rng, WORKERS);
        switch (rng_below(&rng, 11)) {
        case 0:
            kill_process(daemon);
            expect_progress_of_all_but(WORKERS);
            daemon = system_daemon();
            break;
        case 1:
            ADMINISTER("set", "p", "--fair", rng_below(&rng, 2) ? "users" : "eventual");
            break;
        case 2:
        case 3:
            stop_between_leases(worker);
            expect_progress_of_all_but(worker);
            continue_process(workers[worker]);
            break;
        case 4:
            ADMINISTER("drain", "p", picks[rng_below(&rng, 2)][0]);
            ADMINISTER("undrain", "p", "a,c");
            break;
        case 5:
            ADMINISTER("pause", "p");
            ADMINISTER("resume", "p");
            break;
        case 6:
            ADMINISTER("set", "p", "--values", lists[rng_below(&rng, SB_LENGTH(lists))]);
            break;
        default:
            kill_worker(worker);
            start_worker(worker);
        }
        expect_progress_of_all_but(WORKERS);
    }
    for (uint32_t worker = 0; worker < WORKERS; worker++)
        kill_worker(worker);
    ADMINISTER("set", "p", "--values", lists[0]);
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        struct child last = child_as(&users[slot % USERS]);
        EXPECT_STEP(last, step_open, "p");
        EXPECT_STEP(last, step_borrow, DEADLINE_MS);
    }
}

static void test_limits_hold_and_everyone_is_served_through_kills_and_stops(void **state)
{
    (void)state;
    disturb_and_expect_progress(NULL);
}

static void test_so_they_do_in_a_pool_with_a_lifecycle(void **state)
{
    (void)state;
    disturb_and_expect_progress("--validate=true");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_limits_hold_and_everyone_is_served_through_kills_and_stops),
        TEST(test_so_they_do_in_a_pool_with_a_lifecycle),
    };
    return RUN_ONCE(tests);
}

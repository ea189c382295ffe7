/*
 * A simulated pool around the policy, with a fake clock. It runs the policy only when the daemon
 * would, and fails the test at any act that would break a promise.
 */
#ifndef TEST_POLICY_SIM_H
#define TEST_POLICY_SIM_H

#include "daemon/pool/policy.c"     // NOLINT(bugprone-suspicious-include)
#include "daemon/pool/slot_state.c" // NOLINT(bugprone-suspicious-include)

#include <string.h>

#include "tests/support/sandbox.h"

#define MOST_SLOTS 50
#define FOREVER_MS 100000000
#define STAGES (STAGE_DESTROYING + 1)
#define ALL UINT64_MAX

struct sim_slot {
    bool exists;
    bool circulating;
    bool held;
    bool recalled;
    bool dirty;     /* it must be reset or destroyed before it is lent */
    bool unchecked; /* it must pass a check before it is lent */
    bool broken;    /* it must be destroyed */
    bool outdated;  /* likewise, since it was begun before a refresh */
    uint64_t generation;
    enum stage op;  /* or 0 */
    int64_t due_ms; /* the end of its operation or lease */
    int64_t held_ms;
    int64_t born_ms;
    int64_t ended_ms; /* the first of its resources to end */
};

static struct simulation {
    struct policy policy;
    struct slot_state states[MOST_SLOTS];
    struct sim_slot sim_slots[MOST_SLOTS];
    int64_t ms;
    int64_t next_run_ns;

    int64_t op_ms[STAGES];    /* 0 ends at once */
    uint64_t failing[STAGES]; /* a bit for each slot */
    bool can_revoke;
    uint32_t waiting;
    int64_t work_ms;
    enum sb_lease_end ending;

    uint32_t served;
    uint32_t started[STAGES];
    int64_t last_making_ms;
    uint32_t leaks;
    uint32_t abandonments;
} sim;

static struct policy_rules *const rules = &sim.policy.rules;

static inline int64_t now_ns(void)
{
    return sim.ms * SB_MS;
}

struct sim_counts {
    uint32_t existing;
    uint32_t circulating;
    uint32_t held;
    uint32_t in[STAGES];
};

static inline struct sim_counts counts(void)
{
    struct sim_counts count = {0};
    for (uint32_t index = 0; index < sim.policy.count; index++) {
        const struct sim_slot *slot = &sim.sim_slots[index];
        bool in_service = sim.states[index].in_service;
        count.existing += in_service && (slot->exists || slot->op == STAGE_MAKING);
        count.circulating += in_service && slot->circulating;
        count.held += slot->held;
        count.in[slot->op]++;
    }
    return count;
}

static inline bool finish_op(uint32_t index)
{
    struct sim_slot *slot = &sim.sim_slots[index];
    enum stage op = slot->op;
    bool succeeded = !(sim.failing[op] >> index & 1);
    slot->op = 0;
    slot->broken |= !succeeded;
    if (op == STAGE_MAKING && succeeded) {
        slot->exists = true;
        slot->broken = slot->dirty = false;
        slot->unchecked = rules->can_check;
        slot->born_ms = sim.ms;
    }
    slot->unchecked &= op != STAGE_CHECKING;
    slot->dirty &= op != STAGE_RESETTING;
    slot->exists &= op != STAGE_DESTROYING;
    return succeeded;
}

static inline enum slot_op_result start_op(void *context, uint32_t index, enum stage op)
{
    (void)context;
    struct sim_slot *slot = &sim.sim_slots[index];
    assert_false(slot->op || slot->circulating || slot->held);
    if (op == STAGE_MAKING) {
        assert_false(slot->exists);
        assert_true(sim.states[index].in_service);
        assert_true(counts().existing < sim.policy.lendable);
        slot->outdated = false;
        sim.last_making_ms = sim.ms;
    } else if (op != STAGE_DESTROYING) {
        assert_true(slot->exists && !slot->broken);
        assert_true(op == STAGE_CHECKING ? rules->can_check : rules->can_reset);
    } else if (!slot->ended_ms) {
        slot->ended_ms = sim.ms;
    }
    sim.started[op]++;
    slot->op = op;
    slot->due_ms = sim.ms + sim.op_ms[op];
    if (sim.op_ms[op])
        return SLOT_OP_STARTED;
    return finish_op(index) ? SLOT_OP_DONE : SLOT_OP_FAILED;
}

static inline void unpark_slot(void *context, uint32_t index)
{
    (void)context;
    struct sim_slot *slot = &sim.sim_slots[index];
    assert_true(slot->exists && sim.states[index].in_service);
    assert_false(slot->op || slot->circulating);
    assert_false(slot->dirty || slot->unchecked || slot->broken || slot->outdated);
    assert_true(counts().circulating < sim.policy.lendable);
    slot->circulating = true;
}

static inline bool park_slot(void *context, uint32_t index, bool recall)
{
    (void)context;
    struct sim_slot *slot = &sim.sim_slots[index];
    assert_true(slot->circulating);
    slot->recalled |= slot->held && recall;
    slot->circulating = slot->held;
    return !slot->held;
}

static inline void assert_held_for(const struct sim_slot *slot, int64_t said_ns, int64_t limit_ns)
{
    assert_true(slot->held && limit_ns);
    assert_in_range(said_ns, limit_ns, (sim.ms - slot->held_ms) * SB_MS + SB_US);
}

static inline void note_leak(void *context, uint32_t index, int64_t held_ns)
{
    (void)context;
    assert_held_for(&sim.sim_slots[index], held_ns, rules->leak_after_ns);
    sim.leaks++;
}

static inline bool abandon_slot(void *context, uint32_t index, int64_t held_ns)
{
    (void)context;
    struct sim_slot *slot = &sim.sim_slots[index];
    assert_held_for(slot, held_ns, rules->abandon_after_ns);
    sim.abandonments++;
    if (sim.can_revoke) {
        slot->held = slot->circulating = slot->recalled = false;
        slot->broken = true;
    }
    return sim.can_revoke;
}

static inline void run_soon(void)
{
    sim.next_run_ns = 0;
}

static inline void keep_in_service(uint32_t count)
{
    for (uint32_t index = 0; index < sim.policy.count; index++)
        sim.states[index].in_service = index < count;
    sim.policy.lendable = count;
    run_soon();
}

static inline void begin(uint32_t slots, struct policy_rules given)
{
    sim = (struct simulation){
        .policy = {.rules = given,
                   .ops = {start_op, unpark_slot, park_slot, note_leak, abandon_slot, NULL},
                   .slots = sim.states,
                   .count = slots},
        .ms = 1,
        .work_ms = 1,
        .ending = SB_END_RETURNED};
    rules->max_idle = given.max_idle ? given.max_idle : UINT32_MAX;
    keep_in_service(slots);
}

static inline void end_lease(uint32_t index, enum sb_lease_end how)
{
    struct sim_slot *slot = &sim.sim_slots[index];
    bool died = how == SB_END_HOLDER_DIED;
    slot->held = false;
    slot->dirty = rules->can_reset || (died && !rules->survives_death);
    slot->unchecked = rules->can_check && (died || rules->check_on_return);
    slot->broken = how != SB_END_RETURNED && !died;
    if (how == SB_END_RETURNED && !slot->recalled && !slot->dirty && !slot->unchecked)
        return; /* the fast path, of which the daemon hears nothing */
    slot->circulating = slot->recalled = false;
    policy_lease_ended(&sim.policy, index, how, now_ns());
    run_soon();
}

static inline void serve_waiters(void)
{
    for (uint32_t index = 0; sim.waiting && index < sim.policy.count; index++) {
        struct sim_slot *slot = &sim.sim_slots[index];
        if (!slot->circulating || slot->held)
            continue;
        slot->held = true;
        slot->generation++;
        slot->held_ms = sim.ms;
        slot->due_ms = sim.ms + sim.work_ms;
        sim.waiting--;
        sim.served++;
    }
}

static inline void tick(void)
{
    sim.ms++;
    for (uint32_t index = 0; index < sim.policy.count; index++) {
        const struct sim_slot *slot = &sim.sim_slots[index];
        if (slot->held && sim.ms >= slot->due_ms) {
            end_lease(index, sim.ending);
        } else if (slot->op && sim.ms >= slot->due_ms) {
            policy_op_ended(&sim.policy, index, finish_op(index), now_ns());
            run_soon();
        }
    }
    serve_waiters();
    if (now_ns() < sim.next_run_ns)
        return;
    for (uint32_t index = 0; index < sim.policy.count; index++)
        if (sim.sim_slots[index].circulating)
            policy_observe(&sim.policy, index, sim.sim_slots[index].held,
                           sim.sim_slots[index].generation, now_ns());
    /* The clock moves between what the daemon is told and its next run. */
    sim.next_run_ns = policy_run(&sim.policy, sim.waiting, now_ns() + SB_US);
    assert_true(sim.next_run_ns > now_ns());
    serve_waiters();
}

static inline void pass(int64_t ms)
{
    while (ms--)
        tick();
}

static inline void arrive(uint32_t borrowers, int64_t work_ms)
{
    sim.waiting += borrowers;
    sim.work_ms = work_ms;
    serve_waiters();
    if (sim.waiting && policy_can_supply(&sim.policy))
        run_soon();
}

/* Gives how long it took. */
static inline int64_t await_service(void)
{
    int64_t began_ms = sim.ms;
    while (sim.waiting) {
        assert_true(sim.ms - began_ms < 60000);
        tick();
    }
    return sim.ms - began_ms;
}

static inline void return_all(enum sb_lease_end how)
{
    for (uint32_t index = 0; index < sim.policy.count; index++)
        if (sim.sim_slots[index].held)
            end_lease(index, how);
}

static inline void hold(uint32_t slots)
{
    arrive(slots, FOREVER_MS);
    await_service();
}

static inline void make_idle(uint32_t slots)
{
    hold(slots);
    return_all(SB_END_RETURNED);
}

#endif

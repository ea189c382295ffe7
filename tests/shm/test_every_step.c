/*
 * A member or the daemon is killed, or stopped, at each step of what it does, among other members
 * that hold and wait. Never two holders; every slot comes back; the waiters are served.
 *
 * Each scenario in tests/support/scenarios.h is first recorded, an instruction at a time. Then it
 * is set up afresh for each step and each fault. By default the steps are all those of a short
 * path, and of a long one those around each change to the segment, atomic instruction and system
 * call. With EVERY_STEP=1 in the environment they are all of them, libc's too, which takes minutes
 * for the members and hours for the daemon; EVERY_STEP=own spares the daemon those in its
 * libraries. TEST_FILTER picks scenarios.
 */
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

#include "tests/support/biases.h"
#include "tests/support/harness_clock.h"
#include "tests/support/idle.h"
#include "tests/support/recording.h"
#include "tests/support/scenarios.h"
#include "tests/support/threads.h"

#define SHORT_PATH 250
#define PROMISED_RECHECKS 2 /* that a stopped process may cost the others */
#define REPLAYS 4           /* before a step is reached by counting instead */
#define WATCHED 8           /* slots, cells, seats and members: more than any scenario has */

/* What a step can change that others can see. */
struct view {
    struct sb_header header;
    struct sb_cell cells[WATCHED];
    struct sb_slot slots[WATCHED];
    struct sb_slot references[4 * WATCHED];
    struct sb_queue_state queues[FOURTH + 1];
    struct sb_seat seats[WATCHED];
    uint64_t hints;
    uint64_t spares[WATCHED];
    uint8_t marks[WATCHED];
};

static const struct scenario *scenario;
static struct recording recording;
static bool has_effect[RECORDING_LIMIT]; /* the instruction at this step */
static size_t overtaken_at;
static size_t counted; /* trials that could not follow the recording */

/* The trial under way. */
static struct stepper stepper;
static struct extent code;
static struct worker *victim; /* NULL for the daemon */
static struct program command;
static size_t sleeps;
static const char *doing;
static size_t step_number;

/* Only a process's first thread is stepped, so a thread's end is acted out by that one. */
__attribute__((visibility("default"))) int pthread_key_create(pthread_key_t *key,
                                                              void (*destructor)(void *))
{
    typeof(pthread_key_create) *create = dlsym(RTLD_NEXT, "pthread_key_create");
    int rc = create(key, destructor);
    if (rc == 0)
        note_thread_key(*key, destructor);
    return rc;
}

static bool run_next_on_sleep(void)
{
    if (sleeps == SB_LENGTH(scenario->on_sleep) || !scenario->on_sleep[sleeps])
        return false;
    scenario->on_sleep[sleeps++]();
    return true;
}

/* Whoever the victim wakes goes as far as it can before the victim's next step. */
static const struct stepper_hooks hooks = {.on_sleep = run_next_on_sleep,
                                           .after_futex = harness_await_idle};

static void bring_member_to_start(struct worker *member)
{
    victim = member;
    victim->stopped = true;
    victim->may_give = scenario->gives;
    stepper_attach(&stepper, victim->child.pid, hooks);
    code = (struct extent){0, UINTPTR_MAX}; /* a fork of this process, so all of it repeats */
    harness_begin(victim, scenario->step, scenario->argument);
    assert_true(stepper_run_to(&stepper, (uintptr_t)scenario->step));
}

static void bring_daemon_to_start(struct worker *to_kill)
{
    victim = NULL;
    harness.daemon_stopped = true;
    stepper_attach(&stepper, harness.daemon, hooks);
    code = stepper_find_file(&stepper, built("bin/slotbagd"));
    stepper_run_until_idle(&stepper);
    stepper_freeze_clock(&stepper);
    if (to_kill) {
        harness_kill(to_kill);
        return;
    }
    const char *const *words = scenario->command;
    command = START(built("bin/slotbag"), words[0], harness.pool, words[1], words[2]);
    await_idle(&command.pid, 1, true); /* it has asked */
    harness.expected = scenario->expected_after;
}

static void set_up_trial(void)
{
    sleeps = 0;
    harness_open(scenario->settings, scenario->expected);
    if (scenario->forces_bias)
        force_bias();
    sender = scenario->expected.has_queues ? harness_holder(0) : NULL;
    struct worker *chosen = scenario->set_up();
    if (scenario->step)
        bring_member_to_start(chosen);
    else
        bring_daemon_to_start(chosen);
}

/* From here on nobody is stopped, so there is no recheck: every wake-up must arrive. */
static void run_to_the_end(void)
{
    if (scenario->command[0])
        succeeded(program_finish(command));
    harness_await_reclaims();
    if (harness.expected.slots == 0) {
        do
            harness_check();
        while (harness_return_one());
        succeeded(SLOTBAG("resume", harness.pool));
        harness.expected = scenario->expected;
        harness_await_idle();
    }
    harness_close();
    if (!victim) /* or each pool would lengthen the daemon's path for the next */
        succeeded(SLOTBAG("destroy", harness.pool, "--force"));
}

static void let_victim_go_on(void)
{
    stepper_detach(&stepper);
    if (victim)
        victim->stopped = false;
    else
        harness.daemon_stopped = false;
    harness_await_idle();
}

static void make_someone_wait(void)
{
    if (!harness_anyone_waits())
        another_queues();
}

static void kill_victim(void)
{
    make_someone_wait();
    assert_int_equal(atomic_load(&sb_header(&harness.bag)->counters.rescues), 0);
    stepper.pid = 0;
    if (victim)
        harness_kill(victim);
    else
        harness_kill_daemon();
}

/* The others use the pool for as long as they can, and then it goes on. */
static void stop_victim(void)
{
    if (sender)
        another_sends();
    else
        make_someone_wait();
    do {
        for (int i = 0; i < PROMISED_RECHECKS && harness_anyone_waits(); i++)
            harness_recheck();
        harness_check();
    } while (harness_return_one());
    let_victim_go_on();
}

static void take_all_free(void)
{
    struct worker *other = harness_idle_member();
    if (harness.expected.has_queues)
        harness_run(other, tracked_receive_all, 0);
    harness_run(other, tracked_borrow_all, 0);
}

/* A stop too short for any recheck, in which a running thread takes what it can. */
static void overtake_victim(void)
{
    (scenario->meanwhile ? scenario->meanwhile : take_all_free)();
    let_victim_go_on();
}

static bool segment_changed(void)
{
    static struct view last;
    static struct view now;
    const struct sb_segment *segment = harness.bag.segment;
    memcpy(&now.header, &segment->header, sizeof(now.header));
    memcpy(now.cells, segment->cells, sizeof(now.cells));
    memcpy(now.slots, segment->slots, sb_slot_count(&harness.bag) * sizeof(now.slots[0]));
    if (scenario->expected.has_queues) {
        uint32_t first = sb_reference_first(&harness.bag);
        memcpy(now.references, &segment->slots[first],
               (sb_reference_end(&harness.bag) - first) * sizeof(now.references[0]));
        memcpy(now.queues, segment->queue_states.of, sizeof(now.queues));
    }
    memcpy(now.seats, segment->seats, sizeof(now.seats));
    memcpy(&now.hints, segment->hints, sizeof(now.hints));
    memcpy(now.spares, segment->spares.uses, sizeof(now.spares));
    memcpy(now.marks, segment->member_flags, sizeof(now.marks));
    bool changed = memcmp((char *)&last, (char *)&now, sizeof(now)) != 0;
    memcpy(&last, &now, sizeof(now));
    return changed;
}

/* While a member is stepped slowly, the daemon's sweep could send it down another path. */
static void hold_daemon(void)
{
    if (victim && !scenario->needs_daemon)
        stop_process(harness.daemon);
}

/* Also if the scenario's set-up stopped it. */
static void let_daemon_go_on(void)
{
    if (victim)
        harness_continue_daemon();
}

static void record(void)
{
    doing = "recording";
    set_up_trial();
    hold_daemon();
    if (scenario->command[0])
        stop_process(command.pid); /* or on a busy machine it would give up on the daemon */
    uintptr_t end = victim ? stepper_return_address(&stepper) : 0;
    recording.length = overtaken_at = counted = 0;
    segment_changed();
    for (bool going = true; going;) {
        step_number = recording.length;
        recording_add(&recording, &stepper, code);
        if (!overtaken_at && scenario->overtaken_when && scenario->overtaken_when()) {
            overtaken_at = step_number;
            take_all_free();
        }
        enum instruction next = stepper_next_instruction(&stepper);
        going = stepper.pc != end && stepper_step(&stepper);
        has_effect[step_number] =
            segment_changed() || next == INSTRUCTION_SYSTEM_CALL ||
            (next == INSTRUCTION_ATOMIC && recording.steps[step_number].in_code);
    }
    if (victim && stepper.pc != end)
        fail_msg("a waiter sleeps beside a slot: the victim was not woken");
    assert_false(run_next_on_sleep());
    assert_int_equal(overtaken_at != 0, scenario->overtaken_when != NULL);
    if (scenario->ends_with && !scenario->ends_with())
        fail_msg("the victim did not take the path that its scenario is about");
    let_daemon_go_on();
    let_victim_go_on();
    if (scenario->command[0])
        continue_process(command.pid);
    if (victim)
        assert_int_equal(victim->gave, scenario->gives);
    run_to_the_end();
}

static bool hop(size_t from, size_t to)
{
    return recording_replay(&recording, &stepper, code, from, to);
}

/* The daemon's path depends a little on its past, so a recorded one may not come again. */
static bool count_steps(size_t from, size_t to)
{
    while (from < to && stepper_step(&stepper))
        from++;
    return true;
}

static bool replay_to(size_t step, bool (*advance)(size_t from, size_t to))
{
    if (!overtaken_at || step < overtaken_at)
        return advance(0, step);
    if (!advance(0, overtaken_at))
        return false;
    take_all_free();
    return advance(overtaken_at, step);
}

/* A replay that goes astray is still a fair trial, but of another step. */
static void try_at(size_t step, void (*fault)(void))
{
    step_number = step;
    bool arrived = false;
    for (int replays = 0; !arrived; replays++) {
        set_up_trial();
        if (replays)
            hold_daemon();
        arrived = replay_to(step, replays < REPLAYS ? hop : count_steps);
        counted += replays == REPLAYS;
        let_daemon_go_on();
        fault();
        run_to_the_end();
    }
}

/* To others a death is the same anywhere between two effects. A stop also ages what was read. */
static const struct fault {
    const char *name;
    void (*inject)(void);
    bool before_effects;
} faults[] = {
    {"killed", kill_victim, false},
    {"stopped", stop_victim, true},
    {"overtaken", overtake_victim, true},
};

static bool is_chosen(size_t step, const struct fault *fault)
{
    const char *every = getenv("EVERY_STEP");
    if (!every && getenv("SLOTBAG_BPF") && fault->inject != kill_victim)
        return false; /* probes matter only to a death */
    if ((recording.length <= SHORT_PATH && !scenario->is_brief) ||
        (every && (strcmp(every, "own") != 0 || recording.steps[step].in_code)))
        return true;
    return step == 0 || has_effect[step - 1] || (fault->before_effects && has_effect[step]);
}

static void test_scenario(void **state)
{
    require_stepper();
    scenario = *state;
    harness_reset();
    record();
    size_t tried[SB_LENGTH(faults)] = {0};
    for (size_t i = 0; i < SB_LENGTH(faults); i++) {
        doing = faults[i].name;
        for (size_t step = 0; step < recording.length; step++) {
            if (is_chosen(step, &faults[i])) {
                try_at(step, faults[i].inject);
                tried[i]++;
            }
        }
    }
    doing = NULL;
    char *summary = format("%zu steps", recording.length);
    for (size_t i = 0; i < SB_LENGTH(faults); i++)
        summary = format("%s, %s at %zu", summary, faults[i].name, tried[i]);
    print_message("%s: %s%s\n", scenario->name, summary,
                  counted ? format("; %zu reached by counting", counted) : "");
}

static int leave_scenario(void **state)
{
    if (doing)
        print_error("%s failed: %s at step %zu of %zu\n", scenario->name, doing, step_number,
                    recording.length);
    doing = NULL;
    if (stepper.pid)
        kill(stepper.pid, SIGKILL); /* no other signal would reach it */
    stepper.pid = 0;
    return sandbox_leave(state);
}

static size_t add_tests(struct CMUnitTest tests[], const struct scenario table[], size_t length)
{
    size_t count = 0;
    for (const struct scenario *next = table; next < table + length; next++)
        if (!next->is_extra || getenv("EVERY_STEP") || getenv("TEST_FILTER"))
            tests[count++] = (struct CMUnitTest){next->name, test_scenario, sandbox_enter,
                                                 leave_scenario, (void *)next};
    return count;
}

int main(int argc, char **argv)
{
    (void)argc;
    /* Lazy binding would make a path depend on what was called before it. */
    if (!getenv("LD_BIND_NOW")) {
        setenv("LD_BIND_NOW", "1", true);
        /* And a memcpy() by `rep movsb` would take a step for each byte. */
        setenv("GLIBC_TUNABLES", "glibc.cpu.x86_rep_movsb_threshold=0x100000", true);
        execv("/proc/self/exe", argv);
        return EXIT_FAILURE;
    }
    /* Only one process runs at a time, and waking another processor costs more than a step. */
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET((size_t)sched_getcpu(), &here);
    sched_setaffinity(0, sizeof(here), &here);
    prctl(PR_SET_TIMERSLACK, 1);
    struct CMUnitTest tests[scenario_count + message_scenario_count + bias_scenario_count];
    size_t count = add_tests(tests, scenarios, scenario_count);
    count += add_tests(tests + count, message_scenarios, message_scenario_count);
    count += add_tests(tests + count, bias_scenarios, bias_scenario_count);
    return run_suite(__FILE__, tests, count, true);
}

/*
 * A member or the daemon is killed, or stopped, at each step of what it does, among other members
 * that hold and wait. Never two holders; every slot comes back; the waiters are served.
 *
 * Each scenario is first recorded, an instruction at a time. Then it is staged afresh for each
 * step and each fault. By default the steps are all those of a short path, and of a long one those
 * around each change to the segment, atomic instruction and system call. With EVERY_STEP=1 in the
 * environment they are all of them, libc's too, which takes minutes for the members and hours for
 * the daemon; EVERY_STEP=own spares the daemon those in its libraries. TEST_FILTER picks scenarios.
 */
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "tests/support/post.h"
#include "tests/support/rest.h"
#include "tests/support/route.h"
#include "tests/support/stage.h"

#define SHORT_PATH 250
#define PROMISED_RECHECKS 2 /* that a stopped process may cost the others */
#define REPLAYS 4           /* before a step is reached by counting instead */
#define WATCHED 8           /* slots, cells and members: more than any scenario has */

struct scenario {
    const char *name;
    const char *settings[6];
    struct stock stock;
    /* Sets the stage. Gives the victim; or if that is the daemon, a member to kill, or NULL. */
    struct player *(*cast)(void);

    /* A member's part. A cue is played each time that it sleeps. */
    actor_step *act;
    long argument;
    int gives;
    bool needs_daemon;
    bool is_extra; /* any scenario: only with EVERY_STEP or TEST_FILTER */
    void (*cues[3])(void);
    bool (*robbed_when)(void); /* at this moment another takes all that is free */

    /* The daemon's part, if it is not a death. */
    const char *command[3];
    struct stock stock_after;
};

/* In a pool with queues. It joins beforehand, since later the daemon may be stopped. */
static struct player *sender;

static struct player *holds_one_with_two_waiting(void)
{
    struct player *victim = stage_holder(1);
    stage_holder(1);
    stage_waiter(1);
    stage_waiter(1);
    return victim;
}

static struct player *holds_both_with_two_waiting(void)
{
    struct player *victim = stage_holder(2);
    stage_waiter(1);
    stage_waiter(1);
    return victim;
}

static struct player *holds_one_with_a_gatherer_waiting(void)
{
    struct player *victim = stage_holder(1);
    stage_waiter(2);
    stage_waiter(1);
    return victim;
}

static struct player *holds_one_unwanted(void)
{
    stage_holder(1);
    struct player *victim = stage_holder(1);
    assert_false(atomic_load(sb_word_at(&stage.bag, 1)) & SB_WANTED);
    return victim;
}

static struct player *has_returned_one(void)
{
    struct player *victim = holds_one_unwanted();
    stage_play(victim, play_return, 0);
    return victim;
}

static struct player *finds_one_held(void)
{
    stage_holder(1);
    return stage_holder(0);
}

static struct player *finds_both_held(void)
{
    stage_holder(2);
    return stage_holder(0);
}

static struct player *finds_all_free(void)
{
    return stage_holder(0);
}

static struct player *is_outside(void)
{
    stage_holder(2);
    stage_waiter(1);
    return stage_outsider();
}

static struct player *has_not_answered_an_offer(void)
{
    stage_holder(2);
    struct player *victim = stage_waiter(1);
    stage_waiter(1);
    stop_process(victim->actor.pid);
    victim->stopped = true;
    stage_return_one();
    return victim;
}

static struct player *all_held_and_one_waiting(void)
{
    stage_holder(2);
    stage_waiter(1);
    return NULL;
}

static struct player *one_held(void)
{
    stage_holder(1);
    return NULL;
}

static struct player *paused_with_two_waiting(void)
{
    stage_holder(1);
    succeeded(SLOTBAG("pause", stage.pool));
    stage_waiter(1);
    stage_waiter(1);
    return NULL;
}

static struct player *holds_one_with_two_receivers(void)
{
    stage_receiver(FIRST);
    stage_receiver(FIRST);
    return stage_holder(1);
}

static struct player *finds_two_messages(void)
{
    stage_play(sender, play_post, FIRST);
    stage_play(sender, play_post, FIRST);
    return stage_holder(0);
}

static struct player *has_received_one(void)
{
    stage_play(sender, play_post, FIRST);
    struct player *victim = stage_receiver(FIRST);
    stage_receiver(FIRST);
    return victim;
}

static struct player *is_between_two_stages(void)
{
    struct player *victim = has_received_one();
    stage_receiver(SECOND);
    return victim;
}

static struct player *finds_a_dead_receivers_message(void)
{
    stage_play(sender, play_post, FIRST);
    stage_kill(stage_receiver(FIRST));
    stage_await_burials();
    return stage_holder(0);
}

static void another_receives(void)
{
    stage_play(stage_idler(), play_receive, FIRST);
}

static void another_sends(void)
{
    stage_play(sender, play_post, FIRST);
}

static void another_queues(void)
{
    stage_play(stage_idler(), play_borrow, -1);
}

static void one_returns(void)
{
    assert_true(stage_return_one());
}

static bool one_is_claimed(void)
{
    return stage_count_words(SB_HELD) == 1;
}

static bool is_wiped(const struct slotbag_lease *lease)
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
    .settings = {"slots=2", "size=64", "min_idle=2", __VA_ARGS__}, .stock = {2, .is_clean = (check)}
#define MAIL(...)                                                                                  \
    .settings = {"slots=3", "size=64", QUEUES, __VA_ARGS__}, .stock = {3, .has_queues = true}
#define COUNT(...) .settings = {"slots=2", __VA_ARGS__}, .stock = {2}
#define BUFFERS(...) .settings = {"slots=2", "size=64", __VA_ARGS__}, .stock = {2}
#define TOKENS(...) .settings = {"values=0,1", __VA_ARGS__}, .stock = {2, 0x3}
#define STRICT "fair=strict"

static const struct scenario scenarios[] = {
    {"borrow_fast", BUFFERS(), has_returned_one, play_borrow, -1},
    {"borrow_hinted", TOKENS(), finds_one_held, play_borrow, -1},
    {"return_fast", COUNT(), holds_one_unwanted, play_return},
    {"return_waking", BUFFERS(), holds_one_with_two_waiting, play_return},
    {"return_offering", COUNT(STRICT), holds_one_with_two_waiting, play_return},
    {"return_to_gatherer", TOKENS(), holds_one_with_a_gatherer_waiting, play_return},
    {"discard", BUFFERS(), holds_one_with_two_waiting, play_discard},
    {"wait", BUFFERS(), finds_both_held, play_borrow, -1, .cues = {another_queues, one_returns}},
    {"hand_off", TOKENS(), finds_both_held, play_borrow, -1,
     .cues = {another_queues, stage_recheck, one_returns}},
    {"timeout", COUNT(STRICT), finds_both_held, play_borrow, 10, .gives = -ETIMEDOUT,
     .cues = {another_queues, stage_recheck}},
    {"many_at_once", BUFFERS(), finds_all_free, play_borrow_many, 2},
    {"many_gathering", TOKENS(), finds_both_held, play_borrow_many, 2,
     .cues = {another_queues, one_returns, one_returns}},
    {"many_rolling_back", COUNT(), finds_all_free, play_borrow_many, 2, .cues = {one_returns},
     .robbed_when = one_is_claimed},
    {"join", BUFFERS(), is_outside, play_join, .needs_daemon = true},
    {"leave", BUFFERS(), holds_both_with_two_waiting, play_leave},

    {"return_wiping", MADE(is_wiped, "wipe=yes"), holds_one_with_two_waiting, play_return},
    {"return_worn_out", MADE(is_unworn, "max_uses=1"), holds_one_with_two_waiting, play_return},
    {"return_handing_in",
     {"values=0,1", RESET},
     {2, 0x3, .is_clean = is_reset},
     .cast = holds_one_with_two_waiting,
     play_return},

    {"send", MAIL(), holds_one_with_two_receivers, play_send, FIRST},
    {"send_on", MAIL(STRICT), is_between_two_stages, play_send, SECOND},
    {"receive", MAIL(), finds_two_messages, play_receive, FIRST},
    {"receive_renewing_pages",
     {"slots=3", "size=68K", QUEUES, "redeliver=2"},
     {3, .has_queues = true},
     .cast = finds_a_dead_receivers_message,
     play_receive,
     FIRST},
    {"receive_waiting", MAIL(STRICT), finds_all_free, play_receive, FIRST,
     .cues = {another_receives, another_sends}},

    {"daemon_redelivers", MAIL("redeliver=1"), has_received_one},
    {"daemon_drops_a_message",
     {"slots=3", "size=64", QUEUES, "redeliver=0"},
     {3, .has_queues = true, .may_drop = true},
     .cast = has_received_one,
     .is_extra = true},
    {"daemon_reclaims_buffers", BUFFERS(), holds_both_with_two_waiting},
    {"daemon_reclaims_a_token", TOKENS(STRICT), holds_one_with_two_waiting},
    {"daemon_passes_on_an_offer", COUNT(STRICT), has_not_answered_an_offer},
    {"daemon_grows", BUFFERS(), all_held_and_one_waiting, .command = {"set", "--slots", "3"},
     .stock_after = {3}},
    {"daemon_shrinks", BUFFERS(), one_held, .command = {"set", "--slots", "1"}, .stock_after = {1}},
    {"daemon_changes_values", TOKENS(), one_held, .command = {"set", "--values", "2,3"},
     .stock_after = {2, 0xc}},
    {"daemon_pauses", COUNT(), one_held, .command = {"pause"}},
    {"daemon_resumes", COUNT(), paused_with_two_waiting, .command = {"resume"}, .stock_after = {2}},
};

/* What a step can change that others can see. */
struct view {
    struct sb_header header;
    struct sb_cell cells[WATCHED];
    struct sb_slot slots[WATCHED];
    uint64_t hints;
    uint64_t spares[WATCHED];
    uint8_t marks[WATCHED];
};

static const struct scenario *scenario;
static struct route route;
static bool has_effect[ROUTE_LIMIT]; /* the instruction at this step */
static size_t robbed_at;
static size_t counted; /* trials that could not follow the route */

/* The trial under way. */
static struct stepper stepper;
static struct extent code;
static struct player *victim; /* NULL for the daemon */
static struct program command;
static size_t cues_played;
static const char *doing;
static size_t step_number;

__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *now)
{
    return stage_clock(now) ? 0 : (int)syscall(SYS_clock_gettime, clock, now);
}

static bool play_next_cue(void)
{
    if (cues_played == SB_LENGTH(scenario->cues) || !scenario->cues[cues_played])
        return false;
    scenario->cues[cues_played++]();
    return true;
}

/* Whoever the victim wakes goes as far as it can before the victim's next step. */
static const struct stepper_hooks hooks = {.on_sleep = play_next_cue, .after_futex = stage_rest};

static void bring_member_to_start(struct player *member)
{
    victim = member;
    victim->stopped = true;
    victim->may_give = scenario->gives;
    stepper_attach(&stepper, victim->actor.pid, hooks);
    code = (struct extent){0, UINTPTR_MAX}; /* a fork of this process, so all of it repeats */
    stage_begin(victim, scenario->act, scenario->argument);
    assert_true(stepper_run_to(&stepper, (uintptr_t)scenario->act));
}

static void bring_daemon_to_start(struct player *doomed)
{
    victim = NULL;
    stage.daemon_stopped = true;
    stepper_attach(&stepper, stage.daemon, hooks);
    code = stepper_find_file(&stepper, built("bin/slotbagd"));
    stepper_run_until_idle(&stepper);
    stepper_freeze_clock(&stepper);
    if (doomed) {
        stage_kill(doomed);
        return;
    }
    const char *const *words = scenario->command;
    command = START(built("bin/slotbag"), words[0], stage.pool, words[1], words[2]);
    await_rest(&command.pid, 1, true); /* it has asked */
    stage.stock = scenario->stock_after;
}

static void set_stage(void)
{
    cues_played = 0;
    stage_open(scenario->settings, scenario->stock);
    sender = scenario->stock.has_queues ? stage_holder(0) : NULL;
    struct player *chosen = scenario->cast();
    if (scenario->act)
        bring_member_to_start(chosen);
    else
        bring_daemon_to_start(chosen);
}

/* From here on nobody is stopped, so there is no recheck: every wake-up must arrive. */
static void play_to_the_end(void)
{
    if (scenario->command[0])
        succeeded(program_finish(command));
    stage_await_burials();
    if (stage.stock.slots == 0) {
        do
            stage_check();
        while (stage_return_one());
        succeeded(SLOTBAG("resume", stage.pool));
        stage.stock = scenario->stock;
        stage_rest();
    }
    stage_close();
    if (!victim) /* or each pool would lengthen the daemon's path for the next */
        succeeded(SLOTBAG("destroy", stage.pool, "--force"));
}

static void let_victim_go_on(void)
{
    stepper_detach(&stepper);
    if (victim)
        victim->stopped = false;
    else
        stage.daemon_stopped = false;
    stage_rest();
}

static void make_someone_wait(void)
{
    if (!stage_anyone_waits())
        another_queues();
}

static void kill_victim(void)
{
    make_someone_wait();
    assert_int_equal(atomic_load(&sb_header(&stage.bag)->counters.rescues), 0);
    stepper.pid = 0;
    if (victim)
        stage_kill(victim);
    else
        stage_kill_daemon();
}

/* The others use the pool for as long as they can, and then it goes on. */
static void stop_victim(void)
{
    if (sender)
        another_sends();
    else
        make_someone_wait();
    do {
        for (int i = 0; i < PROMISED_RECHECKS && stage_anyone_waits(); i++)
            stage_recheck();
        stage_check();
    } while (stage_return_one());
    let_victim_go_on();
}

static void rob(void)
{
    struct player *robber = stage_idler();
    if (stage.stock.has_queues)
        stage_play(robber, play_collect, 0);
    stage_play(robber, play_grab, 0);
}

/* A stop too short for any recheck, in which a running thread takes what it can. */
static void overtake_victim(void)
{
    rob();
    let_victim_go_on();
}

static bool segment_changed(void)
{
    static struct view last;
    static struct view now;
    const struct sb_segment *segment = stage.bag.segment;
    memcpy(&now.header, &segment->header, sizeof(now.header));
    memcpy(now.cells, segment->cells, sizeof(now.cells));
    memcpy(now.slots, segment->slots, sb_slot_count(&stage.bag) * sizeof(now.slots[0]));
    memcpy(&now.hints, segment->hints, sizeof(now.hints));
    memcpy(now.spares, segment->spares.uses, sizeof(now.spares));
    memcpy(now.marks, segment->marks, sizeof(now.marks));
    bool changed = memcmp((char *)&last, (char *)&now, sizeof(now)) != 0;
    memcpy(&last, &now, sizeof(now));
    return changed;
}

/* While a member is stepped slowly, the daemon's sweep could send it down another path. */
static void hold_daemon(void (*stop_or_continue)(pid_t))
{
    if (victim && !scenario->needs_daemon)
        stop_or_continue(stage.daemon);
}

static void record(void)
{
    doing = "recording";
    set_stage();
    hold_daemon(stop_process);
    uintptr_t end = victim ? stepper_return_address(&stepper) : 0;
    route.length = robbed_at = counted = 0;
    segment_changed();
    for (bool going = true; going;) {
        step_number = route.length;
        route_add(&route, &stepper, code);
        if (!robbed_at && scenario->robbed_when && scenario->robbed_when()) {
            robbed_at = step_number;
            rob();
        }
        enum instruction next = stepper_next_instruction(&stepper);
        going = stepper.pc != end && stepper_step(&stepper);
        has_effect[step_number] = segment_changed() || next == INSTRUCTION_SYSTEM_CALL ||
                                  (next == INSTRUCTION_ATOMIC && route.steps[step_number].in_code);
    }
    if (victim && stepper.pc != end)
        fail_msg("a waiter sleeps beside a slot: the victim was not woken");
    assert_false(play_next_cue());
    assert_int_equal(robbed_at != 0, scenario->robbed_when != NULL);
    hold_daemon(continue_process);
    let_victim_go_on();
    if (victim)
        assert_int_equal(victim->gave, scenario->gives);
    play_to_the_end();
}

static bool hop(size_t from, size_t to)
{
    return route_follow(&route, &stepper, code, from, to);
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
    if (!robbed_at || step < robbed_at)
        return advance(0, step);
    if (!advance(0, robbed_at))
        return false;
    rob();
    return advance(robbed_at, step);
}

/* A replay that goes astray is still a fair trial, but of another step. */
static void try_at(size_t step, void (*fault)(void))
{
    step_number = step;
    bool arrived = false;
    for (int replays = 0; !arrived; replays++) {
        set_stage();
        if (replays)
            hold_daemon(stop_process);
        arrived = replay_to(step, replays < REPLAYS ? hop : count_steps);
        counted += replays == REPLAYS;
        if (replays)
            hold_daemon(continue_process);
        fault();
        play_to_the_end();
    }
}

/* To others a death is the same anywhere between two effects. A stop also ages what was read. */
static const struct fault {
    const char *name;
    void (*strike)(void);
    bool before_effects;
} faults[] = {
    {"killed", kill_victim, false},
    {"stopped", stop_victim, true},
    {"overtaken", overtake_victim, true},
};

static bool is_chosen(size_t step, const struct fault *fault)
{
    const char *every = getenv("EVERY_STEP");
    if (route.length <= SHORT_PATH ||
        (every && (strcmp(every, "own") != 0 || route.steps[step].in_code)))
        return true;
    return step == 0 || has_effect[step - 1] || (fault->before_effects && has_effect[step]);
}

static void test_scenario(void **state)
{
    require_stepper();
    scenario = *state;
    stage_reset();
    record();
    size_t tried[SB_LENGTH(faults)] = {0};
    for (size_t i = 0; i < SB_LENGTH(faults); i++) {
        doing = faults[i].name;
        for (size_t step = 0; step < route.length; step++) {
            if (is_chosen(step, &faults[i])) {
                try_at(step, faults[i].strike);
                tried[i]++;
            }
        }
    }
    doing = NULL;
    char *summary = format("%zu steps", route.length);
    for (size_t i = 0; i < SB_LENGTH(faults); i++)
        summary = format("%s, %s at %zu", summary, faults[i].name, tried[i]);
    print_message("%s: %s%s\n", scenario->name, summary,
                  counted ? format("; %zu reached by counting", counted) : "");
}

static int leave_scenario(void **state)
{
    if (doing)
        print_error("%s failed: %s at step %zu of %zu\n", scenario->name, doing, step_number,
                    route.length);
    doing = NULL;
    if (stepper.pid)
        kill(stepper.pid, SIGKILL); /* no other signal would reach it */
    stepper.pid = 0;
    return sandbox_leave(state);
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
    struct CMUnitTest tests[SB_LENGTH(scenarios)];
    size_t count = 0;
    for (size_t i = 0; i < SB_LENGTH(scenarios); i++)
        if (!scenarios[i].is_extra || getenv("EVERY_STEP") || getenv("TEST_FILTER"))
            tests[count++] = (struct CMUnitTest){scenarios[i].name, test_scenario, sandbox_enter,
                                                 leave_scenario, (void *)&scenarios[i]};
    return run_suite(__FILE__, tests, count, true);
}

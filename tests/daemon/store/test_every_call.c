/*
 * The daemon is killed after each of the system calls with which it makes, cleans, changes or
 * destroys slots, in each kind of pool that needs such work. Its successor must leave a holder's
 * slot alone, and soon lend all the others, each once and each sound.
 *
 * By default it tries one call in STRIDE. With EVERY_STEP=1 in the environment it tries them all.
 */
#include <stdio.h>
#include <sys/stat.h>

#include "tests/support/call_stepper.h"
#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/token_commands.h"

#define STRIDE 23
#define QUIET_NS (30 * SB_MS) /* after which the daemon is taken to be done */
#define TRIES_WHEN_DONE 3     /* in case it was only slow */
#define SLOTS "slots=3"
#define NEVER "command_timeout=1h"
#define DIRT 0x5a

struct kind {
    const char *name;
    const char *settings[7];
    const char *(*prepare)(void); /* may be NULL; gives one more setting */
    child_step *soil; /* leaves in the newest lease what its next holder must not find */
    bool (*is_soiled)(const struct slotbag_lease *lease);
    bool (*works)(const struct slotbag_lease *lease);
    size_t (*count_made)(void); /* NULL if nothing is made outside the pool */
    const char *shrink[2];
    const char *grow[2];
    const char *value; /* NULL for that of a slot which is held */
};

struct trial;

struct event {
    const char *name;
    /* False if the daemon was done before it had made that many calls. */
    bool (*kill)(const struct trial *trial, int calls);
    child_step *step; /* of the member that holds a slot */
    const char *command;
    size_t slots_after;
    bool kills_member;
    bool at_start; /* it happens while no daemon runs, and the next one is stepped */
};

struct trial {
    char name[64];
    const struct kind *kind;
    const struct event *event;
};

static struct mock *server;
static int calls_tried;

static const char *make_directories(void)
{
    for (int name = 'a'; name <= 'e'; name++)
        assert_int_equal(mkdir(sandbox_path(format("%c", name)), 0700), 0);
    return "values=a,b,c";
}

static const char *start_server(void)
{
    server = echo_server();
    return pool_server.setting;
}

static const char *const *settings_of(const struct kind *kind, const char *extra)
{
    static const char *all[SB_LENGTH(kind->settings) + 2];
    size_t count = 0;
    for (; kind->settings[count]; count++)
        all[count] = kind->settings[count];
    if (kind->prepare)
        all[count++] = kind->prepare();
    all[count++] = extra;
    all[count] = NULL;
    return all;
}

static const char *directory_of(const struct slotbag_lease *lease)
{
    return *lease->value == '/' ? lease->value : sandbox_path(lease->value);
}

static int soil_token(struct child_state *state, long unused)
{
    (void)unused;
    leave_in(directory_of(&state->leases[state->held - 1]), "dirt");
    return 0;
}

static int soil_buffer(struct child_state *state, long unused)
{
    (void)unused;
    return step_fill(state, DIRT);
}

static bool token_is_soiled(const struct slotbag_lease *lease)
{
    return exists(format("%s/dirt", directory_of(lease)));
}

static bool buffer_is_soiled(const struct slotbag_lease *lease)
{
    return is_all(lease, DIRT);
}

static bool token_works(const struct slotbag_lease *lease)
{
    return *lease->value && exists(directory_of(lease));
}

static bool buffer_works(const struct slotbag_lease *lease)
{
    return is_all(lease, 0) || buffer_is_soiled(lease);
}

static bool connection_works(const struct slotbag_lease *lease)
{
    return echoes(lease->fd);
}

static size_t count_connections(void)
{
    return (size_t)server->live;
}

#define BY_NUMBER .shrink = {"--slots", "2"}, .grow = {"--slots", "4"}

static const struct kind kinds[] = {
    {"made_tokens",
     {SLOTS, NEVER, MAKE, VALIDATE, RESET, DESTROY},
     NULL,
     soil_token,
     token_is_soiled,
     token_works,
     tokens_in_existence,
     BY_NUMBER},
    {"given_tokens",
     {NEVER, RESET, VALIDATE},
     make_directories,
     soil_token,
     token_is_soiled,
     token_works,
     .shrink = {"--values", "a,d"},
     .grow = {"--values", "e,d,b,a"}},
    {"wiped_buffers",
     {SLOTS, "size=8K", "wipe=yes"},
     NULL,
     soil_buffer,
     buffer_is_soiled,
     buffer_works,
     BY_NUMBER,
     .value = "2"},
    {"connections",
     {SLOTS, PATIENT},
     start_server,
     step_echo,
     NULL,
     connection_works,
     count_connections,
     BY_NUMBER,
     .value = "2"},
};

static struct program start_command(const struct trial *trial, const char *idle_value)
{
    const char *slotbag = built("bin/slotbag");
    const char *command = trial->event->command;
    const char *const *change =
        trial->event->slots_after < 3 ? trial->kind->shrink : trial->kind->grow;
    if (!strcmp(command, "set"))
        return START(slotbag, command, "p", change[0], change[1]);
    if (!strcmp(command, "drain"))
        return START(slotbag, command, "p", trial->kind->value ? trial->kind->value : idle_value);
    return START(slotbag, command, "p", trial->event->slots_after ? NULL : "--force");
}

static pid_t start_daemon(void)
{
    setenv("SLOTBAG_BPF", "off", true); /* loading probes would take most of a trial's time */
    pid_t pid = launch_daemon(NULL);
    supervise_daemon();
    return pid;
}

/* Starts its successor. False if it ran out of work first. */
static bool kill_after(struct call_stepper *daemon, int calls)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    while (calls && sb_now_ns() < give_up_ns) {
        if (call_stepper_step(daemon) != CALL_STEP_TAKEN)
            continue;
        calls--;
        give_up_ns = sb_now_ns() + QUIET_NS;
    }
    call_stepper_kill(daemon);
    launch_daemon(NULL);
    return !calls;
}

static void expect_sound_slots(const struct kind *kind, struct slotbag *pool, size_t slots)
{
    struct slotbag_lease leases[5];
    for (size_t i = 0; i < slots; i++) {
        leases[i] = borrowed(pool);
        assert_true(kind->works(&leases[i]));
        assert_false(kind->is_soiled && kind->is_soiled(&leases[i]));
        for (size_t other = 0; other < i && leases[i].value && *leases[i].value; other++)
            assert_string_not_equal(leases[i].value, leases[other].value);
    }
    EVENTUALLY(pool_number("p", "preparing") == 0);
    assert_int_equal(slotbag_borrow(pool, 0, &leases[slots]), -EAGAIN);
    for (size_t i = 0; i < slots; i++)
        ASSERT_OK(slotbag_return(pool, &leases[i]));
}

/* A user repeats a command that the daemon's death has cut short. */
static void finish_command(const struct trial *trial, struct program command, const char *value)
{
    if (program_finish(command).status == 0)
        return;
    struct result again = program_finish(start_command(trial, value));
    if (trial->event->slots_after || !strstr(again.err, "no pool"))
        succeeded(again);
}

static void expect_nothing_left(const struct kind *kind)
{
    EVENTUALLY(!*names_in(bag_path("pools")));
    EVENTUALLY(!kind->count_made || kind->count_made() == 0);
}

/* The test holds one slot throughout, a member has the second, and the third is idle. */
static bool kill_in_use(const struct trial *trial, int calls)
{
    const struct kind *kind = trial->kind;
    const struct event *event = trial->event;
    pid_t pid = start_daemon();
    ASSERT_OK(slotbag_create("p", settings_of(kind, NULL)));
    struct child_state own = {.held = 1};
    ASSERT_OK(slotbag_open("p", NULL, &own.pool));
    own.leases[0] = borrowed(own.pool);
    struct child member = holder("p", 1);
    ASSERT_OK(kind->soil(&own, 0));
    EXPECT_STEP(member, kind->soil, 0);
    struct slotbag_lease idle = borrowed(own.pool);
    const char *idle_value = format("%s", idle.value ? idle.value : "");
    ASSERT_OK(slotbag_return(own.pool, &idle));
    EVENTUALLY(pool_number("p", "free") == 1);

    struct call_stepper daemon = call_stepper_attach(pid);
    if (event->at_start)
        call_stepper_kill(&daemon);
    struct program command =
        event->command ? start_command(trial, idle_value) : (struct program){0};
    if (event->step)
        EXPECT_STEP(member, event->step, 0);
    if (event->kills_member)
        kill_process(member.pid);
    if (event->at_start)
        daemon = call_stepper_exec((const char *[]){built("bin/slotbagd"), NULL});
    bool was_busy = kill_after(&daemon, calls);

    if (event->command) {
        finish_command(trial, command, idle_value);
        child_do(member, step_close, 0);
    }
    if (event->slots_after) {
        assert_true(kind->works(&own.leases[0]));
        assert_true(!kind->is_soiled || kind->is_soiled(&own.leases[0]));
        ASSERT_OK(slotbag_return(own.pool, &own.leases[0]));
        expect_sound_slots(kind, own.pool, event->slots_after);
        succeeded(SLOTBAG("destroy", "p", "--force"));
    }
    slotbag_close(own.pool);
    if (event->step)
        child_do(member, step_close, 0);
    expect_nothing_left(kind);
    return was_busy;
}

static int step_create(struct child_state *state, long settings)
{
    (void)state;
    return slotbag_create("p", (const char *const *)settings);
}

static bool kill_in_creation(const struct trial *trial, int calls)
{
    pid_t pid = start_daemon();
    const char *const *settings =
        settings_of(trial->kind, trial->kind->count_made ? "min_idle=1" : NULL);
    struct child creator = child_start(NULL);
    struct call_stepper daemon = call_stepper_attach(pid);
    child_begin(creator, step_create, (long)settings);
    bool was_busy = kill_after(&daemon, calls);

    if (child_finish(creator).rc < 0)
        EXPECT_STEP(creator, step_create, settings);
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    expect_sound_slots(trial->kind, pool, 3);
    slotbag_close(pool);
    succeeded(SLOTBAG("destroy", "p"));
    expect_nothing_left(trial->kind);
    return was_busy;
}

static bool kill_in_temporary_end(const struct trial *trial, int calls)
{
    pid_t pid = start_daemon();
    ASSERT_OK(slotbag_create("p", settings_of(trial->kind, "temporary=yes")));
    struct child last = holder("p", 2);
    struct call_stepper daemon = call_stepper_attach(pid);
    kill_process(last.pid);
    bool was_busy = kill_after(&daemon, calls);
    expect_nothing_left(trial->kind);
    return was_busy;
}

static const struct event events[] = {
    {"creation", .kill = kill_in_creation},
    {"return", kill_in_use, step_return, .slots_after = 3},
    {"discard", kill_in_use, step_discard, .slots_after = 3},
    {"death", kill_in_use, .kills_member = true, .slots_after = 3},
    {"start", kill_in_use, .kills_member = true, .at_start = true, .slots_after = 3},
    {"shrink", kill_in_use, .command = "set", .slots_after = 2},
    {"grow", kill_in_use, .command = "set", .slots_after = 4},
    {"drain", kill_in_use, .command = "drain", .slots_after = 2},
    {"refresh", kill_in_use, .command = "refresh", .slots_after = 3},
    {"destroy", kill_in_use, .command = "destroy"},
    {"temporary_end", .kill = kill_in_temporary_end},
};

static void test_trial(void **state)
{
    const struct trial *trial = *state;
    int stride = getenv("EVERY_STEP") ? 1 : STRIDE;
    int most = 0;
    for (calls_tried = 0; calls_tried <= most + TRIES_WHEN_DONE * stride; calls_tried += stride) {
        if (trial->event->kill(trial, calls_tried))
            most = calls_tried;
        assert_int_equal(sandbox_leave(state) || token_commands_enter(state), 0);
    }
    print_message("%s: killed after up to %d calls\n", trial->name, most);
    calls_tried = 0;
}

static int leave_trial(void **state)
{
    if (calls_tried)
        print_error("the daemon was killed after %d calls\n", calls_tried);
    return sandbox_leave(state);
}

int main(void)
{
    static struct trial trials[SB_LENGTH(kinds) * SB_LENGTH(events)];
    struct CMUnitTest tests[SB_LENGTH(trials)];
    size_t count = 0;
    for (size_t i = 0; i < SB_LENGTH(trials); i++) {
        struct trial *trial = &trials[i];
        trial->kind = &kinds[i / SB_LENGTH(events)];
        trial->event = &events[i % SB_LENGTH(events)];
        if (!strcmp(trial->event->name, "refresh") && !trial->kind->count_made)
            continue;
        snprintf(trial->name, sizeof(trial->name), "%s_%s", trial->kind->name, trial->event->name);
        tests[count++] =
            (struct CMUnitTest){trial->name, test_trial, token_commands_enter, leave_trial, trial};
    }
    return run_suite(__FILE__, tests, count, false);
}

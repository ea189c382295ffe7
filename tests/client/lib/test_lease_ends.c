/*
 * Five kinds of slot against every way in which a lease can end, for plain and slotbag_local
 * leases, with probes and without: when the slot comes back, and what its next holder finds.
 */
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>

#include "common/kind.h"
#include "tests/support/expect.h"
#include "tests/support/servers.h"
#include "tests/support/threads.h"

/* The columns of the table, and the letters in them. */
static const enum sb_kind kinds[] = {SB_COUNT_POOL, SB_BUFFER_POOL, SB_GIVEN_TOKEN_POOL,
                                     SB_MADE_TOKEN_POOL, SB_CONNECTION_POOL};
#define CELLS (2 * SB_LENGTH(kinds))

enum outcome {
    RETURNED = 'R',
    FRESH = 'F',
    OWNER_DIED = 'D',
    KEPT = 'K', /* until the process is killed, and then as AFTER_DEATH */
};

#define AFTER_DEATH "DDDFF"
#define AFTER_EXEC "KDKKF"
#define ALL_KEPT "KKKKK"

/* Which of a process's threads. */
enum thread {
    FIRST,
    LATER,
};

/* What the test waits for. */
enum event {
    ACT_RETURNS,
    THREAD_ENDS,
    PROCESS_ENDS,
    PROCESS_EXECS,
    PROCESS_STOPS,
    DAEMON_ABANDONS,
};

struct ending {
    const char *name;
    void (*act)(void);
    const char *plain;
    const char *local;
    enum event event;
    enum thread holder;
    enum thread child;
};

/* One pool, and the process that holds its only slot. */
struct cell {
    const char *pool;
    struct sb_bag bag;
    struct child process;
    size_t column;
    bool is_local;
    _Atomic pid_t later_thread;
    _Atomic bool acted;
};

static const struct ending *ending;

/* In a holder's process. */
static struct cell *own;
static struct slotbag *own_pool;
static struct slotbag_lease own_lease;
static sem_t has_borrowed;
static sem_t may_act;

static void returns(void)
{
    ASSERT_OK(slotbag_return(own_pool, &own_lease));
}

static void discards(void)
{
    ASSERT_OK(slotbag_discard(own_pool, &own_lease));
}

static void closes(void)
{
    slotbag_close(own_pool);
}

static void does_nothing(void)
{
}

static void exits_thread(void)
{
    pthread_exit(NULL);
}

static void is_cancelled(void)
{
    pthread_cancel(pthread_self());
    pthread_testcancel();
}

static void vanishes(void)
{
    vanish(0);
}

static void exits(void)
{
    exit(0);
}

static void exits_at_once(void)
{
    _exit(0);
}

static void is_killed(void)
{
    raise(SIGKILL);
}

static void stops_itself(void)
{
    raise(SIGSTOP);
}

static void execs(void)
{
    execlp("sleep", "sleep", "600", NULL);
}

static void forks_a_child_that_exits(void)
{
    pid_t child = fork();
    if (child == 0)
        exit(0);
    await_exit(child);
}

static const struct ending endings[] = {
    {"return", returns, "RRRRR", "RRRRR", ACT_RETURNS, FIRST, FIRST},
    {"return_by_another_thread", returns, "RRRRR", "RRRRR", ACT_RETURNS, LATER, FIRST},
    {"discard", discards, "FFFFF", "FFFFF", ACT_RETURNS, FIRST, FIRST},
    {"close", closes, "FFFFF", "FFFFF", ACT_RETURNS, FIRST, FIRST},
    {"thread_returns", does_nothing, ALL_KEPT, "RRRRF", THREAD_ENDS, LATER, LATER},
    {"thread_exits", exits_thread, ALL_KEPT, "RRRRF", THREAD_ENDS, LATER, LATER},
    {"thread_cancelled", is_cancelled, ALL_KEPT, "RRRRF", THREAD_ENDS, LATER, LATER},
    {"thread_vanishes", vanishes, ALL_KEPT, AFTER_DEATH, THREAD_ENDS, LATER, LATER},
    {"another_thread_vanishes", vanishes, ALL_KEPT, ALL_KEPT, THREAD_ENDS, FIRST, LATER},
    {"exit", exits, AFTER_DEATH, "DRDFF", PROCESS_ENDS, FIRST, FIRST},
    {"exit_by_another_thread", exits, AFTER_DEATH, AFTER_DEATH, PROCESS_ENDS, LATER, FIRST},
    {"_exit", exits_at_once, AFTER_DEATH, AFTER_DEATH, PROCESS_ENDS, FIRST, FIRST},
    {"kill", is_killed, AFTER_DEATH, AFTER_DEATH, PROCESS_ENDS, LATER, FIRST},
    {"exec_by_first_thread_that_holds", execs, AFTER_EXEC, AFTER_EXEC, PROCESS_EXECS, FIRST, FIRST},
    {"exec_by_first_thread", execs, AFTER_EXEC, AFTER_EXEC, PROCESS_EXECS, LATER, FIRST},
    {"exec_by_later_thread_that_holds", execs, AFTER_EXEC, AFTER_EXEC, PROCESS_EXECS, LATER, LATER},
    {"exec_by_later_thread", execs, AFTER_EXEC, AFTER_EXEC, PROCESS_EXECS, FIRST, LATER},
    {"forked_child_exits", forks_a_child_that_exits, ALL_KEPT, ALL_KEPT, ACT_RETURNS, FIRST, FIRST},
    {"stop", stops_itself, ALL_KEPT, ALL_KEPT, PROCESS_STOPS, FIRST, FIRST},
    {"abandon_after", does_nothing, AFTER_DEATH, AFTER_DEATH, DAEMON_ABANDONS, FIRST, FIRST},
};

/* The reply to OLD is slow: it comes only when the next request does, and so is first. */
#define OLD "o"
#define NEW "n"

static void *answer_late(void *connection)
{
    SB_AUTO_CLOSE int fd = (int)(intptr_t)connection;
    bool owes_reply = false;
    for (char request = 0; recv(fd, &request, 1, 0) == 1; owes_reply = request == *OLD)
        if (request == *NEW)
            send(fd, owes_reply ? OLD : NEW, 1, MSG_NOSIGNAL);
    return NULL;
}

static const char *start_server(void)
{
    struct server_address address = reserve_address(AF_UNIX);
    SB_AUTO_CLOSE int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(listener, (struct sockaddr *)&address.sockaddr, address.size), 0);
    assert_int_equal(listen(listener, SOMAXCONN), 0);
    if (fork_child() > 0)
        return address.setting;
    for (int fd = 0; (fd = accept(listener, NULL, NULL)) >= 0;)
        pthread_detach(thread_running(answer_late, (void *)(intptr_t)fd));
    _exit(1);
}

static void borrow_and_use(void)
{
    const struct slotbag_lease *lease = &own_lease;
    ASSERT_OK(own->is_local ? slotbag_local(own_pool, DEADLINE_MS, &lease)
                            : slotbag_borrow(own_pool, DEADLINE_MS, &own_lease));
    memmove(&own_lease, lease, sizeof(own_lease));
    if (lease->data)
        memset(lease->data, 'v', lease->size);
    if (lease->fd >= 0 && ending->act != returns)
        assert_int_equal(send(lease->fd, OLD, 1, 0), 1);
}

static void *run_later_thread(void *unused)
{
    own->later_thread = gettid();
    if (ending->holder == LATER)
        borrow_and_use();
    sem_post(&has_borrowed);
    TEMP_FAILURE_RETRY(sem_wait(&may_act));
    ending->act();
    return unused;
}

static int step_hold(struct child_state *state, long cell)
{
    own = (struct cell *)cell;
    own_pool = state->pool;
    sem_init(&has_borrowed, 0, 0);
    sem_init(&may_act, 0, 0);
    if (ending->holder == FIRST)
        borrow_and_use();
    if (ending->holder == FIRST && ending->child == FIRST)
        return 0;
    pthread_detach(thread_running(run_later_thread, NULL));
    return (int)TEMP_FAILURE_RETRY(sem_wait(&has_borrowed));
}

static int step_act(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    if (ending->child == LATER)
        return sem_post(&may_act);
    ending->act();
    own->acted = true;
    return 0;
}

static int step_ask(struct child_state *state, long unused)
{
    (void)unused;
    char reply = 0;
    int fd = state->leases[0].fd;
    return send(fd, NEW, 1, 0) == 1 && recv(fd, &reply, 1, 0) == 1 ? reply : -errno;
}

static void create_pool(const struct cell *cell, const char *connect)
{
    const char *limit = ending->event == DAEMON_ABANDONS ? "abandon_after=1h" : NULL;
    const char *const settings[SB_KIND_COUNT][5] = {
        [SB_COUNT_POOL] = {"slots=1", limit},
        [SB_BUFFER_POOL] = {"slots=1", "size=64K", limit},
        [SB_GIVEN_TOKEN_POOL] = {"values=gpu", limit},
        [SB_MADE_TOKEN_POOL] = {"slots=1", "create=echo db$$", "destroy=true", limit},
        [SB_CONNECTION_POOL] = {"slots=1", connect, limit},
    };
    ASSERT_OK(slotbag_create(cell->pool, settings[kinds[cell->column]]));
}

static enum outcome outcome_of(const struct cell *cell)
{
    return (enum outcome)(cell->is_local ? ending->local : ending->plain)[cell->column];
}

static bool is_held(const struct cell *cell)
{
    return sb_word_has_holder(atomic_load(sb_word_at(&cell->bag, 0)));
}

static bool has_happened(const struct cell *cell)
{
    pid_t pid = cell->process.pid;
    switch (ending->event) {
    case THREAD_ENDS:
        return tgkill(pid, cell->later_thread, 0) < 0;
    case PROCESS_ENDS:
        return has_exited(pid);
    case PROCESS_EXECS:
        return !strcmp(read_file(format("/proc/%d/comm", pid)), "sleep\n") &&
               strstr(read_file(format("/proc/%d/stat", pid)), ") S ");
    case PROCESS_STOPS:
        return strstr(read_file(format("/proc/%d/stat", pid)), ") T ");
    case DAEMON_ABANDONS:
        return !is_held(cell);
    default:
        return cell->acted;
    }
}

static void end_lease(struct cell *cell)
{
    if (ending->event == DAEMON_ABANDONS)
        succeeded(SLOTBAG("set", cell->pool, "--abandon-after", "10ms"));
    else
        child_begin(cell->process, step_act, 0);
    EVENTUALLY(has_happened(cell));
    if (ending->event == DAEMON_ABANDONS)
        succeeded(SLOTBAG("set", cell->pool, "--abandon-after", "1h"));
}

static void expect_held(const struct cell *cell, const char *when)
{
    if (!is_held(cell))
        fail_msg("%s: the slot came back %s", cell->pool, when);
}

/* Where the daemon cannot know yet that nothing uses the slot. */
static bool must_wait_for_lock(const struct cell *cell, bool has_probes)
{
    if (sb_kind_traits(kinds[cell->column])->held_until == SB_UNTIL_EXITED)
        return true;
    bool given_back = ending->act == exits && ending->holder == ending->child && cell->is_local;
    return ending->event == PROCESS_EXECS || (!has_probes && !given_back);
}

static void end_leases_before_their_locks(struct cell cells[], bool has_probes)
{
    int locks[CELLS];
    for (size_t i = 0; i < CELLS; i++) {
        locks[i] = prolong_member_locks(cells[i].pool);
        end_lease(&cells[i]);
    }
    let_daemon_sweep();
    for (size_t i = 0; i < CELLS; i++) {
        if (must_wait_for_lock(&cells[i], has_probes))
            expect_held(&cells[i], "before its holder's address space had gone");
        release_member_locks(locks[i]);
    }
}

static void expect_next_holder_finds(const struct cell *cell, enum outcome outcome)
{
    struct child next = child_start(cell->pool);
    struct step_result lease = child_do(next, step_borrow, DEADLINE_MS / 2);
    if (lease.rc < 0)
        fail_msg("%s: the slot did not come back: %s", cell->pool, lease.errmsg);
    if (kinds[cell->column] == SB_CONNECTION_POOL && EXPECT_STEP(next, step_ask, 0).rc != *NEW)
        fail_msg("%s: the next holder got the last one's reply", cell->pool);
    uint32_t flags = outcome == FRESH ? SLOTBAG_FRESH : 0;
    flags |= outcome == OWNER_DIED ? SLOTBAG_OWNER_DIED : 0;
    if (lease.flags != flags)
        fail_msg("%s: the next lease has flags %#x, not %#x", cell->pool, lease.flags, flags);
    if (kinds[cell->column] == SB_BUFFER_POOL)
        EXPECT_STEP(next, step_is_filled, outcome == FRESH ? 0 : 'v');
}

static void test_ending(void **state)
{
    ending = *state;
    bool has_probes = daemon_has_probes();
    const char *connect = start_server();
    struct cell *cells = shared_memory(CELLS * sizeof(*cells));
    for (struct cell *cell = cells; cell < cells + CELLS; cell++) {
        cell->column = (size_t)(cell - cells) / 2;
        cell->is_local = (cell - cells) % 2;
        cell->pool = format("%s-%zu-%s", sb_kind_name(kinds[cell->column]), cell->column,
                            cell->is_local ? "local" : "plain");
        create_pool(cell, connect);
        cell->bag = map_segment(cell->pool);
        cell->process = child_start(cell->pool);
        EXPECT_STEP(cell->process, step_hold, cell);
    }

    if (ending->event == PROCESS_ENDS || ending->event == PROCESS_EXECS)
        end_leases_before_their_locks(cells, has_probes);
    else
        for (struct cell *cell = cells; cell < cells + CELLS; cell++)
            end_lease(cell);
    let_daemon_sweep();

    for (const struct cell *cell = cells; cell < cells + CELLS; cell++) {
        enum outcome outcome = outcome_of(cell);
        if (outcome == KEPT) {
            expect_held(cell, "while its holder's process lived");
            kill_process(cell->process.pid);
            outcome = (enum outcome)AFTER_DEATH[cell->column];
        }
        expect_next_holder_finds(cell, outcome);
    }
}

int main(void)
{
    struct CMUnitTest tests[SB_LENGTH(endings)];
    for (size_t i = 0; i < SB_LENGTH(endings); i++)
        tests[i] = (struct CMUnitTest){endings[i].name, test_ending, sandbox_enter, sandbox_leave,
                                       (void *)&endings[i]};
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}

/* `slotbag top` on a pseudo-terminal, whose screen a tmux of the test's own keeps. */
#include <string.h>

#include "tests/support/cluster.h"
#include "tests/support/tools.h"

#define TMUX(...)                                                                                  \
    succeeded(RUN("tmux", "-u", "-f", "/dev/null", "-S", sandbox_path("tmux"), __VA_ARGS__))

#define SEE(...) await_screen(format(__VA_ARGS__), true)
#define SEE_NO(...) await_screen(format(__VA_ARGS__), false)

/* With each run of spaces made one. */
static char *screen(void)
{
    char *text = TMUX("capture-pane", "-p").out;
    char *end = text;
    for (const char *at = text; *at; at++)
        if (*at != ' ' || at[1] != ' ')
            *end++ = *at;
    *end = '\0';
    return text;
}

static char *await_screen(const char *text, bool present)
{
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;; usleep(10000)) {
        char *shown = screen();
        if ((strstr(shown, text) != NULL) == present)
            return shown;
        if (sb_now_ns() > give_up_ns)
            fail_msg("\"%s\" is %s:\n%.800s%.200s", text, present ? "not in" : "still in", shown,
                     read_file(sandbox_path("errors")));
    }
}

/* The shell around it ignores SIGHUP, and so does top: it must notice a hang-up by itself. */
static void start_top(const char *locale, const char *pool)
{
    require_tool("tmux");
    const char *script = "trap '' HUP; trap : INT; cd \"$1\"; stty -g > before; "
                         "LC_ALL=$2 TERM=screen \"$0\" top -d 50ms $3 2> errors; status=$?; "
                         "stty -g > after 2>&1; echo $status > status; read -r line";
    setenv("LC_ALL", "C.UTF-8", true);
    TMUX("new-session", "-d", "-x", "120", "-y", "40", "sh", "-c", script, built("bin/slotbag"),
         sandbox_root(), locale, pool);
    SEE("q quit"); /* the last row, so the first frame is whole */
}

static void resize(int columns, int rows)
{
    TMUX("resize-window", "-x", format("%d", columns), "-y", format("%d", rows));
}

static void expect_clean_exit(void)
{
    EVENTUALLY(*read_file(sandbox_path("status")));
    assert_string_equal(read_file(sandbox_path("errors")), "");
    assert_string_equal(read_file(sandbox_path("status")), "0\n");
}

static void quit(void)
{
    TMUX("send-keys", "q");
    expect_clean_exit();
    assert_string_equal(read_file(sandbox_path("after")), read_file(sandbox_path("before")));
}

static void assert_in_order(const char *text, const char *first, const char *second)
{
    ASSERT_CONTAINS(text, first);
    ASSERT_CONTAINS(strstr(text, first), second);
}

static void test_holders_go_by_age_and_waiters_in_order(void **state)
{
    (void)state;
    CREATE("gpus", "values=left,right");
    struct child younger = named(holder("gpus", 1), "younger");
    named(holder("gpus", 1), "older");
    pool_json("gpus"); /* the daemon notes the age of both leases */
    EXPECT_STEP(younger, step_return, 0);
    EXPECT_STEP(younger, step_borrow, 0);
    struct child first = waiter("gpus", 2);
    struct child second = waiter("gpus", 1);
    start_top("C.UTF-8", "");

    const char *text = SEE("■■■■■■■■■■ 2/2 2 ");
    assert_in_order(text, "\nright ", "\n left ");
    assert_in_order(text, " older", " younger");
    assert_in_order(text, format(" %d test_top, for 2 slots", first.pid),
                    format(" %d test_top", second.pid));
    SEE("█"); /* waits that have not ended are in the graph */

    kill_process(first.pid);
    kill_process(younger.pid);
    SEE("gpus: younger (%d) was killed by SIGKILL, holding 1 slot (index 0 = left)", younger.pid);
    SEE("(%d) was killed by SIGKILL, while waiting", first.pid);
    SEE("WAITERS none");
    quit();
}

static void test_percentiles_come_from_the_histogram(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct sb_bag bag = map_segment("p");
    sb_header(&bag)->wait_buckets[5] = 80;  /* 16 to 32 us */
    sb_header(&bag)->wait_buckets[20] = 20; /* 524 to 1049 ms */
    sb_header(&bag)->waited_ns = 16 * SB_SECOND;
    sb_header(&bag)->counters.timeouts = 3;
    start_top("C", "p");
    const char *text = SEE("\never 26us 786ms 1.0s 100 3");
    ASSERT_CONTAINS(text, "just now - - - 0 0");

    /* A member may write anything there. */
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        sb_header(&bag)->wait_buckets[bucket] = UINT64_MAX / (bucket + 1);
    sb_header(&bag)->waited_ns = sb_header(&bag)->daemon_counters.held_us = UINT64_MAX;
    sb_header(&bag)->counters.timeouts = UINT64_MAX;
    SEE("18.4E");
    quit();
}

static void test_the_rate_follows_the_borrows(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    start_top("C", "");
    SEE(" 0/1 0 0 - ");
    struct slotbag *pool = open_pool("p");
    const char *row = NULL;
    do {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        ASSERT_OK(slotbag_return(pool, &lease));
        row = strstr(SEE(" 0/1 0 "), " 0/1 0 ");
    } while (strtod(row + strlen(" 0/1 0 "), NULL) <= 0);
    SEE(" 0/1 0 0 ");
    quit();
}

static void test_keys_choose_turn_pages_and_freeze(void **state)
{
    (void)state;
    CREATE("big", "slots=60");
    CREATE("stuck", "slots=1");
    holder("big", 60);
    holder("stuck", 1);
    waiter("stuck", 1);
    start_top("C", "");
    SEE("> stuck");
    TMUX("send-keys", "Up", "Up");
    SEE("HOLDERS 1-");
    TMUX("send-keys", "NPage", "NPage", "NPage", "NPage");
    SEE("-60 of 60");
    TMUX("send-keys", "PPage", "PPage");
    SEE("HOLDERS 1-");

    TMUX("send-keys", "Space");
    SEE("frozen");
    CREATE("added", "slots=1");
    TMUX("send-keys", "j");
    assert_null(strstr(SEE("> stuck"), "added"));
    TMUX("send-keys", "Space");
    SEE("added");
    SEE("> stuck");
    succeeded(SLOTBAG("destroy", "stuck", "--force"));
    SEE("> added");
    quit();
}

static void test_it_fits_any_size(void **state)
{
    (void)state;
    CREATE("a-pool-with-a-rather-long-name", "slots=4", "size=4K", "queues=ready");
    CREATE("z", "slots=1");
    kill_process(holder("z", 1).pid);
    named(holder("a-pool-with-a-rather-long-name", 4), "日本語名前");
    waiter("a-pool-with-a-rather-long-name", 1);
    start_top("C.UTF-8", "");
    SEE("RECLAIMED");
    resize(40, 20);
    SEE_NO("RECLAIMED");
    SEE("> a-pool-with-… 4/4 1");
    static const int sizes[][2] = {{1, 1}, {2, 50}, {200, 2}, {23, 12}, {7, 5}, {400, 100}};
    for (size_t i = 0; i < SB_LENGTH(sizes); i++) {
        resize(sizes[i][0], sizes[i][1]);
        TMUX("send-keys", "NPage");
        usleep(60000); /* only so that it is likely to draw at this size */
    }
    resize(120, 40);
    SEE("RECLAIMED");
    SEE("日本語名前");
    quit();
}

static void test_it_outlasts_the_daemon_and_starts_none(void **state)
{
    (void)state;
    start_top("C", "");
    SEE("cannot open the directory");
    pid_t daemon = daemon_pid();
    SEE("There are no pools");
    CREATE("p", "slots=2");
    holder("p", 1);
    SEE(" 1/2 ");

    stop_process(daemon);
    SEE("does not answer");
    kill_process(daemon);
    SEE("ago: cannot reach the daemon");
    SEE(" 1/2 ");
    holder("p", 1);
    SEE(" 2/2 ");
    SEE_NO("As it was");
    SEE("(pid %d,", daemon_pid());
    quit();
}

static void test_names_stay_text(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child odd = named(holder("p", 1), "\033[2J\r\xff%s\xc2\x9b");
    named(holder("p", 1), "caf\xc3\xa9");
    start_top("C", "");
    const char *escaped = "\\x1b[2J\\x0d\\xff%s\\xc2\\x9b";
    SEE("%d %s", odd.pid, escaped);
    SEE("caf?");
    kill_process(odd.pid);
    SEE("p: %s (%d) was killed", escaped, odd.pid);
    quit();
}

static void test_a_clusters_hosts_are_listed_and_their_slots_do_not_look_free(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b\033[2J", etcd, "slots=3");
    holder("p", 2);
    waiter("p", 2);
    JOIN_CLUSTER("a", etcd, "slots=3");
    start_top("C.UTF-8", "");

    SEE("\nb\\x1b[2J 3 1\n");
    SEE("\na 0 0 this host");
    SEE(" 0/0 ");
    SEE("0 free, 0 members, 3 with other hosts");
    kill_process(etcd->pids[0]);
    SEE("out of touch with etcd: ");
    SEE(" cut off ");
    quit();
}

static void test_an_interrupt_leaves_the_terminal_as_it_was(void **state)
{
    (void)state;
    start_top("C", "");
    TMUX("send-keys", "C-c");
    EVENTUALLY(*read_file(sandbox_path("status")));
    assert_string_equal(read_file(sandbox_path("after")), read_file(sandbox_path("before")));
    SEE_NO("slotbag top");
}

static void test_it_ends_when_the_terminal_hangs_up(void **state)
{
    (void)state;
    start_top("C", "");
    TMUX("kill-server");
    expect_clean_exit();
}

static void test_it_refuses_a_pipe_and_a_bad_interval(void **state)
{
    (void)state;
    struct result result = SLOTBAG("top");
    assert_int_equal(result.status, 1);
    ASSERT_CONTAINS(result.err, "top needs a terminal");
    result = SLOTBAG("top", "--interval", "0");
    assert_int_equal(result.status, 2);
    ASSERT_CONTAINS(result.err, "from 10ms to 1h");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_holders_go_by_age_and_waiters_in_order),
        TEST(test_percentiles_come_from_the_histogram),
        TEST(test_the_rate_follows_the_borrows),
        TEST(test_keys_choose_turn_pages_and_freeze),
        TEST(test_it_fits_any_size),
        TEST(test_it_outlasts_the_daemon_and_starts_none),
        TEST(test_names_stay_text),
        TEST(test_a_clusters_hosts_are_listed_and_their_slots_do_not_look_free),
        TEST(test_an_interrupt_leaves_the_terminal_as_it_was),
        TEST(test_it_ends_when_the_terminal_hangs_up),
        TEST(test_it_refuses_a_pipe_and_a_bad_interval),
    };
    return RUN_ONCE(tests);
}

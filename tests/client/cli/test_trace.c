/* `slotbag trace`, with the real probes, against waits of known length and known cause. */

#include <fcntl.h>
#include <sys/mman.h>

#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/tracer.h"

#define HOSTILE_NAME "a;\033[2J\n\"\xff"

static size_t count_events(json_t *events, const char *kind, pid_t pid)
{
    return json_array_size(events_of(events, kind, pid));
}

static void test_waits_have_their_length_outcome_and_holder(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child slow = named(holder("p", 1), "slow");
    struct child hasty = named(child_start("p"), HOSTILE_NAME);
    struct program tracer = TRACE("--json");

    struct bounds timed_out = time_out(hasty, 20);
    int64_t asked_ns = sb_now_ns();
    struct child patient = waiter("p", 1);
    usleep(30000);
    EXPECT_STEP(slow, step_return, 0);
    EXPECT_DONE(patient);
    struct bounds served = {30 * SB_MS, sb_now_ns() - asked_ns};
    EXPECT_STEP(patient, step_return, 0);
    EXPECT_STEP(slow, step_borrow, 0); /* no wait, so no line */
    json_t *events = stop_for_events(tracer);

    assert_int_equal(count_events(events, "wait", 0), 2);
    json_t *first = only_event(events, "wait", hasty.pid);
    expect_wait(first, "timed out", slow.pid, timed_out);
    assert_string_equal(text_field(first, "comm"), "a;\033[2J\n\"\\xff");
    json_t *second = only_event(events, "wait", patient.pid);
    expect_wait(second, "served", slow.pid, served);
    assert_string_equal(text_field(second, "pool"), "p");
    assert_string_equal(text_field(json_object_get(second, "behind"), "comm"), "slow");
    assert_string_equal(text_field(json_object_get(second, "behind"), "user"), "root");
    assert_int_equal(number_field(second, "tid"), patient.pid);
    assert_int_equal(number_field(second, "slot"), 0);

    json_t *summary = only_event(events, "summary", 0);
    long long waited_ns[] = {number_field(first, "waited_ns"), number_field(second, "waited_ns")};
    json_t *worst = json_array_get(json_object_get(summary, "worst"), 0);
    assert_int_equal(number_field(worst, "waited_ns"), waited_ns[waited_ns[1] > waited_ns[0]]);
    json_t *blamed = json_array_get(json_object_get(summary, "holders"), 0);
    assert_int_equal(number_field(blamed, "pid"), slow.pid);
    assert_int_equal(number_field(blamed, "waited_ns"), waited_ns[0] + waited_ns[1]);
    assert_int_equal(number_field(summary, "timed_out"), 1);
    assert_int_equal(number_field(summary, "lost"), 0);
}

/*
 * The second in line gets the slot from the first, which has it only briefly. Gives the second,
 * or a PID of 0 if the host was so busy that the first may have had it for longer than `slow`.
 */
static struct child pass_down_the_line(struct child slow, useconds_t hold_us)
{
    EXPECT_STEP(slow, step_borrow, 0);
    struct child first = waiter("line", 1);
    struct child second = waiter("line", 1);
    usleep(hold_us);
    int64_t released_ns = sb_now_ns();
    EXPECT_STEP(slow, step_return, 0);
    EXPECT_DONE(first);
    EXPECT_STEP(first, step_return, 0);
    bool was_brief = sb_now_ns() - released_ns < hold_us * SB_US / 2;
    EXPECT_DONE(second);
    EXPECT_STEP(second, step_return, 0);
    return was_brief ? second : (struct child){0};
}

static int step_receive(struct child_state *state, long timeout_ms)
{
    return slotbag_recv(state->pool, 1, (int)timeout_ms, state->leases);
}

static void test_the_blame_goes_to_the_slow_holder(void **state)
{
    (void)state;
    static const struct bounds any = {0, INT64_MAX};
    CREATE("line", "slots=1", "fair=strict");
    struct program tracer = TRACE("--json");

    struct child slow = child_start("line");
    struct child second = {0};
    for (useconds_t hold_us = 50000; !second.pid; hold_us *= 2)
        second = pass_down_the_line(slow, hold_us);

    /* One lease lasts while the other changes hands. */
    CREATE("two", "slots=2");
    struct child quick = holder("two", 1);
    struct child hog = holder("two", 1);
    time_out(child_start("two"), 1);
    EXPECT_STEP(quick, step_return, 0);
    EXPECT_STEP(quick, step_borrow, 0);
    struct child hasty = child_start("two");
    time_out(hasty, 1);

    struct child multi_slot_waiter = waiter("two", 2);
    EXPECT_STEP(hog, step_return, 0);
    EXPECT_STEP(quick, step_return, 0);
    EXPECT_DONE(multi_slot_waiter);

    CREATE("mail", "slots=1", "size=64", "queues=in,out");
    struct child receiver = child_start("mail");
    assert_int_equal(child_do(receiver, step_receive, 1).rc, -ETIMEDOUT);
    json_t *events = stop_for_events(tracer);

    expect_wait(only_event(events, "wait", second.pid), "served", slow.pid, any);
    expect_wait(only_event(events, "wait", hasty.pid), "timed out", hog.pid, any);
    expect_wait(only_event(events, "wait", multi_slot_waiter.pid), "served", quick.pid, any);
    assert_int_equal(number_field(only_event(events, "wait", multi_slot_waiter.pid), "need"), 2);
    expect_wait(only_event(events, "wait", receiver.pid), "timed out", 0, any);
    assert_string_equal(text_field(only_event(events, "wait", receiver.pid), "queue"), "out");
    assert_int_equal(number_field(only_event(events, "summary", 0), "waits"),
                     count_events(events, "wait", 0) - 1);
}

static json_t *timeline_event(json_t *timeline, const char *phase, pid_t pid)
{
    size_t i = 0;
    json_t *event = NULL;
    json_array_foreach (json_object_get(timeline, "traceEvents"), i, event)
        if (!strcmp(text_field(event, "ph"), phase) && number_field(event, "pid") == pid)
            return event;
    fail_msg("the timeline has no '%s' of process %d", phase, pid);
    return NULL;
}

static void test_waits_from_before_the_trace_and_deaths_are_shown(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child slow = holder("p", 1);
    int64_t asked_ns = sb_now_ns();
    struct child victim = waiter("p", 1);
    struct child next = waiter("p", 1);
    struct child last = waiter("p", 1);
    int64_t in_line_ns = sb_now_ns();
    const char *path = sandbox_path("timeline.json");
    struct program tracer = TRACE("p", "--json", "--timeline", path);

    EVENTUALLY(count_events(events_in(read_file(tracer.out_path)), "waiting", 0) == 3);
    int64_t killed_ns = sb_now_ns();
    kill_process(victim.pid);
    tracer_await_output(tracer, "\"death\"");
    kill_process(slow.pid);
    EXPECT_DONE(next);
    EVENTUALLY(count_of(read_file(tracer.out_path), "\"death\"") == 2);
    json_t *events = stop_for_events(tracer);

    struct bounds took = {killed_ns - in_line_ns, sb_now_ns() - asked_ns};
    struct bounds stuck = {SB_SECOND, took.most_ns};
    expect_wait(only_event(events, "waiting", victim.pid), "still waiting", slow.pid, stuck);
    /* Its start is known from a recheck, which may have been preempted on its way to the probe. */
    expect_wait(only_event(events, "wait", victim.pid), "died waiting", slow.pid,
                (struct bounds){SB_SECOND / 2, took.most_ns});
    expect_wait(only_event(events, "wait", next.pid), "served", slow.pid, took);
    assert_string_equal(text_field(only_event(events, "wait", last.pid), "outcome"),
                        "still waiting");
    json_t *death = only_event(events, "death", slow.pid);
    assert_string_equal(text_field(death, "manner"), "was killed by SIGKILL");
    assert_int_equal(number_field(death, "held"), 1);
    assert_int_equal(number_field(only_event(events, "reclaim", slow.pid), "slot"), 0);
    assert_int_equal(number_field(only_event(events, "summary", 0), "died"), 1);
    assert_int_equal(number_field(only_event(events, "summary", 0), "still_waiting"), 1);

    json_t *timeline = json_load_file(path, 0, NULL);
    assert_non_null(timeline);
    json_t *slice = timeline_event(timeline, "X", next.pid);
    assert_in_range(json_number_value(json_object_get(slice, "dur")), took.least_ns / SB_US,
                    took.most_ns / SB_US);
    assert_in_range(json_number_value(json_object_get(slice, "ts")), asked_ns / SB_US,
                    sb_now_ns() / SB_US);
    assert_string_equal(text_field(timeline_event(timeline, "M", next.pid), "name"),
                        "process_name");
    assert_string_equal(text_field(timeline_event(timeline, "i", slow.pid), "name"), "reclaim");
    json_decref(timeline);
}

/* Neither is a tail call, so both are on the stack. */
__attribute__((noinline)) static int fetch_page(struct child_state *state, long timeout_ms)
{
    return slotbag_borrow(state->pool, (int)timeout_ms, state->leases) == -ETIMEDOUT ? 0 : -EINVAL;
}

static int step_render_page(struct child_state *state, long timeout_ms)
{
    volatile int rc = fetch_page(state, timeout_ms);
    return rc;
}

static void test_text_shows_stacks_and_keeps_names_as_text(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child slow = named(holder("p", 1), HOSTILE_NAME);
    struct child hasty = named(child_start("p"), "hasty");
    struct program tracer = TRACE("--stacks");

    /* The stack has to be unwound when the process is no more. */
    stop_process(tracer.pid);
    EXPECT_STEP(hasty, step_render_page, 1);
    kill_process(hasty.pid);
    await_exit(hasty.pid);
    continue_process(tracer.pid);
    tracer_await_output(tracer, "was killed by SIGKILL");
    const char *out = tracer_stop(tracer).out;

    const char *behind = format("root %d (a;\\x1b[2J\\x0a\"\\xff)\n", slow.pid);
    ASSERT_CONTAINS(out, format(" p          root     hasty                    %7d %7d ", hasty.pid,
                                hasty.pid));
    ASSERT_CONTAINS(out, format("timed out     %s", behind));
    ASSERT_CONTAINS(out, "    fetch_page at test_trace.c:");
    ASSERT_CONTAINS(strstr(out, "fetch_page"), "\n    step_render_page at test_trace.c:");
    ASSERT_CONTAINS(strstr(out, "The worst waits:"), "hasty");
    ASSERT_CONTAINS(strstr(out, "caused the most waiting:"), behind);
    ASSERT_CONTAINS(out, "1 timed out, 0 died, 0 still waiting. 0 events lost.\n");
    assert_null(strchr(out, '\033'));
}

/* Renames a section in this suite's own copy of the library. One that clang builds has none. */
static void hide_index_of_addresses(void)
{
    static const char name[] = ".debug_aranges";
    SB_AUTO_CLOSE int fd = open(built("lib/libslotbag.so"), O_RDWR | O_CLOEXEC);
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    char *file = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(file, MAP_FAILED);
    char *found = memmem(file, size, name, sizeof(name));
    if (found)
        *found = '_';
    munmap(file, size);
}

static void test_stacks_have_lines_without_an_index_of_addresses(void **state)
{
    (void)state;
    hide_index_of_addresses();
    CREATE("p", "slots=1");
    holder("p", 1);
    struct child hasty = child_start("p");
    struct program tracer = TRACE("--stacks");
    time_out(hasty, 1);
    ASSERT_CONTAINS(tracer_stop(tracer).out, " at wait.c:");
}

static void test_folded_stacks_add_up(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    named(holder("p", 1), HOSTILE_NAME);
    struct child hasty = named(child_start("p"), "hasty");
    struct program tracer = TRACE("--folded");
    int64_t asked_ns = sb_now_ns();
    for (int i = 0; i < 3; i++)
        EXPECT_STEP(hasty, step_render_page, 10);
    int64_t took_ns = sb_now_ns() - asked_ns;
    struct result result = tracer_stop(tracer);

    assert_int_equal(count_of(result.out, "\n"), 1);
    assert_ptr_equal(strstr(result.out, "hasty;"), result.out);
    ASSERT_CONTAINS(result.out, ";step_render_page;fetch_page;");
    ASSERT_CONTAINS(result.out, ";pool p;behind a\\x3b\\x1b[2J\\x0a\"\\xff ");
    assert_in_range(strtol(strrchr(result.out, ' '), NULL, 10), 30000, took_ns / SB_US);
    ASSERT_CONTAINS(result.err, "3 waits for a slot");
}

/* flamegraph.pl takes a line that ends in two numbers for the two counts of a differential graph.
 */
static void test_no_folded_frame_ends_in_a_number(void **state)
{
    (void)state;
    CREATE("7", "slots=1");
    CREATE("gpu0", "slots=1", "size=64", "queues=1,2");
    named(holder("7", 1), "worker 2.5");
    struct child hasty = named(child_start("7"), "job 3 ");
    struct child receiver = named(child_start("gpu0"), "python3");
    struct program tracer = TRACE("--folded");
    time_out(hasty, 1);
    assert_int_equal(child_do(receiver, step_receive, 1).rc, -ETIMEDOUT);
    const char *out = tracer_stop(tracer).out;

    ASSERT_CONTAINS(out, ";pool '7';behind 'worker 2.5' ");
    ASSERT_CONTAINS(out, ";pool gpu0;queue '2' ");
    ASSERT_CONTAINS(out, "'job 3 ';"); /* which --reverse makes the last */
    ASSERT_CONTAINS(out, "python3;");
}

static void test_only_the_chosen_pool_process_and_lengths_are_counted(void **state)
{
    (void)state;
    enum {
        MIN_MS = 64
    };
    CREATE("p", "slots=1");
    CREATE("pp", "slots=1");
    holder("p", 1);
    holder("pp", 1);
    struct child chosen = child_start("p");
    struct program tracer =
        TRACE("p", "--hist", "--json", "--min", "64ms", "--pid", format("%d", chosen.pid));

    struct bounds counted = time_out(chosen, MIN_MS + 6);
    bool maybe_two = time_out(chosen, 1).most_ns >= MIN_MS * SB_MS;
    time_out(child_start("p"), MIN_MS);
    EXPECT_STEP(chosen, step_open, "pp");
    time_out(chosen, MIN_MS);
    EXPECT_STEP(chosen, step_close, 0);
    json_t *events = stop_for_events(tracer);

    assert_int_equal(count_events(events, "wait", 0), 0);
    json_t *histogram = only_event(events, "histogram", 0);
    assert_string_equal(text_field(histogram, "pool"), "p");
    long long total = 0;
    bool in_its_bucket = false;
    size_t i = 0;
    json_t *bucket = NULL;
    json_array_foreach (json_object_get(histogram, "buckets"), i, bucket) {
        total += number_field(bucket, "count");
        in_its_bucket |= number_field(bucket, "from_us") * SB_US <= counted.most_ns &&
                         number_field(bucket, "below_us") * SB_US > counted.least_ns;
    }
    assert_in_range(total, 1, 1 + maybe_two);
    assert_true(in_its_bucket);
}

static int step_cancel_requests(struct child_state *state, long count)
{
    int rc = 0;
    for (struct slotbag_request *request = NULL; rc == 0 && count--; slotbag_request_close(request))
        rc = slotbag_request_borrow(state->pool, 1, &request);
    return rc;
}

static void test_a_stopped_tracer_blocks_nobody_and_counts_what_it_lost(void **state)
{
    (void)state;
    enum {
        WAITS = 1500 /* with their stacks, more than the ring holds */
    };
    CREATE("p", "slots=1");
    holder("p", 1);
    struct child busy = child_start("p");
    struct program tracer = TRACE("--json", "--stacks");
    stop_process(tracer.pid);
    EXPECT_STEP(child_start(NULL), step_open, "p");
    EXPECT_STEP(busy, step_cancel_requests, WAITS);
    continue_process(tracer.pid);
    tracer_await_output(tracer, "\"event\":\"lost\"");
    ASSERT_CONTAINS(read_file(tracer.err_path), "joined before the trace could attach");
    json_t *events = stop_for_events(tracer);

    long long lost = number_field(only_event(events, "summary", 0), "lost");
    assert_int_equal(number_field(only_event(events, "lost", 0), "count"), lost);
    assert_true(lost > 0);
    /* One that was preempted for a recheck's time may have lost an event more. */
    assert_true(lost + (long long)count_events(events, "wait", busy.pid) >= WAITS);
    assert_string_equal(text_field(json_array_get(events_of(events, "wait", 0), 0), "outcome"),
                        "cancelled");
}

static void test_a_duration_ends_it(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    require_probes();
    int64_t began_ns = sb_now_ns();
    assert_string_equal(succeeded(SLOTBAG("trace", "--hist", "--duration", "0.1")).out,
                        "p: 0 waits\n\n0 events lost.\n");
    assert_true(sb_now_ns() - began_ns >= 100 * SB_MS);
    struct result result = SLOTBAG("trace", "nowhere");
    assert_int_equal(result.status, 1);
    ASSERT_CONTAINS(result.err, "there is no pool 'nowhere'");
}

static void give_up_root(void)
{
    if (geteuid() == 0)
        become_user(&(struct user){.uid = 4242, .gid = 4242});
}

static void test_without_privilege_it_points_to_top(void **state)
{
    (void)state;
    struct result result = program_finish(
        program_start(give_up_root, (const char *const[]){built("bin/slotbag"), "trace", NULL}));
    assert_int_equal(result.status, 1);
    ASSERT_CONTAINS(result.err, "needs root, or CAP_BPF");
    ASSERT_CONTAINS(result.err, "slotbag top");
}

static void test_bad_options_are_refused(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"--min", "5", "is not a time"},       {"--duration", "soon", "is not a time"},
        {"--pid", "0", "is not a process ID"}, {"--hist", "--stacks", "cannot go with"},
        {"--json", "--folded", "two formats"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct result result = SLOTBAG("trace", cases[i][0], cases[i][1]);
        assert_int_equal(result.status, 2);
        ASSERT_CONTAINS(result.err, cases[i][2]);
    }
}

int main(void)
{
    continue_in_a_copy_of_the_build();
    const struct CMUnitTest tests[] = {
        TEST(test_waits_have_their_length_outcome_and_holder),
        TEST(test_the_blame_goes_to_the_slow_holder),
        TEST(test_waits_from_before_the_trace_and_deaths_are_shown),
        TEST(test_text_shows_stacks_and_keeps_names_as_text),
        TEST(test_stacks_have_lines_without_an_index_of_addresses),
        TEST(test_folded_stacks_add_up),
        TEST(test_no_folded_frame_ends_in_a_number),
        TEST(test_only_the_chosen_pool_process_and_lengths_are_counted),
        TEST(test_a_stopped_tracer_blocks_nobody_and_counts_what_it_lost),
        TEST(test_a_duration_ends_it),
        TEST(test_without_privilege_it_points_to_top),
        TEST(test_bad_options_are_refused),
    };
    return RUN_ONCE(tests);
}

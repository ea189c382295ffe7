/* The configuration file reads as it was meant, or is refused with its cause. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/settings.h"
#include "tests/support/mock_command.h"

static char *config_path(void)
{
    return format("%s/pools.conf", sandbox_root());
}

static struct result check(void)
{
    return RUN("slotbagd", "--check", "--config", config_path());
}

static struct program start_daemon(const char *text)
{
    write_file(config_path(), text);
    struct program daemon = START("slotbagd", "--config", config_path());
    EVENTUALLY(strstr(read_file(daemon.err_path), "is ready") || has_exited(daemon.pid));
    ASSERT_CONTAINS(read_file(daemon.err_path), "is ready");
    return daemon;
}

/* Gives what the daemon logged, up to its verdict. */
static char *reload(struct program daemon, const char *text)
{
    size_t before = strlen(read_file(daemon.err_path));
    if (text)
        write_file(config_path(), text);
    kill(daemon.pid, SIGHUP);
    char *lease_flags = NULL;
    EVENTUALLY(strstr(lease_flags = read_file(daemon.err_path) + before, "reloaded") ||
               strstr(lease_flags, "nothing was changed"));
    return lease_flags;
}

static void stop_daemon(struct program daemon)
{
    kill(daemon.pid, SIGTERM);
    succeeded(program_finish(daemon));
}

/* The variable, as a job that takes the whole pool sees it. */
static char *whole_pool_in(const char *pool, const char *variable)
{
    const char *all = format("%lld", pool_number(pool, "slots"));
    char *text = succeeded(RUN_JOB(pool, "--take", all, "printenv", variable)).out;
    text[strlen(text) - 1] = '\0';
    return text;
}

static void test_each_section_is_a_pool_by_the_time_it_is_ready(void **state)
{
    (void)state;
    struct program daemon = start_daemon("[gpus]\nvalues = 0-3\nenv = CUDA\n"
                                         "[builds]\nslots = 8\nfair = strict\n"
                                         "[frames]\nslots = 2\nsize = 6M\n");
    assert_int_equal(daemon_pid(), daemon.pid);
    assert_string_equal(whole_pool_in("gpus", "CUDA"), "0,1,2,3");
    assert_whole("builds", 8);
    assert_string_equal(text_field(pool_json("builds"), "fair"), "strict");
    assert_int_equal(pool_number("frames", "size"), 6 << 20);
    stop_daemon(daemon);
}

static void test_check_makes_nothing(void **state)
{
    (void)state;
    write_file(config_path(), "[a]\nslots = 1\n[b]\nvalues = x\n");
    ASSERT_CONTAINS(succeeded(check()).out, "2 pools");
    write_file(config_path(), "");
    ASSERT_CONTAINS(succeeded(check()).out, "0 pools");
    assert_string_equal(names_in(getenv("SLOTBAG_DIR")), "");
}

static void test_a_file_as_people_save_it_reads_as_a_clean_one(void **state)
{
    (void)state;
    static const char *const spellings[] = {
        "[%s]\r\nvalues = a,b,c\r\nenv = V\r\n",
        "[%s]\rvalues = a,b,c\renv = V\r",
        "\xef\xbb\xbf[%s]\nvalues = a,b,c\nenv = V",
        "\xef\xbb\xbf; saved by Notepad\r\n[%s]\r\nenv = V\r\nvalues = a,b,c",
        "[%s]\nVALUES = a,b,c\nEnv = V\nFair = STRICT\n",
        "\n \t\n  [ %s ]  \n\n\tvalues\t=\ta , b ,c  \n\tenv=V \n",
        "[%s]\n  env = V\n    values = a,b,c\n      fair = strict\n",
        "# top\n[%s] ; which\n; a\n  # b\nvalues = a,b,c ; three\nenv = V\t# it's\n",
        "[%s]\nvalues: a,b,c\nenv: V\n",
        "[%s]\nvalues = \"a, b, c\"\nenv = 'V'\n",
        "[%s]\nvalues\u00a0=\u00a0a,b,c\nenv = V\n",
        "[%s]\nvalues = a,b,c,\nenv = V\n",
        "[%s]\nvalues = [\"a\", 'b', “c”]\nenv = V\n",
        "[%s]\nvalues = \"a\", \"b\",\n  \"c\"\nenv = V\n",
        "[%s]\nvalues = a，b，c\nenv = V\n",
        "[%s]\nvalues = a,\nb,\nc\nenv = V\n",
        "[%s]\nvalues =\n  a ; was = z\n  # broken,\n\n  b\n  c\nenv = V\n",
        "[%s]\r\n  values = a, b,\r\n           c\r\n  env = V\r\n",
        "[%s]\nvalues = a, \\\n  b,\\\nc\nenv = V\n",
        "[%s]\nvalues = \\\na \\\nb,c\nenv = V\n",
    };
    struct program daemon = start_daemon("");
    for (size_t i = 0; i < SB_LENGTH(spellings); i++) {
        const char *pool = format("spelling-%zu", i);
        const char *name = strstr(spellings[i], "%s");
        const char *text =
            format("%.*s%s%s", (int)(name - spellings[i]), spellings[i], pool, name + 2);
        ASSERT_CONTAINS(reload(daemon, text), "reloaded");
        assert_string_equal(format("%s: %s", pool, whole_pool_in(pool, "V")),
                            format("%s: a,b,c", pool));
    }
    stop_daemon(daemon);
}

static void test_punctuation_within_a_value_is_kept(void **state)
{
    (void)state;
    struct program daemon = start_daemon("[p]\n"
                                         "values = db=a;user=b,pg://h/x#y,\n"
                                         "  [::1]:80, C:\\dir, é\n"
                                         "  \"k=v; w\"\n"
                                         "  'x #1' # a comment\n");
    assert_string_equal(whole_pool_in("p", "SLOTBAG_VALUE"),
                        "db=a;user=b,pg://h/x#y,[::1]:80,C:\\dir,é,k=v; w,x #1");
    stop_daemon(daemon);
}

static void test_a_command_runs_to_the_end_of_its_line(void **state)
{
    (void)state;
    struct program daemon =
        start_daemon("[a]\nslots = 1\ncreate = true; echo 'x #1' # the shell's\n"
                     "[b]\nslots = 1\ncreate = \"echo\" \"y\"\n"
                     "[c]\nslots = 1\ncreate = \"true ; echo z\"\n");
    assert_string_equal(whole_pool_in("a", "SLOTBAG_VALUE"), "x #1");
    assert_string_equal(whole_pool_in("b", "SLOTBAG_VALUE"), "y");
    assert_string_equal(whole_pool_in("c", "SLOTBAG_VALUE"), "z");
    stop_daemon(daemon);

    write_file(config_path(), "[a]\nslots = 1\ncreate = echo x ; or a comment\n");
    ASSERT_CONTAINS(check().err, "pools.conf:3: create: ' ;' could");
}

static char *repeated(const char *text, size_t times)
{
    char *all = format("%*s", (int)(strlen(text) * times), "");
    for (char *at = all; times--;)
        at = stpcpy(at, text);
    return all;
}

static void test_long_lists_names_and_comments_are_not_cut_short(void **state)
{
    (void)state;
    char *list = format("%slast", repeated("GPU-0123456789abcdef,", 1000));
    for (size_t i = 0; i < 1000; i++) /* a job gets each value only once */
        memcpy(list + i * strlen("GPU-0123456789abcdef,"), format("%03zu", i), 3);
    const char *name = repeated("n", SB_NAME_SIZE - 2);
    struct program daemon = start_daemon(format("; %s\n[%s1]\nvalues = %s\n[%s2]\nvalues =\n%s",
                                                repeated("comment ", 30000), name, list, name,
                                                repeated("  one-a-line\n", 3000)));
    assert_string_equal(whole_pool_in(format("%s1", name), "SLOTBAG_VALUE"), list);
    assert_int_equal(pool_number(format("%s2", name), "slots"), 3000);
    stop_daemon(daemon);
}

static void expect_refusal(int line, const char *words)
{
    struct result result = check();
    ASSERT_CONTAINS(result.err, words);
    ASSERT_CONTAINS(result.err, line ? format("%s:%d: ", config_path(), line) : config_path());
    assert_int_equal(result.status, 1);
    assert_int_equal(count_of(result.err, "\n"), 1);
    assert_null(strchr(result.err, '\033'));
}

static void test_errors_name_the_file_the_line_and_the_setting(void **state)
{
    (void)state;
    const struct {
        const char *text;
        int line;
        const char *words;
    } mistakes[] = {
        {"slots = 1\n", 1, "slots: a [pool] section"},
        {"; c\r\n\r\n[p]\r\nslots = many\r\n", 4, "slots: 'many'"},
        {"[p]\nslots = \033[2J\n", 2, "slots: "},
        {"[p]\nslots = 0\n", 2, "slots: "},
        {"[p]\nslots =\n", 2, "slots: "},
        {"[p]\nslots 4\n", 2, "slots 4"},
        {"[p]\nslot = 4\n", 2, "'slot'"},
        {"[p]\nslots = 1\nSlots = 2\n", 3, "also at line 2"},
        {"[p]\nslots = 1\n[p]\nslots = 1\n", 3, "also at line 1"},
        {"[p]\nvalues = [::1]:80\n[::2]:80\n", 3, "indent it"},
        {"[p]\nvalues = x,y\n\n[db:main]\npatience = 5s\n", 4, "not a pool's name"},
        {"[p]\n[q]\nslots = 1\n", 1, "slots"},
        {"[p]\nslots = 1\n[q]\n", 3, "slots"},
        {"[p\nslots = 1\n", 1, "brackets"},
        {"[p] slots = 1\n", 1, "line of its own"},
        {"[]\nslots = 1\n", 1, "name"},
        {"[../p]\nslots = 1\n", 1, "../p"},
        {format("[%s]\nslots = 1\n", repeated("n", SB_NAME_SIZE)), 1, "longer"},
        {"[p]\nvalues = a,b\nslots = 3\n", 3, "slots: "},
        {"[p]\nsize = 1K\nvalues = a\n", 2, "size: "},
        {"[p]\nslots = 1\n\nuser = no-such-user\n", 4, "user: "},
        {"[p]\nenv = V\nvalues = 9-1\n[q]\nslots = 1\n", 3, "values: "},
        {"[p]\nvalues = a,\n  b,\n  9-1,\n  c\n", 4, "values: "},
        {"[p]\nvalues = red green\n", 2, "values: "},
        {"[p]\nvalues = 0,\n  1 2\n", 3, "values: "},
        {"[p]\nvalues = [0, 1\n", 2, "values: "},
        {"[p]\nvalues = \"a\", \"b\n", 2, "values: "},
        {"[p]\nvalues = a\nenv = “V”\n", 3, "env: "},
        {"[p]\nvalues = 0,1; the good ones\n", 2, "values: "},
        {"[p]\nvalues = a,b# the good ones\n", 2, "values: "},
        {"[p]\nvalues = 0-3#gpus\n", 2, "values: "},
        {"[p]\nvalues = a,b;\n", 2, "values: "},
        {"[p]\nvalues = a,\n  evn = V\n", 3, "'evn'"},
        {"[p]\n  values = a\n  evn: V\n", 3, "'evn'"},
        {"[p]\n  values = a\n  env V\n", 3, "env V"},
        {format("[p]\nvalues = a,%s\n", repeated("v", SB_VALUE_SIZE)), 2, "values: "},
        {format("[p]\nvalues = %s\n", repeated("value,", 30000)), 2, "longer than"},
    };
    for (size_t i = 0; i < SB_LENGTH(mistakes); i++) {
        write_file(config_path(), mistakes[i].text);
        if (check().status == 0)
            fail_msg("this was accepted:\n%.200s", mistakes[i].text);
        expect_refusal(mistakes[i].line, mistakes[i].words);
    }
}

static void test_what_is_no_text_file_is_refused_with_the_cause(void **state)
{
    (void)state;
    expect_refusal(0, "No such file");
    succeeded(RUN("sh", "-c", "printf '\\377\\376[\\0p\\0]\\0' >$0", config_path()));
    expect_refusal(1, "UTF-16");
    succeeded(RUN("sh", "-c", "printf '[p]\\nslots = 1\\n\\0\\0' >$0", config_path()));
    expect_refusal(3, "NUL");
    succeeded(RUN("ln", "-sf", "/dev/zero", config_path()));
    expect_refusal(0, "larger than");
    succeeded(RUN("ln", "-sf", sandbox_root(), config_path()));
    expect_refusal(0, "Is a directory");
}

static void test_a_bad_file_starts_no_daemon_and_makes_no_pool(void **state)
{
    (void)state;
    write_file(config_path(), "[good]\nslots = 1\n[bad]\nslots = x\n");
    struct result result = RUN("slotbagd", "--config", config_path());
    assert_int_equal(result.status, 1);
    ASSERT_CONTAINS(result.err, "pools.conf:4: ");
    assert_string_equal(names_in(getenv("SLOTBAG_DIR")), "");
}

static void test_a_reload_changes_live_pools_and_holders_keep_theirs(void **state)
{
    (void)state;
    struct program daemon = start_daemon("[p]\nvalues = a\nfair = strict\n[dropped]\nslots = 1\n");
    struct child owner = holder("p", 1);
    struct child next = waiter("p", 1);
    struct child user_of_dropped = holder("dropped", 1);

    ASSERT_CONTAINS(reload(daemon, "[new]\nslots = 3\n[p]\nvalues = b,a\n"), "reloaded");

    assert_string_equal(EXPECT_DONE(next).value, "b");
    EXPECT_STEP(next, step_return, 0);
    EXPECT_HOLDS("p", owner.pid, 1);
    assert_string_equal(text_field(pool_json("p"), "fair"), "eventual");
    EXPECT_HOLDS("dropped", user_of_dropped.pid, 1);
    assert_whole("new", 3);
    stop_daemon(daemon);
}

static void test_a_bad_reload_changes_nothing(void **state)
{
    (void)state;
    struct program daemon = start_daemon("[p]\nslots = 2\n[q]\nslots = 1\nsize = 1K\n");
    static const char *const endings[] = {
        "[q]\nslots = x\n",
        "[q]\nvalues = another-kind\n",
        "[q]\nslots = 1\nsize = 2K\n",
        "[r]\nslots = 1\ngroup = no-such-group\n",
        "[r]\nslots = 1000\nsize = 16G\n",
    };
    for (size_t i = 0; i < SB_LENGTH(endings); i++) {
        char *lease_flags =
            reload(daemon, format("[p]\nslots = 5\n[new]\nslots = 1\n%s", endings[i]));
        ASSERT_CONTAINS(lease_flags, "nothing was changed");
        ASSERT_CONTAINS(lease_flags, "pools.conf:");
        assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), 2);
        assert_whole("p", 2);
    }
    assert_int_equal(unlink(config_path()), 0);
    ASSERT_CONTAINS(reload(daemon, NULL), "nothing was changed");
    ASSERT_CONTAINS(reload(daemon, "[p]\nslots = 5\n"), "reloaded");
    EVENTUALLY(pool_number("p", "slots") == 5);
    stop_daemon(daemon);
}

static void test_a_restart_applies_the_file_and_keeps_leases_and_a_pause(void **state)
{
    (void)state;
    struct program daemon = start_daemon("[p]\nvalues = a\n");
    struct child owner = holder("p", 1);
    succeeded(SLOTBAG("pause", "p"));
    kill_process(daemon.pid);

    daemon = start_daemon("[p]\nvalues = a,b\n");

    EXPECT_HOLDS("p", owner.pid, 1);
    assert_int_equal(RUN_JOB("p", "-n", "true").status, 75);
    succeeded(SLOTBAG("resume", "p"));
    assert_string_equal(RUN_JOB("p", "printenv", "SLOTBAG_VALUE").out, "b\n");
    stop_daemon(daemon);
}

static void test_a_restart_keeps_a_withdrawn_value_out_unless_the_file_changed(void **state)
{
    (void)state;
    struct program daemon = start_daemon("[g]\nvalues = 0-2\n");
    succeeded(SLOTBAG("set", "g", "--values", "0,1"));
    stop_daemon(daemon);
    daemon = start_daemon("[g]\nvalues = 0-2\n");
    assert_string_equal(whole_pool_in("g", "SLOTBAG_VALUE"), "0,1");
    stop_daemon(daemon);
    daemon = start_daemon("[g]\nvalues = 0-3\n");
    assert_string_equal(whole_pool_in("g", "SLOTBAG_VALUE"), "0,1,2,3");
    stop_daemon(daemon);
}

static void test_a_file_at_odds_with_a_live_pool_does_not_keep_the_daemon_down(void **state)
{
    (void)state;
    stop_daemon(start_daemon("[b]\nslots = 1\nsize = 1K\n"));
    struct program daemon = start_daemon("[b]\nslots = 1\nsize = 2K\n");
    ASSERT_CONTAINS(read_file(daemon.err_path), "destroy it first");
    assert_int_equal(pool_number("b", "size"), 1024);
    stop_daemon(daemon);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_each_section_is_a_pool_by_the_time_it_is_ready),
        JOB_TEST(test_check_makes_nothing),
        JOB_TEST(test_a_file_as_people_save_it_reads_as_a_clean_one),
        JOB_TEST(test_punctuation_within_a_value_is_kept),
        JOB_TEST(test_a_command_runs_to_the_end_of_its_line),
        JOB_TEST(test_long_lists_names_and_comments_are_not_cut_short),
        JOB_TEST(test_errors_name_the_file_the_line_and_the_setting),
        JOB_TEST(test_what_is_no_text_file_is_refused_with_the_cause),
        JOB_TEST(test_a_bad_file_starts_no_daemon_and_makes_no_pool),
        JOB_TEST(test_a_reload_changes_live_pools_and_holders_keep_theirs),
        JOB_TEST(test_a_bad_reload_changes_nothing),
        JOB_TEST(test_a_restart_applies_the_file_and_keeps_leases_and_a_pause),
        JOB_TEST(test_a_restart_keeps_a_withdrawn_value_out_unless_the_file_changed),
        JOB_TEST(test_a_file_at_odds_with_a_live_pool_does_not_keep_the_daemon_down),
    };
    return RUN_ONCE(tests);
}

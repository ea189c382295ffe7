/* `run --jobserver` with the real build tools: those that obey it, and those that would not. */
#include <sys/stat.h>

#include "tests/support/builds.h"
#include "tests/support/tools.h"

#define SLOTS 3

/* The build fills the pool, never exceeds it, and has no complaint. */
static void finish_at_full_use(struct program build, struct recipes recipes)
{
    recipes_await(&recipes, SLOTS);
    assert_int_equal(pool_number("cpu", "held"), SLOTS);
    struct result result = succeeded(recipes_finish(&recipes, build, SLOTS));
    assert_string_equal(result.err, "");
    assert_int_equal(pool_number("cpu", "held"), 0);
    assert_int_equal(count_fifos(), 0);
}

static void expect_full_use(struct program build)
{
    finish_at_full_use(build, (struct recipes){0});
}

/* On a busy machine ninja may look for a token too early, and looks again only when a job ends. */
static void expect_full_use_by_ninja(struct program build)
{
    struct recipes recipes = {0};
    while (recipes.count < SLOTS) {
        int64_t until_ns = sb_now_ns() + SB_SECOND;
        EVENTUALLY(mock_command_has_started() || (recipes.count && sb_now_ns() > until_ns));
        if (mock_command_has_started())
            recipes_await(&recipes, recipes.count + 1);
        else
            recipes_end_one(&recipes, format("%s", recipes.running[0].value));
    }
    finish_at_full_use(build, recipes);
}

static void test_make_uses_every_slot_and_no_more(void **state)
{
    (void)state;
    create_cpu_pool(SLOTS);
    const char *directory = project("a", 5);
    expect_full_use(START_BUILD("make", "-C", directory));
    expect_full_use(START_BUILD("make", "-C", directory, "recursive"));
    expect_full_use(START_BUILD("sh", "-c", "cd $0 && make", directory));
    assert_whole("cpu", SLOTS);
}

static void test_new_and_old_makes_call_each_other(void **state)
{
    (void)state;
    const char *make = new_tool("make");
    create_cpu_pool(SLOTS);
    const char *directory = project("a", 5);
    expect_full_use(START_BUILD(make, "-C", directory));
    expect_full_use(START_BUILD(make, "-C", directory, "recursive", "MAKE=make"));
    expect_full_use(START_BUILD("make", "-C", directory, "recursive", format("MAKE=%s", make)));
}

static void test_ninja_obeys_it_alone_and_under_either_make(void **state)
{
    (void)state;
    const char *ninja = new_tool("ninja");
    create_cpu_pool(SLOTS);
    const char *directory = project("a", 6);
    const char *other = format("OTHER=%s", ninja);
    expect_full_use_by_ninja(START_BUILD(ninja, "-C", directory));
    const char *makes[] = {"make", new_tool("make")};
    for (size_t i = 0; i < SB_LENGTH(makes); i++)
        expect_full_use_by_ninja(START_BUILD(makes[i], "-C", directory, "other", other));
}

static void test_cmake_passes_it_to_make_and_to_ninja(void **state)
{
    (void)state;
    require_tool("cmake");
    const char *tools[][2] = {{"Unix Makefiles", "make"}, {"Ninja", new_tool("ninja")}};
    create_cpu_pool(SLOTS);
    write_file(sandbox_path("CMakeLists.txt"),
               "cmake_minimum_required(VERSION 3.13)\nproject(p NONE)\nforeach(t a b c d e f)\n"
               "add_custom_target(${t} ALL sh -c \"mock-command && true\" VERBATIM)\n"
               "endforeach()\n");
    for (size_t i = 0; i < SB_LENGTH(tools); i++) {
        const char *out = sandbox_path(format("out%zu", i));
        succeeded(RUN("cmake", "-S", sandbox_root(), "-B", out, "-G", tools[i][0],
                      format("-DCMAKE_MAKE_PROGRAM=%s", tools[i][1])));
        (i ? expect_full_use_by_ninja : expect_full_use)(START_BUILD("cmake", "--build", out));
    }
}

/* Each crate's compiler is a recipe, which also runs make as a build script would. */
static char *cargo_check(const char *name)
{
    const char *directory = project(name, 1);
    const char *members = "";
    for (int i = 0; i < SLOTS + 1; i++) {
        assert_int_equal(mkdir(format("%s/c%d", directory, i), 0700), 0);
        write_file(format("%s/c%d/lib.rs", directory, i), "");
        write_file(format("%s/c%d/Cargo.toml", directory, i),
                   format("[package]\nname='c%d'\nedition='2021'\n[lib]\npath='lib.rs'\n", i));
        members = format("%s'c%d',", members, i);
    }
    write_file(format("%s/Cargo.toml", directory),
               format("[workspace]\nresolver='2'\nmembers=[%s]\n", members));
    const char *wrapper = format("%s/wrapper", directory);
    write_file(wrapper, "#!/bin/sh\ncase $* in *lib.rs*) MAKEFLAGS=$CARGO_MAKEFLAGS make -s;; "
                        "*) exec \"$@\";; esac\n");
    assert_int_equal(chmod(wrapper, 0700), 0);
    return format("cd %1$s && CARGO_HOME=%1$s/home RUSTC=%2$s RUSTC_WRAPPER=%3$s %4$s check -q",
                  directory, new_tool("rustc"), wrapper, new_tool("cargo"));
}

static void test_cargo_obeys_it_alone_and_under_make(void **state)
{
    (void)state;
    create_cpu_pool(SLOTS);
    expect_full_use(START_BUILD("sh", "-c", cargo_check("a")));
    write_file(sandbox_path("Makefile"), format("all:\n\t@%s\n", cargo_check("b")));
    expect_full_use(START_BUILD("make", "-C", sandbox_root()));
}

static void test_makeflags_keeps_its_options_and_variables_but_not_its_jobs(void **state)
{
    (void)state;
    create_cpu_pool(SLOTS);
    const char *directory = project("a", 5);
    const char *inherited[] = {"-j", "-j 9", "kj9", "s -j9 --jobserver-auth=8,9 -- A=b"};
    for (size_t i = 0; i < SB_LENGTH(inherited); i++)
        expect_full_use(START("env", format("MAKEFLAGS=%s", inherited[i]), "GNUMAKEFLAGS=-j7",
                              "slotbag", "run", "cpu", "--jobserver", "make", "-C", directory));
    write_file(sandbox_path("Makefile"), "all:\n\techo '$(A)'\n");
    assert_string_equal(succeeded(RUN("env", "MAKEFLAGS=s -- A=b\\ c", "slotbag", "run", "cpu",
                                      "--jobserver", "make", "-f", sandbox_path("Makefile")))
                            .out,
                        "b c\n");
}

static void test_a_command_that_would_ignore_it_is_refused_before_it_waits(void **state)
{
    (void)state;
    create_cpu_pool(1);
    holder("cpu", 1);
    const char *ignoring[][2] = {{"-j8", "all"}, {"all", "-j"},       {"-j", "2"},
                                 {"-skj4", "a"}, {"--jobs=3", "all"}, {"--jobs", "all"}};
    for (size_t i = 0; i < SB_LENGTH(ignoring); i++)
        expect_failure(program_finish(START_BUILD("make", ignoring[i][0], ignoring[i][1])), 125,
                       "ignore the jobserver");
    const char *harmless[][2] = {{"-j1", "a"}, {"-j", "1"},  {"-Cproject", "a"},
                                 {"-f", "-j"}, {"--", "-j"}, {"--just-print", "job"}};
    for (size_t i = 0; i < SB_LENGTH(harmless); i++)
        assert_int_equal(
            program_finish(START_BUILD("-n", "make", harmless[i][0], harmless[i][1])).status, 75);

    write_file(sandbox_path("ninja"), "#!/bin/sh\necho 1.9.0\n");
    assert_int_equal(chmod(sandbox_path("ninja"), 0700), 0);
    expect_failure(program_finish(START_BUILD("ninja")), 125, "ninja 1.9.0 would ignore");
    expect_failure(program_finish(START_BUILD(new_tool("ninja"), "-j3")), 125, "'-j3'");
}

static void test_a_tool_that_ignores_it_further_in_is_named(void **state)
{
    (void)state;
    create_cpu_pool(SLOTS);
    const char *scripts[][2] = {{"make -j4", "'make' does not use"},
                                {"seq 4 | xargs -P4 -n1 mock-command", "'xargs' does not use"}};
    const char *directory = project("a", 4);
    for (size_t i = 0; i < SB_LENGTH(scripts); i++) {
        struct program build =
            START_BUILD("--quiet", "sh", "-c", format("cd %s; %s", directory, scripts[i][0]));
        struct recipes recipes = {0};
        recipes_await(&recipes, 4);
        AWAIT_TEXT(build.err_path, scripts[i][1]);
        ASSERT_CONTAINS(succeeded(recipes_finish(&recipes, build, 4)).err, "on 1 slot of 'cpu'");
    }
}

static void test_a_pipeline_is_one_job(void **state)
{
    (void)state;
    create_cpu_pool(1);
    /* The second part warns, and its count shows that the first was taken for one job. */
    struct program build = START_BUILD(
        "sh", "-c", "(mock-command; true) | cat | cat | cat & mock-command & mock-command; wait");
    struct recipes recipes = {0};
    recipes_await(&recipes, 3);
    AWAIT_TEXT(build.err_path, "does not use");
    ASSERT_CONTAINS(succeeded(recipes_finish(&recipes, build, 3)).err, "runs 3 recipes");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_make_uses_every_slot_and_no_more),
        JOB_TEST(test_new_and_old_makes_call_each_other),
        JOB_TEST(test_ninja_obeys_it_alone_and_under_either_make),
        JOB_TEST(test_cmake_passes_it_to_make_and_to_ninja),
        JOB_TEST(test_cargo_obeys_it_alone_and_under_make),
        JOB_TEST(test_makeflags_keeps_its_options_and_variables_but_not_its_jobs),
        JOB_TEST(test_a_command_that_would_ignore_it_is_refused_before_it_waits),
        JOB_TEST(test_a_tool_that_ignores_it_further_in_is_named),
        JOB_TEST(test_a_pipeline_is_one_job),
    };
    return RUN_ONCE(tests);
}

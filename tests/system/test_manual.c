/* The manual, the help and the completions agree with the programs. Run it from the source tree. */
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/settings.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/installed.h"

#define SETTINGS_PAGE "docs/man/slotbag-settings.5.md"

/* Each line in turn, of a text that must have some and is used up. */
#define FOR_EACH_LINE(line, text)                                                                  \
    for (char *rest_##line = nonempty(text), *(line) = NULL;                                       \
         *((line) = strsep(&rest_##line, "\n"));)

static char *nonempty(char *text)
{
    assert_string_not_equal(text, "");
    return text;
}

/* Puts each of the pages' blocks in a language into a file, and gives the files' names. */
static char *examples_in(const char *pages, const char *language)
{
    require_source_tree();
    return SHELL("awk -v to=%s -v language=%s '"
                 "/^```/ { file = \"\" } file { print > file } "
                 "$0 == \"```\" language { page = FILENAME; sub(\".*/\", \"\", page); "
                 "file = to \"/\" page \"-\" FNR \".\" language; print file }' %s",
                 scratch_directory(), language, pages);
}

static void test_every_c_example_compiles_and_runs(void **state)
{
    (void)state;
    const char *compiler = matching_compiler();
    FOR_EACH_LINE(example, examples_in("docs/man/*.md", "c"))
    {
        SHELL("%s -Wall -Wextra -Werror -Iclient/lib %s -L'%s' -lslotbag -o %s.out", compiler,
              example, built("lib"), example);
        SHELL("LD_LIBRARY_PATH='%s' %s.out", built("lib"), example);
    }
}

static void test_the_functions_and_their_pages_are_the_same_set(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    char *functions = SHELL("nm -D --defined-only %s/lib/libslotbag*.so | "
                            "grep -o ' slotbag_[a-z_]*' | grep -v _private_ | cut -c2- | sort",
                            prefix);
    assert_string_equal(
        SHELL("find %s/share/man -name 'slotbag_*' -printf '%%f\\n' | sed 's/[.]3$//' | sort",
              prefix),
        functions);
    FOR_EACH_LINE(function, functions)
    {
        ASSERT_CONTAINS(read_file(format("%s/share/man/man3/%s.3", prefix, function)),
                        format("%s(", function));
    }
}

static void test_the_pages_render_without_warnings(void **state)
{
    (void)state;
    if (RUN("sh", "-c", "command -v groff").status != 0)
        lacking("groff");
    FOR_EACH_LINE(page, SHELL("find %s/share/man -type f", installed_prefix()))
    {
        struct result rendered =
            succeeded(RUN("groff", "-k", "-man", "-Tutf8", "-ww", "-P-cbou", page));
        assert_string_equal(rendered.err, "");
        ASSERT_CONTAINS(rendered.out, "\nNAME\n");
        ASSERT_CONTAINS(rendered.out, "slotbag " SLOTBAG_VERSION);
        if (strstr(rendered.out, "|---") || strstr(rendered.out, "<!--") ||
            strstr(rendered.out, "```"))
            fail_msg("%s shows Markdown", page);
    }
}

static void test_the_table_of_settings_is_the_helps(void **state)
{
    (void)state;
    require_source_tree();
    SHELL("scripts/settings-table '%s' < " SETTINGS_PAGE " | diff " SETTINGS_PAGE " - >&2 || "
          "{ echo 'run: make docs' >&2; false; }",
          built("bin/slotbag"));
}

static void test_the_parser_knows_the_tables_settings_and_no_others(void **state)
{
    (void)state;
    require_source_tree();
    bool listed[SB_KEY_COUNT] = {0};
    struct sb_error error;
    FOR_EACH_LINE(name, SHELL("sed -n '/^# SETTINGS/,$s/^| `\\([^`]*\\)`.*/\\1/p' " SETTINGS_PAGE))
    {
        int key = sb_settings_key(name, strlen(name), &error);
        if (key < 0)
            fail_msg("%s", error.text);
        listed[key] = true;
    }
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (!listed[key])
            fail_msg("the manual lacks %s", sb_setting_table[key].name);
}

/* Settings have their own page, and every program has --help and --version. */
static char *options_missing(const char *program, const char *command, const char *pages)
{
    return SHELL(
        "help=$('%s' %s --help); "
        "for option in $(echo \"$help\" | sed '/^Settings:/,$d' | "
        "grep -oE -- '[[ ]--?[a-zA-Z][a-z-]*' | cut -c2- | grep -vxE -- '--help|--version'); "
        "do grep -qsE -- \"[^a-z-]$option[^a-z-]\" %s || echo %s $option; done",
        built(program), command, pages, command);
}

static void test_the_manual_has_every_command_and_option(void **state)
{
    (void)state;
    require_source_tree();
    const char *page = "docs/man/slotbag.1.md";
    const char *missing = options_missing("bin/slotbagd", "", "docs/man/slotbagd.8.md");
    FOR_EACH_LINE(command, succeeded(SLOTBAG("--words")).out)
    {
        if (RUN("grep", "-qE", format("(^slotbag|[|]) %s( |$)", command), page).status != 0)
            fail_msg("the synopsis lacks %s", command);
        const char *pages = strcmp(command, "trace") ? page : format("%s docs/tracing.md", page);
        missing = format("%s%s", missing, options_missing("bin/slotbag", command, pages));
    }
    assert_string_equal(missing, "");
}

static char *check_configuration(const char *file)
{
    return succeeded(RUN(built("bin/slotbagd"), "--config", file, "--check")).out;
}

static void test_every_configuration_example_is_good(void **state)
{
    (void)state;
    FOR_EACH_LINE(example, examples_in("README.md docs/*.md docs/man/*.md", "ini"))
    {
        assert_null(strstr(check_configuration(example), " 0 pools"));
    }
    const char *shipped = "daemon/systemd/slotbag.conf";
    ASSERT_CONTAINS(check_configuration(shipped), " 0 pools");
    const char *uncommented = sandbox_path("uncommented");
    write_file(uncommented, SHELL("sed -E 's/^#([^ ])/\\1/' %s", shipped));
    ASSERT_CONTAINS(check_configuration(uncommented), " 1 pool");
}

/* What Tab offers at the end of the line, each word followed by a space. */
static char *bash_offers(const char *line)
{
    require_source_tree();
    static const char script[] =
        "PATH=$1:$PATH; source client/cli/completion/slotbag.bash; "
        "read -ra COMP_WORDS <<< \"$2.\"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); "
        "COMP_WORDS[-1]=${COMP_WORDS[-1]%.}; "
        "read -r _ _ function _ < <(complete -p slotbag); $function slotbag; "
        "for word in \"${COMPREPLY[@]}\"; do echo \"$word\"; done | sort | tr '\\n' ' '";
    struct result result = succeeded(RUN("bash", "-c", script, "bash", built("bin"), line));
    assert_string_equal(result.err, "");
    return result.out;
}

static void test_bash_completes_commands_options_and_choices(void **state)
{
    (void)state;
    assert_string_equal(bash_offers("slotbag s"), "set show shutdown status ");
    assert_string_equal(bash_offers("slotbag status --j"), "--json ");
    assert_string_equal(bash_offers("slotbag run gpus --ta"), "--take ");
    assert_string_equal(bash_offers("slotbag set gpus --max-i"), "--max-idle --max-idle-time ");
    assert_string_equal(bash_offers("slotbag fo"), "forget-host ");
    assert_string_equal(bash_offers("slotbag create gpus --cluster-c"),
                        "--cluster-ca-file --cluster-cert-file ");
    assert_string_equal(bash_offers("slotbag set gpus --unset ho"), "host_timeout ");
    assert_string_equal(bash_offers("slotbag run gpus --leftovers "), "ignore kill wait ");
    assert_string_equal(bash_offers("slotbag create gpus --fair s"), "strict ");
    assert_string_equal(bash_offers("slotbag run gpus -- ls --ta"), "");
    assert_string_equal(bash_offers("slotbag nonsense --"), "");
}

static void test_bash_completes_live_pools_and_starts_no_daemon(void **state)
{
    (void)state;
    assert_string_equal(bash_offers("slotbag run "), "");
    assert_int_equal(dial_daemon(), -1);
    CREATE("gpus", "slots=1");
    CREATE("ports", "slots=1");
    assert_string_equal(bash_offers("slotbag run "), "gpus ports ");
    assert_string_equal(bash_offers("slotbag destroy p"), "ports ");
    assert_string_equal(bash_offers("slotbag shutdown "), "");
    succeeded(SLOTBAG("destroy", "ports"));
    assert_string_equal(bash_offers("slotbag status "), "gpus ");
}

static void test_bash_completes_values_jobs_and_settings(void **state)
{
    (void)state;
    CREATE("gpus", "values=0-1,1,$(id)");
    assert_string_equal(bash_offers("slotbag drain gpus "), "0 1 ");
    assert_string_equal(bash_offers("slotbag drain none "), "");
    assert_string_equal(bash_offers("slotbag set gpus --unset des"), "description destroy ");
    struct program job =
        START(built("bin/slotbag"), "run", "gpus", "sh", "-c", "echo $$; exec sleep 1000");
    AWAIT_TEXT(job.out_path, "\n");
    char *pid = read_file(job.out_path);
    *strchr(pid, '\n') = ' ';
    assert_string_equal(bash_offers("slotbag cancel gpus "), pid);
}

static void assert_notifies(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, name, strlen(name));
    if (*name == '@')
        address.sun_path[0] = '\0';
    SB_AUTO_CLOSE int manager = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    socklen_t length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name));
    assert_int_equal(bind(manager, (struct sockaddr *)&address, length), 0);

    const char *file = sandbox_path("pools.conf");
    write_file(file, "[gpus]\nslots = 2\n");
    struct program daemon =
        START("env", format("NOTIFY_SOCKET=%s", name), built("bin/slotbagd"), "--config", file);
    char said[64] = "";
    EVENTUALLY(recv(manager, said, sizeof(said) - 1, MSG_DONTWAIT) > 0);
    assert_string_equal(said, "READY=1");
    SB_AUTO_CLOSE int listening = dial_daemon();
    assert_true(listening >= 0);
    assert_int_equal(pool_number("gpus", "slots"), 2);
    assert_int_equal(daemon_pid(), daemon.pid);
}

static void test_the_daemon_says_when_it_is_ready(void **state)
{
    (void)state;
    assert_notifies(sandbox_path("notify"));
}

static void test_the_daemon_says_so_to_an_abstract_socket(void **state)
{
    (void)state;
    assert_notifies(format("@%s/notify", sandbox_root()));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_every_c_example_compiles_and_runs),
        TEST(test_the_functions_and_their_pages_are_the_same_set),
        TEST(test_the_pages_render_without_warnings),
        TEST(test_the_table_of_settings_is_the_helps),
        TEST(test_the_parser_knows_the_tables_settings_and_no_others),
        TEST(test_the_manual_has_every_command_and_option),
        TEST(test_every_configuration_example_is_good),
        TEST(test_bash_completes_commands_options_and_choices),
        TEST(test_bash_completes_live_pools_and_starts_no_daemon),
        TEST(test_bash_completes_values_jobs_and_settings),
        TEST(test_the_daemon_says_when_it_is_ready),
        TEST(test_the_daemon_says_so_to_an_abstract_socket),
    };
    return RUN_ONCE(tests);
}

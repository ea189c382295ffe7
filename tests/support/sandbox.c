#include "tests/support/sandbox.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/process.h"

#define TEST_LIMIT_SECONDS 600

struct undo {
    void (*run)(void *);
    void *argument;
    struct undo *next;
};

static char root[64];
static struct undo *undos;
static struct undo *strings;
static bool probes_off;

static void push(struct undo **list, void (*run)(void *), void *argument)
{
    struct undo *undo = malloc(sizeof(*undo));
    if (!undo)
        abort();
    *undo = (struct undo){run, argument, *list};
    *list = undo;
}

static void unwind(struct undo **list)
{
    while (*list) {
        struct undo *undo = *list;
        *list = undo->next;
        undo->run(undo->argument);
        free(undo);
    }
}

void at_test_end(void (*undo)(void *), void *argument)
{
    push(&undos, undo, argument);
}

char *format(const char *pattern, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, pattern);
    if (vasprintf(&text, pattern, arguments) < 0)
        abort();
    va_end(arguments);
    push(&strings, free, text);
    return text;
}

const char *sandbox_root(void)
{
    return root;
}

char *sandbox_path(const char *relative)
{
    return format("%s/%s", root, relative);
}

char *built(const char *relative)
{
    char self[PATH_MAX];
    assert_non_null(realpath("/proc/self/exe", self));
    return format("%s/%s", dirname(dirname(self)), relative);
}

char *read_file(const char *path)
{
    SB_AUTO_FREE char *text = NULL;
    size_t size = 0;
    FILE *file = fopen(path, "re");
    bool any = file && getdelim(&text, &size, '\0', file) > 0;
    if (file)
        fclose(file);
    return format("%s", any ? text : "");
}

void write_file(const char *path, const char *text)
{
    SB_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
}

char *bag_path(const char *relative)
{
    return format("%s/%s", getenv("SLOTBAG_DIR"), relative);
}

char *names_in(const char *directory)
{
    struct dirent **entries = NULL;
    char *names = format("%s", "");
    for (int i = 0, count = scandir(directory, &entries, NULL, alphasort); i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            names = format("%s%s\n", names, name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

size_t count_paths(const char *pattern)
{
    glob_t found = {0};
    glob(pattern, GLOB_NOSORT, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

void pause_or_fail(int64_t give_up_ns, const char *what, const char *file, int line)
{
    if (sb_now_ns() > give_up_ns) {
        print_error("never came true: %s\n", what);
        _fail(file, line);
    }
    usleep(1000);
}

void await_text(const char *path, const char *words, const char *file, int line)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    while (!strstr(read_file(path), words) && sb_now_ns() < give_up_ns)
        usleep(1000);
    assert_contains(read_file(path), words, file, line);
}

bool becomes_readable(int fd)
{
    struct pollfd readable = {.fd = fd, .events = POLLIN};
    return TEMP_FAILURE_RETRY(poll(&readable, 1, DEADLINE_MS)) > 0;
}

void assert_ok(int rc, const char *what, const char *file, int line)
{
    if (rc >= 0)
        return;
    print_error("%s gave %s: %s\n", what, strerrorname_np(-rc), slotbag_errmsg());
    _fail(file, line);
}

void assert_contains(const char *text, const char *part, const char *file, int line)
{
    if (text && strstr(text, part))
        return;
    print_error("\"%s\" is not in:\n%.900s\n", part, text ? text : "(null)");
    _fail(file, line);
}

void lacking(const char *what)
{
    print_message("this test needs %s\n", what);
    if (getenv("TEST_NO_SKIPS"))
        fail();
    skip();
}

void require_root(void)
{
    if (geteuid() != 0)
        lacking("root");
}

int sandbox_enter(void **state)
{
    (void)state;
    strcpy(root, "/dev/shm/slotbag-test-XXXXXX");
    if (!mkdtemp(root) || chmod(root, 0755) < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        return -1;
    setenv("SLOTBAG_DIR", format("%s/bag", root), true);
    if (probes_off)
        setenv("SLOTBAG_BPF", "off", true);
    else
        unsetenv("SLOTBAG_BPF");
    alarm(TEST_LIMIT_SECONDS);
    return 0;
}

static int remove_file(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    remove(path);
    return 0;
}

/* Of each daemon, since a test may have several hosts. */
static bool logs_are_clean(void)
{
    glob_t logs = {0};
    glob(format("%s/*/daemon.log", root), 0, NULL, &logs);
    bool all_clean = true;
    for (size_t i = 0; i < logs.gl_pathc; i++) {
        const char *log = read_file(logs.gl_pathv[i]);
        bool clean = !strstr(log, "Sanitizer") && !strstr(log, "runtime error");
        if (!clean || getenv("TEST_SHOW_LOG"))
            fputs(log, stderr);
        all_clean &= clean;
    }
    globfree(&logs);
    return all_clean;
}

int sandbox_leave(void **state)
{
    (void)state;
    unwind(&undos);
    end_descendants();
    bool clean = logs_are_clean();
    nftw(root, remove_file, 16, FTW_DEPTH | FTW_PHYS);
    unwind(&strings);
    return clean ? 0 : -1;
}

int run_suite(const char *name, const struct CMUnitTest tests[], size_t count, bool both_ways)
{
    signal(SIGPIPE, SIG_IGN);
    /* A shell has its background commands ignore these, and the tests' children would too. */
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    setlinebuf(stdout);
    if (getenv("TEST_FILTER"))
        cmocka_set_test_filter(getenv("TEST_FILTER"));
    const char *once = getenv("TEST_ONCE");
    probes_off = both_ways && once && !strcmp(once, "without");
    print_message("%s\n", name);
    int failed = _cmocka_run_group_tests(name, tests, count, NULL, NULL);
    /* An ordinary user's daemon has had no probes the first time. */
    if (!both_ways || geteuid() != 0 || once)
        return failed != 0;
    probes_off = true;
    print_message("%s, with SLOTBAG_BPF=off\n", name);
    return failed + _cmocka_run_group_tests(name, tests, count, NULL, NULL) != 0;
}

#include "daemon/os/command.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/pidfd.h"
#include "common/spawn.h"
#include "common/text.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/log.h"

#define SHELL "/bin/sh"
#define CLEAN_UP_NS SB_SECOND
#define AWAIT_DAEMON "read -r slotbag_line || exit; exec < /dev/null; "
/* The trap makes the outer shell wait while the command cleans up after a SIGTERM. */
#define RUN_AND_MARK "trap : TERM; umask \"$1\"; " SHELL " -c \"$0\" && printf '\\0'"
#define EMPTY_DIR "empty"

static char empty_directory[PATH_MAX];

void commands_keep_files_in(const char *directory)
{
    snprintf(empty_directory, sizeof(empty_directory), "%s/" EMPTY_DIR, directory);
}

bool command_last_line(int fd, char line[SB_VALUE_SIZE], bool *succeeded)
{
    char tail[4 * SB_VALUE_SIZE];
    struct stat status = {0};
    fstat(fd, &status);
    off_t start = status.st_size > (off_t)sizeof(tail) ? status.st_size - (off_t)sizeof(tail) : 0;
    ssize_t got = pread(fd, tail, sizeof(tail), start);
    size_t end = got > 0 ? (size_t)got : 0;
    /* What it left running may have written on past the mark. */
    const char *mark = memrchr(tail, '\0', end);
    *succeeded = mark;
    for (end = mark ? (size_t)(mark - tail) : end;
         end && tail[end - 1] && strchr(SB_SPACE, tail[end - 1]);)
        end--;
    size_t begin = end;
    while (begin && tail[begin - 1] != '\n')
        begin--;
    while (begin < end && tail[begin] && strchr(SB_SPACE, tail[begin]))
        begin++;
    size_t length = end - begin < SB_VALUE_SIZE ? end - begin : SB_VALUE_SIZE - 1;
    memcpy(line, tail + begin, length);
    line[length] = '\0';
    return strlen(line) == end - begin && (begin || !start);
}

void command_let_go(struct command *command)
{
    timer_stop(&command->timeout);
    loop_close_watcher(&command->pidfd);
    sb_close(&command->errors);
}

/* It leads a session, and must not have been reaped. */
static void signal_group(const struct command *command, int number)
{
    kill(-command->identity.pid, number);
}

void command_signal(const struct command *command, int number)
{
    if (command->pidfd.fd >= 0 &&
        (command->is_child || pidfd_send_signal(command->pidfd.fd, 0, NULL, 0) == 0))
        signal_group(command, number);
}

static void finish(struct command *command)
{
    siginfo_t info = {.si_code = CLD_EXITED};
    if (command->is_child && command->timed_out)
        signal_group(command, SIGKILL);
    /* A server that it has started must not fill our memory with its errors. */
    fcntl(command->errors, F_ADD_SEALS, F_SEAL_GROW);
    if (command->is_child)
        waitid(P_PID, (id_t)command->identity.pid, &info, WEXITED);
    char said[SB_VALUE_SIZE] = "";
    bool ignored = false;
    command_last_line(command->errors, said, &ignored);
    struct sb_error failure = {""};
    if (command->timed_out)
        sb_fail(&failure, 0, "%s took over %s, and was killed%s%.150s", command->name,
                sb_time_text(command->timeout_ns).text, *said ? ": " : "", said);
    else if (info.si_code != CLD_EXITED || info.si_status != 0)
        sb_fail(&failure, 0, "%s %s %d%s%.150s", command->name,
                info.si_code == CLD_EXITED ? "exited with status" : "was killed by signal",
                info.si_status, *said ? ": " : "", said);
    command_let_go(command);
    command->on_done(command, *failure.text ? &failure : NULL);
}

static void on_exit_seen(struct watcher *pidfd)
{
    finish(CONTAINER_OF(pidfd, struct command, pidfd));
}

static void on_timeout(struct timer *timer)
{
    struct command *command = CONTAINER_OF(timer, struct command, timeout);
    if (command->pidfd.fd < 0) {
        finish(command);
        return;
    }
    command_signal(command, command->timed_out ? SIGKILL : SIGTERM);
    if (!command->timed_out)
        timer_start(timer, CLEAN_UP_NS);
    command->timed_out = true;
}

static int watch(struct command *command, int pidfd, int64_t timeout_ns)
{
    command->pidfd = (struct watcher){.fd = pidfd, .on_ready = on_exit_seen};
    command->timeout.on_time = on_timeout;
    command->timeout_ns = timeout_ns;
    timer_start(&command->timeout, timeout_ns);
    return pidfd < 0 ? -EMFILE : loop_watch(&command->pidfd);
}

void command_resume(struct command *command, const struct identity *identity, int64_t timeout_ns)
{
    command->identity = *identity;
    command->errors = -1;
    int pidfd = identity->pid > 0 ? process_reopen(identity, true) : -ESRCH;
    bool gone = identity->pid != 0 && pidfd == -ESRCH;
    if (watch(command, pidfd < 0 ? -1 : pidfd, gone ? 0 : timeout_ns) < 0)
        loop_close_watcher(&command->pidfd);
}

static bool is_overridden(const char *variable, char *const variables[])
{
    for (; *variables; variables++)
        if (!strncmp(variable, *variables, strcspn(*variables, "=") + 1))
            return true;
    return false;
}

struct launch {
    const char *directory;
    const char *umask;
    char **variables;
};

static struct launch launch_in(const struct sb_environment *environment, char *const added[])
{
    size_t count = 1;
    for (uint32_t at = 0; at < environment->length; at++)
        count += !environment->bytes[at];
    for (char *const *at = added; *at; at++)
        count++;
    struct launch launch = {"/", "077", calloc(count, sizeof(char *))};
    char **next = launch.variables;
    for (char *const *at = added; next && *at; at++)
        *next++ = *at;
    for (size_t at = 0, field = 0; next && at < environment->length; field++) {
        char *text = environment->bytes + at;
        if (field == 0)
            launch.directory = text;
        else if (field == 1)
            launch.umask = text;
        else if (!is_overridden(text, added))
            *next++ = text;
        at += strlen(text) + 1;
    }
    return launch;
}

static int spawn(char *const arguments[], const struct launch *launch, const int streams[3],
                 pid_t *pid)
{
    posix_spawnattr_t attributes;
    sb_init_spawn_attributes(&attributes);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int rc =
        posix_spawn_file_actions_adddup2(&actions, streams[1], STDOUT_FILENO) ||
                posix_spawn_file_actions_adddup2(&actions, streams[2], STDERR_FILENO) ||
                posix_spawn_file_actions_adddup2(&actions, streams[0], STDIN_FILENO) ||
                posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1) ||
                posix_spawn_file_actions_addchdir_np(&actions, launch->directory)
            ? ENOMEM
            : posix_spawn(pid, arguments[0], &actions, &attributes, arguments, launch->variables);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return -rc;
}

/* If its directory has gone, a relative path must find nothing, rather than the wrong file. */
static int spawn_somewhere(const char *setting, char *const arguments[], struct launch launch,
                           const int streams[3], pid_t *pid)
{
    int rc = launch.variables ? spawn(arguments, &launch, streams, pid) : -ENOMEM;
    if (rc != -ENOENT && rc != -EACCES && rc != -ENOTDIR && rc != -ESTALE)
        return rc;
    log_seldom("cannot enter the directory in which %s was set, so it runs in an empty one: %s",
               setting, strerrordesc_np(-rc));
    mkdir(empty_directory, 0500);
    launch.directory = empty_directory;
    return spawn(arguments, &launch, streams, pid);
}

int command_spawn(const char *setting, char *const arguments[],
                  const struct sb_environment *environment, const int streams[3], pid_t *pid)
{
    struct launch launch = launch_in(environment, (char *[]){NULL});
    int rc = spawn_somewhere(setting, arguments, launch, streams, pid);
    free(launch.variables);
    return rc;
}

static int fail_to_start(const struct command *command, int rc, struct sb_error *error)
{
    return sb_fail(error, rc, "cannot start %s: %s", command->name, strerrordesc_np(-rc));
}

/* Watches the shell that waits on the other end of `start`, and then lets it run the command. */
static int begin(struct command *command, int start, int64_t timeout_ns, struct sb_error *error)
{
    pid_t pid = command->identity.pid;
    command->is_child = true;
    int rc = watch(command, pidfd_open(pid, 0), timeout_ns);
    command->identity = process_identify(pid, command->pidfd.fd);
    rc = rc < 0 ? fail_to_start(command, rc, error) : command->on_identified(command, error);
    if (rc == 0 && write(start, "\n", 1) < 0)
        rc = fail_to_start(command, -errno, error);
    if (rc < 0 && kill(-pid, SIGKILL) == 0)
        waitpid(pid, NULL, 0);
    return rc;
}

int command_start(struct command *command, const char *text,
                  const struct sb_environment *environment, char *const variables[], int output,
                  int64_t timeout_ns, struct sb_error *error)
{
    command->pidfd.fd = -1;
    command->errors = memfd_create("slotbag-command", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* Judged by one that stays open: the number of `output` is free again for each command. */
    if (command->errors >= 0 && descriptors_check(command->errors, error) < 0) {
        sb_close(&command->errors);
        return -EMFILE;
    }
    int start[2] = {-1, -1};
    int rc = command->errors < 0 || pipe2(start, O_CLOEXEC) < 0 ? -errno : 0;
    struct launch launch = launch_in(environment, variables);
    char *arguments[] = {
        SHELL, "-c", (AWAIT_DAEMON RUN_AND_MARK), (char *)text, (char *)launch.umask, NULL};
    const int streams[] = {start[0], output, command->errors};
    if (rc == 0)
        rc = spawn_somewhere(command->name, arguments, launch, streams, &command->identity.pid);
    free(launch.variables);
    rc = rc < 0 ? fail_to_start(command, rc, error) : begin(command, start[1], timeout_ns, error);
    sb_close(&start[0]);
    sb_close(&start[1]);
    if (rc < 0)
        command_let_go(command);
    return rc;
}

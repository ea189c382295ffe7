/* The commands that only ask the daemon to do something. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>

#include "client/cli/commands.h"
#include "client/cli/find_pool.h"
#include "client/cli/report.h"
#include "common/environment.h"
#include "common/pidfd.h"

/* Two users' own pools of one name are separate, which somebody with shared GPUs must not miss. */
static void say_who_may_use(const char *name, const struct sb_run_dir *run_dir,
                            const struct sb_settings *settings)
{
    uint64_t mode = settings->number[SB_SET_MODE];
    if (run_dir->kind == SB_USER_RUN_DIR)
        cli_say("pool '%s' is yours alone; to share one with other users, create it with --system",
                name);
    else if (run_dir->kind == SB_SYSTEM_RUN_DIR && (mode & 06) == 06)
        cli_say("pool '%s' is the system's, and every user may use it", name);
    else if (run_dir->kind == SB_SYSTEM_RUN_DIR && (mode & 060) == 060 &&
             settings->text[SB_SET_GROUP])
        cli_say("pool '%s' is the system's, and the group %s may use it", name,
                settings->text[SB_SET_GROUP]);
    else if (run_dir->kind == SB_SYSTEM_RUN_DIR)
        cli_say("pool '%s' is the system's, but only %s may use it; `slotbag set %s` with --group "
                "GROUP or --mode 666 lets others in",
                name, settings->text[SB_SET_USER] ? settings->text[SB_SET_USER] : "its owner",
                name);
}

static int command_create(char **argv)
{
    static struct sb_settings settings;
    const char *name =
        cli_parse(&create_command, argv, &(struct cli_syntax){.settings = &settings});
    struct sb_error error;
    if (sb_settings_finish(&settings, &error) < 0)
        cli_die_of_usage("%s", error.text);
    struct sb_call call;
    if (sb_call_creating(&call, SB_OP_CREATE, name, &settings, &error) < 0)
        cli_die("%s", error.text);
    call.request.flags = SB_REQUEST_FOR_OTHERS;
    struct sb_answer answer;
    cli_call(&call, &answer);
    if (!answer.reply.made_pool)
        return EXIT_SUCCESS;
    say_who_may_use(name, &call.run_dir, &settings);
    if (settings.number[SB_SET_TEMPORARY]) {
        cli_say("pool '%s' is temporary: once it has been opened, it is destroyed when the last "
                "process closes it",
                name);
        return EXIT_SUCCESS;
    }
    struct sb_error trouble = cli_diagnose(&call.run_dir, SB_TOPIC_BACKUP);
    if (*trouble.text)
        cli_say("the pool will not last through a reboot: %s", trouble.text);
    return EXIT_SUCCESS;
}

const struct cli_command create_command = {
    "create", command_create, "POOL SETTING...", "create a pool, unless it exists", NULL, true};

static int ask_about(const char *name, enum sb_op op)
{
    struct sb_call call = cli_call_for(name, op);
    cli_call(&call, &(struct sb_answer){0});
    return EXIT_SUCCESS;
}

static int command_set(char **argv)
{
    static struct sb_settings settings;
    const char *name = cli_parse(&set_command, argv, &(struct cli_syntax){.settings = &settings});
    struct sb_call call = cli_call_for(name, SB_OP_SET);
    struct sb_error error;
    if (sb_prepare_set(&call, &settings, &error) < 0)
        cli_die_of_usage("%s; see slotbag set --help", error.text);
    cli_call(&call, &(struct sb_answer){0});
    return EXIT_SUCCESS;
}

const struct cli_command set_command = {
    "set",
    command_set,
    "POOL SETTING...",
    "change a pool's settings while it is in use",
    "  --unset NAMES  restore the defaults of these settings, such as env,max_idle\n",
    true};

static struct sb_call call_own_daemon(enum sb_op op)
{
    struct sb_call call = {.request = {.protocol = SB_PROTOCOL, .op = (uint16_t)op}};
    struct sb_error error;
    if (sb_run_dir_own(&call.run_dir, &error) < 0)
        cli_die("%s", error.text);
    return call;
}

static int command_show(char **argv)
{
    const char *name =
        cli_parse(&show_command, argv, &(struct cli_syntax){.pool_is_optional = true});
    struct reports reports = reports_fetch_or_die(&(struct query){.op = SB_OP_SHOW, .pool = name});
    /* A file is for one daemon, so this prints the first that has any pools. */
    const struct report *last = &reports.each[reports.count - 1];
    const struct report *shown = reports.each->start == reports.each->end ? last : reports.each;
    fwrite(shown->start, 1, (size_t)(shown->end - shown->start), stdout);
    if (shown != last && last->start != last->end)
        cli_say("these are your own pools; `slotbag show --system` prints the system's");
    reports_free(&reports);
    return EXIT_SUCCESS;
}

const struct cli_command show_command = {
    "show",   command_show,
    "[POOL]", "print a pool's settings, in the form of the configuration file",
    NULL,     false};

/* A user who has no daemon running means the system's. */
static struct sb_call call_running_daemon(enum sb_op op)
{
    struct sb_call call = call_own_daemon(op);
    if (call.run_dir.kind == SB_USER_RUN_DIR && !sb_daemon_is_running(&call.run_dir) &&
        access(SB_SYSTEM_DIR "/" SB_SUPERVISED_FILE, F_OK) == 0)
        sb_run_dir_system(&call.run_dir);
    return call;
}

static int command_reload(char **argv)
{
    cli_parse(&reload_command, argv, &(struct cli_syntax){.takes_no_pool = true});
    struct sb_call call = call_running_daemon(SB_OP_RELOAD);
    call.never_start = true;
    call.timeout_ms = SB_DESTROY_TIMEOUT_MS;
    cli_call(&call, &(struct sb_answer){0});
    return EXIT_SUCCESS;
}

const struct cli_command reload_command = {
    "reload", command_reload, "", "have the daemon apply its configuration file again",
    NULL,     false};

static int command_pause(char **argv)
{
    return ask_about(cli_parse(&pause_command, argv, &(struct cli_syntax){0}), SB_OP_PAUSE);
}

const struct cli_command pause_command = {
    "pause", command_pause, "POOL", "stop lending a pool's slots; holders keep theirs",
    NULL,    false};

static int command_resume(char **argv)
{
    return ask_about(cli_parse(&resume_command, argv, &(struct cli_syntax){0}), SB_OP_RESUME);
}

const struct cli_command resume_command = {
    "resume", command_resume, "POOL", "start lending a paused pool's slots again", NULL, false};

static int command_refresh(char **argv)
{
    return ask_about(cli_parse(&refresh_command, argv, &(struct cli_syntax){0}), SB_OP_REFRESH);
}

const struct cli_command refresh_command = {
    "refresh", command_refresh,
    "POOL",    "replace a pool's connections, or the values that it created",
    NULL,      false};

static int command_destroy(char **argv)
{
    bool force = false;
    bool local = false;
    const struct cli_option options[] = {
        {"force", 'f', &force, NULL}, {"local", 0, &local, NULL}, {0}};
    const char *name = cli_parse(&destroy_command, argv, &(struct cli_syntax){.options = options});
    struct sb_call call = cli_call_for(name, SB_OP_DESTROY);
    sb_prepare_destroy(&call, force);
    call.request.flags |= local ? SB_REQUEST_LOCAL : 0;
    cli_call(&call, &(struct sb_answer){0});
    return EXIT_SUCCESS;
}

const struct cli_command destroy_command = {
    "destroy",
    command_destroy,
    "POOL [--force] [--local]",
    "remove a pool",
    "  --force  remove the pool even if it is in use; holders are not stopped\n"
    "  --local  if the pool spans hosts, remove it from this host only\n",
    false};

static int command_forget_host(char **argv)
{
    const char *host = NULL;
    const char *name =
        cli_parse(&forget_host_command, argv, &(struct cli_syntax){.operand = {"the host", &host}});
    struct sb_call call = cli_call_for(name, SB_OP_FORGET_HOST);
    cli_add_argument(&call, host);
    cli_call(&call, &(struct sb_answer){0});
    free(call.environment.bytes);
    return EXIT_SUCCESS;
}

const struct cli_command forget_host_command = {
    "forget-host",
    command_forget_host,
    "POOL HOST",
    "give a dead host's slots to the pool's other hosts",
    "HOST is a name from `slotbag status`. Make sure that the host is down: one that\n"
    "is only cut off from etcd goes on using its slots.\n",
    false};

/* Its pools' commands ran with these variables, which whoever starts the next one may not have. */
static void save_environment_of_other_release(struct sb_call call, struct ucred daemon)
{
    call.request.op = SB_OP_DIAGNOSE;
    if (daemon.uid != geteuid() ||
        sb_call(&call, &(struct sb_answer){0}, &(struct sb_error){""}) != -EPROTO)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "/proc/%d/environ", daemon.pid);
    SB_AUTO_CLOSE int from = open(path, O_RDONLY | O_CLOEXEC);
    static char variables[SB_ENVIRONMENT_SIZE];
    ssize_t length = read(from, variables, sizeof(variables));
    snprintf(path, sizeof(path), "%s/" SB_POOLS_DIR "/" SB_PREDECESSOR_FILE, call.run_dir.path);
    SB_AUTO_CLOSE int to =
        length <= 0 ? -1 : open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (to >= 0 && write(to, variables, (size_t)length) != length)
        unlink(path);
}

static int command_shutdown(char **argv)
{
    cli_parse(&shutdown_command, argv, &(struct cli_syntax){.takes_no_pool = true});
    struct sb_call call = call_own_daemon(SB_OP_SHUTDOWN);
    call.never_start = true;
    struct sb_error error;
    struct ucred identity = {0};
    sb_identify_daemon(&call.run_dir, &identity);
    SB_AUTO_CLOSE int daemon = identity.pid > 0 ? pidfd_open(identity.pid, 0) : -1;
    if (daemon >= 0)
        save_environment_of_other_release(call, identity);
    int rc = sb_call(&call, &(struct sb_answer){0}, &error);
    if (rc < 0 && rc != -ENOENT && rc != -ECONNREFUSED)
        cli_die("%s", error.text);
    struct sb_run_dir system;
    sb_run_dir_system(&system);
    if (rc < 0 && call.run_dir.kind == SB_USER_RUN_DIR && sb_daemon_is_running(&system))
        cli_say("you have no daemon of your own running; as root, `slotbag shutdown --system` "
                "stops the system's");
    struct pollfd exited = {.fd = daemon, .events = POLLIN};
    if (daemon >= 0 && poll(&exited, 1, SB_DESTROY_TIMEOUT_MS) <= 0)
        cli_die("the daemon in %s has not stopped yet", call.run_dir.path);
    return EXIT_SUCCESS;
}

const struct cli_command shutdown_command = {
    "shutdown", command_shutdown,
    "",         "stop the daemon; pools stay, and holders keep their slots",
    NULL,       false};

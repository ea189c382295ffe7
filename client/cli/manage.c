/* The commands that only ask the daemon to do something. */
#include <poll.h>
#include <sys/pidfd.h>
#include <sys/socket.h>

#include "client/autostart.h"
#include "client/cli/cli.h"
#include "shm/cleanup.h"

/* Two users' own pools of one name are separate, which somebody with shared GPUs must not miss. */
static void say_whose(const char *name, const struct sb_place *place,
                      const struct sb_settings *settings)
{
    uint64_t mode = settings->number[SB_SET_MODE];
    if (place->kind == SB_USER_PLACE)
        cli_say("pool '%s' is yours alone; to share one with other users, create it with --system",
                name);
    else if (place->kind == SB_SYSTEM_PLACE && (mode & 06) == 06)
        cli_say("pool '%s' is the system's, and every user may use it", name);
    else if (place->kind == SB_SYSTEM_PLACE && (mode & 060) == 060 && settings->text[SB_SET_GROUP])
        cli_say("pool '%s' is the system's, and the group %s may use it", name,
                settings->text[SB_SET_GROUP]);
    else if (place->kind == SB_SYSTEM_PLACE)
        cli_say("pool '%s' is the system's, but only %s may use it; `slotbag set %s` with --group "
                "GROUP or --mode 666 lets others in",
                name, settings->text[SB_SET_USER] ? settings->text[SB_SET_USER] : "its owner",
                name);
}

int command_create(char **argv)
{
    static struct sb_settings settings;
    const char *name = cli_parse(argv, &(struct cli_syntax){.settings = &settings});
    struct sb_error error;
    if (sb_settings_finish(&settings, &error) < 0)
        cli_die_of_usage("%s", error.text);
    struct sb_call call;
    if (sb_call_creating(&call, SB_OP_CREATE, name, &settings, &error) < 0)
        cli_die("%s", error.text);
    struct sb_answer answer;
    cli_call(&call, &answer);
    if (answer.reply.made_pool)
        say_whose(name, &call.place, &settings);
    return EXIT_SUCCESS;
}

static int ask_about(const char *name, enum sb_op op, uint16_t flags,
                     const struct sb_settings *settings)
{
    struct sb_error error;
    struct sb_call call;
    if (sb_call_existing(&call, op, name, &error) < 0)
        cli_die("%s", error.text);
    call.request.flags = flags;
    call.settings = settings;
    call.timeout_ms = op == SB_OP_DESTROY ? SB_DESTROY_TIMEOUT_MS : 0;
    cli_call(&call, &(struct sb_answer){0});
    return EXIT_SUCCESS;
}

int command_set(char **argv)
{
    static struct sb_settings settings;
    const char *name = cli_parse(argv, &(struct cli_syntax){.settings = &settings});
    if (!sb_settings_any(&settings))
        cli_die_of_usage("there is nothing to set; see slotbag set --help");
    return ask_about(name, SB_OP_SET, 0, &settings);
}

int command_pause(char **argv)
{
    return ask_about(cli_parse(argv, &(struct cli_syntax){0}), SB_OP_PAUSE, 0, NULL);
}

int command_resume(char **argv)
{
    return ask_about(cli_parse(argv, &(struct cli_syntax){0}), SB_OP_RESUME, 0, NULL);
}

int command_destroy(char **argv)
{
    bool force = false;
    const struct cli_option options[] = {{"force", 'f', &force, NULL}, {0}};
    const char *name = cli_parse(argv, &(struct cli_syntax){.options = options});
    return ask_about(name, SB_OP_DESTROY, force ? SB_REQUEST_FORCE : 0, NULL);
}

/* A pidfd of the daemon, or -1 if it is not listening or is in a PID namespace that we cannot see.
 */
static int watch_daemon(const struct sb_place *place)
{
    struct sb_error ignored;
    SB_AUTO_CLOSE int socket = sb_connect(place, &ignored);
    struct ucred daemon = {0};
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &daemon, &(socklen_t){sizeof(daemon)});
    return daemon.pid > 0 ? pidfd_open(daemon.pid, 0) : -1;
}

int command_shutdown(char **argv)
{
    cli_parse(argv, &(struct cli_syntax){.takes_no_pool = true});
    struct sb_call call = {.request = {.protocol = SB_PROTOCOL, .op = SB_OP_SHUTDOWN},
                           .never_start = true};
    struct sb_error error;
    if (sb_place_own(&call.place, &error) < 0)
        cli_die("%s", error.text);
    SB_AUTO_CLOSE int daemon = watch_daemon(&call.place);
    int rc = sb_call(&call, &(struct sb_answer){0}, &error);
    if (rc < 0 && rc != -ENOENT && rc != -ECONNREFUSED)
        cli_die("%s", error.text);
    struct pollfd exited = {.fd = daemon, .events = POLLIN};
    if (daemon >= 0 && poll(&exited, 1, SB_DESTROY_TIMEOUT_MS) <= 0)
        cli_die("the daemon in %s has not stopped yet", call.place.path);
    return EXIT_SUCCESS;
}

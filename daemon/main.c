/* slotbagd: arguments, detaching, signals, and the order in which the parts start and stop. */
#include <fcntl.h>
#include <getopt.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/control.h"
#include "common/job_mark.h"
#include "common/text.h"
#include "daemon/api/config_check.h"
#include "daemon/api/events.h"
#include "daemon/api/http.h"
#include "daemon/api/login_socket.h"
#include "daemon/api/other_daemon.h"
#include "daemon/api/server.h"
#include "daemon/os/cluster_link.h"
#include "daemon/os/command.h"
#include "daemon/os/connector.h"
#include "daemon/os/inherited.h"
#include "daemon/os/log.h"
#include "daemon/os/probes.h"
#include "daemon/os/task.h"
#include "daemon/pool/adopt.h"
#include "daemon/pool/cancel.h"
#include "daemon/pool/cluster_run.h"
#include "daemon/pool/housekeeping.h"
#include "daemon/pool/pool.h"
#include "daemon/store/backup.h"
#include "daemon/store/socket_store_process.h"

#define PREDECESSOR_WAIT_MS 1000 /* for one that was killed a moment ago to let go of the lock */
#define EXIT_USAGE 2

static const char usage[] =
    "Usage: slotbagd [OPTION]...\n"
    "Own the slotbag pools of one directory, and take back the slots of the dead.\n"
    "A user's daemon starts by itself when it is first needed.\n"
    "\n"
    "  --config FILE  make the pools that FILE describes, and again on a reload\n"
    "  --check        only check that file, and that the running daemon would take it\n"
    "  --system       serve every user, from " SB_SYSTEM_DIR "\n"
    "  --user         serve this user, from /tmp/slotbag-UID\n"
    "  --dir DIR      serve from DIR; the default is $" SB_DIR_VARIABLE ", or else --user\n"
    "  --detach       go into the background once ready, and log to " SB_LOG_FILE " there\n"
    "  --on-demand    as clients start it: --detach, without waiting\n"
    "  --metrics [HOST:]PORT\n"
    "                 serve /metrics to Prometheus; the default host is 127.0.0.1\n"
    "  --metrics-public\n"
    "                 show there the counts of all pools, not just those the reader may see\n"
    "  --help, --version\n"
    "\n"
    "SLOTBAG_BPF=off in the environment runs it without eBPF probes.\n";

struct options {
    int system;
    int detach;
    bool at_once; /* detach without waiting until it is ready */
    int check;
    int metrics_public;
    const char *metrics;
};

static struct config config; /* until it has been applied */
static int readiness = -1;   /* on which the first process of --detach waits */

static struct options read_options(int argc, char **argv)
{
    struct options options = {0};
    const struct option known[] = {{"config", required_argument, NULL, 'c'},
                                   {"check", no_argument, &options.check, true},
                                   {"system", no_argument, &options.system, true},
                                   {"user", no_argument, NULL, 'u'},
                                   {"dir", required_argument, NULL, 'd'},
                                   {"detach", no_argument, &options.detach, true},
                                   {"on-demand", no_argument, NULL, 'o'},
                                   {"metrics", required_argument, NULL, 'm'},
                                   {"metrics-public", no_argument, &options.metrics_public, true},
                                   {"help", no_argument, NULL, 'h'},
                                   {"version", no_argument, NULL, 'V'},
                                   {0}};
    for (int option = 0; (option = getopt_long(argc, argv, "h", known, NULL)) != -1;) {
        switch (option) {
        case 0: /* a flag, which getopt_long() has set */
            break;
        case 'c':
            config_path = optarg;
            break;
        case 'u':
            unsetenv(SB_DIR_VARIABLE);
            break;
        case 'd':
            setenv(SB_DIR_VARIABLE, optarg, true);
            break;
        case 'o':
            options.detach = options.at_once = true;
            break;
        case 'm':
            options.metrics = optarg;
            break;
        case 'h':
            fputs(usage, stdout);
            exit(EXIT_SUCCESS);
        case 'V':
            puts("slotbagd " SB_VERSION);
            exit(EXIT_SUCCESS);
        default:
            exit(EXIT_USAGE);
        }
    }
    if (optind < argc || (options.check && !config_path)) {
        fprintf(stderr, "slotbagd: %s; see slotbagd --help\n",
                options.check && !config_path ? "--check needs --config FILE"
                                              : "it takes only options");
        exit(EXIT_USAGE);
    }
    /* Such a daemon has no sign that its starter's limits and environment were meant for it. */
    store.on_demand = options.detach && !options.system && !options.metrics && !config_path;
    return options;
}

static int check_kernel(struct sb_error *error)
{
    struct utsname system;
    if (uname(&system) < 0 || strverscmp(system.release, SB_OLDEST_KERNEL) >= 0)
        return 0;
    return sb_fail(error, -ENOSYS,
                   "Linux %s is too old; slotbag needs " SB_OLDEST_KERNEL " or later",
                   system.release);
}

/* The daemon has said on standard error why it failed, unless it was killed. */
static _Noreturn void exit_when_ready(pid_t daemon, int from_daemon)
{
    char ready = 0;
    if (read(from_daemon, &ready, 1) == 1)
        _exit(ready == '\n' ? EXIT_SUCCESS : EXIT_FAILURE);
    int status = 0;
    if (waitpid(daemon, &status, 0) == daemon && WIFSIGNALED(status))
        fprintf(stderr, "slotbagd: killed by signal %d before it was ready\n", WTERMSIG(status));
    _exit(EXIT_FAILURE);
}

/* Keeps nothing of whoever started it but standard error, on which it has yet to report. */
static int detach(bool at_once, struct sb_error *error)
{
    closefrom(STDERR_FILENO + 1);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) /* the pipe must not get their numbers */
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return sb_fail_errno(error, "cannot detach");
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (child < 0)
        return sb_fail_errno(error, "cannot detach");
    close(ends[child > 0]);
    if (child > 0 && at_once)
        _exit(EXIT_SUCCESS); /* the client has a deadline of its own */
    if (child > 0)
        exit_when_ready(child, ends[0]);
    readiness = ends[1];
    setsid();
    close(STDIN_FILENO);
    if (open("/dev/null", O_RDWR) != STDIN_FILENO || dup2(STDIN_FILENO, STDOUT_FILENO) < 0 ||
        chdir("/") < 0)
        return sb_fail_errno(error, "cannot detach");
    return 0;
}

static struct sockaddr_un manager = {.sun_family = AF_UNIX};
static size_t manager_length;

/* Keeps our capabilities and our way to the service manager from the commands that we run. */
static void hide_manager(void)
{
    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0);
    const char *name = getenv("NOTIFY_SOCKET");
    if (name && strlen(name) < sizeof(manager.sun_path)) {
        manager_length = strlen(name);
        memcpy(manager.sun_path, name, manager_length);
        if (*name == '@')
            manager.sun_path[0] = '\0';
    }
    unsetenv("NOTIFY_SOCKET");
}

/* Says that clients can be served, as sd_notify(3) describes, if anyone is listening. */
static void tell_manager(const char *state)
{
    SB_AUTO_CLOSE int fd = manager_length ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (fd >= 0)
        sendto(fd, state, strlen(state), MSG_NOSIGNAL, (struct sockaddr *)&manager,
               (socklen_t)(offsetof(struct sockaddr_un, sun_path) + manager_length));
}

static void on_signal(struct watcher *watcher)
{
    struct signalfd_siginfo info;
    if (read(watcher->fd, &info, sizeof(info)) != sizeof(info))
        return;
    if (info.ssi_signo == SIGIO) {
        housekeeping_soon();
    } else if (info.ssi_signo != SIGHUP) {
        log_line("stopping, on SIG%s", sigabbrev_np((int)info.ssi_signo));
        loop_stop();
    } else if (config_path) {
        config_reload((struct completion){0});
    } else {
        log_line("SIGHUP, but there is no --config to read again");
    }
}

static int watch_signals(struct sb_error *error)
{
    static struct watcher signals = {.on_ready = on_signal};
    sigset_t handled;
    sigemptyset(&handled);
    sigaddset(&handled, SIGTERM);
    sigaddset(&handled, SIGINT);
    sigaddset(&handled, SIGHUP);
    sigaddset(&handled, SIGIO);
    sigprocmask(SIG_SETMASK, &handled, NULL);
    signals.fd = signalfd(-1, &handled, SFD_CLOEXEC | SFD_NONBLOCK);
    if (signals.fd < 0 || loop_watch(&signals) < 0)
        return sb_fail_errno(error, "cannot watch for signals");
    return 0;
}

/* Checks all that can be checked without changing anything. */
static int check(const struct options *options, struct sb_error *error)
{
    int rc = check_kernel(error);
    if (options->system)
        sb_run_dir_system(&store.run_dir);
    else if (rc == 0)
        rc = sb_run_dir_own(&store.run_dir, error);
    return rc == 0 && config_path ? config_load(config_path, &config, error) : rc;
}

/* The daemon leaves its working directory, and needs its environment only for a few commands. */
static int capture_environment(struct sb_error *error)
{
    if (config_path && *config_path != '/') {
        SB_AUTO_FREE char *here = get_current_dir_name();
        if (!here || asprintf(&config_path, "%s/%s", here, config_path) < 0)
            return sb_fail_errno(error, "cannot find the working directory");
    }
    int rc = sb_environment_capture(&store.environment, "/", error);
    for (uint32_t i = 0; rc < 0 && i < config.count; i++)
        if (sb_settings_have_commands(&config.pools[i].settings))
            return rc;
    return 0;
}

static void shed_environment(void)
{
    inherited_shed_environment();
    if (config_path || !store.environment.length)
        return;
    explicit_bzero(store.environment.bytes, store.environment.length);
    free(store.environment.bytes);
    store.environment = (struct sb_environment){0};
}

/* A configuration that cannot be applied does not stop a daemon that has live pools. */
static int configure(struct sb_error *error)
{
    tasks_finish(); /* pools that are being made anew cannot be changed */
    int rc = config_apply(&config, true, (struct completion){0}, error);
    config_free(&config);
    if (rc == 0 || TAILQ_EMPTY(&pools))
        return rc;
    log_line("%s; nothing was changed", error->text);
    if (readiness >= 0)
        fprintf(stderr,
                "slotbagd: %s; nothing was changed, and the pools are served as they were\n",
                error->text);
    config_refusal = *error;
    return 0;
}

static int start(const struct options *options, struct sb_error *error)
{
    const struct sb_run_dir run_dir = store.run_dir;
    int rc = capture_environment(error);
    if (store.on_demand)
        inherited_shed_limits();
    if (rc == 0 && options->detach)
        rc = detach(options->at_once, error);
    if (rc == 0)
        rc = store.on_demand
                 ? store_open(&run_dir, 0, error)
                 : other_daemon_replace(&run_dir, options->detach ? 0 : PREDECESSOR_WAIT_MS, error);
    if (rc == 0 && options->detach)
        log_to_file(store.directory);
    if (rc == 0)
        rc = loop_open(error);
    if (rc == 0)
        rc = watch_signals(error);
    if (rc == 0 && options->metrics)
        rc = http_open(options->metrics, options->metrics_public, error);
    if (rc == 0) {
        commands_keep_files_in(run_dir.path);
        backup_open();
        events_listen();
        rc = pools_adopt(error);
    }
    if (rc == 0 && config_path)
        rc = configure(error);
    tasks_finish(); /* ready means that the configured pools are there */
    if (rc == 0)
        rc = login_socket_open(error);
    if (rc == 0)
        rc = server_open(error);
    if (rc < 0)
        return rc;
    if (store.on_demand)
        shed_environment();
    housekeeping_start();
    log_line("slotbagd " SB_VERSION " (pid %d) is ready in %s, on %s", getpid(), run_dir.path,
             loop_name());
    tell_manager("READY=1");
    processes_start();
    cancellations_resume();
    return 0;
}

static void stop(void)
{
    http_close();
    server_close();
    login_socket_close();
    tasks_finish();
    housekeeping_stop();
    clusters_give_up_unused();
    pools_release();
    cluster_links_let_go();
    connectors_let_go();
    backup_close();
    probes_stop();
    blocking_tasks_abandon();
    loop_close();
    store_close();
}

int main(int argc, char **argv)
{
    if (argc == 1 && !strcmp(argv[0], SOCKET_STORE_PROGRAM))
        socket_store_main();
    struct options options = read_options(argc, argv);
    mallopt(M_ARENA_MAX, 1); /* so that what a task frees can be given back */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    segments_survive_truncation();
    hide_manager();
    sb_job_mark_leave();

    struct sb_error error;
    int rc = check(&options, &error);
    if (rc >= 0 && options.check && (rc = config_check_with_daemon(&config, &error)) >= 0) {
        config_warn(&config);
        printf("The file is good: %u pool%s.\n", config.count, sb_plural(config.count));
        if (rc > 0)
            printf("It was not compared with live pools: %s.\n", error.text);
        return EXIT_SUCCESS;
    }
    if (rc >= 0)
        rc = start(&options, &error);
    if (rc < 0 && !(rc == -EALREADY && options.at_once)) {
        fprintf(stderr, "slotbagd: %s\n", error.text);
        return EXIT_FAILURE;
    }
    if (options.detach) {
        /* Tells whoever started it. A client also accepts that another daemon started first. */
        dprintf(options.at_once ? STDERR_FILENO : readiness, *config_refusal.text ? "!" : "\n");
        sb_close(&readiness);
        dup2(log_descriptor(), STDERR_FILENO);
    }
    if (rc == 0) {
        loop_run();
        stop();
    }
    return EXIT_SUCCESS;
}

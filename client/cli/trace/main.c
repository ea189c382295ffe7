/* slotbag trace: its options, and its loop. */
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/utsname.h>

#include "client/cli/commands.h"
#include "client/cli/trace/daemons.h"
#include "client/cli/trace/events.h"
#include "client/cli/trace/files.h"
#include "client/cli/trace/json.h"
#include "client/cli/trace/text.h"
#include "common/clock.h"
#include "common/quantity.h"

#define OLDEST_KERNEL "6.1"
#define TICK_MS 50
#define PRUNE_NS (5 * SB_SECOND)
#define LONGEST_NS (INT64_MAX / 2)

struct options {
    const char *pool;
    const char *timeline;
    const struct format *format;
    int64_t duration_ns;
    struct wait_settings settings;
};

static int64_t read_time(const char *option, const char *text, enum sb_quantity kind)
{
    uint64_t ns = 0;
    if (sb_parse_quantity(text, kind, &ns) < 0 || ns > LONGEST_NS)
        cli_die_of_usage("%s: '%s' is not a time such as 5ms or 10s", option, text);
    return (int64_t)ns;
}

static uint32_t read_pid(const char *text)
{
    uint64_t pid = 0;
    if (sb_parse_quantity(text, SB_PLAIN_NUMBER, &pid) < 0 || pid == 0 || pid > INT_MAX)
        cli_die_of_usage("--pid: '%s' is not a process ID", text);
    return (uint32_t)pid;
}

static struct options read_options(char **argv)
{
    struct options options = {0};
    const char *min = "0";
    const char *pid = NULL;
    const char *duration = NULL;
    bool json = false;
    bool hist = false;
    bool stacks = false;
    bool folded = false;
    const struct cli_option known[] = {{"min", 0, NULL, &min},
                                       {"pid", 'p', NULL, &pid},
                                       {"duration", 'd', NULL, &duration},
                                       {"json", 0, &json, NULL},
                                       {"hist", 0, &hist, NULL},
                                       {"stacks", 0, &stacks, NULL},
                                       {"folded", 0, &folded, NULL},
                                       {"timeline", 0, NULL, &options.timeline},
                                       {0}};
    options.pool = cli_parse(&trace_command, argv,
                             &(struct cli_syntax){.options = known, .pool_is_optional = true});
    if (hist && (stacks || folded || options.timeline))
        cli_die_of_usage("--hist sees no single waits, so cannot go with --stacks, --folded or "
                         "--timeline");
    if (json && folded)
        cli_die_of_usage("--json and --folded are two formats: give one of them");
    options.format = json ? &json_format : folded ? &folded_format : &text_format;
    options.duration_ns = duration ? read_time("--duration", duration, SB_SECONDS) : LONGEST_NS;
    options.settings = (struct wait_settings){.min_ns = (__u64)read_time("--min", min, SB_DURATION),
                                              .pid = pid ? read_pid(pid) : 0,
                                              .stacks = stacks || folded,
                                              .histogram = hist};
    snprintf(options.settings.pool, sizeof(options.settings.pool), "%s",
             options.pool ? options.pool : "");
    return options;
}

static int catch_signals(void)
{
    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGTERM);
    sigprocmask(SIG_BLOCK, &ending, NULL);
    int signals = signalfd(-1, &ending, SFD_CLOEXEC);
    if (signals < 0)
        cli_die("cannot catch signals: %m");
    return signals;
}

/* Each probe in each file takes two descriptors, and each library that a stack may be in, one. */
static void allow_many_descriptors(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static bool kernel_is_too_old(void)
{
    struct utsname system;
    return uname(&system) == 0 && strverscmp(system.release, OLDEST_KERNEL) < 0;
}

static struct wait_probe *load(const struct wait_settings *settings)
{
    struct refusal why;
    struct wait_probe *probe = wait_probe_open(settings, events_handle, &why);
    if (!probe && why.lacks_privilege)
        cli_die(PRIVILEGE_ADVICE);
    if (!probe)
        cli_die("cannot trace: %s; %s`slotbag top` shows holders and waits without probes",
                why.text, kernel_is_too_old() ? "tracing needs Linux " OLDEST_KERNEL "; " : "");
    return probe;
}

static void run(struct wait_probe *probe, const struct options *options, int signals)
{
    struct pollfd ready[] = {{.fd = signals, .events = POLLIN},
                             {.fd = wait_probe_fd(probe), .events = POLLIN}};
    int64_t now = sb_now_ns();
    int64_t end_ns = now + options->duration_ns;
    int64_t next_check_ns = 0;
    int64_t next_prune_ns = now + PRUNE_NS;
    for (uint64_t lost_shown = 0; !ready[0].revents && now < end_ns && fflush(stdout) == 0;) {
        int64_t left_ms = (end_ns - now + SB_MS - 1) / SB_MS;
        poll(ready, SB_LENGTH(ready), left_ms < TICK_MS ? (int)left_ms : TICK_MS);
        wait_probe_drain(probe);
        now = sb_now_ns();
        if (now < next_check_ns)
            continue;
        next_check_ns = now + TICK_MS * SB_MS;
        daemons_check();
        uint64_t lost = wait_probe_lost(probe);
        if (lost > lost_shown)
            options->format->lost(lost - lost_shown);
        lost_shown = lost;
        if (now >= next_prune_ns) {
            processes_prune();
            next_prune_ns = now + PRUNE_NS;
        }
    }
}

int main(int argc, char **argv)
{
    (void)argc;
    struct options options = read_options(argv);
    bool counting = options.settings.histogram;
    allow_many_descriptors();
    struct wait_probe *probe = load(&options.settings);
    if (options.timeline)
        timeline_open(options.timeline);
    events_start(options.format);
    files_start(probe, options.settings.stacks);
    SB_AUTO_CLOSE int signals = catch_signals();
    daemons_start(probe, options.pool);
    if (options.format->begin && !counting)
        options.format->begin();

    run(probe, &options, signals);

    wait_probe_stop(probe);
    daemons_stop();
    if (counting)
        events_report_histograms(probe);
    else
        events_report_unfinished(probe);
    options.format->end(counting ? NULL : summary_finish(), wait_probe_lost(probe));
    timeline_close();
    int status = cli_finish(EXIT_SUCCESS);
    wait_probe_close(probe); /* last: the kernel takes its time over each probe */
    return status;
}

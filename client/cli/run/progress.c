#include "client/cli/run/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "client/cli/report.h"
#include "common/clock.h"
#include "common/text.h"

#define QUIET_NS SB_SECOND
#define REFRESH_NS (500 * SB_MS)
#define REFRESH_PER_WAITER_NS (10 * SB_MS) /* so that a long line does not keep the daemon busy */
#define DAEMON_MS 30 /* less than a recheck: the keeper may be waiting for us */
#define ERASE "\r\033[K"

static const int interruptions[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
static volatile sig_atomic_t shown;
static struct {
    bool watched;
    bool waiting;
    struct sb_call status;
    uint32_t member;
    int64_t began_ns;
    int64_t next_ns;
} progress;

static void erase(void)
{
    if (shown && write(STDERR_FILENO, ERASE, strlen(ERASE)) >= 0)
        shown = false;
}

static void erase_and_die(int number)
{
    erase();
    signal(number, SIG_DFL);
    raise(number);
}

static void replace_handlers(sighandler_t from, sighandler_t to)
{
    for (size_t i = 0; i < SB_LENGTH(interruptions); i++) {
        struct sigaction now;
        if (sigaction(interruptions[i], NULL, &now) == 0 && now.sa_handler == from)
            signal(interruptions[i], to);
    }
}

static void describe(FILE *out, const struct pool_report *part, uint32_t self, int64_t waited_ns)
{
    uint32_t position = 1;
    const struct sb_report_waiter *waiter = NULL;
    while ((waiter = report_next(part, SB_ENTRY_WAITER, waiter)) && waiter->member != self)
        position++;
    fprintf(out, "slotbag: waiting for %s, %s, %u of %u in line%s", part->pool->name,
            sb_time_text(waited_ns).text, position, part->pool->waiting,
            part->pool->paused ? "; paused" : "");
    uint32_t last = SB_NONE;
    const struct sb_report_holder *holder = NULL;
    while (!ferror(out) && (holder = report_next(part, SB_ENTRY_HOLDER, holder))) {
        const struct sb_report_member *member = report_member(part, holder->member);
        if (holder->member != last)
            fprintf(out, "%s%s (%u)", last == SB_NONE ? "; held by " : ", ", member->comm,
                    member->pid);
        last = holder->member;
    }
}

static void show(const char *raw)
{
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    char line[512];
    size_t columns = window.ws_col >= 8 ? sb_min(window.ws_col, sizeof(line)) : 80;
    replace_handlers(SIG_DFL, erase_and_die);
    shown = true;
    dprintf(STDERR_FILENO, ERASE "%s", sb_printable(line, columns, raw));
}

void progress_refresh(void)
{
    int64_t now = sb_now_ns();
    progress.next_ns = now + REFRESH_NS;
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    if (foreground >= 0 && foreground != getpgrp())
        return;
    struct report report;
    struct sb_error error;
    if (report_fetch(&progress.status, &report, &error) < 0)
        return;
    struct pool_report part = {0};
    char raw[1024] = "";
    FILE *out = report_next_pool(&report, &part) ? fmemopen(raw, sizeof(raw) - 1, "w") : NULL;
    if (out) {
        describe(out, &part, progress.member, now - progress.began_ns);
        fclose(out);
        show(raw);
        progress.next_ns += part.pool->waiting * REFRESH_PER_WAITER_NS;
    }
    report_free(&report);
}

void progress_init(const struct job *job)
{
    struct stat output;
    progress.watched = !job->quiet && isatty(STDERR_FILENO) &&
                       !(fstat(STDOUT_FILENO, &output) == 0 && S_ISFIFO(output.st_mode));
    progress.status = job_call(job, SB_OP_STATUS, DAEMON_MS);
    progress.began_ns = sb_now_ns();
    progress.next_ns = progress.began_ns + QUIET_NS;
}

void progress_begin(uint32_t member)
{
    progress.member = member;
    progress.waiting = true;
}

int progress_due_ms(void)
{
    return progress.watched && progress.waiting ? sb_ms_until(progress.next_ns) : -1;
}

void progress_end(void)
{
    progress.waiting = false;
    if (shown)
        replace_handlers(erase_and_die, SIG_DFL);
    erase();
}

#include "daemon/os/log.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/run_dir.h"
#include "common/text.h"
#include "daemon/os/files.h"

#define FILE_LIMIT ((off_t)1024 * 1024)

static int log_directory = -1;
static int log_fd = STDERR_FILENO;

void log_to_file(int directory)
{
    struct sb_error ignored;
    int file = file_open_own(directory, SB_LOG_FILE, O_WRONLY | O_CREAT | O_APPEND, &ignored);
    if (log_fd > STDERR_FILENO)
        close(log_fd);
    log_fd = file < 0 ? STDOUT_FILENO : file; /* which detaching has pointed at /dev/null */
    log_directory = directory;
}

void log_recreate(int directory)
{
    if (log_directory < 0)
        return;
    log_directory = directory;
    if (!file_was_removed(log_fd))
        return;
    log_to_file(directory);
    dup2(log_fd, STDERR_FILENO);
}

int log_descriptor(void)
{
    return log_fd;
}

__attribute__((format(printf, 1, 0))) static void write_line(const char *format, va_list arguments)
{
    char raw[768];
    vsnprintf(raw, sizeof(raw), format, arguments);
    struct timespec now;
    struct tm fields;
    clock_gettime(CLOCK_REALTIME, &now);
    char stamp[32];
    strftime(stamp, sizeof(stamp), "%FT%T", gmtime_r(&now.tv_sec, &fields));
    /* A log that nobody reads must not stop reclaim. A pipe that is writable has room for a line.
     */
    static unsigned long dropped;
    if (poll(&(struct pollfd){.fd = log_fd, .events = POLLOUT}, 1, 0) == 0) {
        dropped++;
        return;
    }
    char gap[64] = "";
    if (dropped)
        snprintf(gap, sizeof(gap), " (after %lu lines that nobody was reading)", dropped);
    dropped = 0;
    char text[2 * sizeof(raw)];
    dprintf(log_fd, "%s.%03dZ %s%s\n", stamp, (int)(now.tv_nsec / SB_MS),
            sb_printable(text, sizeof(text), raw), gap);

    if (log_directory >= 0 && lseek(log_fd, 0, SEEK_CUR) > FILE_LIMIT) {
        renameat(log_directory, SB_LOG_FILE, log_directory, SB_LOG_FILE ".1");
        log_to_file(log_directory);
        dup2(log_fd, STDERR_FILENO);
    }
}

void log_line(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}

void log_seldom(const char *format, ...)
{
    static int64_t quiet_until_ns;
    if (sb_now_ns() < quiet_until_ns)
        return;
    quiet_until_ns = sb_now_ns() + SB_SECOND;
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}

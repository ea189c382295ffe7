#include "daemon/os/password.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/task.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define MAX_OVERDUE 2 /* of one file, so that it cannot use up the tasks of all the others */
#define FIFO_POLL_MS 100

struct password_reading {
    struct blocking_task task;
    struct password_request *request;
    LIST_ENTRY(password_reading) link;
    _Atomic bool unwanted; /* overdue or cancelled. It publishes nothing */
    int64_t timeout_ns;
    size_t most;
    int rc;
    struct sb_error error;
    char password[PASSWORD_SIZE];
    char path[];
};

static LIST_HEAD(, password_reading) readings;

static struct password_reading *reading_of(struct blocking_task *task)
{
    return CONTAINER_OF(task, struct password_reading, task);
}

/* Polls, so that a reader that nobody waits for does not stay to take a FIFO's next password. */
static ssize_t read_line(struct password_reading *reading)
{
    SB_AUTO_CLOSE int fd = open(reading->path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0)
        return -1;
    size_t length = 0;
    while (length < PASSWORD_SIZE - 1 && !strpbrk(reading->password, "\r\n")) {
        int ready = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, FIFO_POLL_MS);
        if (reading->unwanted)
            break;
        if (ready <= 0)
            continue;
        ssize_t got = read(fd, reading->password + length, PASSWORD_SIZE - 1 - length);
        if (got == 0)
            break;
        if (got < 0 && errno != EAGAIN)
            return -1;
        length += got > 0 ? (size_t)got : 0;
    }
    return (ssize_t)length;
}

static int read_first_line(struct password_reading *reading)
{
    char *password = reading->password;
    ssize_t length = read_line(reading);
    if (length < 0)
        return sb_fail_errno(&reading->error, "password_file: cannot read %s", reading->path);
    size_t skipped = strncmp(password, BYTE_ORDER_MARK, 3) ? 0 : 3;
    size_t end = strcspn(password, "\r\n");
    if (end == skipped || end > reading->most || memchr(password, '\0', (size_t)length))
        return sb_fail(&reading->error, -EINVAL,
                       "password_file: %s must have 1 to %zu bytes of text on its first line",
                       reading->path, reading->most);
    password[end] = '\0';
    memmove(password, password + skipped, end - skipped + 1);
    return 0;
}

static void work(struct blocking_task *task)
{
    reading_of(task)->rc = read_first_line(reading_of(task));
}

static void detach(struct password_request *request)
{
    request->reading->unwanted = true;
    request->reading = NULL;
}

static void on_read(struct blocking_task *task, bool timed_out)
{
    struct password_reading *reading = reading_of(task);
    struct password_request *request = reading->request;
    detach(request);
    if (!timed_out) {
        request->on_done(request, reading->rc == 0 ? reading->password : NULL, &reading->error);
        return;
    }
    struct sb_error error;
    sb_fail(&error, 0, "password_file: cannot read %s: timed out after %s", reading->path,
            sb_time_text(reading->timeout_ns).text);
    request->on_done(request, NULL, &error);
}

static void release(struct blocking_task *task)
{
    struct password_reading *reading = reading_of(task);
    LIST_REMOVE(reading, link);
    explicit_bzero(reading->password, sizeof(reading->password));
    free(reading);
}

static unsigned count_overdue(const char *path)
{
    unsigned count = 0;
    struct password_reading *reading = NULL;
    LIST_FOREACH (reading, &readings, link)
        count += reading->unwanted && !strcmp(reading->path, path);
    return count;
}

int password_read(struct password_request *request, const char *path, size_t most,
                  int64_t timeout_ns, struct sb_error *error)
{
    if (count_overdue(path) >= MAX_OVERDUE)
        return sb_fail(error, -EBUSY,
                       "password_file: cannot read %s: earlier reads timed out and still hang",
                       path);
    size_t path_size = strlen(path) + 1;
    struct password_reading *reading = calloc(1, sizeof(*reading) + path_size);
    if (!reading)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    reading->task = (struct blocking_task){.work = work, .on_done = on_read, .release = release};
    reading->request = request;
    reading->timeout_ns = timeout_ns;
    reading->most = most;
    memcpy(reading->path, path, path_size);
    if (!blocking_task_start(&reading->task, timeout_ns)) {
        free(reading);
        return sb_fail(error, -EBUSY, "password_file: cannot read %s: too many reads are under way",
                       path);
    }
    LIST_INSERT_HEAD(&readings, reading, link);
    request->reading = reading;
    return 0;
}

void password_cancel(struct password_request *request)
{
    if (!request->reading)
        return;
    blocking_task_cancel(&request->reading->task);
    detach(request);
}

#include "tests/fuzz/harness.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/clock.h"
#include "common/report.h"
#include "daemon/api/dispatch.h"
#include "daemon/api/events.h"
#include "daemon/api/request.h"
#include "daemon/os/task.h"
#include "daemon/os/user_names.h"
#include "tests/support/seccomp.h"

#define THREADS_END_NS (10 * SB_SECOND)

static size_t files_at_rest;
static size_t descriptors_at_rest;

struct packet harness_packet(enum sb_op op, const char *name, const char *settings)
{
    struct packet packet = {.request = {.protocol = SB_PROTOCOL, .op = (uint16_t)op}};
    snprintf(packet.request.name, sizeof(packet.request.name), "%s", name);
    size_t length = *settings ? strlen(settings) + 1 : 0;
    REQUIRE(length <= sizeof(packet.settings));
    for (size_t i = 0; i < length; i++)
        if (settings[i] != ' ')
            packet.settings[i] = settings[i];
    packet.length = sizeof(packet.request) + length;
    return packet;
}

static size_t entries_in(int parent, const char *path)
{
    DIR *directory = fdopendir(openat(parent, path, O_DIRECTORY | O_CLOEXEC));
    REQUIRE(directory);
    size_t count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static void end_turn(struct timer *timer)
{
    (void)timer;
    loop_stop();
}

static void run_loop_for(int64_t ns)
{
    static struct timer ending = {.on_time = end_turn};
    timer_start(&ending, ns);
    loop_run();
}

void harness_open(void)
{
    struct sb_run_dir run_dir;
    struct sb_error error;
    REQUIRE(sb_run_dir_own(&run_dir, &error) == 0 && run_dir.kind == SB_NAMED_RUN_DIR);
    REQUIRE(store_open(&run_dir, 0, &error) == 0);
    /* The loop never waits here, so a ring's completions would pile up. */
    REQUIRE(refuse_system_call(SYS_io_uring_setup, ENOSYS));
    REQUIRE(loop_open(&error) == 0);
    segments_survive_truncation();
    events_listen();
    /* Now, since a look-up has descriptors of its own, which would pass for a leak. */
    user_name(geteuid());
    while (user_names_are_coming())
        run_loop_for(SB_MS);
}

/* The command line walks a report without checking it. */
static void check_report(int report)
{
    off_t size = lseek(report, 0, SEEK_END);
    SB_AUTO_FREE char *bytes = size > 0 ? malloc((size_t)size) : NULL;
    REQUIRE(bytes && pread(report, bytes, (size_t)size, 0) == size);
    struct sb_entry entry;
    for (off_t at = 0; at < size; at += entry.size) {
        memcpy(&entry, bytes + at, sizeof(entry));
        REQUIRE(entry.size > sizeof(entry) && entry.size % 8 == 0 && entry.size <= size - at);
        REQUIRE(bytes[at + entry.size - 1] == '\0');
    }
}

struct answer harness_serve(const void *packet, size_t length)
{
    struct sb_control_request request = {0};
    memcpy(&request, packet, length < sizeof(request) ? length : sizeof(request));
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    SB_AUTO_CLOSE int client = ends[0];
    dispatch_request(ends[1], packet, length);
    tasks_finish();
    /* The history is read by a thread that nothing waits for. */
    int64_t deadline_ns = sb_now_ns() + THREADS_END_NS;
    while (poll(&(struct pollfd){.fd = client, .events = POLLIN}, 1, 0) == 0) {
        REQUIRE(sb_now_ns() < deadline_ns);
        run_loop_for(SB_MS);
    }

    struct answer answer = {.lock = -1};
    int fds[SB_MAX_FDS];
    ssize_t received = sb_receive_reply(client, &answer.reply, fds);
    if (received == 0 && request.op == SB_OP_NOTIFY)
        return answer;
    REQUIRE(received == sizeof(answer.reply) && answer.reply.protocol == SB_PROTOCOL);
    /* A pool that is not there is for the client to put into words. */
    if (answer.reply.status != 0)
        REQUIRE(answer.reply.status < 0 && fds[0] < 0 &&
                (answer.reply.status == -ENOENT || fuzz_is_explained(&answer.reply.message)));
    else if (request.op == SB_OP_STATUS)
        check_report(fds[0]);
    else if (request.op == SB_OP_JOIN)
        answer.lock = sb_take_fd(&fds[SB_FD_LOCK]);
    sb_close_fds(fds);
    return answer;
}

struct answer harness_ask(enum sb_op op, const char *name, const char *settings)
{
    struct packet packet = harness_packet(op, name, settings);
    return harness_serve(&packet, packet.length);
}

void harness_turn(void)
{
    run_loop_for(0);
}

/* For each input, since libFuzzer opens descriptors of its own in between. */
void harness_begin(void)
{
    files_at_rest = entries_in(store.pools, ".");
    descriptors_at_rest = entries_in(AT_FDCWD, "/proc/self/fd");
}

void harness_end(void)
{
    while (!TAILQ_EMPTY(&pools)) {
        struct packet destroy = harness_packet(SB_OP_DESTROY, TAILQ_FIRST(&pools)->name, "");
        destroy.request.flags = SB_REQUEST_FORCE;
        REQUIRE(harness_serve(&destroy, destroy.length).reply.status == 0);
        if (pool_find(destroy.request.name)) /* kept for its holders, who are this process */
            pool_erase(pool_find(destroy.request.name));
    }
    harness_turn();
    /* Which also makes it close the sockets that it has answered on. */
    REQUIRE(!answers_are_unread(&(struct peer){.pid = getpid(), .uid = geteuid()}));
    REQUIRE(entries_in(store.pools, ".") == files_at_rest);
    /* A thread may still be trimming the history, or looking a user up. */
    int64_t deadline_ns = sb_now_ns() + THREADS_END_NS;
    while (entries_in(AT_FDCWD, "/proc/self/fd") != descriptors_at_rest) {
        REQUIRE(sb_now_ns() < deadline_ns);
        run_loop_for(SB_MS);
    }
}

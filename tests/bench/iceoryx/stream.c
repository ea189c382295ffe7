/* SPDX-License-Identifier: MIT */
/*
 * `iceoryx DEPTH BYTES SUBSCRIBERS` runs one stream, and prints each subscriber's picoseconds a
 * message. It prints nothing if it can have no mount namespace: RouDi uses fixed names in /tmp and
 * /dev/shm, and must not meet another.
 *
 * As with slotbag, nothing is dropped: a full queue holds the publisher back. A subscriber polls,
 * which is quicker than iceoryx's WaitSet, and yields whenever it finds nothing.
 */
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/publisher.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/subscriber.h>

#include "../child.h"
#include "../number.h"
#include "../stream.h"

#define TOPIC "bench", "stream", "numbers"
#define CONFIG "/tmp/roudi.toml"

static uint32_t depth;
static uint32_t bytes;

static void write_text(const char *path, char *text)
{
    FILE *file = fopen(path, "we");

    if (!file || fputs(text, file) < 0 || fclose(file) != 0)
        err(EXIT_FAILURE, "%s", path);
    free(text);
}

/* The same IDs inside as out, since iceoryx names its memory after the user's group. */
static bool enter_user_namespace(void)
{
    uid_t user = geteuid();
    gid_t group = getegid();

    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0)
        return false;
    write_text("/proc/self/setgroups", format("deny"));
    write_text("/proc/self/uid_map", format("%u %u 1", user, user));
    write_text("/proc/self/gid_map", format("%u %u 1", group, group));
    return true;
}

static bool make_mounts_private(void)
{
    return (unshare(CLONE_NEWNS) == 0 || enter_user_namespace()) &&
           mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", "/tmp", "tmpfs", 0, NULL) == 0 &&
           mount("tmpfs", "/dev/shm", "tmpfs", 0, NULL) == 0;
}

static struct command start_roudi(void)
{
    write_text(CONFIG, format("[general]\nversion = 1\n[[segment]]\n[[segment.mempool]]\n"
                              "size = %u\ncount = %u\n",
                              bytes, 2 * depth));

    /* It chatters on standard error whatever its log level. */
    struct command roudi =
        command_start((const char *[]){"sh", "-c", "exec iox-roudi -c " CONFIG " 2>&1", NULL});
    char line[256] = "";

    while (!strstr(line, "ready"))
        if (!fgets(line, sizeof(line), roudi.output))
            errx(EXIT_FAILURE, "iox-roudi did not start");
    return roudi;
}

static void join(const char *name)
{
    iox_set_loglevel(Iceoryx_LogLevel_Error);
    iox_runtime_init(name);
}

ALWAYS_INLINE void publish(void *publisher, int64_t number)
{
    void *chunk;

    if (iox_pub_loan_chunk(publisher, &chunk, bytes) != AllocationResult_SUCCESS)
        errx(EXIT_FAILURE, "iceoryx has no chunk to lend");
    *(int64_t *)chunk = number;
    iox_pub_publish_chunk(publisher, chunk);
}

ALWAYS_INLINE int64_t take(void *subscriber)
{
    const void *chunk;

    while (iox_sub_take_chunk(subscriber, &chunk) != ChunkReceiveResult_SUCCESS)
        sched_yield();

    int64_t number = *(const int64_t *)chunk;
    iox_sub_release_chunk(subscriber, chunk);
    return number;
}

static void run_publisher(void *unused)
{
    iox_pub_options_t options;
    iox_pub_storage_t storage;

    (void)unused;
    join("publisher");
    iox_pub_options_init(&options);
    options.subscriberTooSlowPolicy = ConsumerTooSlowPolicy_WAIT_FOR_CONSUMER;

    iox_pub_t publisher = iox_pub_init(&storage, TOPIC, &options);
    while (!iox_pub_has_subscribers(publisher))
        sleep_ns(SB_MS);
    send_stream(publisher, publish);
}

static void run_subscriber(void *name)
{
    iox_sub_options_t options;
    iox_sub_storage_t storage;

    join(name);
    iox_sub_options_init(&options);
    options.queueCapacity = depth;
    options.queueFullPolicy = QueueFullPolicy_BLOCK_PRODUCER;

    iox_sub_t subscriber = iox_sub_init(&storage, TOPIC, &options);
    while (iox_sub_get_subscription_state(subscriber) != SubscribeState_SUBSCRIBED)
        sleep_ns(SB_MS);
    child_ready();
    dprintf(STDOUT_FILENO, "%.0f\n", 1000 * receive_stream(subscriber, take));
}

int main(int argc, const char *argv[])
{
    if (argc != 4)
        errx(EXIT_FAILURE, "usage: iceoryx DEPTH BYTES SUBSCRIBERS");
    depth = (uint32_t)take_number(&argv[1]);
    bytes = (uint32_t)take_number(&argv[2]);
    size_t count = (size_t)take_number(&argv[3]);
    if (count > MAX_RECEIVERS)
        errx(EXIT_FAILURE, "there can be %d subscribers at most", MAX_RECEIVERS);
    if (!make_mounts_private())
        return EXIT_SUCCESS;

    struct command roudi = start_roudi();
    pid_t subscribers[MAX_RECEIVERS];
    for (size_t i = 0; i < count; i++) {
        SB_AUTO_FREE char *name = format("subscriber%zu", i);
        subscribers[i] = child_start(run_subscriber, name);
    }
    child_finish(child_start(run_publisher, NULL));
    for (size_t i = 0; i < count; i++)
        child_finish(subscribers[i]);
    command_kill(&roudi);
    return EXIT_SUCCESS;
}

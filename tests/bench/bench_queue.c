/* SPDX-License-Identifier: MIT */
/*
 * Passing buffers through a queue. The stream is borrow + send in one process and receive + return
 * in another, beside iceoryx's loan + publish and take + release.
 *
 * Whether the cost grows with size or depth is measured in one process, since only there does a
 * queue stay at a chosen depth.
 */
#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "number.h"
#include "stream.h"
#include "target.h"

enum {
    QUEUE = 0,
    STREAM_SLOTS = 64,
    STREAM_BYTES = 4096,
    CYCLES = 200000,
};

struct channel {
    const char *pool_name;
    unsigned slots;
    unsigned bytes;
    double *result_ns; /* shared with the harness */

    struct slotbag *pool; /* each child's own */
};

static void create_pool(void *argument)
{
    const struct channel *channel = argument;
    SB_AUTO_FREE char *slots = format("slots=%u", channel->slots);
    SB_AUTO_FREE char *size = format("size=%u", channel->bytes);

    must(slotbag_create(channel->pool_name, (const char *[]){slots, size, "queues=q", NULL}));
}

ALWAYS_INLINE void send_one(void *argument, int64_t number)
{
    const struct channel *channel = argument;
    struct slotbag_lease lease;

    must(slotbag_borrow(channel->pool, -1, &lease));
    *(int64_t *)lease.data = number;
    must(slotbag_send(channel->pool, &lease, QUEUE, lease.size));
}

ALWAYS_INLINE int64_t receive_one(void *argument)
{
    const struct channel *channel = argument;
    struct slotbag_lease lease;

    must(slotbag_recv(channel->pool, QUEUE, -1, &lease));

    int64_t number = *(const int64_t *)lease.data;
    must(slotbag_return(channel->pool, &lease));
    return number;
}

static void join(struct channel *channel)
{
    must(slotbag_open(channel->pool_name, NULL, &channel->pool));
    child_ready();
}

static void run_sender(void *channel)
{
    join(channel);
    send_stream(channel, send_one);
}

static void run_receiver(void *argument)
{
    struct channel *channel = argument;

    join(channel);
    *channel->result_ns = receive_stream(channel, receive_one);
}

static double stream_iceoryx(const char *program)
{
    SB_AUTO_FREE char *slots = format("%d", STREAM_SLOTS);
    SB_AUTO_FREE char *bytes = format("%d", STREAM_BYTES);
    struct command command = command_start((const char *[]){program, slots, bytes, NULL});
    char line[32] = "";
    const char *picoseconds = fgets(line, sizeof(line), command.output) ? line : "";

    command_finish(&command);
    return *picoseconds ? (double)take_number(&picoseconds) / 1000 : 0;
}

/* iceoryx is the candidate without a channel. */
static void measure_stream(void *subject, const void *iceoryx, double figures[])
{
    struct channel *channel = subject;

    if (!channel) {
        figures[0] = stream_iceoryx(iceoryx);
        return;
    }
    pid_t receiver = child_start(run_receiver, channel);
    child_finish(child_start(run_sender, channel));
    child_finish(receiver);
    figures[0] = *channel->result_ns;
}

static void compare_streams(double *result_ns)
{
    struct channel channel = {"stream", STREAM_SLOTS, STREAM_BYTES, result_ns, NULL};
    SB_AUTO_FREE char *iceoryx = find_built("iceoryx");
    struct candidate candidates[] = {
        {.name = "slotbag", .subject = &channel},
        {.name = "iceoryx",
         .why_absent = !iceoryx                       ? "not installed"
                       : stream_iceoryx(iceoryx) == 0 ? "no namespace"
                                                      : NULL},
    };
    const struct comparison comparison = {
        .title = "A stream of 4 KiB buffers between two processes",
        .figures = {"ns a message"},
        .rounds = 9,
        .measure = measure_stream,
        .conditions = iceoryx,
    };

    child_finish(child_start(create_pool, &channel));
    comparison_run(&comparison, candidates, SB_LENGTH(candidates));
    target_at_least("messages / iceoryx's", candidates[1].median[0] / candidates[0].median[0], 2);
}

/* Every slot but one stays in the queue. */
static void run_cycles(void *argument)
{
    struct channel *channel = argument;

    join(channel);
    for (unsigned i = 1; i < channel->slots; i++)
        send_one(channel, i);

    int64_t start_ns = sb_now_ns();
    for (int i = 0; i < CYCLES; i++) {
        send_one(channel, i);
        receive_one(channel);
    }
    *channel->result_ns = (double)(sb_now_ns() - start_ns) / CYCLES;
    for (unsigned i = 1; i < channel->slots; i++)
        receive_one(channel);
}

static void measure_cycles(void *subject, const void *conditions, double figures[])
{
    const struct channel *channel = subject;

    (void)conditions;
    child_finish(child_start(run_cycles, subject));
    figures[0] = *channel->result_ns;
}

static void compare_shapes(double *result_ns)
{
    struct channel channels[] = {
        {"small", 8, 64, result_ns, NULL},
        {"large", 8, 6 << 20, result_ns, NULL},
        {"deep", 16384, 64, result_ns, NULL},
    };
    struct candidate shapes[] = {
        {.name = "64 bytes, 8 deep", .subject = &channels[0]},
        {.name = "6 MiB, 8 deep", .subject = &channels[1]},
        {.name = "64 bytes, 16,384 deep", .subject = &channels[2]},
    };
    const struct comparison comparison = {
        .title = "Borrow, send, receive and return in one process",
        .figures = {"ns"},
        .rounds = 9,
        .measure = measure_cycles,
    };

    for (size_t i = 0; i < SB_LENGTH(channels); i++)
        child_finish(child_start(create_pool, &channels[i]));
    comparison_run(&comparison, shapes, SB_LENGTH(shapes));
    target_at_most("time at 6 MiB / at 64 bytes", shapes[1].median[0] / shapes[0].median[0], 1.25);
    target_at_most("time 16,384 deep / 8 deep", shapes[2].median[0] / shapes[0].median[0], 1.25);
}

void bench_messages(void)
{
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    double *result_ns = shared_alloc(sizeof(*result_ns));

    daemon_select(daemon);
    compare_streams(result_ns);
    compare_shapes(result_ns);
    shared_free(result_ns);
    daemon_stop(daemon);
}

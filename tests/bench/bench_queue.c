/* SPDX-License-Identifier: MIT */
/*
 * Passing buffers through a queue. The stream is borrow + send in one process and receive + return
 * in one other or in three, beside iceoryx's loan + publish and take + release.
 *
 * Whether the cost grows with size or depth is measured in one process, since only there does a
 * queue stay at a chosen depth.
 */
#include <string.h>
#include <sys/param.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "number.h"
#include "stream.h"
#include "target.h"

enum {
    STREAM_SLOTS = 64,
    STREAM_BYTES = 4096,
    CYCLES = 200000,
    FRAME_SLOTS = 8,
    FRAME_BYTES = 1920 * 1080 * 3,
    FRAMES = 100,
};

struct channel {
    const char *pool_name;
    unsigned slots;
    unsigned bytes;
    unsigned receivers; /* each with a queue of its own */
    double *result_ns;  /* MAX_RECEIVERS of them, shared with the harness */

    /* Each child's own. */
    struct slotbag *pool;
    int queue;
};

static void create_pool(void *argument)
{
    const struct channel *channel = argument;
    SB_AUTO_FREE char *slots = format("slots=%u", channel->slots);
    SB_AUTO_FREE char *size = format("size=%u", channel->bytes);
    const char *queues = channel->receivers == 1 ? "queues=a" : "queues=a,b,c";

    must(slotbag_create(channel->pool_name, (const char *[]){slots, size, queues, NULL}));
}

ALWAYS_INLINE void send_to_all(const struct channel *channel, struct slotbag_lease *lease)
{
    static const int queues[MAX_RECEIVERS] = {0, 1, 2};
    const struct slotbag_message message = {.size = sizeof(message), .length = lease->size};

    must(channel->receivers == 1 ? slotbag_send(channel->pool, lease, queues[0], lease->size)
                                 : slotbag_send_message(channel->pool, lease, queues,
                                                        channel->receivers, &message, -1));
}

ALWAYS_INLINE void send_one(void *argument, int64_t number)
{
    const struct channel *channel = argument;
    struct slotbag_lease lease;

    must(slotbag_borrow(channel->pool, -1, &lease));
    *(int64_t *)lease.data = number;
    send_to_all(channel, &lease);
}

ALWAYS_INLINE int64_t receive_one(void *argument)
{
    const struct channel *channel = argument;
    struct slotbag_lease lease;

    must(slotbag_recv(channel->pool, channel->queue, -1, &lease));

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
    channel->result_ns[channel->queue] = receive_stream(channel, receive_one);
}

static void run_all(struct channel *channel, void (*sender)(void *), void (*receiver)(void *))
{
    pid_t receivers[MAX_RECEIVERS] = {0};

    for (unsigned i = 0; i < channel->receivers; i++) {
        channel->queue = (int)i;
        receivers[i] = child_start(receiver, channel);
    }
    child_finish(child_start(sender, channel));
    for (unsigned i = 0; i < channel->receivers; i++)
        child_finish(receivers[i]);
}

static double stream_iceoryx(const char *program, const struct channel *like)
{
    SB_AUTO_FREE char *slots = format("%u", like->slots);
    SB_AUTO_FREE char *bytes = format("%u", like->bytes);
    SB_AUTO_FREE char *count = format("%u", like->receivers);
    struct command command = command_start((const char *[]){program, slots, bytes, count, NULL});
    double slowest_ns = 0;

    for (char line[32]; fgets(line, sizeof(line), command.output);) {
        double ns = (double)take_number(&(const char *){line}) / 1000;
        slowest_ns = MAX(slowest_ns, ns);
    }
    command_finish(&command);
    return slowest_ns;
}

/* The subject is iceoryx's program, or NULL for slotbag. The slowest receiver counts. */
static void measure_stream(void *iceoryx, const void *conditions, double figures[])
{
    struct channel channel = *(const struct channel *)conditions;

    if (iceoryx) {
        figures[0] = stream_iceoryx(iceoryx, &channel);
        return;
    }
    run_all(&channel, run_sender, run_receiver);
    figures[0] = 0;
    for (unsigned i = 0; i < channel.receivers; i++)
        figures[0] = MAX(figures[0], channel.result_ns[i]);
}

static void compare_streams(struct channel *channel, const char *title, const char *target)
{
    SB_AUTO_FREE char *iceoryx = find_built("iceoryx");
    struct candidate candidates[] = {
        {.name = "slotbag"},
        {.name = "iceoryx",
         .subject = iceoryx,
         .why_absent = !iceoryx                                ? "not installed"
                       : stream_iceoryx(iceoryx, channel) == 0 ? "no namespace"
                                                               : NULL},
    };
    const struct comparison comparison = {
        .title = title,
        .figures = {"ns a message"},
        .rounds = 9,
        .measure = measure_stream,
        .conditions = channel,
    };

    child_finish(child_start(create_pool, channel));
    comparison_run(&comparison, candidates, SB_LENGTH(candidates));
    target_at_least(target, candidates[1].median[0] / candidates[0].median[0], 2);
}

static double cpu_time_ns(void)
{
    struct timespec used;

    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)(used.tv_sec * SB_SECOND + used.tv_nsec);
}

/* Processor time, since on a small machine the sender also waits for its receivers' turns. */
static void send_frames(void *argument)
{
    struct channel *channel = argument;
    struct slotbag_lease leases[FRAME_SLOTS];

    join(channel);
    must(slotbag_borrow_many(channel->pool, FRAME_SLOTS, -1, leases));
    for (size_t i = 0; i < FRAME_SLOTS; i++) { /* their first page faults are not counted */
        memset(leases[i].data, 0, leases[i].size);
        must(slotbag_return(channel->pool, &leases[i]));
    }
    double start_ns = cpu_time_ns();
    double sending_ns = 0;
    for (int frame = 0; frame < FRAMES; frame++) {
        must(slotbag_borrow(channel->pool, -1, leases));
        memset(leases->data, frame, leases->size);
        sending_ns -= cpu_time_ns();
        send_to_all(channel, leases);
        sending_ns += cpu_time_ns();
    }
    channel->result_ns[0] = (cpu_time_ns() - start_ns) / FRAMES;
    channel->result_ns[1] = sending_ns / FRAMES;
}

static void read_frames(void *argument)
{
    struct channel *channel = argument;
    struct slotbag_lease lease;

    join(channel);
    for (int frame = 0; frame < FRAMES; frame++) {
        must(slotbag_recv(channel->pool, channel->queue, -1, &lease));
        const char *bytes = lease.data;
        if (bytes[0] != frame || memcmp(bytes, bytes + 1, lease.size - 1) != 0)
            errx(EXIT_FAILURE, "a frame came with other bytes than it was sent with");
        must(slotbag_return(channel->pool, &lease));
    }
}

static void measure_frames(void *subject, const void *conditions, double figures[])
{
    struct channel *channel = subject;

    (void)conditions;
    run_all(channel, send_frames, read_frames);
    figures[0] = channel->result_ns[0] / SB_US;
    figures[1] = channel->result_ns[1] / SB_US;
}

static void compare_frames(double *result_ns)
{
    struct channel channels[] = {
        {"frames", FRAME_SLOTS, FRAME_BYTES, 1, result_ns, NULL, 0},
        {"shared-frames", FRAME_SLOTS, FRAME_BYTES, 3, result_ns, NULL, 0},
    };
    struct candidate candidates[] = {
        {.name = "1 receiver", .subject = &channels[0]},
        {.name = "3 receivers", .subject = &channels[1]},
    };
    const struct comparison comparison = {
        .title = "The sender's processor time for a 6 MB frame, which each receiver reads in full",
        .figures = {"us to borrow, fill and send", "us in the send"},
        .rounds = 9,
        .measure = measure_frames,
    };

    for (size_t i = 0; i < SB_LENGTH(channels); i++)
        child_finish(child_start(create_pool, &channels[i]));
    comparison_run(&comparison, candidates, SB_LENGTH(candidates));
    target_at_most("sender's time for a frame to 3 / to 1",
                   candidates[1].median[0] / candidates[0].median[0], 1.5);
    target_report("the same for the send alone", candidates[1].median[1] / candidates[0].median[1]);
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
        {"small", 8, 64, 1, result_ns, NULL, 0},
        {"large", 8, 6 << 20, 1, result_ns, NULL, 0},
        {"deep", 16384, 64, 1, result_ns, NULL, 0},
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
    double *result_ns = shared_alloc(MAX_RECEIVERS * sizeof(*result_ns));

    daemon_select(daemon);
    compare_streams(&(struct channel){"stream", STREAM_SLOTS, STREAM_BYTES, 1, result_ns, NULL, 0},
                    "A stream of 4 KiB buffers between two processes", "messages / iceoryx's");
    compare_streams(&(struct channel){"fan", STREAM_SLOTS, STREAM_BYTES, 3, result_ns, NULL, 0},
                    "The same stream to three receivers", "messages to 3 / iceoryx's");
    compare_frames(result_ns);
    compare_shapes(result_ns);
    shared_free(result_ns);
    daemon_stop(daemon);
}

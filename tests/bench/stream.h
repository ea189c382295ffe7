/* SPDX-License-Identifier: MIT */
/* Numbered messages from one process to others: the timed loops of slotbag and of iceoryx. */
#ifndef BENCH_STREAM_H
#define BENCH_STREAM_H

#include <err.h>
#include <stdlib.h>

#include "workers.h"

#define STREAM_NS (200 * SB_MS)
#define STREAM_BATCH 256 /* messages for each reading of the clock */
#define MAX_RECEIVERS 3
#define END_OF_STREAM (-1)

/* Each message is a whole buffer, of which only the number is written: copying is not the point. */
ALWAYS_INLINE void send_stream(void *channel, void (*send)(void *, int64_t))
{
    int64_t number = 0;

    for (int64_t until_ns = sb_now_ns() + STREAM_NS; sb_now_ns() < until_ns;)
        for (int i = 0; i < STREAM_BATCH; i++)
            send(channel, number++);
    send(channel, END_OF_STREAM);
}

/* Gives the nanoseconds from one message to the next. */
ALWAYS_INLINE double receive_stream(void *channel, int64_t (*receive)(void *))
{
    int64_t last = receive(channel);
    int64_t start_ns = sb_now_ns();

    for (int64_t number; (number = receive(channel)) != END_OF_STREAM; last = number)
        if (number != last + 1)
            errx(EXIT_FAILURE, "a message was lost, or came out of order");
    return (double)(sb_now_ns() - start_ns) / (double)last;
}

#endif

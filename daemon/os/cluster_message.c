#include "daemon/os/cluster_message.h"

#include <sys/socket.h>

#include "common/cleanup.h"
#include "daemon/os/array.h"

#define MAX_UNSENT (4 * CLUSTER_MAX_MESSAGE)
#define READ_SIZE 4096u

static bool make_room(struct cluster_buffer *buffer, uint32_t more)
{
    if (buffer->start) {
        buffer->end -= buffer->start;
        memmove(buffer->bytes, buffer->bytes + buffer->start, buffer->end);
        buffer->start = 0;
    }
    return ARRAY_GROW(buffer->bytes, buffer->size, buffer->end + more);
}

static void append(struct cluster_buffer *buffer, const void *bytes, size_t size)
{
    if (size)
        memcpy(buffer->bytes + buffer->end, bytes, size);
    buffer->end += (uint32_t)size;
}

int cluster_send(struct cluster_channel *channel, enum cluster_message_type type,
                 const struct iovec *parts, size_t count)
{
    struct cluster_buffer *unsent = &channel->unsent;
    size_t length = 0;
    for (size_t i = 0; i < count; i++)
        length += parts[i].iov_len;
    if (length > CLUSTER_MAX_MESSAGE)
        return -EMSGSIZE;
    if (unsent->end - unsent->start > MAX_UNSENT)
        return -ENOBUFS;
    struct cluster_head head = {.type = type, .length = (uint32_t)length};
    if (!make_room(unsent, (uint32_t)sizeof(head) + head.length))
        return -ENOMEM;
    append(unsent, &head, sizeof(head));
    for (size_t i = 0; i < count; i++)
        append(unsent, parts[i].iov_base, parts[i].iov_len);
    return cluster_flush(channel);
}

int cluster_flush(struct cluster_channel *channel)
{
    struct cluster_buffer *unsent = &channel->unsent;
    while (cluster_has_unsent(channel)) {
        ssize_t sent = send(channel->fd, unsent->bytes + unsent->start, unsent->end - unsent->start,
                            MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0)
            return errno == EAGAIN ? 0 : -errno;
        unsent->start += (uint32_t)sent;
    }
    return 0;
}

int cluster_receive(struct cluster_channel *channel, struct cluster_message *message)
{
    struct cluster_buffer *received = &channel->received;
    for (;;) {
        struct cluster_head head = {0};
        uint32_t have = received->end - received->start;
        if (have >= sizeof(head))
            memcpy(&head, received->bytes + received->start, sizeof(head));
        if (head.length > CLUSTER_MAX_MESSAGE)
            return -EMSGSIZE;
        uint32_t whole = (uint32_t)sizeof(head) + head.length;
        if (have >= whole) {
            *message = (struct cluster_message){
                head.type, received->bytes + received->start + sizeof(head), head.length};
            received->start += whole;
            return 1;
        }
        if (!make_room(received, whole - have + READ_SIZE))
            return -ENOMEM;
        ssize_t got = recv(channel->fd, received->bytes + received->end,
                           received->size - received->end, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno == ECONNRESET))
            return -EPIPE;
        if (got < 0)
            return errno == EAGAIN ? 0 : -errno;
        received->end += (uint32_t)got;
    }
}

const char *cluster_take_bytes(struct cluster_message *message, size_t size)
{
    if (size > message->left)
        return NULL;
    message->rest += size;
    message->left -= size;
    return message->rest - size;
}

bool cluster_take(struct cluster_message *message, void *out, size_t size)
{
    const char *bytes = cluster_take_bytes(message, size);
    if (bytes)
        memcpy(out, bytes, size);
    return bytes;
}

void cluster_channel_close(struct cluster_channel *channel)
{
    sb_close(&channel->fd);
    free(channel->received.bytes);
    free(channel->unsent.bytes);
    *channel = (struct cluster_channel){.fd = -1};
}

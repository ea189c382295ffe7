#include "daemon/connector/attempts.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "daemon/os/half_close.h"

void attempts_note(struct attempts *attempts, int socket)
{
    struct stat status;
    if (fstat(socket, &status) < 0 || status.st_ino == attempts->latest)
        return;
    attempts->latest = status.st_ino;
    if (attempts->count)
        shutdown(attempts->sockets[attempts->count - 1], SHUT_WR);
    int copy =
        attempts->count < SB_LENGTH(attempts->sockets) ? fcntl(socket, F_DUPFD_CLOEXEC, 0) : -1;
    if (copy >= 0)
        attempts->sockets[attempts->count++] = copy;
}

int attempts_end(struct attempts *attempts)
{
    int unclosed = -1;
    for (unsigned i = 0; i < attempts->count; i++) {
        if (unclosed < 0 && server_end_of(attempts->sockets[i]) == SERVER_END_OPEN)
            unclosed = attempts->sockets[i];
        else
            close(attempts->sockets[i]);
    }
    attempts->count = 0;
    return unclosed;
}

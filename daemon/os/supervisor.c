#include "daemon/os/supervisor.h"

#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/cleanup.h"

#define READY "READY=1"

static struct sockaddr_un manager = {.sun_family = AF_UNIX};
static size_t name_length;

void supervisor_keep_to_ourselves(void)
{
    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0);
    const char *name = getenv("NOTIFY_SOCKET");
    if (name && strlen(name) < sizeof(manager.sun_path)) {
        name_length = strlen(name);
        memcpy(manager.sun_path, name, name_length);
        if (*name == '@')
            manager.sun_path[0] = '\0';
    }
    unsetenv("NOTIFY_SOCKET");
}

void supervisor_tell_ready(void)
{
    SB_AUTO_CLOSE int fd = name_length ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (fd >= 0)
        sendto(fd, READY, strlen(READY), MSG_NOSIGNAL, (struct sockaddr *)&manager,
               (socklen_t)(offsetof(struct sockaddr_un, sun_path) + name_length));
}

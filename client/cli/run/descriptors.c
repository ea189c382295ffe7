#include "client/cli/run/descriptors.h"

#include <fcntl.h>
#include <stdbool.h>

#define DESCRIPTORS_FROM 100 /* clear of those that shell scripts name */

int keep_across_exec(int fd)
{
    int copy = fd < 0 ? -1 : fcntl(fd, F_DUPFD, DESCRIPTORS_FROM);
    return fd < 0 || copy >= 0 ? copy : fcntl(fd, F_DUPFD, STDERR_FILENO + 1);
}

void close_all_but(const int kept[], size_t count)
{
    int highest = -1;
    for (size_t i = 0; i < count; i++)
        highest = kept[i] > highest ? kept[i] : highest;
    for (int fd = 0; fd < highest; fd++) {
        bool is_kept = false;
        for (size_t i = 0; i < count; i++)
            is_kept |= kept[i] == fd;
        if (!is_kept)
            close(fd);
    }
    closefrom(highest + 1);
}

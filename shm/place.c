#include "shm/place.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "shm/cleanup.h"

bool sb_is_on_overlay(const char *path)
{
    struct statfs system;
    return statfs(path, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
}

int sb_place_own(struct sb_place *place, struct sb_error *error)
{
    const char *named = secure_getenv(SB_DIR_VARIABLE);
    if (!named || !*named) {
        place->kind = SB_USER_PLACE;
        snprintf(place->path, sizeof(place->path), "%s/slotbag-%u",
                 sb_is_on_overlay("/tmp") ? "/dev/shm" : "/tmp", geteuid());
        return 0;
    }
    char base[sizeof(place->path)] = "";
    if (*named != '/' && !getcwd(base, sizeof(base)))
        return sb_fail_errno(error, SB_DIR_VARIABLE " is relative to the working directory");
    place->kind = SB_NAMED_PLACE;
    if (snprintf(place->path, sizeof(place->path), "%s%s%s", base, *base ? "/" : "", named) >=
        (int)sizeof(place->path))
        return sb_fail(error, -ENAMETOOLONG, SB_DIR_VARIABLE " is longer than %zu bytes",
                       sizeof(place->path) - 1);
    return 0;
}

void sb_place_system(struct sb_place *place)
{
    *place = (struct sb_place){.kind = SB_SYSTEM_PLACE, .path = SB_SYSTEM_DIR};
}

int sb_place_open(const struct sb_place *place, struct sb_error *error)
{
    bool in_tmp = place->kind == SB_USER_PLACE;
    SB_AUTO_CLOSE int directory =
        open(place->path, O_PATH | O_CLOEXEC | (in_tmp ? O_NOFOLLOW : O_DIRECTORY));
    struct stat status;
    if (directory < 0 || (in_tmp && fstat(directory, &status) < 0))
        return sb_fail_errno(error, "cannot open the directory %s", place->path);
    if (in_tmp && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || status.st_mode & 077))
        return sb_fail(error, -EACCES,
                       "%s must be a directory of your own with mode 700, and no symlink; mend "
                       "or remove it, or set " SB_DIR_VARIABLE,
                       place->path);
    return sb_take_fd(&directory);
}

struct sockaddr_un sb_place_socket(const struct sb_place *place, int directory)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t room = sizeof(address.sun_path);
    if (snprintf(address.sun_path, room, "%s/" SB_SOCKET_FILE, place->path) >= (int)room)
        snprintf(address.sun_path, room, "/proc/thread-self/fd/%d/" SB_SOCKET_FILE, directory);
    return address;
}

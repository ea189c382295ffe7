#include "shm/place.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "shm/cleanup.h"

bool sb_is_on_overlay(const char *path)
{
    struct statfs system;
    return statfs(path, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
}

static bool system_was_chosen;

void sb_place_choose_system(void)
{
    system_was_chosen = true;
}

void sb_place_user(struct sb_place *place)
{
    place->kind = SB_USER_PLACE;
    snprintf(place->path, sizeof(place->path), "%s/slotbag-%u",
             sb_is_on_overlay("/tmp") ? "/dev/shm" : "/tmp", geteuid());
}

static bool is_system_dir(const char *path)
{
    size_t length = strlen(SB_SYSTEM_DIR);
    return !strncmp(path, SB_SYSTEM_DIR, length) && !path[length + strspn(path + length, "/")];
}

int sb_place_own(struct sb_place *place, struct sb_error *error)
{
    const char *named = secure_getenv(SB_DIR_VARIABLE);
    if (system_was_chosen || (named && is_system_dir(named))) {
        sb_place_system(place);
        return 0;
    }
    if (!named || !*named) {
        sb_place_user(place);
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

bool sb_place_backup(const struct sb_place *place, struct sb_place *backup)
{
    *backup = (struct sb_place){.kind = place->kind};
    size_t room = sizeof(backup->path);
    if (place->kind == SB_SYSTEM_PLACE)
        return snprintf(backup->path, room, SB_SYSTEM_BACKUP_DIR);
    if (place->kind == SB_USER_PLACE)
        return snprintf(backup->path, room, "/var/tmp/slotbag-%u", geteuid());
    char link[PATH_MAX];
    snprintf(link, sizeof(link), "%s/" SB_BACKUP_LINK, place->path);
    if (readlink(link, backup->path, room - 1) > 0)
        return true;
    const char *named = secure_getenv(SB_BACKUP_VARIABLE);
    return named && *named && snprintf(backup->path, room, "%s", named) < (int)room;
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

int sb_place_has_pool(const struct sb_place *place, const char *name, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = sb_place_open(place, error);
    if (directory < 0)
        return directory;
    char record[PATH_MAX];
    snprintf(record, sizeof(record), SB_POOLS_DIR "/%s" SB_RECORD_SUFFIX, name);
    if (faccessat(directory, record, F_OK, AT_EACCESS) < 0)
        return sb_fail_errno(error, "cannot look for pool '%s' in %s", name, place->path);
    return 0;
}

bool sb_daemon_is_running(const struct sb_place *place)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/" SB_LOCK_FILE, place->path);
    SB_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
    return fd >= 0 && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

struct sockaddr_un sb_place_socket(const struct sb_place *place, int directory)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t room = sizeof(address.sun_path);
    if (snprintf(address.sun_path, room, "%s/" SB_SOCKET_FILE, place->path) >= (int)room)
        snprintf(address.sun_path, room, "/proc/thread-self/fd/%d/" SB_SOCKET_FILE, directory);
    return address;
}

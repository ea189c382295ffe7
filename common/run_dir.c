#include "common/run_dir.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "common/cleanup.h"

bool sb_is_on_overlay(const char *path)
{
    struct statfs system;
    return statfs(path, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
}

static bool system_was_chosen;

void sb_run_dir_choose_system(void)
{
    system_was_chosen = true;
}

void sb_run_dir_user(struct sb_run_dir *run_dir)
{
    run_dir->kind = SB_USER_RUN_DIR;
    snprintf(run_dir->path, sizeof(run_dir->path), "%s/slotbag-%u",
             sb_is_on_overlay("/tmp") ? "/dev/shm" : "/tmp", geteuid());
}

static bool is_system_dir(const char *path)
{
    size_t length = strlen(SB_SYSTEM_DIR);
    return !strncmp(path, SB_SYSTEM_DIR, length) && !path[length + strspn(path + length, "/")];
}

int sb_run_dir_own(struct sb_run_dir *run_dir, struct sb_error *error)
{
    const char *named = secure_getenv(SB_DIR_VARIABLE);
    if (system_was_chosen || (named && is_system_dir(named))) {
        sb_run_dir_system(run_dir);
        return 0;
    }
    if (!named || !*named) {
        sb_run_dir_user(run_dir);
        return 0;
    }
    char base[sizeof(run_dir->path)] = "";
    if (*named != '/' && !getcwd(base, sizeof(base)))
        return sb_fail_errno(error, SB_DIR_VARIABLE " is relative to the working directory");
    run_dir->kind = SB_NAMED_RUN_DIR;
    if (snprintf(run_dir->path, sizeof(run_dir->path), "%s%s%s", base, *base ? "/" : "", named) >=
        (int)sizeof(run_dir->path))
        return sb_fail(error, -ENAMETOOLONG, SB_DIR_VARIABLE " is longer than %zu bytes",
                       sizeof(run_dir->path) - 1);
    return 0;
}

void sb_run_dir_system(struct sb_run_dir *run_dir)
{
    *run_dir = (struct sb_run_dir){.kind = SB_SYSTEM_RUN_DIR, .path = SB_SYSTEM_DIR};
}

bool sb_run_dir_backup(const struct sb_run_dir *run_dir, struct sb_run_dir *backup)
{
    *backup = (struct sb_run_dir){.kind = run_dir->kind};
    size_t room = sizeof(backup->path);
    if (run_dir->kind == SB_SYSTEM_RUN_DIR)
        return snprintf(backup->path, room, SB_SYSTEM_BACKUP_DIR);
    if (run_dir->kind == SB_USER_RUN_DIR)
        return snprintf(backup->path, room, "/var/tmp/slotbag-%u", geteuid());
    char link[PATH_MAX];
    snprintf(link, sizeof(link), "%s/" SB_BACKUP_LINK, run_dir->path);
    if (readlink(link, backup->path, room - 1) > 0)
        return true;
    const char *named = secure_getenv(SB_BACKUP_VARIABLE);
    return named && *named && snprintf(backup->path, room, "%s", named) < (int)room;
}

int sb_run_dir_open(const struct sb_run_dir *run_dir, struct sb_error *error)
{
    bool in_tmp = run_dir->kind == SB_USER_RUN_DIR;
    SB_AUTO_CLOSE int directory =
        open(run_dir->path, O_PATH | O_CLOEXEC | (in_tmp ? O_NOFOLLOW : O_DIRECTORY));
    struct stat status;
    if (directory < 0 || (in_tmp && fstat(directory, &status) < 0))
        return sb_fail_errno(error, "cannot open the directory %s", run_dir->path);
    if (in_tmp && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || status.st_mode & 077))
        return sb_fail(error, -EACCES,
                       "%s must be a directory of your own with mode 700, and no symlink; correct "
                       "or remove it, or set " SB_DIR_VARIABLE,
                       run_dir->path);
    return sb_take_fd(&directory);
}

int sb_run_dir_has_pool(const struct sb_run_dir *run_dir, const char *name, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = sb_run_dir_open(run_dir, error);
    if (directory < 0)
        return directory;
    char record[PATH_MAX];
    snprintf(record, sizeof(record), SB_POOLS_DIR "/%s" SB_RECORD_SUFFIX, name);
    if (faccessat(directory, record, F_OK, AT_EACCESS) < 0)
        return sb_fail_errno(error, "cannot look for pool '%s' in %s", name, run_dir->path);
    return 0;
}

bool sb_daemon_is_running(const struct sb_run_dir *run_dir)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/" SB_LOCK_FILE, run_dir->path);
    SB_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno == EACCES) {
        SB_AUTO_CLOSE int socket = sb_run_dir_connect(run_dir, &(struct sb_error){""});
        return socket >= 0 || socket == -EAGAIN;
    }
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
    return fd >= 0 && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

struct sockaddr_un sb_run_dir_socket(const struct sb_run_dir *run_dir, int directory)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t room = sizeof(address.sun_path);
    if (snprintf(address.sun_path, room, "%s/" SB_SOCKET_FILE, run_dir->path) >= (int)room)
        snprintf(address.sun_path, room, "/proc/thread-self/fd/%d/" SB_SOCKET_FILE, directory);
    return address;
}

int sb_run_dir_connect(const struct sb_run_dir *run_dir, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = sb_run_dir_open(run_dir, error);
    if (directory < 0)
        return directory;
    struct sockaddr_un address = sb_run_dir_socket(run_dir, directory);
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
        return sb_fail_errno(error, "cannot reach the daemon in %s", run_dir->path);
    return sb_take_fd(&fd);
}

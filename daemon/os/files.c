#include "daemon/os/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>

#include "common/cleanup.h"

#define DRAFT ".draft" /* no pool's name starts with a dot */
#define DRAFT_FLAGS (O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC)

struct file_name file_of(const char *pool, const char *suffix)
{
    struct file_name file;
    snprintf(file.text, sizeof(file.text), "%s%s", pool, suffix);
    return file;
}

int file_open_own(int directory, const char *name, int flags, struct sb_error *error)
{
    SB_AUTO_CLOSE int fd =
        openat(directory, name, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, KEPT_FILE_MODE);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return sb_fail_errno(error, "cannot open %s", name);
    if (status.st_uid != geteuid() || !S_ISREG(status.st_mode))
        return sb_fail(error, -EACCES, "%s is not the daemon's own file", name);
    return sb_take_fd(&fd);
}

int file_reopen(int fd, int directory, const char *name, int flags)
{
    if (!file_was_removed(fd))
        return openat(directory, name, flags | O_NOFOLLOW | O_CLOEXEC);
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return open(path, flags | O_CLOEXEC);
}

bool file_exists(int directory, const char *name)
{
    return faccessat(directory, name, F_OK, 0) == 0 || errno != ENOENT;
}

bool file_was_removed(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && status.st_nlink == 0;
}

bool file_wrote(ssize_t written, size_t length)
{
    if (written >= 0)
        errno = ENOSPC;
    return written == (ssize_t)length;
}

static bool finish_draft(int directory, const char *name, bool written)
{
    if (written && renameat(directory, DRAFT, directory, name) == 0)
        return true;
    int cause = errno;
    unlinkat(directory, DRAFT, 0);
    errno = cause;
    return false;
}

bool file_write(int directory, const char *name, const struct iovec parts[], int count)
{
    size_t length = 0;
    for (int i = 0; i < count; i++)
        length += parts[i].iov_len;
    SB_AUTO_CLOSE int fd = openat(directory, DRAFT, DRAFT_FLAGS, KEPT_FILE_MODE);
    return finish_draft(directory, name, fd >= 0 && file_wrote(writev(fd, parts, count), length));
}

bool file_copy_to(int from, int to)
{
    ssize_t copied = 0;
    for (off_t at = 0; (copied = sendfile(to, from, &at, INT32_MAX)) > 0;) {
    }
    return copied == 0;
}

bool file_copy_sparse_to(int from, int to)
{
    off_t at = 0;
    for (off_t end = 0; (at = lseek(from, end, SEEK_DATA)) >= 0;) {
        if ((end = lseek(from, at, SEEK_HOLE)) < 0 || lseek(to, at, SEEK_SET) < 0)
            return false;
        while (at < end)
            if (sendfile(to, from, &at, (size_t)(end - at)) <= 0)
                return false;
    }
    return errno == ENXIO;
}

bool file_copy(int from, int directory, const char *name)
{
    SB_AUTO_CLOSE int fd = openat(directory, DRAFT, DRAFT_FLAGS, KEPT_FILE_MODE);
    return finish_draft(directory, name, fd >= 0 && file_copy_to(from, fd));
}

int files_each(int directory, const char *suffix, int (*visit)(char *stem, struct sb_error *error),
               struct sb_error *error)
{
    struct dirent **files = NULL;
    int count = scandirat(directory, ".", &files, NULL, alphasort);
    int rc = count < 0 ? sb_fail_errno(error, "cannot list the pools") : 0;
    for (int i = 0; i < count; i++) {
        char *found = strrchr(files[i]->d_name, '.');
        if (rc == 0 && found && !strcmp(found, suffix)) {
            *found = '\0';
            rc = visit(files[i]->d_name, error);
        }
        free(files[i]);
    }
    free(files);
    return rc;
}

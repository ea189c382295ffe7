#include "client/cli/doctor/host.h"

#include <linux/magic.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#include "client/cli/doctor/findings.h"
#include "common/cleanup.h"
#include "common/control.h"
#include "common/proc.h"
#include "common/text.h"

#define NO_ROOM (UINT64_C(1) << 20)
#define LITTLE_ROOM (UINT64_C(64) << 20) /* all that a Docker container has by default */

void doctor_check_kernel(void)
{
    struct utsname system = {0};
    uname(&system);
    bool too_old = strverscmp(system.release, SB_OLDEST_KERNEL) < 0;
    doctor_find(too_old ? GRADE_FAIL : GRADE_OK, "kernel", "Linux %s", system.release);
    if (too_old)
        doctor_add("-> Upgrade to " SB_OLDEST_KERNEL " or later.");
    struct sb_proc self;
    if (sb_proc_read(getpid(), &self))
        return;
    doctor_find(GRADE_WARN, "kernel", "/proc is missing, or is of another PID namespace");
    doctor_add("-> Mount this namespace's /proc, which gives names and finds a job's processes.");
}

bool doctor_check_directory(const struct sb_run_dir *run_dir)
{
    struct sb_error error;
    SB_AUTO_CLOSE int directory = sb_run_dir_open(run_dir, &error);
    if (directory >= 0 || directory == -ENOENT) {
        doctor_find(GRADE_OK, "directory", "%s%s", run_dir->path,
                    directory < 0 ? ", which the daemon has yet to make" : "");
        return true;
    }
    doctor_find(GRADE_FAIL, "directory", "%s", error.text);
    doctor_add("-> Mend it, or set " SB_DIR_VARIABLE " to a directory of your own on tmpfs.");
    return false;
}

void doctor_check_room(const struct sb_run_dir *run_dir)
{
    const char *path = run_dir->kind == SB_USER_RUN_DIR ? "/dev/shm" : run_dir->path;
    struct statfs system;
    if (statfs(path, &system) < 0) {
        doctor_find(GRADE_FAIL, "room", "cannot examine %s, where the pools live: %m", path);
        doctor_add("-> Mount a tmpfs there, or set " SB_DIR_VARIABLE " to a directory on one.");
        return;
    }
    if (system.f_type != TMPFS_MAGIC && system.f_type != RAMFS_MAGIC) {
        doctor_find(GRADE_WARN, "room", "%s is not on tmpfs, so pools are written to disk", path);
        doctor_add("-> Set " SB_DIR_VARIABLE " to a directory under /dev/shm or /run.");
        return;
    }
    if (!system.f_blocks) {
        doctor_find(GRADE_OK, "room", "%s has no limit but the host's memory", path);
        return;
    }
    uint64_t room = system.f_bavail * (uint64_t)system.f_bsize;
    bool little = room <= LITTLE_ROOM || system.f_bavail < system.f_blocks / 10;
    doctor_find(room < NO_ROOM ? GRADE_FAIL
                : little       ? GRADE_WARN
                               : GRADE_OK,
                "room", "%s has %s free of %s", path, sb_size_text(room).text,
                sb_size_text(system.f_blocks * (uint64_t)system.f_bsize).text);
    if (little)
        doctor_add("-> New pools must fit: remount it with a larger size= (Docker: --shm-size).");
}

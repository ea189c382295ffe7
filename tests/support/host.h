/* A host of the test's own: private mounts and other users. All of it needs root, or skips. */
#ifndef TEST_HOST_H
#define TEST_HOST_H

#include "tests/support/child.h"

/* Until the test ends, its mounts are seen only by the processes that it starts. */
void private_mounts(void);
void mount_tmpfs(const char *path, const char *options);

/* Private mounts and network, with the default directories empty and no SLOTBAG_DIR. */
void private_host(void);

/* The build on that host, since other users may not be able to enter its own directory. */
#define PUBLIC_BUILD "/run/build"

/* On that host, as in a container. There a mapping does not keep a member's lock. */
void mount_overlay_on_tmp(void);
/* Ends the test's processes, empties the directories that are in memory, and changes the boot id.
 */
void reboot_host(void);

/* Just numbers: the host has no such accounts. */
struct user {
    uid_t uid;
    gid_t gid;
    gid_t also_in; /* a supplementary group, or 0 */
};

void become_user(const struct user *user);

/* These need private_host(). The user must be static, and the child has no pool open. */
struct child child_as(const struct user *user);
struct program slotbag_start_as(const struct user *user, const char *const arguments[]);
struct result slotbag_as(const struct user *user, const char *const arguments[]);
#define SLOTBAG_AS(user, ...) slotbag_as(user, (const char *const[]){__VA_ARGS__, NULL})

#endif

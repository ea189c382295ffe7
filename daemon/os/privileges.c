#include "daemon/os/privileges.h"

#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "common/cleanup.h"
#include "common/text.h"

#define NO_GROUP 65534

static int become(const char *user, struct sb_error *error)
{
    bool is_number = !user[strspn(user, SB_DIGITS)];
    uid_t uid = is_number ? (uid_t)strtoul(user, NULL, 10) : 0;
    const struct passwd *account = is_number ? getpwuid(uid) : getpwnam(user);
    if (!account && !is_number)
        return sb_fail(error, -EINVAL, "user: there is no user '%.64s'", user);
    uid = account ? account->pw_uid : uid;
    if (uid == 0)
        return 0;
    gid_t gid = account ? account->pw_gid : NO_GROUP;
    if ((account ? initgroups(account->pw_name, gid) : setgroups(0, NULL)) < 0 ||
        setresgid(gid, gid, gid) < 0 || setresuid(uid, uid, uid) < 0)
        return sb_fail_errno(error, "a helper program cannot become the pool's user '%.64s'", user);
    return 1;
}

int privileges_drop(const char *user, struct sb_error *error)
{
    int rc = *user && geteuid() == 0 ? become(user, error) : 0;
    if (rc < 0)
        return rc;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    /* The pool's user must not read the password from our memory, or the maker's environment. */
    if (syscall(SYS_capset, &header, none) < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        prctl(PR_SET_DUMPABLE, 0) < 0)
        return sb_fail_errno(error, "a helper program cannot give up its privileges");
    return rc;
}

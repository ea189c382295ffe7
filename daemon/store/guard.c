#include "daemon/store/guard.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/run_dir.h"
#include "daemon/os/files.h"

#define RETIRED_SUFFIX ".retired" /* after the pool's name and the id */

struct name {
    char text[sizeof(((struct sockaddr_un *)NULL)->sun_path)];
};

static uint32_t path_hash;
static const int *directory;

void guards_init(uint32_t hash_of_path, const int *run_dir_fd)
{
    path_hash = hash_of_path;
    directory = run_dir_fd;
}

static struct name prefix_of(const char *pool)
{
    struct name prefix;
    snprintf(prefix.text, sizeof(prefix.text), "slotbag:%08x:%.63s:", path_hash, pool);
    return prefix;
}

static struct name retired_file(const char *pool, uint32_t id)
{
    struct name file;
    snprintf(file.text, sizeof(file.text), "%.63s.%08x" RETIRED_SUFFIX, pool, id);
    return file;
}

uint32_t guard_new_id(void)
{
    uint32_t id = 0;
    return getrandom(&id, sizeof(id), GRND_INSECURE) < 0 ? (uint32_t)sb_now_ns() : id;
}

int guard_bind(const char *pool, uint32_t id, struct sb_error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return sb_fail_errno(error, "the daemon cannot make a guard");
    int length = snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "%.88s%08x:%08x",
                          prefix_of(pool).text, id, guard_new_id());
    if (bind(fd, (struct sockaddr *)&address,
             (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length)) < 0)
        return sb_fail_errno(error, "the daemon cannot make a guard");
    return sb_take_fd(&fd);
}

/* Gives the id, if this socket is a guard of the daemon's user with this prefix. */
static bool read_guard(struct nlmsghdr *message, const char *prefix, uint32_t *id)
{
    struct name name = {""};
    uint32_t uid = UINT32_MAX;
    size_t header = NLMSG_LENGTH(sizeof(struct unix_diag_msg));
    long left = (long)message->nlmsg_len - (long)header;
    for (struct rtattr *field = (void *)((char *)message + header); RTA_OK(field, left);
         field = RTA_NEXT(field, left)) {
        const char *bytes = RTA_DATA(field);
        size_t length = RTA_PAYLOAD(field);
        if (field->rta_type == UNIX_DIAG_UID)
            memcpy(&uid, bytes, sizeof(uid));
        if (field->rta_type == UNIX_DIAG_NAME && length && length <= sizeof(name.text) && !*bytes)
            memcpy(name.text, bytes + 1, length - 1);
    }
    if (uid != geteuid() || strncmp(name.text, prefix, strlen(prefix)) != 0)
        return false;
    *id = (uint32_t)strtoul(name.text + strlen(prefix), NULL, 16);
    return true;
}

typedef bool guard_filter(const char *pool, uint32_t found, uint32_t id);

/* 1 if one of the pool's guards passes the filter, 0 if none does, or a negative errno. */
static int find_guard(const char *pool, uint32_t id, guard_filter *filter)
{
    struct {
        struct nlmsghdr header;
        struct unix_diag_req body;
    } question = {
        {sizeof(question), SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
        {.sdiag_family = AF_UNIX,
         .udiag_states = 1u << TCP_CLOSE,
         .udiag_show = UDIAG_SHOW_NAME | UDIAG_SHOW_UID}};
    SB_AUTO_CLOSE int kernel =
        socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (kernel < 0 || send(kernel, &question, sizeof(question), 0) < 0)
        return -errno;
    struct name prefix = prefix_of(pool);
    alignas(struct nlmsghdr) char answer[8192];
    for (ssize_t left = 0; (left = recv(kernel, answer, sizeof(answer), 0)) > 0;) {
        for (struct nlmsghdr *message = (void *)answer; NLMSG_OK(message, left);
             message = NLMSG_NEXT(message, left)) {
            uint32_t found = 0;
            if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY) /* the end, or an error: 0 or why */
                return *(const int *)NLMSG_DATA(message);
            if (read_guard(message, prefix.text, &found) && filter(pool, found, id))
                return 1;
        }
    }
    return -EIO;
}

static bool is_same(const char *pool, uint32_t found, uint32_t id)
{
    (void)pool;
    return found == id;
}

static bool is_another_in_use(const char *pool, uint32_t found, uint32_t id)
{
    return found != id && faccessat(*directory, retired_file(pool, found).text, F_OK, 0) < 0;
}

bool guard_exists(const char *pool, uint32_t id)
{
    return find_guard(pool, id, is_same) > 0;
}

int guard_check(const char *pool, uint32_t id, struct sb_error *error)
{
    int found = find_guard(pool, id, is_another_in_use);
    if (found == -EMFILE || found == -ENFILE || found == -ENOMEM)
        return sb_fail(error, found, "the daemon cannot look for guards: %s",
                       strerrordesc_np(-found));
    if (found <= 0)
        return 0;
    return sb_fail(error, -EADDRINUSE,
                   "another pool of this name is still in use: its files were removed, or one of "
                   "you has a private /tmp. Wait for its users or end them (`ss -xap | grep %s` "
                   "lists them), or share one " SB_DIR_VARIABLE,
                   prefix_of(pool).text);
}

bool guards_work(void)
{
    return find_guard(GUARD_OF_DAEMON, 0, is_same) >= 0;
}

void guard_retire(const char *pool, uint32_t id)
{
    if (guard_exists(pool, id))
        mknodat(*directory, retired_file(pool, id).text, S_IFREG | KEPT_FILE_MODE, 0);
}

static int prune(char *stem, struct sb_error *error)
{
    (void)error;
    char *dot = strrchr(stem, '.');
    if (!dot)
        return 0;
    *dot = '\0';
    uint32_t id = (uint32_t)strtoul(dot + 1, NULL, 16);
    if (find_guard(stem, id, is_same) == 0)
        unlinkat(*directory, retired_file(stem, id).text, 0);
    return 0;
}

void guards_prune(void)
{
    struct sb_error ignored;
    files_each(*directory, RETIRED_SUFFIX, prune, &ignored);
}

#include "daemon/store/guard.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/run_dir.h"
#include "daemon/os/files.h"
#include "daemon/os/sock_diag.h"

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
        return sb_fail_errno(error,
                             "the daemon cannot open the socket that marks the pool as in use");
    int length = snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "%.88s%08x:%08x",
                          prefix_of(pool).text, id, guard_new_id());
    if (bind(fd, (struct sockaddr *)&address,
             (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length)) < 0)
        return sb_fail_errno(error,
                             "the daemon cannot open the socket that marks the pool as in use");
    return sb_take_fd(&fd);
}

struct search {
    const char *pool;
    struct name prefix;
    uint32_t id;
    enum which_guard {
        THIS_ID,
        ANOTHER_IN_USE
    } which;
};

static bool is_wanted(const struct unix_socket_info *socket, const void *wanted)
{
    const struct search *search = wanted;
    size_t length = strlen(search->prefix.text);
    if (socket->uid != geteuid() || strncmp(socket->name, search->prefix.text, length) != 0)
        return false;
    uint32_t id = (uint32_t)strtoul(socket->name + length, NULL, 16);
    if (search->which == THIS_ID)
        return id == search->id;
    return id != search->id &&
           faccessat(*directory, retired_file(search->pool, id).text, F_OK, 0) < 0;
}

/* 1 if the pool has such a guard, 0 if it has none, or a negative errno. */
static int find_guard(const char *pool, uint32_t id, enum which_guard which)
{
    return sock_diag_find_unix(is_wanted, &(struct search){pool, prefix_of(pool), id, which});
}

bool guard_exists(const char *pool, uint32_t id)
{
    return find_guard(pool, id, THIS_ID) > 0;
}

int guard_check(const char *pool, uint32_t id, struct sb_error *error)
{
    int found = find_guard(pool, id, ANOTHER_IN_USE);
    if (found == -EMFILE || found == -ENFILE || found == -ENOMEM)
        return sb_fail(error, found, "the daemon cannot check whether the pool is still in use: %s",
                       strerrordesc_np(-found));
    if (found <= 0)
        return 0;
    return sb_fail(
        error, -EADDRINUSE,
        "another pool of this name is still in use: its files were removed, or a private /tmp "
        "hides them from this daemon. Wait for its users or end them (`ss -xap | grep %s` "
        "lists them), or share one " SB_DIR_VARIABLE,
        prefix_of(pool).text);
}

bool guards_work(void)
{
    return find_guard(GUARD_OF_DAEMON, 0, THIS_ID) >= 0;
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
    if (find_guard(stem, id, THIS_ID) == 0)
        unlinkat(*directory, retired_file(stem, id).text, 0);
    return 0;
}

void guards_prune(void)
{
    struct sb_error ignored;
    files_each(*directory, RETIRED_SUFFIX, prune, &ignored);
}

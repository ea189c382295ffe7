#include "client/lib/creations.h"

#include <string.h>
#include <sys/mman.h>

#include "client/lib/fork_guard.h"

/* Under the fork guard. Oldest first; a daemon has no more pools than this list has room for. */
static TAILQ_HEAD(, sb_creation) creations = TAILQ_HEAD_INITIALIZER(creations);
static unsigned count;

static bool is_own(const struct sb_creation *creation)
{
    return creation && pthread_equal(creation->thread, pthread_self());
}

static struct sb_creation *find(const struct sb_call *call)
{
    struct sb_creation *found = NULL;
    struct sb_creation *creation = NULL;
    TAILQ_FOREACH (creation, &creations, link)
        if (!is_own(found) && !strcmp(creation->name, call->request.name) &&
            !strcmp(creation->run_dir.path, call->run_dir.path))
            found = creation;
    return found;
}

static struct sb_creation *unlist(struct sb_creation *creation)
{
    if (creation) {
        TAILQ_REMOVE(&creations, creation, link);
        count--;
    }
    return creation;
}

static int copy_settings(struct sb_settings *to, const struct sb_settings *from,
                         struct sb_error *error)
{
    SB_AUTO_FREE char *packed = NULL;
    int length = sb_settings_pack(from, &packed, error);
    return length < 0 ? length : sb_settings_unpack(to, packed, (size_t)length, error);
}

int sb_creation_add(const struct sb_call *call, int hold, struct sb_error *error)
{
    struct sb_creation *creation = malloc(sizeof(*creation));
    void *page = creation ? mmap(NULL, 1, PROT_NONE, MAP_SHARED, hold, 0) : MAP_FAILED;
    if (page == MAP_FAILED) {
        free(creation);
        return sb_fail_errno(error, "cannot keep temporary pool '%s' alive until it is opened",
                             call->request.name);
    }
    *creation =
        (struct sb_creation){.run_dir = call->run_dir, .thread = pthread_self(), .hold = page};
    memcpy(creation->name, call->request.name, sizeof(creation->name));
    int rc = copy_settings(&creation->settings, call->settings, error);
    if (rc < 0) {
        sb_creation_free(creation);
        return rc;
    }
    sb_fork_guard_lock();
    struct sb_creation *earlier = find(call);
    if (is_own(earlier) || count == SB_MAX_POOLS)
        sb_creation_free(unlist(is_own(earlier) ? earlier : TAILQ_FIRST(&creations)));
    TAILQ_INSERT_TAIL(&creations, creation, link);
    count++;
    sb_fork_guard_unlock();
    return 0;
}

bool sb_creation_exists(const struct sb_call *call)
{
    sb_fork_guard_lock();
    bool exists = find(call);
    sb_fork_guard_unlock();
    return exists;
}

struct sb_creation *sb_creation_take(const struct sb_call *call)
{
    sb_fork_guard_lock();
    struct sb_creation *creation = unlist(find(call));
    sb_fork_guard_unlock();
    return creation;
}

void sb_creation_free(struct sb_creation *creation)
{
    if (!creation)
        return;
    munmap(creation->hold, 1);
    sb_settings_free(&creation->settings);
    free(creation);
}

void sb_forget_creation(const struct sb_call *call)
{
    sb_creation_free(sb_creation_take(call));
}

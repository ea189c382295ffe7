#include "daemon/os/user_names.h"

#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "daemon/os/task.h"

#define USERS_KEPT SB_MAX_MEMBERS
#define ENTRY_SIZE 16384
#define WORTH_WAITING_NS (250 * SB_MS)
#define GIVE_UP_NS (30 * SB_SECOND)
#define FRESH_NS (60 * SB_SECOND)

struct user {
    int64_t asked_ns;
    uid_t uid;
    bool is_awaited; /* its first look-up is under way */
    struct user_name name;
};

static struct user users[USERS_KEPT]; /* a ring */
static uint64_t user_count;

struct look_up {
    struct blocking_task task;
    uid_t uid;
    bool failed;
    struct user_name name;
};

static struct user *users_end(void)
{
    return users + (user_count < USERS_KEPT ? user_count : USERS_KEPT);
}

static struct user *find(uid_t uid)
{
    for (struct user *user = users; user < users_end(); user++)
        if (user->uid == uid)
            return user;
    return NULL;
}

static void ask_system(struct blocking_task *task)
{
    struct look_up *look_up = CONTAINER_OF(task, struct look_up, task);
    char buffer[ENTRY_SIZE];
    struct passwd entry;
    struct passwd *found = NULL;
    look_up->failed = getpwuid_r(look_up->uid, &entry, buffer, sizeof(buffer), &found) != 0;
    if (found)
        snprintf(look_up->name.text, sizeof(look_up->name.text), "%s", found->pw_name);
}

/* A directory server that is down leaves the name as it was. */
static void on_answer(struct blocking_task *task, bool timed_out)
{
    const struct look_up *look_up = CONTAINER_OF(task, struct look_up, task);
    struct user *user = find(look_up->uid);
    if (!user)
        return;
    user->is_awaited = false;
    if (!timed_out && !look_up->failed)
        user->name = look_up->name;
}

static void free_look_up(struct blocking_task *task)
{
    free(CONTAINER_OF(task, struct look_up, task));
}

static bool start_look_up(struct user *user)
{
    struct look_up *look_up = malloc(sizeof(*look_up));
    user->asked_ns = sb_now_ns();
    if (!look_up)
        return false;
    *look_up = (struct look_up){
        .task = {.work = ask_system, .on_done = on_answer, .release = free_look_up},
        .uid = user->uid};
    if (blocking_task_start(&look_up->task, GIVE_UP_NS))
        return true;
    free(look_up);
    return false;
}

struct user_name user_name(uid_t uid)
{
    struct user *user = find(uid);
    if (!user) {
        user = &users[user_count++ % USERS_KEPT];
        *user = (struct user){.uid = uid};
        user->is_awaited = start_look_up(user);
    } else if (sb_now_ns() - user->asked_ns > FRESH_NS) {
        start_look_up(user);
    }
    return user->name;
}

struct user_name user_text(uid_t uid)
{
    struct user_name name = user_name(uid);
    if (!*name.text)
        snprintf(name.text, sizeof(name.text), "%u", uid);
    return name;
}

bool user_names_are_coming(void)
{
    int64_t now = sb_now_ns();
    for (const struct user *user = users; user < users_end(); user++)
        if (user->is_awaited && now - user->asked_ns < WORTH_WAITING_NS)
            return true;
    return false;
}

/*
 * Each thread's last failure and warning. They are on the heap, since the fast path makes the
 * library's thread-local storage static, and dlopen() has little of that to give.
 */
#include "client/lib/errmsg.h"
#include "client/lib/linkage.h"
#include "client/lib/slotbag.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

struct messages {
    struct sb_error error;
    struct sb_error warning;
};

static SB_THREAD_LOCAL struct messages *own_messages;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t at_thread_exit;
static _Atomic bool has_key;

static void forget(void *messages)
{
    own_messages = NULL;
    free(messages);
}

static void make_key(void)
{
    has_key = pthread_key_create(&at_thread_exit, forget) == 0;
}

/* A plugin that has the library in it may be unloaded before its threads end. */
__attribute__((destructor)) static void delete_key(void)
{
    if (atomic_exchange(&has_key, false))
        pthread_key_delete(at_thread_exit);
}

static struct messages *thread_messages(void)
{
    static struct messages shared_fallback;
    if (own_messages)
        return own_messages;
    int cause = errno; /* which the caller may be about to describe */
    pthread_once(&once, make_key);
    own_messages = calloc(1, sizeof(*own_messages));
    if (own_messages && has_key)
        pthread_setspecific(at_thread_exit, own_messages);
    errno = cause;
    return own_messages ? own_messages : &shared_fallback;
}

struct sb_error *sb_thread_error(void)
{
    return &thread_messages()->error;
}

struct sb_error *sb_thread_warning(void)
{
    return &thread_messages()->warning;
}

SB_EXPORT const char *slotbag_warning(void)
{
    const char *text = sb_thread_warning()->text;
    return *text ? text : NULL;
}

SB_EXPORT const char *slotbag_errmsg(void)
{
    return sb_thread_error()->text;
}

/*
 * Each thread's last failure. It is on the heap, since the fast path makes the library's thread-
 * local storage static, and dlopen() has little of that to give.
 */
#include <errno.h>
#include <stdlib.h>

#include "client/handle.h"

static SB_THREAD_LOCAL struct sb_error *own_error;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t at_thread_exit;
static bool has_key;

static void forget(void *error)
{
    own_error = NULL;
    free(error);
}

static void make_key(void)
{
    has_key = pthread_key_create(&at_thread_exit, forget) == 0;
}

struct sb_error *sb_thread_error(void)
{
    static struct sb_error shared_for_want_of_memory;
    if (own_error)
        return own_error;
    int cause = errno; /* which the caller may be about to describe */
    pthread_once(&once, make_key);
    own_error = calloc(1, sizeof(*own_error));
    if (own_error && has_key)
        pthread_setspecific(at_thread_exit, own_error);
    errno = cause;
    return own_error ? own_error : &shared_for_want_of_memory;
}

SB_EXPORT const char *slotbag_errmsg(void)
{
    return sb_thread_error()->text;
}

#include "tests/support/threads.h"

#include <sys/syscall.h>

pthread_t thread_running(void *(*body)(void *), void *argument)
{
    pthread_t thread = 0;
    assert_int_equal(pthread_create(&thread, NULL, body, argument), 0);
    return thread;
}

void *thread_result(pthread_t thread)
{
    void *result = NULL;
    struct timespec until = {.tv_sec = time(NULL) + DEADLINE_MS / 1000};
    assert_int_equal(pthread_timedjoin_np(thread, &result, &until), 0);
    return result;
}

void *thread_idles(void *unused)
{
    while (pause() < 0) {
    }
    return unused;
}

int step_add_threads(struct child_state *state, long count)
{
    (void)state;
    while (count--)
        thread_running(thread_idles, NULL);
    return 0;
}

static void (*destructors[8])(void *); /* by key */

void note_thread_key(pthread_key_t key, void (*destructor)(void *))
{
    if (key >= SB_LENGTH(destructors))
        abort();
    destructors[key] = destructor;
}

void run_thread_destructors(void)
{
    for (pthread_key_t key = 0; key < SB_LENGTH(destructors); key++) {
        void *value = destructors[key] ? pthread_getspecific(key) : NULL;
        if (value) {
            pthread_setspecific(key, NULL);
            destructors[key](value);
        }
    }
}

void vanish(int unused)
{
    syscall(SYS_exit, unused);
}

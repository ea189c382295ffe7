/*
 * A wait that an event loop can poll. Wakers know only futexes, so while a request is pending a
 * small thread sleeps in its cell, and makes a descriptor readable when a scan finds enough. It
 * never claims: that is left to the caller, so a cancel has nothing to give back.
 */
#include <signal.h>
#include <sys/eventfd.h>

#include "client/lib/acquire.h"
#include "client/lib/fork_guard.h"
#include "shm/rescue.h"

#define STACK_SIZE ((size_t)256 * 1024)

struct slotbag_request {
    struct slotbag *pool;
    /* Of the membership. A forked child has neither, though it may get its dead parent's key. */
    uint64_t key;
    uint32_t incarnation;
    struct sb_wait wait;
    int timeout_ms;
    void (*before_answer)(void); /* only a job has one */
    int ready;
    pthread_t sleeper;
    bool has_sleeper; /* which then has the wait to itself */
    _Atomic bool stopping;
};

static bool is_asked_about_offers(const struct sb_scanner *scanner)
{
    uint32_t signal = atomic_load(&sb_cell_at(scanner->bag, scanner->cell)->signal);
    return scanner->need > 1 && sb_signal_state(signal) == SB_WOKEN &&
           sb_next_borrower(scanner->bag, scanner->cell).cell == scanner->cell;
}

static void *sleep_until_ready(void *argument)
{
    struct slotbag_request *request = argument;
    /* Read after arming, as (W): either this sees the flag, or stop_sleeper()'s wake-up sees us. */
    while (!atomic_load(&request->stopping)) {
        sb_wait_sleep(&request->wait);
        if (request->before_answer && is_asked_about_offers(&request->wait.scanner))
            request->before_answer();
        if (sb_try_in_line(request->pool, &request->wait, NULL) != -EAGAIN)
            break;
    }
    eventfd_write(request->ready, 1);
    return NULL;
}

/* With every signal blocked, since the program does not expect this thread to take any. */
static int start_sleeper(struct slotbag_request *request)
{
    sigset_t all;
    sigfillset(&all);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_attr_setsigmask_np(&attributes, &all);
    request->stopping = false;
    int rc = pthread_create(&request->sleeper, &attributes, sleep_until_ready, request);
    pthread_attr_destroy(&attributes);
    request->has_sleeper = rc == 0;
    return rc == 0 ? -EAGAIN : sb_fail(&sb_last_error, -ENOMEM, "cannot start a thread to wait in");
}

static void stop_sleeper(struct slotbag_request *request)
{
    if (!request->has_sleeper)
        return;
    /* The wake-up below would hide one that was lost. */
    sb_count_missing_signal(request->wait.scanner.bag, request->wait.scanner.queue, SB_NONE);
    atomic_store(&request->stopping, true);
    sb_cell_wake(request->wait.scanner.bag, request->wait.scanner.cell);
    pthread_join(request->sleeper, NULL);
    request->has_sleeper = false;
}

static int begin(struct slotbag *pool, size_t n, uint32_t queue, int timeout_ms,
                 void (*before_answer)(void), struct slotbag_request **request)
{
    int rc = sb_check_borrow(pool, n, 0);
    if (rc < 0)
        return rc;
    struct slotbag_request *made = malloc(sizeof(*made));
    /* Readable at first, since nothing is known yet. */
    int ready = made ? eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (ready < 0) {
        rc = sb_fail_errno(&sb_last_error, "cannot make a request");
        free(made);
        return rc;
    }
    *made = (struct slotbag_request){.pool = pool,
                                     .key = sb_key(pool),
                                     .incarnation = pool->incarnation,
                                     .wait.scanner = sb_scanner_for(pool, (uint32_t)n, queue),
                                     .wait.is_job = before_answer != NULL,
                                     .timeout_ms = timeout_ms,
                                     .before_answer = before_answer,
                                     .ready = ready};
    rc = sb_join_line(pool, &made->wait, timeout_ms, 0);
    if (rc == 0) {
        sb_try_in_line(pool, &made->wait, NULL); /* arms the cell, from when it gets its turn */
        *request = made;
        return 0;
    }
    rc = sb_fail_acquire(pool, &made->wait.scanner, rc, -1);
    slotbag_request_close(made);
    return rc;
}

int sb_job_request(struct slotbag *pool, size_t n, int timeout_ms, void (*before_answer)(void),
                   struct slotbag_request **request)
{
    return begin(pool, n, SB_NONE, timeout_ms, before_answer, request);
}

SB_EXPORT int slotbag_request_borrow(struct slotbag *pool, size_t n,
                                     struct slotbag_request **request)
{
    if (!pool || !request)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_borrow: an argument is NULL");
    return begin(pool, n, SB_NONE, -1, NULL, request);
}

SB_EXPORT int slotbag_request_recv(struct slotbag *pool, int queue,
                                   struct slotbag_request **request)
{
    if (!pool || !request)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_recv: an argument is NULL");
    return sb_check_queue(pool, queue) < 0 ? -EINVAL
                                           : begin(pool, 1, (uint32_t)queue, -1, NULL, request);
}

SB_EXPORT int slotbag_request_fd(const struct slotbag_request *request)
{
    return request ? request->ready : sb_fail(&sb_last_error, -EINVAL, "the request is NULL");
}

static bool is_in_line(const struct slotbag_request *request)
{
    struct slotbag *pool = request->pool;
    /* Acquire (J): pairs with the release in become_member(), which publishes the incarnation. */
    return request->key == atomic_load_explicit(&pool->key, memory_order_acquire) &&
           request->incarnation == pool->incarnation && request->wait.scanner.cell != SB_NONE;
}

static int finish(struct slotbag_request *request, struct slotbag_lease leases[])
{
    eventfd_t count = 0;
    if (eventfd_read(request->ready, &count) < 0 && request->has_sleeper)
        return sb_fail(&sb_last_error, -EAGAIN, "the request is still waiting");
    if (request->has_sleeper)
        pthread_join(request->sleeper, NULL);
    request->has_sleeper = false;
    int rc = sb_try_in_line(request->pool, &request->wait, leases);
    if (rc == -EAGAIN && (rc = start_sleeper(request)) == -EAGAIN)
        return sb_fail(&sb_last_error, rc, "the request is still waiting");
    sb_wait_leave(&request->wait, rc);
    return rc < 0 ? sb_fail_acquire(request->pool, &request->wait.scanner, rc, request->timeout_ms)
                  : 0;
}

SB_EXPORT int slotbag_request_finish(struct slotbag_request *request, struct slotbag_lease leases[])
{
    if (!request || !leases)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_finish: an argument is NULL");
    if (!is_in_line(request))
        return sb_fail(&sb_last_error, -ESTALE,
                       "this request has finished, or is from before a fork");
    SB_NO_CANCEL;
    return finish(request, leases);
}

SB_EXPORT void slotbag_request_close(struct slotbag_request *request)
{
    if (!request)
        return;
    SB_NO_CANCEL;
    if (is_in_line(request)) {
        stop_sleeper(request);
        sb_wait_leave(&request->wait, -ECANCELED);
    }
    close(request->ready);
    free(request);
}

/*
 * Borrows a shared buffer, works on it, and returns it. Run several, and kill any of them.
 *
 *     cc worker.c $(pkg-config --cflags --libs slotbag) -o worker
 *     ./worker NAME ROUNDS WORK_MS
 */
#include <errno.h>
#include <slotbag.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int fail(void)
{
    fprintf(stderr, "worker: %s\n", slotbag_errmsg());
    return 1;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "worker";
    long rounds = argc > 2 ? strtol(argv[2], NULL, 10) : 10;
    long work_ms = argc > 3 ? strtol(argv[3], NULL, 10) : 500;
    setlinebuf(stdout);

    /* Whoever comes first makes the pool, and starts the daemon. */
    const char *settings[] = {"slots=2", "size=1M", NULL};
    struct slotbag *pool = NULL;
    if (slotbag_create("example", settings) < 0 || slotbag_open("example", NULL, &pool) < 0)
        return fail();
    if (slotbag_warning())
        fprintf(stderr, "%s\n", slotbag_warning());

    for (long round = 0; round < rounds; round++) {
        struct slotbag_lease lease;
        int rc = slotbag_borrow(pool, 0, &lease);
        if (rc == -EAGAIN) {
            printf("%s waits\n", name);
            rc = slotbag_borrow(pool, 10000, &lease);
        }
        if (rc < 0)
            return fail();

        char *text = lease.data;
        if (lease.flags & SLOTBAG_OWNER_DIED)
            printf("%s has buffer %u, whose holder died; it reads \"%.40s\"\n", name, lease.index,
                   text);
        else
            printf("%s has buffer %u\n", name, lease.index);
        snprintf(text, lease.size, "%s was here", name);
        usleep((useconds_t)work_ms * 1000);

        slotbag_return(pool, &lease);
    }
    slotbag_close(pool);
    printf("%s is done\n", name);
    return 0;
}

/* Sends one frame, and holds the pool's other buffer until it is killed. */
#include <slotbag.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
    struct slotbag *pool = NULL;
    struct slotbag_lease leases[2];
    if (slotbag_open("frames", NULL, &pool) == 0 &&
        slotbag_borrow_many(pool, 2, 10000, leases) == 0) {
        memset(leases[0].data, 7, leases[0].size);
        if (slotbag_send(pool, &leases[0], slotbag_queue(pool, "ready"), leases[0].size) == 0)
            pause();
    }
    fprintf(stderr, "%s\n", slotbag_errmsg());
    return 1;
}

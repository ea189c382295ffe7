/* SPDX-License-Identifier: MIT */
#include "daemon.h"

#include <err.h>
#include <stdlib.h>

#include "child.h"
#include "os.h"

struct pool_order {
    const char *name;
    unsigned slots;
};

void fail_with_errmsg(void)
{
    errx(EXIT_FAILURE, "%s", slotbag_errmsg());
}

void daemon_select(const struct daemon *daemon)
{
    setenv("SLOTBAG_DIR", daemon->directory, true);
    if (daemon->probes == PROBES_OFF)
        setenv("SLOTBAG_BPF", "off", true);
    else
        unsetenv("SLOTBAG_BPF");
}

static void create_pool(void *argument)
{
    const struct pool_order *order = argument;
    char *slots = format("slots=%u", order->slots);
    char *size = format("size=%d", BUFFER_BYTES);

    child_ready();
    must(slotbag_create(order->name, (const char *[]){slots, size, NULL}));
    free(slots);
    free(size);
}

void daemon_create_pool(const struct daemon *daemon, const char *name, unsigned slots)
{
    daemon_select(daemon);
    child_finish(child_start(create_pool, &(struct pool_order){name, slots}));
}

struct slotbag *daemon_open_pool(const struct daemon *daemon, const char *name)
{
    struct slotbag *pool;

    daemon_select(daemon);
    must(slotbag_open(name, NULL, &pool));
    return pool;
}

static void shut_down(void *argument)
{
    const struct daemon *daemon = argument;

    daemon_select(daemon);
    /* Its status is ignored: the directory must go even if no daemon ever came up. */
    struct command shutdown = command_start((const char *[]){"slotbag", "shutdown", NULL});
    while (fgetc(shutdown.output) != EOF)
        continue;
    command_kill(&shutdown);
    scratch_remove(daemon->directory);
}

json_t *daemon_status(const char *pool)
{
    struct command command =
        command_start((const char *[]){"slotbag", "status", "--json", pool, NULL});
    json_error_t error;
    json_t *status = json_loadf(command.output, 0, &error);

    if (!status)
        errx(EXIT_FAILURE, "slotbag status --json: %s", error.text);
    command_finish(&command);
    return status;
}

/* Learns the daemon's PID, and says whether it has probes. */
static bool read_status(struct daemon *daemon)
{
    json_t *status = daemon_status(NULL);
    int has_probes;

    if (json_unpack(status, "{s:{s:i,s:b}}", "daemon", "pid", &daemon->pid, "bpf", &has_probes))
        errx(EXIT_FAILURE, "slotbag status does not describe the daemon");
    json_decref(status);
    return has_probes;
}

struct daemon *daemon_prepare(enum probes probes)
{
    struct daemon *daemon = allocate(1, sizeof(*daemon));

    daemon->directory = scratch_create();
    daemon->probes = probes;
    daemon->cleanup_pid = cleanup_start(shut_down, daemon);
    return daemon;
}

struct daemon *daemon_start(enum probes probes)
{
    struct daemon *daemon = daemon_prepare(probes);

    daemon_create_pool(daemon, "first-use", 1);

    bool has_probes = read_status(daemon);
    if (has_probes && probes == PROBES_OFF)
        errx(EXIT_FAILURE, "the daemon ignored SLOTBAG_BPF=off");
    if (!has_probes && probes == PROBES_REQUIRED) {
        daemon_stop(daemon);
        return NULL;
    }
    return daemon;
}

void daemon_stop(struct daemon *daemon)
{
    cleanup_finish(daemon->cleanup_pid);
    free(daemon->directory);
    free(daemon);
}

struct slotbag_lease *borrow_all(struct slotbag *pool, unsigned slots)
{
    struct slotbag_lease *leases = allocate(slots, sizeof(*leases));

    for (unsigned i = 0; i < slots; i++) {
        struct slotbag_lease lease;

        must(slotbag_borrow(pool, -1, &lease));
        leases[lease.index] = lease;
    }
    return leases;
}

void return_all(struct slotbag *pool, unsigned slots, struct slotbag_lease *leases)
{
    for (unsigned i = 0; i < slots; i++)
        must(slotbag_return(pool, &leases[i]));
    free(leases);
}

/* SPDX-License-Identifier: MIT */
/*
 * Peers that are other programs, built beside this one if their packages are installed. Each is
 * started once for a workload, and sleeps on its input between rounds. They speak in lines:
 *
 *   to it      WORKERS SLOTS HOLD_US ROUND_MS
 *   from it    an empty line, once it is warm
 *   to it      an empty line, for each round
 *   from it    ELAPSED_NS, then CYCLES WORST_WAIT_NS for each worker
 */
#include <err.h>
#include <stdlib.h>
#include <unistd.h>

#include "child.h"
#include "number.h"
#include "os.h"
#include "peer.h"

#define JAR(name) ":/usr/share/java/" name ".jar"
#define JARS JAR("HikariCP") JAR("commons-pool2") JAR("slf4j-api") JAR("slf4j-nop")

struct program {
    struct command command;
    char *line;
    size_t line_capacity;
};

static const char *ask(struct program *program, const char *request)
{
    if (dprintf(fileno(program->command.output), "%s\n", request) < 0 ||
        getline(&program->line, &program->line_capacity, program->command.output) < 0)
        errx(EXIT_FAILURE, "process %d, a peer, has stopped answering", program->command.pid);
    return program->line;
}

static struct program *start(const char *const argv[], const struct workload *workload)
{
    struct program *program = allocate(1, sizeof(*program));
    char *line = format("%u %u %u %u", workload->workers, workload->slots, workload->hold_us,
                        workload->round_ms);

    program->command = command_start(argv);
    ask(program, line);
    free(line);
    return program;
}

static void destroy(void *pool)
{
    struct program *program = pool;

    command_kill(&program->command);
    free(program->line);
    free(program);
}

static int64_t run(const struct peer *peer, void *pool, const struct workload *workload,
                   struct tally tallies[])
{
    const char *answer = ask(pool, "");
    int64_t elapsed_ns = take_number(&answer);

    (void)peer;
    for (unsigned i = 0; i < workload->workers; i++) {
        tallies[i].cycles = take_number(&answer);
        tallies[i].worst_wait_ns = take_number(&answer);
    }
    return elapsed_ns;
}

/* A JVM for each peer and workload lets the JIT fit its code to that pair alone. */
static struct program *start_java(const char *main_class, const struct workload *workload)
{
    char *classes = find_built("classes");

    if (!classes)
        return NULL;

    char *class_path = format("%s" JARS, classes);
    /* Without its performance counters, an idle JVM does less and leaves no file behind. */
    const char *argv[] = {"java", "-XX:-UsePerfData", "-cp", class_path, main_class, NULL};
    struct program *program = start(argv, workload);

    free(class_path);
    free(classes);
    return program;
}

static void *create_hikari(const struct workload *workload)
{
    return start_java("HikariWorkers", workload);
}

static void *create_commons_pool(const struct workload *workload)
{
    return start_java("CommonsPoolWorkers", workload);
}

static void *create_dpdk(const struct workload *workload)
{
    char *path = find_built("dpdk");
    struct program *program = path ? start((const char *[]){path, NULL}, workload) : NULL;

    free(path);
    return program;
}

#define PROGRAM_PEER(peer_name, create_pool)                                                       \
    {                                                                                              \
        .name = (peer_name), .why_absent = "not installed", .create = (create_pool),               \
        .destroy = destroy, .run = run,                                                            \
    }

const struct peer peer_hikari = PROGRAM_PEER("HikariCP ConcurrentBag", create_hikari);
const struct peer peer_commons_pool = PROGRAM_PEER("commons-pool2", create_commons_pool);
const struct peer peer_dpdk = PROGRAM_PEER("DPDK cached mempool", create_dpdk);

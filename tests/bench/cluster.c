/* SPDX-License-Identifier: MIT */
#include "cluster.h"

#include <err.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "child.h"
#include "cost.h"
#include "number.h"
#include "os.h"

#define KEY "\"key\":\"YmVuY2g=\""
#define START_TRIES 3000

static void become_etcd(void *argument)
{
    const struct cluster *cluster = argument;
    char *client = format("http://127.0.0.1:%d", cluster->client_port.number);
    char *peer = format("http://127.0.0.1:%d", cluster->peer_port.number);

    dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
    execlp("etcd", "etcd", "--data-dir", cluster->directory, "--listen-client-urls", client,
           "--advertise-client-urls", client, "--listen-peer-urls", peer,
           "--initial-advertise-peer-urls", peer, "--initial-cluster", format("default=%s", peer),
           "--election-timeout=500", NULL);
    _exit(EXIT_FAILURE);
}

static bool has_etcd(void)
{
    struct command command = command_start(
        (const char *[]){"sh", "-c", "command -v etcd > /dev/null && command -v etcdctl", NULL});
    bool is_found = fgetc(command.output) != EOF;

    command_kill(&command);
    return is_found;
}

static int connect_when_listening(struct port port)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port.number),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};

    for (int tries = 0; tries < START_TRIES; tries++, sleep_ns(10 * SB_MS)) {
        SB_AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

        if (connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0)
            return sb_take_fd(&fd);
    }
    errx(EXIT_FAILURE, "etcd did not start");
}

/* Gives the answer's revision. */
static int64_t post(const struct cluster *cluster, const char *path, const char *body)
{
    static const char field[] = "\"revision\":\"";
    char answer[4096] = "";
    size_t length = 0;

    dprintf(cluster->connection,
            "POST %s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %zu\r\n\r\n%s", path,
            strlen(body), body);
    while (length == 0 || answer[length - 1] != '}') {
        ssize_t got = read(cluster->connection, answer + length, sizeof(answer) - 1 - length);

        if (got <= 0)
            errx(EXIT_FAILURE, "etcd did not answer %s", path);
        length += (size_t)got;
        /* Later releases end the body with a newline. */
        length -= answer[length - 1] == '\n' && length > 1 && answer[length - 2] == '}';
    }

    const char *revision = strstr(answer, field);
    if (!revision)
        errx(EXIT_FAILURE, "etcd answered: %s", answer);
    revision += strlen(field);
    return take_number(&revision);
}

void cluster_transact(const struct cluster *cluster)
{
    post(cluster, "/v3/kv/txn",
         "{\"compare\":[{" KEY ",\"target\":\"MOD\",\"result\":\"GREATER\",\"mod_revision\":-1}],"
         "\"success\":[{\"request_put\":{" KEY "}}]}");
}

int64_t cluster_revision(const struct cluster *cluster)
{
    return post(cluster, "/v3/kv/range", "{" KEY "}");
}

static void remove_directory(void *path)
{
    scratch_remove(path);
}

struct cluster *cluster_start(unsigned hosts)
{
    if (!has_etcd()) {
        printf("\nLeft out, since " ETCD_ABSENT ".\n");
        return NULL;
    }

    struct cluster *cluster = allocate(1, sizeof(*cluster));
    *cluster = (struct cluster){.directory = scratch_create(),
                                .client_port = reserve_port(),
                                .peer_port = reserve_port(),
                                .host_count = hosts};
    cluster->cleanup_pid = cleanup_start(remove_directory, cluster->directory);
    cluster->setting = format("cluster=etcd://127.0.0.1:%d", cluster->client_port.number);
    cluster->endpoints = format("--endpoints=127.0.0.1:%d", cluster->client_port.number);
    cluster->etcd_pid = child_start(become_etcd, cluster);
    for (unsigned i = 0; i < hosts; i++) {
        SB_AUTO_FREE char *name = format("host-%u", i);

        setenv("SLOTBAG_HOST_NAME", name, true);
        cluster->hosts[i] = daemon_start(PROBES_OFF);
    }
    unsetenv("SLOTBAG_HOST_NAME");
    cluster->connection = connect_when_listening(cluster->client_port);
    cluster_transact(cluster);
    return cluster;
}

void cluster_create_pool(const struct cluster *cluster, const char *name, const char *slots,
                         const char *more)
{
    for (unsigned i = 0; i < cluster->host_count; i++) {
        daemon_select(cluster->hosts[i]);
        time_command(
            (const char *[]){"slotbag", "create", name, slots, cluster->setting, more, NULL});
    }
}

void cluster_stop(struct cluster *cluster)
{
    for (unsigned i = 0; i < cluster->host_count; i++)
        daemon_stop(cluster->hosts[i]);
    child_kill(cluster->etcd_pid);
    cleanup_finish(cluster->cleanup_pid);
    close(cluster->connection);
    close(cluster->client_port.fd);
    close(cluster->peer_port.fd);
    free(cluster->directory);
    free(cluster->setting);
    free(cluster->endpoints);
    free(cluster);
}

#include "tests/support/etcd.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#define MAX_ARGUMENTS 40

struct arguments {
    const char *list[MAX_ARGUMENTS + 1];
    size_t count;
};

static void add(struct arguments *arguments, const char *argument)
{
    assert_true(arguments->count < MAX_ARGUMENTS);
    arguments->list[arguments->count++] = argument;
}

static void close_socket(void *fd)
{
    close((int)(intptr_t)fd);
}

/* etcd sets SO_REUSEADDR, so it can listen on a port that this keeps from everyone else. */
static unsigned reserve_port(void)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof(address)), 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}),
                     0);
    at_test_end(close_socket, (void *)(intptr_t)fd);
    return ntohs(address.sin_port);
}

static const char *url_of(const struct etcd_servers *servers, const char *endpoint)
{
    return format("%s://%s", servers->options.uses_tls ? "https" : "http", endpoint);
}

void restart_etcd_member(struct etcd_servers *servers, size_t member)
{
    const char *all = "";
    for (size_t i = 0; i < servers->count; i++)
        all = format("%s%sm%zu=%s", all, i ? "," : "", i, servers->peers[i]);
    const char *url = url_of(servers, servers->endpoints[member]);
    struct arguments arguments = {{getenv("TEST_ETCD") ?: "etcd"}, 1};
    add(&arguments, format("--name=m%zu", member));
    add(&arguments, format("--data-dir=%s", servers->directories[member]));
    add(&arguments, format("--listen-client-urls=%s://127.0.0.1%s",
                           servers->options.uses_tls ? "https" : "http", strrchr(url, ':')));
    add(&arguments, format("--advertise-client-urls=%s", url));
    add(&arguments, format("--listen-peer-urls=%s", servers->peers[member]));
    add(&arguments, format("--initial-advertise-peer-urls=%s", servers->peers[member]));
    add(&arguments, format("--initial-cluster=%s", all));
    add(&arguments, "--heartbeat-interval=20");
    add(&arguments, servers->count == 1 ? "--election-timeout=100" : "--election-timeout=400");
    add(&arguments, "--unsafe-no-fsync");
    add(&arguments, "--bcrypt-cost=4");
    if (servers->options.uses_tls) {
        add(&arguments, format("--cert-file=%s", servers->server.file));
        add(&arguments, format("--key-file=%s", servers->server.key));
        add(&arguments, format("--trusted-ca-file=%s", servers->ca.file));
        add(&arguments, "--client-cert-auth");
    }
    add(&arguments, servers->options.flag);
    servers->pids[member] = program_start(NULL, arguments.list).pid;
}

struct result run_etcdctl(const struct etcd_servers *servers, const char *endpoint,
                          const char *const given[])
{
    const char *urls = endpoint ? url_of(servers, endpoint) : "";
    for (size_t i = 0; !endpoint && i < servers->count; i++)
        urls = format("%s%s%s", urls, i ? "," : "", url_of(servers, servers->endpoints[i]));
    struct arguments arguments = {{"etcdctl", format("--endpoints=%s", urls)}, 2};
    if (servers->options.uses_tls) {
        add(&arguments, format("--cacert=%s", servers->ca.file));
        add(&arguments, format("--cert=%s", servers->client.file));
        add(&arguments, format("--key=%s", servers->client.key));
    }
    if (servers->options.wants_login)
        add(&arguments, "--user=root:root");
    while (*given)
        add(&arguments, *given++);
    return program_finish(program_start(NULL, arguments.list));
}

static bool is_listening(const char *endpoint)
{
    SB_AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port =
                                      htons((uint16_t)strtoul(strchr(endpoint, ':') + 1, NULL, 10)),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    return connect(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
}

void await_etcd(const struct etcd_servers *servers)
{
    /* First, since etcdctl waits a second after a connection is refused. */
    for (size_t i = 0; i < servers->count; i++)
        EVENTUALLY(has_exited(servers->pids[i]) || is_listening(servers->endpoints[i]));
    EVENTUALLY(ETCDCTL(servers, "get", "none").status == 0);
}

size_t etcd_leader(const struct etcd_servers *servers)
{
    size_t member = 0;
    EVENTUALLY((member = (member + 1) % servers->count, !has_exited(servers->pids[member])) &&
               !is_stopped(servers->pids[member]) &&
               strstr(run_etcdctl(servers, servers->endpoints[member],
                                  (const char *const[]){"endpoint", "status", NULL})
                          .out,
                      "true, "));
    return member;
}

static void require_login(struct etcd_servers *servers)
{
    succeeded(ETCDCTL(servers, "user", "add", "root:root"));
    succeeded(ETCDCTL(servers, "user", "add", ETCD_USER ":" ETCD_PASSWORD));
    succeeded(ETCDCTL(servers, "role", "add", ETCD_USER));
    succeeded(ETCDCTL(servers, "role", "grant-permission", ETCD_USER, "--prefix", "readwrite",
                      "/slotbag/"));
    succeeded(ETCDCTL(servers, "user", "grant-role", ETCD_USER, ETCD_USER));
    succeeded(ETCDCTL(servers, "auth", "enable"));
    servers->options.wants_login = true;
}

struct etcd_servers *start_etcd(struct etcd_server_options options)
{
    if (RUN("sh", "-c", "command -v etcd && command -v etcdctl").status != 0)
        lacking("etcd");
    struct etcd_servers *servers = calloc(1, sizeof(*servers));
    assert_non_null(servers);
    at_test_end(free, servers);
    *servers = (struct etcd_servers){.options = options, .count = options.members ?: 1};
    servers->options.wants_login = false;
    servers->setting = options.uses_tls ? "cluster=etcds://" : "cluster=etcd://";
    for (size_t i = 0; i < servers->count; i++) {
        unsigned port = reserve_port();
        servers->endpoints[i] = format("%s:%u", options.uses_tls ? "localhost" : "127.0.0.1", port);
        servers->peers[i] = format("http://127.0.0.1:%u", reserve_port());
        servers->directories[i] = sandbox_path(format("etcd-%u", port));
        servers->setting = format("%s%s%s", servers->setting, i ? "," : "", servers->endpoints[i]);
    }
    if (options.uses_tls) {
        servers->ca = make_certificate("etcd-ca", NULL);
        servers->server = make_certificate("localhost", &servers->ca);
        servers->client = make_certificate("etcd-client", &servers->ca);
    }
    for (size_t i = 0; i < servers->count; i++)
        restart_etcd_member(servers, i);
    await_etcd(servers);
    if (options.wants_login)
        require_login(servers);
    return servers;
}

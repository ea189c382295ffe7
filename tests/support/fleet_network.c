#include "tests/support/fleet_network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>

#include "tests/support/tools.h"

#define SUBNET "192.0.2." /* reserved for examples, and here connected to nothing */

static int namespaces[FLEET_NODES + 1];
static int outside;

static const char *address_of(size_t node)
{
    return format(SUBNET "%zu", node + 1);
}

static int open_own_namespace(void)
{
    int fd = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    assert_true(fd >= 0);
    return fd;
}

static void return_outside(void *unused)
{
    (void)unused;
    if (setns(outside, CLONE_NEWNET) < 0)
        abort();
    close(outside);
    for (size_t node = 0; node <= FLEET_BRIDGE; node++)
        close(namespaces[node]);
}

void fleet_enter(size_t node)
{
    assert_int_equal(setns(namespaces[node], CLONE_NEWNET), 0);
}

static void run_ip(size_t node, const char *commands)
{
    fleet_enter(node);
    write_file(sandbox_path("ip-commands"), commands);
    succeeded(RUN("ip", "-batch", sandbox_path("ip-commands")));
}

static void run_nft(const char *commands)
{
    fleet_enter(FLEET_BRIDGE);
    succeeded(RUN("nft", commands));
}

static void make_network(void)
{
    outside = open_own_namespace();
    for (size_t node = 0; node <= FLEET_BRIDGE; node++) {
        if (unshare(CLONE_NEWNET) < 0)
            lacking("network namespaces");
        namespaces[node] = open_own_namespace();
    }
    at_test_end(return_outside, NULL);
    const char *links = format("link set lo up\nlink add name hub up type bridge\n"
                               "address add %s/24 dev hub\n",
                               address_of(FLEET_BRIDGE));
    const char *chains = "add table bridge fleet";
    for (size_t node = 0; node < FLEET_NODES; node++) {
        links = format("%slink add name node%zu up master hub type veth peer name eth0 "
                       "netns /proc/%d/fd/%d\n",
                       links, node, getpid(), namespaces[node]);
        chains = format("%s; add chain bridge fleet node%zu "
                        "{ type filter hook forward priority 0; }",
                        chains, node);
    }
    run_ip(FLEET_BRIDGE, links);
    for (size_t node = 0; node < FLEET_NODES; node++)
        run_ip(node, format("link set lo up\nlink set eth0 up\naddress add %s/24 dev eth0\n",
                            address_of(node)));
    run_nft(chains);
}

void fleet_start_etcd_member(struct etcd_servers *servers, size_t member)
{
    const char *url = format("http://%s", servers->endpoints[member]);
    fleet_enter(FLEET_HOSTS + member);
    servers->pids[member] =
        START(getenv("TEST_ETCD") ?: "etcd", format("--name=m%zu", member),
              format("--data-dir=%s", servers->directories[member]), "--listen-client-urls", url,
              "--advertise-client-urls", url, "--listen-peer-urls", servers->peers[member],
              "--initial-advertise-peer-urls", servers->peers[member],
              format("--initial-cluster=m0=%s,m1=%s,m2=%s", servers->peers[0], servers->peers[1],
                     servers->peers[2]),
              "--heartbeat-interval=100", "--election-timeout=500",
              "--auto-compaction-mode=periodic", "--auto-compaction-retention=3s")
            .pid;
    fleet_enter(FLEET_BRIDGE);
}

struct etcd_servers *fleet_start(void)
{
    static struct etcd_servers servers;
    require_root();
    require_tool("ip");
    require_tool("nft");
    require_tool("etcd");
    require_tool("etcdctl");
    make_network();
    servers = (struct etcd_servers){.count = ETCD_MAX_MEMBERS, .setting = "cluster=etcd://"};
    for (size_t i = 0; i < servers.count; i++) {
        servers.endpoints[i] = format("%s:2379", address_of(FLEET_HOSTS + i));
        servers.peers[i] = format("http://%s:2380", address_of(FLEET_HOSTS + i));
        servers.directories[i] = sandbox_path(format("etcd-%zu", i));
        servers.setting = format("%s%s%s", servers.setting, i ? "," : "", servers.endpoints[i]);
    }
    for (size_t i = 0; i < servers.count; i++)
        fleet_start_etcd_member(&servers, i);
    EVENTUALLY(ETCDCTL(&servers, "get", "none").status == 0);
    return &servers;
}

struct server_address fleet_address(unsigned port)
{
    struct server_address address = {
        .size = sizeof(struct sockaddr_in),
        .port = port,
        .setting = format("connect=tcp://%s:%u", address_of(FLEET_BRIDGE), port),
    };
    *(struct sockaddr_in *)&address.sockaddr = (struct sockaddr_in){
        .sin_family = AF_INET,
        .sin_port = htons((uint16_t)port),
        .sin_addr.s_addr = inet_addr(address_of(FLEET_BRIDGE)),
    };
    return address;
}

void fleet_cut(size_t node, size_t other, enum fleet_direction direction)
{
    const char *own = address_of(node);
    const char *far = other == FLEET_EVERYONE ? SUBNET "0/24" : address_of(other);
    const char *rule = format("add rule bridge fleet node%zu", node);
    run_nft(format("%s ip saddr %s ip daddr %s %s; %s ip saddr %s ip daddr %s %s", rule, own, far,
                   direction & FLEET_OUTGOING ? "drop" : "accept", rule, far, own,
                   direction & FLEET_INCOMING ? "drop" : "accept"));
}

void fleet_reconnect(size_t node)
{
    run_nft(format("flush chain bridge fleet node%zu", node));
}

/* Gives how many there were. Their orphans become the test's children, for the next round. */
static size_t kill_children_in(const struct stat *namespace)
{
    char *list = read_file(format("/proc/self/task/%d/children", getpid()));
    size_t count = 0;
    for (pid_t pid = 0; (pid = (pid_t)strtol(list, &list, 10)) > 0;) {
        struct stat own;
        /* One that is exiting has no namespace, and may still have children. */
        if (stat(format("/proc/%d/ns/net", pid), &own) == 0 && own.st_ino != namespace->st_ino)
            continue;
        if (has_exited(pid))
            continue;
        kill_process(pid);
        count++;
    }
    return count;
}

void fleet_power_off(size_t node)
{
    struct stat namespace;
    assert_int_equal(fstat(namespaces[node], &namespace), 0);
    for (int empty_rounds = 0; empty_rounds < 2;)
        empty_rounds = kill_children_in(&namespace) ? 0 : empty_rounds + 1;
}

#include "tests/daemon/cluster/played_daemon.h"

#include <poll.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "common/values.h"

#define MAX_HOSTS 8

static struct played *hosts[MAX_HOSTS];
static size_t host_count;
static int helper_socket;

static void free_played(void *context)
{
    struct played *host = context;
    cluster_channel_close(&host->channel);
    free(host);
    host_count--;
}

struct played *new_played(const char *name, const struct etcd_servers *servers,
                          const char *settings)
{
    struct played *host = calloc(1, sizeof(*host));
    assert_true(host && host_count < MAX_HOSTS);
    hosts[host_count++] = host;
    at_test_end(free_played, host);
    host->start = (struct cluster_start){
        .protocol = CLUSTER_PROTOCOL, .host_id = sb_value_hash(name), .instance = 1, .pool = "p"};
    snprintf(host->start.host_name, sizeof(host->start.host_name), "%s", name);
    host->login = format("%s\n", servers->setting);
    host->settings = settings;
    host->definition.kind = strstr(settings, "values=") ? SB_GIVEN_TOKEN_POOL : SB_COUNT_POOL;
    host->demand.can_obey_timeout = true;
    host->channel.fd = -1;
    return host;
}

struct played *join_played(const char *name, const struct etcd_servers *servers,
                           const char *settings)
{
    struct played *host = new_played(name, servers, settings);
    start_helper(host);
    PLAY_UNTIL(host->state.state == CLUSTER_JOINED);
    return host;
}

static struct iovec packed(const char *lines)
{
    char *text = format("%s", lines);
    for (char *end = text; (end = strchr(end, '\n'));)
        *end++ = '\0';
    return (struct iovec){text, strlen(lines)};
}

static void send_parts(struct played *host, enum cluster_message_type type,
                       const struct iovec *parts, size_t count)
{
    assert_int_equal(cluster_send(&host->channel, type, parts, count), 0);
}

static void take_socket(void)
{
    dup2(helper_socket, STDIN_FILENO);
}

void start_helper(struct played *host)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    helper_socket = ends[1];
    const char *const arguments[] = {built("libexec/slotbag/slotbag-cluster"), "p", NULL};
    host->helper = program_start(take_socket, arguments).pid;
    close(ends[1]);
    host->channel.fd = ends[0];
    host->state = (struct cluster_state){0};
    host->order.count = host->gave_up_count = 0;
    host->told_demand = (struct cluster_demand){0};

    static struct cluster_claim claims[MAX_PLAYED_CLAIMS];
    for (uint32_t i = 0; i < host->claim_count; i++)
        claims[i] = host->claims[i].claim;
    host->start.claim_count = host->claim_count;
    host->start.host_count = host->host_count;
    host->start.settings_length = (uint32_t)strlen(host->login);
    host->definition.settings_length = (uint32_t)strlen(host->settings);
    struct iovec parts[] = {{&host->start, sizeof(host->start)},
                            {claims, host->claim_count * sizeof(*claims)},
                            {host->hosts, host->host_count * sizeof(*host->hosts)},
                            packed(host->login),
                            {&host->definition, sizeof(host->definition)},
                            packed(host->settings)};
    send_parts(host, CLUSTER_START, parts, SB_LENGTH(parts));
}

void kill_helper(struct played *host)
{
    kill_process(host->helper);
    cluster_channel_close(&host->channel);
}

void reboot_played(struct played *host)
{
    host->start.instance++;
    host->host_count = host->claim_count = host->demand.held = host->demand.waiting = 0;
}

static struct played_claim *find_claim(struct played *host, const struct cluster_claim *claim)
{
    for (uint32_t i = 0; i < host->claim_count; i++)
        if (host->claims[i].claim.number == claim->number &&
            !strcmp(host->claims[i].claim.value, claim->value))
            return &host->claims[i];
    return NULL;
}

static void drop_claim(struct played *host, struct played_claim *claim)
{
    host->demand.held -= claim->is_lent;
    *claim = host->claims[--host->claim_count];
}

static void on_claims(struct played *host, struct cluster_message *message)
{
    struct cluster_claims head;
    assert_true(cluster_take(message, &head, sizeof(head)));
    host->start.memory = head.memory;
    for (struct cluster_claim claim; head.count; head.count--) {
        assert_true(cluster_take(message, &claim, sizeof(claim)));
        if (message->type == CLUSTER_LOST) {
            host->lost_count++;
            if (find_claim(host, &claim))
                drop_claim(host, find_claim(host, &claim));
            continue;
        }
        for (size_t i = 0; i < host_count; i++)
            if (find_claim(hosts[i], &claim) && (hosts[i] == host || !hosts[i]->may_overlap))
                fail_msg("%s got %s#%u, which %s has", host->start.host_name, claim.value,
                         claim.number, hosts[i]->start.host_name);
        assert_true(host->claim_count < MAX_PLAYED_CLAIMS);
        host->claims[host->claim_count++] = (struct played_claim){claim, false};
    }
}

static void on_yield(struct played *host, struct cluster_message *message)
{
    struct cluster_yield head;
    assert_true(cluster_take(message, &head, sizeof(head)));
    host->order = (struct cluster_yield_part){0};
    if (head.gave_up != host->gave_up_count || !head.part_count)
        return;
    assert_true(cluster_take(message, &host->order, sizeof(host->order)));
    cluster_take(message, &host->order_value,
                 host->order.value_count ? sizeof(host->order_value) : 0);
}

static void on_definition(struct played *host, struct cluster_message *message)
{
    assert_true(cluster_take(message, &host->definition, sizeof(host->definition)));
    host->settings = "";
    for (size_t at = 0; at < message->left; at += strlen(message->rest + at) + 1)
        host->settings = format("%s%s\n", host->settings, message->rest + at);
}

static void on_message(struct played *host, struct cluster_message *message)
{
    switch (message->type) {
    case CLUSTER_PING:
        send_parts(host, CLUSTER_PONG, NULL, 0);
        break;
    case CLUSTER_DEFINITION:
        on_definition(host, message);
        break;
    case CLUSTER_YIELD:
        on_yield(host, message);
        break;
    case CLUSTER_DEADLINE:
        assert_true(cluster_take(message, &host->deadline, sizeof(host->deadline)));
        host->soonest_deadline_ns = MIN(host->soonest_deadline_ns, host->deadline.expires_ns);
        break;
    case CLUSTER_STATE:
        assert_true(cluster_take(message, &host->state, sizeof(host->state)));
        break;
    case CLUSTER_ANSWER:
        assert_true(cluster_take(message, &host->answer, sizeof(host->answer)));
        break;
    case CLUSTER_HOSTS:
        host->host_count = (uint32_t)(message->left / sizeof(*host->hosts));
        assert_true(host->host_count <= SB_LENGTH(host->hosts));
        cluster_take(message, host->hosts, message->left);
        break;
    default:
        on_claims(host, message);
    }
}

static void give_up(struct played *host, uint32_t most, const char *value, bool was_ordered)
{
    static struct cluster_claim claims[MAX_PLAYED_CLAIMS];
    struct cluster_claims head = {.was_ordered = was_ordered};
    for (uint32_t i = host->claim_count; i-- > 0 && head.count < most;) {
        if (host->claims[i].is_lent || (value && strcmp(host->claims[i].claim.value, value) != 0))
            continue;
        claims[head.count++] = host->claims[i].claim;
        drop_claim(host, &host->claims[i]);
    }
    if (!head.count)
        return;
    host->gave_up_count++;
    host->order.count = 0;
    struct iovec parts[] = {{&head, sizeof(head)}, {claims, head.count * sizeof(*claims)}};
    send_parts(host, CLUSTER_GAVE_UP, parts, SB_LENGTH(parts));
}

static void obey_order(struct played *host)
{
    give_up(host, host->order.count, host->order.value_count ? host->order_value.value : NULL,
            true);
}

static void tell_demand(struct played *host)
{
    struct cluster_demand demand = host->demand;
    struct cluster_claim pick = {0};
    demand.need = demand.waiting > 0;
    if (host->pick && demand.waiting) {
        snprintf(pick.value, sizeof(pick.value), "%s", host->pick);
        demand.pick_count = demand.all_pick_count = 1;
        demand.picking = demand.waiting;
        demand.waiting = 0;
    } else if (host->vain_pick) {
        snprintf(pick.value, sizeof(pick.value), "%s", host->vain_pick);
        demand.pick_count = demand.all_pick_count = demand.picking = demand.need = 1;
        demand.waiter = UINT64_MAX;
    }
    if (!memcmp(&demand, &host->told_demand, sizeof(demand)))
        return;
    host->told_demand = demand;
    struct iovec parts[] = {
        {&demand, sizeof(demand)}, {&pick, sizeof(pick)}, {&pick, sizeof(pick)}};
    send_parts(host, CLUSTER_DEMAND, parts, 1 + 2 * demand.pick_count);
}

static void act(struct played *host)
{
    if (host->order.when == CLUSTER_BUSY)
        obey_order(host);
    for (uint32_t i = 0; i < host->claim_count && host->demand.waiting; i++) {
        struct played_claim *claim = &host->claims[i];
        if (claim->is_lent || (host->pick && strcmp(claim->claim.value, host->pick) != 0))
            continue;
        claim->is_lent = true;
        host->demand.held++;
        host->demand.waiting--;
        host->demand.waiter++;
    }
    obey_order(host);
    tell_demand(host);
    assert_int_equal(cluster_flush(&host->channel), 0);
}

void play_or_fail(int64_t end_ns, const char *what, const char *file, int line)
{
    if (sb_now_ns() > end_ns) {
        for (size_t i = 0; i < host_count; i++)
            print_error("%s: state %d, %u claims: %s\n", hosts[i]->start.host_name,
                        hosts[i]->state.state, hosts[i]->claim_count, hosts[i]->state.why.text);
        pause_or_fail(end_ns, what, file, line);
    }
    struct pollfd fds[MAX_HOSTS];
    for (size_t i = 0; i < host_count; i++) {
        fds[i] = (struct pollfd){hosts[i]->is_stopped ? -1 : hosts[i]->channel.fd, POLLIN, 0};
        if (fds[i].fd >= 0)
            act(hosts[i]);
    }
    poll(fds, host_count, 20);
    struct cluster_message message;
    for (size_t i = 0; i < host_count; i++) {
        for (int rc = 0; fds[i].revents && (rc = cluster_receive(&hosts[i]->channel, &message));) {
            assert_int_equal(rc, 1);
            on_message(hosts[i], &message);
        }
        if (fds[i].revents)
            act(hosts[i]);
    }
}

void borrow_played(struct played *host, uint32_t count)
{
    host->demand.waiting += count;
    PLAY_UNTIL(!host->demand.waiting);
}

void return_played(struct played *host, uint32_t count)
{
    host->demand.held -= count;
    for (struct played_claim *claim = host->claims; count; claim++) {
        count -= claim->is_lent;
        claim->is_lent = false;
    }
}

void give_up_played(struct played *host)
{
    tell_demand(host);
    give_up(host, UINT32_MAX, NULL, false);
}

int ask_played(struct played *host, int what, bool by_force, const char *text)
{
    struct cluster_request request = {
        .id = host->answer.id + 1, .what = (typeof(request.what))what, .by_force = by_force};
    snprintf(request.host, sizeof(request.host), "%s", text);
    struct cluster_definition definition = host->definition;
    definition.settings_length = (uint32_t)strlen(text);
    struct iovec parts[] = {
        {&request, sizeof(request)}, {&definition, sizeof(definition)}, packed(text)};
    send_parts(host, CLUSTER_REQUEST, parts, what == CLUSTER_CHANGE ? 3 : 1);
    PLAY_UNTIL(host->answer.id == request.id);
    return host->answer.status;
}

const struct cluster_host *seen_by(const struct played *host, const struct played *other)
{
    for (uint32_t i = 0; i < host->host_count; i++)
        if (host->hosts[i].id == other->start.host_id)
            return &host->hosts[i];
    return NULL;
}

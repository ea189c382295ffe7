#include "daemon/cluster/link.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/memory.h"

#define AWAKE_NS (100 * SB_MS)
#define STALLED_NS (500 * SB_MS)
#define HOSTS_INTERVAL_NS (50 * SB_MS)
#define MEMORY_INTERVAL_NS SB_SECOND

_Static_assert(sizeof(struct memory) == sizeof(struct cluster_memory), "the daemon stores it");

static uint32_t position_of(const struct helper *helper, const char *key)
{
    uint32_t low = 0;
    for (uint32_t high = helper->held_count; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (strcmp(helper->held[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct held *find_held(const struct helper *helper, const char *key)
{
    uint32_t at = position_of(helper, key);
    return at < helper->held_count && !strcmp(helper->held[at].key, key) ? &helper->held[at] : NULL;
}

struct held *add_held(struct helper *helper, const struct cluster_claim *claim)
{
    char *key = claim_key(claim->value, claim->number);
    struct held *held = INSERT(helper->held, helper->held_count, position_of(helper, key));
    *held = (struct held){.key = key, .claim = *claim};
    return held;
}

void remove_held(struct helper *helper, struct held *held)
{
    free(held->key);
    helper->held_count--;
    memmove(held, held + 1, (size_t)(helper->held + helper->held_count - held) * sizeof(*held));
}

static void check_sent(struct helper *helper, int rc)
{
    /* After -EPIPE there may still be claims to read that were given up. */
    if (rc < 0 && rc != -EPIPE && rc != -ECONNRESET)
        helper->is_ending = true;
}

static void tell_parts(struct helper *helper, enum cluster_message_type type,
                       const struct iovec *parts, size_t count)
{
    check_sent(helper, cluster_send(&helper->channel, type, parts, count));
}

void tell(struct helper *helper, enum cluster_message_type type, const void *body, size_t size)
{
    tell_parts(helper, type, &(struct iovec){(void *)body, size}, 1);
}

void tell_definition(struct helper *helper)
{
    check_sent(helper, definition_send(&helper->channel, &helper->definition));
}

uint64_t ping(struct helper *helper)
{
    if (helper->pongs == helper->pings)
        helper->pinged_ns = helper->now_ns;
    tell(helper, CLUSTER_PING, NULL, 0);
    return ++helper->pings;
}

bool daemon_is_awake(struct helper *helper)
{
    if (helper->now_ns - helper->heard_ns < AWAKE_NS)
        return true;
    if (helper->pongs == helper->pings)
        ping(helper);
    return false;
}

bool daemon_is_stalled(struct helper *helper)
{
    return helper->pongs < helper->pings &&
           has_come(helper, MAX(helper->pinged_ns, helper->heard_ns) + STALLED_NS);
}

static void send_claims(struct helper *helper, enum cluster_message_type type,
                        const struct claim_list *list)
{
    struct cluster_claims head = {.count = list->count};
    memcpy(&head.memory, &helper->memory, sizeof(head.memory));
    struct iovec parts[] = {{&head, sizeof(head)},
                            {list->claims, list->count * sizeof(*list->claims)}};
    tell_parts(helper, type, parts, SB_LENGTH(parts));
    helper->told_memory = helper->memory;
    helper->memory_told_ns = helper->now_ns;
}

void tell_claims(struct helper *helper, enum cluster_message_type type, struct claim_list *list)
{
    if (list->count)
        send_claims(helper, type, list);
    free(list->claims);
    *list = (struct claim_list){0};
}

void tell_memory(struct helper *helper, bool at_once)
{
    if (memcmp(&helper->memory, &helper->told_memory, sizeof(helper->memory)) != 0 &&
        (at_once || has_come(helper, helper->memory_told_ns + MEMORY_INTERVAL_NS)))
        send_claims(helper, CLUSTER_GOT, &(struct claim_list){0});
}

static void write_part(FILE *body, const struct order_part *part,
                       const struct definition *definition)
{
    struct claim_list values = {0};
    for (uint32_t i = 0; part->picks.count && i < definition->slot_count; i++) {
        const struct slot *slot = &definition->slots[i];
        if ((*slot->value && slot->number) || !picks_allow(&part->picks, slot->hash))
            continue;
        struct cluster_claim *claim = APPEND(values.claims, values.count);
        claim->number = slot->number;
        snprintf(claim->value, sizeof(claim->value), "%s", slot->value);
    }
    struct cluster_yield_part head = {part->when, part->count, values.count};
    fwrite(&head, sizeof(head), 1, body);
    if (values.count)
        fwrite(values.claims, sizeof(*values.claims), values.count, body);
    free(values.claims);
}

void tell_order(struct helper *helper, struct order *order)
{
    bool is_news = !orders_are_same(order, &helper->order);
    order_free(&helper->order);
    helper->order = *order;
    *order = (struct order){0};
    if (!is_news)
        return;
    SB_AUTO_FREE char *bytes = NULL;
    size_t size = 0;
    FILE *body = allocated(open_memstream(&bytes, &size));
    struct cluster_yield head = {helper->gave_up_count, helper->order.part_count,
                                 helper->order.unused_ns};
    fwrite(&head, sizeof(head), 1, body);
    for (uint32_t i = 0; i < head.part_count; i++)
        write_part(body, &helper->order.parts[i], &helper->definition);
    fclose(body);
    tell(helper, CLUSTER_YIELD, bytes, size);
}

static struct cluster_host describe(const struct host *host)
{
    const struct demand *demand = &host->demand;
    uint32_t want = MAX(demand->want, MAX(demand->need, demand->picked_want));
    struct cluster_host out = {
        .id = host->id,
        .silent_since = host->alive_revision ? 0 : host->silent_since ?: time(NULL),
        .timeout_ns = host->record.timeout_ns,
        .claims = host->claim_count,
        .demand = want - MIN(want, host->claim_count)};
    memcpy(out.name, host->record.name, sizeof(out.name));
    return out;
}

void tell_hosts(struct helper *helper, bool at_once)
{
    if (helper->is_view_partial) /* the daemon's list is the next helper's known hosts */
        return;
    uint32_t count = MIN(helper->view.host_count, CLUSTER_MAX_HOSTS);
    bool is_news = count != helper->told_host_count;
    for (uint32_t i = 0; !is_news && i < count; i++) {
        struct cluster_host host = describe(&helper->view.hosts[i]);
        is_news = memcmp(&host, &helper->told_hosts[i], sizeof(host)) != 0;
    }
    if (!is_news || (!at_once && !has_come(helper, helper->hosts_told_ns + HOSTS_INTERVAL_NS)))
        return;
    free(helper->told_hosts);
    helper->told_hosts = ZEROES(struct cluster_host, count);
    helper->told_host_count = count;
    helper->hosts_told_ns = helper->now_ns;
    for (uint32_t i = 0; i < count; i++)
        helper->told_hosts[i] = describe(&helper->view.hosts[i]);
    tell(helper, CLUSTER_HOSTS, helper->told_hosts, count * sizeof(*helper->told_hosts));
}

void set_obstacle(struct helper *helper, int state, const char *format, ...)
{
    helper->obstacle = (struct cluster_state){.state = (typeof(helper->obstacle.state))state};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(helper->obstacle.why.text, sizeof(helper->obstacle.why.text), format, arguments);
    va_end(arguments);
}

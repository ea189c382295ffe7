#include "daemon/cluster/listen.h"

#include <poll.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/requests.h"

static bool take_claim(struct cluster_message *message, struct cluster_claim *claim)
{
    return cluster_take(message, claim, sizeof(*claim)) &&
           memchr(claim->value, '\0', sizeof(claim->value));
}

static bool take_known_host(struct cluster_message *message, struct helper *helper)
{
    struct cluster_host told;
    if (!cluster_take(message, &told, sizeof(told)))
        return false;
    struct host *host = APPEND(helper->known_hosts, helper->known_host_count);
    *host = (struct host){.id = told.id, .record.timeout_ns = told.timeout_ns};
    memcpy(host->record.name, told.name, sizeof(told.name) - 1);
    return true;
}

int listen_for_start(struct helper *helper, struct sb_settings *settings, struct sb_error *error)
{
    struct cluster_message message;
    int rc = 0;
    while ((rc = cluster_receive(&helper->channel, &message)) == 0)
        poll(&(struct pollfd){.fd = helper->channel.fd, .events = POLLIN}, 1, -1);
    struct cluster_start *start = &helper->start;
    bool is_valid = rc == 1 && message.type == CLUSTER_START &&
                    cluster_take(&message, start, sizeof(*start)) &&
                    start->protocol == CLUSTER_PROTOCOL;
    for (uint32_t i = 0; is_valid && i < start->claim_count; i++) {
        struct cluster_claim claim;
        is_valid = take_claim(&message, &claim);
        if (is_valid)
            add_held(helper, &claim);
    }
    for (uint32_t i = 0; is_valid && i < start->host_count; i++)
        is_valid = take_known_host(&message, helper);
    const char *packed = is_valid ? cluster_take_bytes(&message, start->settings_length) : NULL;
    if (!packed)
        return sb_fail(error, -EPROTO,
                       "only a slotbagd of the same release can use slotbag-cluster; after an "
                       "upgrade, restart the daemon");
    start->pool[sizeof(start->pool) - 1] = start->user[sizeof(start->user) - 1] = '\0';
    start->host_name[sizeof(start->host_name) - 1] = '\0';
    memcpy(&helper->memory, &start->memory, sizeof(helper->memory));
    if (helper->memory.instance != start->instance)
        helper->memory = (struct memory){0};
    helper->told_memory = helper->memory;
    rc = sb_settings_unpack(settings, packed, start->settings_length, error);
    return rc < 0 ? rc : definition_take(&message, &helper->definition, error);
}

static bool take_picks(struct cluster_message *message, uint32_t count, struct picks *picks)
{
    struct cluster_claim claim;
    for (; count && take_claim(message, &claim); count--)
        picks_add(picks, pick_hash(claim.value, claim.number));
    return !count;
}

static bool on_demand(struct helper *helper, struct cluster_message *message)
{
    struct cluster_demand report = {0};
    struct picks picks = {0};
    struct picks all_picks = {0};
    bool is_valid = cluster_take(message, &report, sizeof(report)) &&
                    take_picks(message, report.pick_count, &picks) &&
                    take_picks(message, report.all_pick_count, &all_picks);
    asking_report(&helper->sharing.asking, &report, picks, all_picks, helper->now_ns);
    return is_valid;
}

static bool on_gave_up(struct helper *helper, struct cluster_message *message)
{
    struct cluster_claims head;
    if (!cluster_take(message, &head, sizeof(head)))
        return false;
    helper->gave_up_count++;
    order_free(&helper->order);
    if (!head.was_ordered)
        asking_forget_peaks(&helper->sharing.asking);
    struct cluster_claim claim;
    for (; head.count && take_claim(message, &claim); head.count--) {
        SB_AUTO_FREE char *key = claim_key(claim.value, claim.number);
        struct held *held = find_held(helper, key);
        /* With another revision it was lost, and a CLUSTER_GOT is on its way to the daemon. */
        if (!held || held->claim.revision != claim.revision)
            continue;
        held->is_given_up = true;
        held->claim.last_lease = claim.last_lease;
        held->was_ordered = head.was_ordered;
    }
    return !head.count;
}

/* Any other claim is in a CLUSTER_GOT that the daemon will never read. */
static bool on_keeps(struct helper *helper, struct cluster_message *message)
{
    SB_AUTO_FREE bool *is_kept = ZEROES(bool, helper->held_count);
    for (struct cluster_claim claim; message->left;) {
        if (!take_claim(message, &claim))
            return false;
        SB_AUTO_FREE char *key = claim_key(claim.value, claim.number);
        const struct held *held = find_held(helper, key);
        if (held)
            is_kept[held - helper->held] = true;
    }
    for (uint32_t i = 0; i < helper->held_count; i++)
        helper->held[i].is_given_up |= !is_kept[i];
    helper->is_ending = true;
    return true;
}

static bool on_message(struct helper *helper, struct cluster_message *message)
{
    helper->heard_ns = helper->now_ns;
    switch (message->type) {
    case CLUSTER_DEMAND:
        return on_demand(helper, message);
    case CLUSTER_GAVE_UP:
        return on_gave_up(helper, message);
    case CLUSTER_KEEPS:
        return on_keeps(helper, message);
    case CLUSTER_REQUEST:
        return requests_add(helper, message);
    case CLUSTER_PONG:
        return helper->pongs++ < helper->pings;
    default:
        return false;
    }
}

void listen_to_daemon(struct helper *helper)
{
    struct cluster_message message;
    for (int rc = 0; !helper->is_ending && (rc = cluster_receive(&helper->channel, &message));)
        helper->is_ending |= rc < 0 || !on_message(helper, &message);
}

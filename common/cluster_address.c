#include "common/cluster_address.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/endpoint.h"
#include "common/text.h"

#define DEFAULT_PORT ":2379"
#define DEFAULT_PREFIX "/slotbag"

/* The host goes into a URL, so it may have nothing that would mean something there. */
static int add_endpoint(struct sb_cluster_address *address, const char *text, size_t length,
                        struct sb_error *error)
{
    if (address->endpoint_count == SB_MAX_CLUSTER_ENDPOINTS)
        return sb_fail(error, -EINVAL, "cluster: it may have at most %u endpoints",
                       SB_MAX_CLUSTER_ENDPOINTS);
    char *out = address->endpoints[address->endpoint_count++];
    text = sb_trim(text, &length);
    bool is_ipv6 = *text == '[';
    bool has_port = is_ipv6 ? text[length - 1] != ']' : memchr(text, ':', length) != NULL;
    int needed = snprintf(out, sizeof(address->endpoints[0]), "%.*s%s", (int)length, text,
                          has_port ? "" : DEFAULT_PORT);
    struct sb_endpoint parsed;
    if ((size_t)needed >= sizeof(address->endpoints[0]) || !sb_parse_host_and_port(out, &parsed) ||
        !strcmp(parsed.port, "0") ||
        parsed.host[strspn(parsed.host, is_ipv6 ? SB_HEX_DIGITS ":." : SB_ALPHANUMERIC "._-")])
        return sb_fail(error, -EINVAL,
                       "cluster: '%.*s' is not a host with any port from 1 to 65535, as in "
                       "etcd://etcd1:2379,etcd2:2379 or etcd://[::1]",
                       (int)(length < 64 ? length : 64), text);
    stpcpy(strrchr(out, ':') + 1, parsed.port);
    return 0;
}

static int set_prefix(struct sb_cluster_address *address, const char *text, struct sb_error *error)
{
    size_t length = strlen(text);
    while (length && text[length - 1] == '/')
        length--;
    if (length >= sizeof(address->prefix) || text[strspn(text, SB_ALPHANUMERIC "._-/")])
        return sb_fail(error, -EINVAL,
                       "cluster: the prefix after the hosts may have only ASCII letters, digits "
                       "and . _ - /, and at most %zu of them",
                       sizeof(address->prefix) - 1);
    if (length)
        snprintf(address->prefix, sizeof(address->prefix), "%.*s", (int)length, text);
    else
        stpcpy(address->prefix, DEFAULT_PREFIX);
    return 0;
}

int sb_parse_cluster_address(const char *text, struct sb_cluster_address *address,
                             struct sb_error *error)
{
    if (strchr(text, '@'))
        return sb_fail(error, -EINVAL,
                       "cluster: a login belongs in cluster_username and cluster_password_file, "
                       "not in the address");
    address->is_tls = !strncasecmp(text, "etcds://", 8);
    if (!address->is_tls && strncasecmp(text, "etcd://", 7) != 0)
        return sb_fail(error, -EINVAL,
                       "cluster: '%s' does not begin with etcd://, or with etcds:// for TLS",
                       sb_quote(text).text);
    const char *at = strchr(text, ':') + 3;
    if (strstr(at, "://"))
        return sb_fail(error, -EINVAL,
                       "cluster: only the first endpoint has a scheme, as in "
                       "etcd://etcd1:2379,etcd2:2379");
    for (;; at++) {
        size_t length = strcspn(at, ",/");
        int rc = add_endpoint(address, at, length, error);
        if (rc < 0)
            return rc;
        at += length;
        if (*at != ',')
            return set_prefix(address, at, error);
    }
}

static bool has_endpoints_of(const struct sb_cluster_address *address,
                             const struct sb_cluster_address *other)
{
    for (size_t i = 0; i < other->endpoint_count; i++) {
        bool found = false;
        for (size_t j = 0; j < address->endpoint_count; j++)
            found |= !strcasecmp(other->endpoints[i], address->endpoints[j]);
        if (!found)
            return false;
    }
    return true;
}

bool sb_cluster_addresses_are_same(const char *first, const char *second)
{
    struct sb_cluster_address a = {0};
    struct sb_cluster_address b = {0};
    struct sb_error ignored;
    sb_parse_cluster_address(first, &a, &ignored);
    sb_parse_cluster_address(second, &b, &ignored);
    return a.is_tls == b.is_tls && !strcmp(a.prefix, b.prefix) && has_endpoints_of(&a, &b) &&
           has_endpoints_of(&b, &a);
}

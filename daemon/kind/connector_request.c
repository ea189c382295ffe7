#include "daemon/kind/connector_request.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/endpoint.h"

static int fill(struct connector_request *request, const struct sb_settings *settings,
                const char *password, const char *key_password, struct sb_error *error)
{
    char *const *text = settings->text;
    struct sb_endpoint server;
    int rc = sb_parse_endpoint(text[SB_SET_CONNECT], &server, error);
    if (rc < 0)
        return rc;
    request->is_postgres = server.protocol == SB_POSTGRES;
    request->checks_issuer = settings->number[SB_SET_TLS_VERIFY];
    request->checks_name = request->checks_issuer && settings->number[SB_SET_TLS_CHECK_HOST];
    request->trusts_system_cas = server.protocol == SB_REDIS; /* as redis-py does */
    request->timeout_ns = (int64_t)settings->number[SB_SET_CONNECT_TIMEOUT];
#define FIELD(name) request->name, sizeof(request->name)
    const struct {
        enum sb_key key;
        char *field;
        size_t size;
        const char *value;
    } copies[] = {
        {SB_SET_CONNECT, FIELD(target), request->is_postgres ? text[SB_SET_CONNECT] : server.host},
        {SB_SET_PASSWORD, FIELD(password), request->is_postgres ? password : NULL},
        {SB_SET_TLS_KEY_PASSWORD, FIELD(key_password), key_password},
        {SB_SET_USER, FIELD(user), text[SB_SET_USER]},
        {SB_SET_TLS_CA_FILE, FIELD(ca_file), text[SB_SET_TLS_CA_FILE]},
        {SB_SET_TLS_CERT_FILE, FIELD(cert_file), text[SB_SET_TLS_CERT_FILE]},
        {SB_SET_TLS_KEY_FILE, FIELD(key_file), text[SB_SET_TLS_KEY_FILE]},
    };
    for (size_t i = 0; i < SB_LENGTH(copies); i++)
        if (copies[i].value && (size_t)snprintf(copies[i].field, copies[i].size, "%s",
                                                copies[i].value) >= copies[i].size)
            return sb_fail(error, -EINVAL, "%s: is longer than %zu bytes",
                           sb_setting_table[copies[i].key].name, copies[i].size - 1);
    return 0;
}

int connector_start_for(const struct kind_context *context, struct connector_call *call, int socket,
                        const char *password, const char *key_password, struct sb_error *error)
{
    struct connector_request request;
    memset(&request, 0, sizeof(request));
    call->pool_name = context->name;
    int rc = fill(&request, context->settings, password, key_password, error);
    if (rc == 0)
        rc = connector_start(call, &request, socket,
                             environments_for(context->environments, SB_SET_CONNECT), error);
    explicit_bzero(&request, sizeof(request));
    return rc;
}

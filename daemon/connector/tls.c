#include "daemon/connector/tls.h"

#include <arpa/inet.h>
#include <errno.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"

#define LEAST_VERDICT_WAIT_NS (100 * SB_MS)

const char *tls_failure(void)
{
    unsigned long code = ERR_peek_error();
    if (code && !ERR_SYSTEM_ERROR(code))
        return ERR_reason_error_string(code) ? ERR_reason_error_string(code) : "an unknown error";
    int cause = code ? ERR_GET_REASON(code) : errno;
    return cause && cause != EAGAIN ? strerrordesc_np(cause) : "the server closed the connection";
}

short tls_awaits(const SSL *tls, int rc)
{
    int why = SSL_get_error(tls, rc);
    return (short)(why == SSL_ERROR_WANT_READ ? POLLIN : why == SSL_ERROR_WANT_WRITE ? POLLOUT : 0);
}

bool tls_can_load(const char *path)
{
    X509_STORE *store = X509_STORE_new();
    bool loaded = store && X509_STORE_load_file(store, path);
    X509_STORE_free(store);
    return loaded;
}

static int fail_on_file(struct sb_error *error, const char *setting, const char *path)
{
    return sb_fail(error, -EINVAL, "%s: cannot use %.200s: %s", setting, path, tls_failure());
}

static int load_files(SSL_CTX *context, const struct connector_request *request,
                      struct sb_error *error)
{
    const char *ca = request->ca_file;
    const char *key = *request->key_file ? request->key_file : request->cert_file;
    if (request->checks_issuer && (!*ca || request->trusts_system_cas))
        SSL_CTX_set_default_verify_paths(context);
    if (*ca && !SSL_CTX_load_verify_file(context, ca))
        return fail_on_file(error, "tls_ca_file", ca);
    if (*request->cert_file && !SSL_CTX_use_certificate_chain_file(context, request->cert_file))
        return fail_on_file(error, "tls_cert_file", request->cert_file);
    /* Even an empty one, or OpenSSL would prompt for it. */
    SSL_CTX_set_default_passwd_cb_userdata(context, (void *)request->key_password);
    if (*key && (!SSL_CTX_use_PrivateKey_file(context, key, SSL_FILETYPE_PEM) ||
                 !SSL_CTX_check_private_key(context)))
        return fail_on_file(error, "tls_key_file", key);
    return 0;
}

static bool name_server(SSL *tls, const struct connector_request *request)
{
    const char *host = request->target;
    struct in6_addr any;
    bool is_address = inet_pton(AF_INET, host, &any) == 1 || inet_pton(AF_INET6, host, &any) == 1;
    SSL_set_verify(tls, request->checks_issuer ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, NULL);
    SSL_set_hostflags(tls, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    return (is_address || SSL_set_tlsext_host_name(tls, host)) &&
           (!request->checks_name || SSL_set1_host(tls, host));
}

static int note_request_for_certificate(SSL *tls, void *was_asked)
{
    (void)tls;
    *(bool *)was_asked = true;
    return 1;
}

static bool await_event(const struct link *link, short event, int64_t timeout_ns)
{
    struct timespec timeout = {timeout_ns / SB_SECOND, timeout_ns % SB_SECOND};
    return ppoll(&(struct pollfd){.fd = link->socket, .events = event}, 1, &timeout, NULL) > 0;
}

/*
 * In TLS 1.3 a server judges the client's certificate after the client has finished. It then sends
 * an alert or, as a rule, session tickets, so a short wait turns a refusal into a failed login.
 */
static bool certificate_is_refused(const struct link *link, int64_t handshake_ns)
{
    char first = 0;
    if (SSL_version(link->tls) < TLS1_3_VERSION ||
        !await_event(link, POLLIN, LEAST_VERDICT_WAIT_NS + handshake_ns))
        return false;
    int rc = SSL_peek(link->tls, &first, 1);
    return rc <= 0 && !tls_awaits(link->tls, rc);
}

static void release(struct link *link)
{
    SSL_free(link->tls);
    close(link->socket);
}

static int new_session(const struct connector_request *request, struct link *link,
                       struct sb_error *error)
{
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    int rc = context ? load_files(context, request, error) : 0;
    SSL *tls = link->tls = context && rc == 0 ? SSL_new(context) : NULL;
    if (rc == 0 && (!tls || !SSL_set_min_proto_version(tls, TLS1_2_VERSION) ||
                    !name_server(tls, request) || !SSL_set_fd(tls, link->socket)))
        rc = sb_fail(error, -EINVAL, "cannot set up TLS: %s", tls_failure());
    SSL_CTX_free(context);
    return rc;
}

int tls_begin(const struct connector_request *request, struct link *link, struct sb_error *error)
{
    link->release = release;
    int rc = new_session(request, link, error);
    if (rc < 0)
        return rc;
    SSL *tls = link->tls;
    bool was_asked = false;
    SSL_set_cert_cb(tls, note_request_for_certificate, &was_asked);

    int64_t began_ns = sb_now_ns();
    errno = 0;
    while ((rc = SSL_connect(tls)) <= 0 && tls_awaits(tls, rc))
        if (!await_event(link, tls_awaits(tls, rc), request->timeout_ns + SB_SECOND))
            return sb_fail(error, -ETIMEDOUT, "the TLS handshake with %.100s timed out",
                           request->target);
    SSL_set_cert_cb(tls, NULL, NULL);
    if (rc > 0 && !(was_asked && certificate_is_refused(link, sb_now_ns() - began_ns)))
        return 0;
    long verdict = request->checks_issuer ? SSL_get_verify_result(tls) : X509_V_OK;
    if (verdict != X509_V_OK)
        return sb_fail(error, -EACCES, "the certificate of %.100s was not accepted: %s",
                       request->target, X509_verify_cert_error_string(verdict));
    return sb_fail(error, -EPROTO, "the TLS handshake with %.100s failed: %s%s", request->target,
                   tls_failure(),
                   was_asked && !*request->cert_file ? "; the server asks for a tls_cert_file"
                                                     : "");
}

#include "daemon/cluster/etcd_failure.h"

#include <string.h>
#include <sys/param.h>

#include "daemon/cluster/etcd_json.h"

#define LONGEST_QUOTE 120

/* gRPC's status codes. */
enum {
    INVALID_ARGUMENT = 3,
    NOT_FOUND = 5,
    PERMISSION_DENIED = 7,
    RESOURCE_EXHAUSTED = 8,
    FAILED_PRECONDITION = 9,
    OUT_OF_RANGE = 11,
    UNAUTHENTICATED = 16,
};

/* With TLS 1.3 a server refuses a client's certificate after the handshake. */
static bool is_about_certificates(CURLcode code, const char *detail)
{
    return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE ||
           code == CURLE_SSL_CERTPROBLEM || code == CURLE_BAD_FUNCTION_ARGUMENT ||
           ((code == CURLE_SSL_CONNECT_ERROR || code == CURLE_RECV_ERROR ||
             code == CURLE_SEND_ERROR) &&
            strstr(detail, " alert "));
}

struct etcd_failure etcd_transport_failure(CURLcode code, const char *detail, bool was_sent)
{
    bool is_refused = is_about_certificates(code, detail);
    struct etcd_failure failure = {.outcome = is_refused ? ETCD_REFUSED : ETCD_NO_ANSWER,
                                   .blames_endpoint = true,
                                   .took_no_effect = is_refused || !was_sent};
    bool is_servers = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    sb_fail(&failure.cause, 0, "%s%s", *detail ? detail : curl_easy_strerror(code),
            !is_refused  ? ""
            : is_servers ? "; check the address and cluster_ca_file"
                         : "; check cluster_cert_file and cluster_key_file");
    return failure;
}

struct etcd_failure etcd_server_failure(long status, const json_t *body, const char *text)
{
    /* An error in a stream is nested, and before etcd 3.6 has another name for its code. */
    const json_t *nested = json_object_get(body, "error");
    const json_t *error = json_is_object(nested) ? nested : body;
    int64_t code = etcd_number(error, "code") ?: etcd_number(error, "grpc_code");
    const char *message = json_string_value(json_object_get(error, "message"));
    if (json_object_get(body, "canceled")) { /* a watch; it has no reason if it was compacted */
        message = json_string_value(json_object_get(body, "cancel_reason"));
        code = message ? FAILED_PRECONDITION : OUT_OF_RANGE;
        message = message ?: "the revision to watch from has been compacted";
    }
    struct etcd_failure failure = {.outcome = ETCD_REFUSED, .took_no_effect = true};
    if (!message && strstr(text, "CommonName")) {
        code = PERMISSION_DENIED;
        message = "with authentication enabled, it needs a certificate without a Common Name in "
                  "cluster_cert_file, and a user and a password";
    }
    if (!message) {
        failure.blames_endpoint = true;
        if (status >= 500) /* a proxy, which may have passed the request on */
            failure = (struct etcd_failure){.outcome = ETCD_NO_ANSWER, .blames_endpoint = true};
        sb_fail(&failure.cause, 0, "the answer is not that of etcd's v3 gateway: HTTP %ld, %.*s%s",
                status, (int)MIN(strcspn(text, "\r\n"), LONGEST_QUOTE), text,
                status == 404 ? "; if it is etcd, it needs enable-grpc-gateway" : "");
        return failure;
    }
    sb_fail(&failure.cause, 0, "%s%s", message,
            strstr(message, "permission denied")
                ? "; cluster_username needs readwrite permission on the address's prefix"
                : "");
    failure.needs_login = code == UNAUTHENTICATED || strstr(message, "user name is empty") ||
                          strstr(message, "revision of auth store is old") ||
                          strstr(message, "invalid auth token");
    failure.needs_no_login = strstr(message, "authentication is not enabled");
    if (code == NOT_FOUND && strstr(message, "lease not found"))
        failure.outcome = ETCD_NO_LEASE;
    else if (code == OUT_OF_RANGE ||
             strstr(message, "too many requests")) /* each passes by itself */
        failure.outcome = ETCD_NO_ANSWER;
    else if (!failure.needs_login && code != INVALID_ARGUMENT && code != NOT_FOUND &&
             code != PERMISSION_DENIED && code != RESOURCE_EXHAUSTED &&
             code != FAILED_PRECONDITION) {
        failure.outcome = ETCD_NO_ANSWER;
        failure.blames_endpoint = true;
        failure.took_no_effect = false; /* "no leader" too may come after a proposal */
    }
    return failure;
}

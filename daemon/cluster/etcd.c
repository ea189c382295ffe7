#include "daemon/cluster/etcd.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/etcd_json.h"
#include "daemon/cluster/memory.h"

#define DEFAULT_TIMEOUT_MS 2000
#define KEEPALIVE_SECONDS 5L
#define MAX_ANSWER_SIZE ((size_t)64 << 20)
#define MAX_LOGINS 2 /* for one call: a token may expire while the call waits for it */

struct etcd_call {
    struct etcd *etcd;
    const char *path;
    char *request;
    etcd_callback *callback;
    void *context;
    bool is_stream;
    bool is_over; /* it is freed at the end of etcd_wait() */
    int64_t sent_ns;
    int timeout_ms;
    size_t tries;
    unsigned logins;

    /* Of the try that is under way. Without `easy`, the call waits for a login. */
    CURL *easy;
    struct curl_slist *headers;
    size_t endpoint;
    uint64_t token_serial;
    int64_t silent_ns; /* when a stream that has had no result yet fails; else 0 */
    bool is_cut_off;   /* a stream whose endpoint has failed another call */
    char *received;
    size_t received_size;
    char detail[CURL_ERROR_SIZE];
    TAILQ_ENTRY(etcd_call) link;
};

struct etcd {
    struct etcd_options options;
    CURLM *multi;
    size_t endpoint;
    char *token; /* NULL until there has been a login; "" if etcd wants none */
    uint64_t token_serial;
    struct etcd_call *login;
    TAILQ_HEAD(etcd_calls, etcd_call) calls;
};

int etcd_open(const struct etcd_options *options, struct etcd **etcd, struct sb_error *error)
{
    if (!options->endpoint_count || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return sb_fail(error, -EINVAL, "cannot set up a client for etcd");
    *etcd = allocated(malloc(sizeof(**etcd)));
    **etcd = (struct etcd){.options = *options, .multi = allocated(curl_multi_init())};
    (*etcd)->options.timeout_ms = options->timeout_ms ?: DEFAULT_TIMEOUT_MS;
    TAILQ_INIT(&(*etcd)->calls);
    return 0;
}

static void end_try(struct etcd_call *call)
{
    if (call->easy)
        curl_multi_remove_handle(call->etcd->multi, call->easy);
    curl_easy_cleanup(call->easy);
    curl_slist_free_all(call->headers);
    call->easy = NULL;
    call->headers = NULL;
}

static void free_finished(struct etcd *etcd, bool all)
{
    for (struct etcd_call *call = TAILQ_FIRST(&etcd->calls), *next = NULL; call; call = next) {
        next = TAILQ_NEXT(call, link);
        if (!all && !call->is_over)
            continue;
        end_try(call);
        TAILQ_REMOVE(&etcd->calls, call, link);
        free(call->request);
        free(call->received);
        free(call);
    }
}

void etcd_close(struct etcd *etcd)
{
    free_finished(etcd, true);
    curl_multi_cleanup(etcd->multi);
    free(etcd->token);
    free(etcd);
}

void etcd_cancel(struct etcd_call *call)
{
    call->is_over = true;
    end_try(call);
}

static size_t receive(char *bytes, size_t one, size_t size, void *context)
{
    (void)one;
    struct etcd_call *call = context;
    if (call->received_size + size > MAX_ANSWER_SIZE)
        return 0;
    call->received = allocated(realloc(call->received, call->received_size + size + 1));
    memcpy(call->received + call->received_size, bytes, size);
    call->received_size += size;
    call->received[call->received_size] = '\0';
    return size;
}

static void add_header(struct etcd_call *call, const char *name, const char *value)
{
    SB_AUTO_FREE char *line = formatted("%s:%s%s", name, *value ? " " : "", value);
    call->headers = allocated(curl_slist_append(call->headers, line));
}

static void set_timeouts(struct etcd_call *call)
{
    curl_easy_setopt(call->easy, CURLOPT_CONNECTTIMEOUT_MS, (long)call->timeout_ms / 2);
    curl_easy_setopt(call->easy, CURLOPT_TIMEOUT_MS, call->is_stream ? 0L : (long)call->timeout_ms);
}

void etcd_hurry(struct etcd_call *call, int timeout_ms)
{
    if (timeout_ms < call->timeout_ms)
        call->timeout_ms = timeout_ms;
    if (call->easy)
        set_timeouts(call);
}

static void start_try(struct etcd_call *call)
{
    struct etcd *etcd = call->etcd;
    const struct etcd_options *options = &etcd->options;
    call->endpoint = etcd->endpoint;
    call->token_serial = etcd->token_serial;
    call->silent_ns = call->is_stream ? sb_now_ns() + options->timeout_ms * SB_MS : 0;
    call->is_cut_off = false;
    call->received_size = 0;
    *call->received = *call->detail = '\0';
    add_header(call, "Content-Type", "application/json");
    add_header(call, "Expect", ""); /* it would cost a large request a round trip */
    /* Or a member that is cut off from the others would keep a watch open, with no news. */
    add_header(call, "Grpc-Metadata-Hasleader", "true");
    if (etcd->token && *etcd->token)
        add_header(call, "Authorization", etcd->token);
    SB_AUTO_FREE char *url = formatted("%s://%s%s", options->uses_tls ? "https" : "http",
                                       options->endpoints[call->endpoint], call->path);
    CURL *easy = call->easy = allocated(curl_easy_init());
    curl_easy_setopt(easy, CURLOPT_URL, url);
    curl_easy_setopt(easy, CURLOPT_PROXY, ""); /* whatever the environment says */
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1); /* 2 is for gRPC */
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, call->headers);
    curl_easy_setopt(easy, CURLOPT_POSTFIELDS, call->request);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, call);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, call);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, call->detail);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    set_timeouts(call);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPIDLE, KEEPALIVE_SECONDS);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPINTVL, 1L);
    curl_easy_setopt(easy, CURLOPT_SSLCERT, options->cert_file);
    curl_easy_setopt(easy, CURLOPT_SSLKEY, options->key_file);
    curl_easy_setopt(easy, CURLOPT_KEYPASSWD, ""); /* or OpenSSL asks on the daemon's socket */
    if (options->ca_file) { /* in place of the system's authorities, and not beside them */
        curl_easy_setopt(easy, CURLOPT_CAINFO, options->ca_file);
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    }
    curl_multi_add_handle(etcd->multi, easy);
}

static void tell(struct etcd_call *call, struct etcd_answer answer)
{
    if (!call->is_stream || answer.outcome != ETCD_DONE)
        etcd_cancel(call);
    answer.sent_ns = call->sent_ns;
    answer.revision = etcd_number(json_object_get(answer.body, "header"), "revision");
    if (call->callback)
        call->callback(call->context, &answer);
}

static struct etcd_call *add_call(struct etcd *etcd, const char *path, json_t *body,
                                  etcd_callback *callback, void *context)
{
    struct etcd_call *call = allocated(malloc(sizeof(*call)));
    *call = (struct etcd_call){.etcd = etcd,
                               .path = path,
                               .request = allocated(json_dumps(body, JSON_COMPACT)),
                               .callback = callback,
                               .context = context,
                               .sent_ns = etcd_now_ns(),
                               .timeout_ms = etcd->options.timeout_ms,
                               .received = allocated(calloc(1, 1))};
    json_decref(body);
    TAILQ_INSERT_TAIL(&etcd->calls, call, link);
    return call;
}

static void on_login(void *context, const struct etcd_answer *answer)
{
    struct etcd *etcd = context;
    etcd->login = NULL;
    if (answer->outcome == ETCD_DONE) {
        const char *token = json_string_value(json_object_get(answer->body, "token")) ?: "";
        etcd->token = allocated(strndup(token, strcspn(token, "\r\n")));
        etcd->token_serial++;
    }
    /* Not those that the callbacks add, which wait for a login of their own. */
    struct etcd_call *last = TAILQ_LAST(&etcd->calls, etcd_calls);
    for (struct etcd_call *call = NULL; call != last;) {
        call = call ? TAILQ_NEXT(call, link) : TAILQ_FIRST(&etcd->calls);
        if (call->easy || call->is_over)
            continue;
        if (answer->outcome == ETCD_DONE)
            start_try(call);
        else
            tell(call, (struct etcd_answer){.outcome = answer->outcome, .error = answer->error});
    }
}

static void start_when_logged_in(struct etcd_call *call)
{
    struct etcd *etcd = call->etcd;
    const struct etcd_options *options = &etcd->options;
    if (!options->user || etcd->token || call == etcd->login) {
        start_try(call);
    } else if (!etcd->login) {
        if (options->before_login)
            options->before_login(options->context);
        json_t *body = json_pack("{soso}", "name", json_string_nocheck(options->user), "password",
                                 json_string_nocheck(options->password ?: ""));
        etcd->login = add_call(etcd, "/v3/auth/authenticate", body, on_login, etcd);
        start_try(etcd->login);
    }
}

struct etcd_call *etcd_call(struct etcd *etcd, const char *path, json_t *body,
                            etcd_callback *callback, void *context)
{
    struct etcd_call *call = add_call(etcd, path, body, callback, context);
    start_when_logged_in(call);
    return call;
}

struct etcd_call *etcd_stream(struct etcd *etcd, const char *path, json_t *body,
                              etcd_callback *callback, void *context)
{
    struct etcd_call *call = add_call(etcd, path, body, callback, context);
    call->is_stream = true;
    start_when_logged_in(call);
    return call;
}

static void leave_endpoint(struct etcd *etcd, size_t endpoint)
{
    if (etcd->endpoint == endpoint)
        etcd->endpoint = (endpoint + 1) % etcd->options.endpoint_count;
    struct etcd_call *call = NULL;
    TAILQ_FOREACH (call, &etcd->calls, link)
        if (call->is_stream && call->easy && call->endpoint == endpoint)
            call->is_cut_off = true;
}

static void fail(struct etcd_call *call, struct etcd_failure failure)
{
    struct etcd *etcd = call->etcd;
    end_try(call);
    if (failure.needs_no_login && call == etcd->login) {
        tell(call, (struct etcd_answer){.outcome = ETCD_DONE});
        return;
    }
    if (failure.needs_login && call->token_serial == etcd->token_serial) {
        free(etcd->token);
        etcd->token = NULL;
    }
    if (failure.blames_endpoint)
        leave_endpoint(etcd, call->endpoint);
    if (failure.needs_login ? etcd->options.user && call->logins++ < MAX_LOGINS
                            : failure.blames_endpoint && failure.took_no_effect &&
                                  ++call->tries < etcd->options.endpoint_count) {
        start_when_logged_in(call);
        return;
    }
    if (call == etcd->login) /* a server that is not etcd may quote the request */
        *strchrnul(failure.cause.text, '{') = '\0';
    struct etcd_answer answer = {.outcome = failure.outcome};
    sb_fail(&answer.error, 0, "etcd at %s %s: %s", etcd->options.endpoints[call->endpoint],
            failure.needs_login && !etcd->options.user ? "wants a user and a password"
            : failure.outcome == ETCD_NO_ANSWER        ? "is not available"
                                                       : "cannot be used",
            failure.cause.text);
    tell(call, answer);
}

/* A stream's results, and a lease's renewal, are each wrapped in an object. */
static void take_answer(struct etcd_call *call, const char *text, size_t size)
{
    long status = 0;
    curl_easy_getinfo(call->easy, CURLINFO_RESPONSE_CODE, &status);
    json_t *whole = json_loadb(text, size, JSON_DISABLE_EOF_CHECK, NULL);
    const json_t *body = json_object_get(whole, "result") ?: whole;
    if (status == 200 && json_object_get(body, "header") && !json_object_get(body, "canceled")) {
        call->silent_ns = 0;
        tell(call, (struct etcd_answer){.outcome = ETCD_DONE, .body = body});
    } else {
        fail(call, etcd_server_failure(status, body, text));
    }
    json_decref(whole);
}

static void take_lines(struct etcd_call *call)
{
    size_t done = 0;
    /* A new try starts with nothing received. */
    for (char *end = NULL;
         call->easy && done < call->received_size &&
         (end = memchr(call->received + done, '\n', call->received_size - done));) {
        size_t from = done;
        done = (size_t)(end + 1 - call->received);
        if (done - from > 1)
            take_answer(call, call->received + from, done - from);
    }
    if (done > call->received_size)
        return;
    call->received_size -= done;
    memmove(call->received, call->received + done, call->received_size + 1);
}

static void finish_transfer(struct etcd_call *call, CURLcode code)
{
    long sent = 0;
    curl_easy_getinfo(call->easy, CURLINFO_REQUEST_SIZE, &sent);
    if (code != CURLE_OK)
        fail(call, etcd_transport_failure(code, call->detail, sent > 0));
    else if (call->received_size ||
             !call->is_stream) /* of a stream, only an error has no newline */
        take_answer(call, call->received, call->received_size);
    else
        fail(call, etcd_transport_failure(CURLE_RECV_ERROR, "it stopped sending changes", true));
}

static int next_timeout_ms(struct etcd *etcd, int timeout_ms)
{
    struct etcd_call *call = NULL;
    TAILQ_FOREACH (call, &etcd->calls, link) {
        if (!call->easy || !call->silent_ns)
            continue;
        int64_t left_ms = (call->silent_ns - sb_now_ns()) / SB_MS + 1;
        if (timeout_ms < 0 || left_ms < timeout_ms)
            timeout_ms = left_ms < 0 ? 0 : (int)left_ms;
    }
    return timeout_ms < 0 ? INT32_MAX : timeout_ms;
}

bool etcd_wait(struct etcd *etcd, int fd, int timeout_ms)
{
    /* libcurl would not report POLLHUP, but a socket that is closed is readable too. */
    struct curl_waitfd other = {.fd = fd, .events = CURL_WAIT_POLLIN};
    int count = 0;
    curl_multi_poll(etcd->multi, &other, fd >= 0, next_timeout_ms(etcd, timeout_ms), NULL);
    curl_multi_perform(etcd->multi, &count);
    struct etcd_call *call = NULL;
    TAILQ_FOREACH (call, &etcd->calls, link)
        if (call->is_stream)
            take_lines(call);
    for (CURLMsg *message = NULL; (message = curl_multi_info_read(etcd->multi, &count));) {
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &call);
        finish_transfer(call, message->data.result);
    }
    TAILQ_FOREACH (call, &etcd->calls, link) {
        if (!call->easy ||
            (!call->is_cut_off && (!call->silent_ns || sb_now_ns() < call->silent_ns)))
            continue;
        struct etcd_failure failure = etcd_transport_failure(CURLE_OPERATION_TIMEDOUT, "", true);
        failure.blames_endpoint = !call->is_cut_off;
        fail(call, failure);
    }
    free_finished(etcd, false);
    return other.revents;
}

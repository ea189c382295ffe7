/* Control messages. An input is a few packets with a separator between them, served in turn. */
#include <string.h>

#include "common/cleanup.h"
#include "tests/fuzz/harness.h"

#define SEPARATOR "\xfe\xfd"
#define MAX_PACKETS 8

/*
 * The pools here are real. A setting that is not listed never reaches one, so that none which
 * names a command or an address can do so by being forgotten.
 */
static const struct {
    const char *prefix;
    uint64_t most;
    enum sb_key key;
    bool digits_only; /* a name would be looked up, perhaps over the network */
} allowed[] = {
    {"slots=", 256, SB_SET_SLOTS, false},
    {"size=", 8192, SB_SET_SIZE, false},
    {"values=", 256, SB_SET_VALUES, false},
    {"env=", UINT64_MAX, SB_SET_ENV, false},
    {"queues=", UINT64_MAX, SB_SET_QUEUES, false},
    {"fair=", UINT64_MAX, SB_SET_FAIR, false},
    {"patience=", UINT64_MAX, SB_SET_PATIENCE, false},
    {"mode=", UINT64_MAX, SB_SET_MODE, false},
    {"description=", UINT64_MAX, SB_SET_DESCRIPTION, false},
    {"user=", UINT64_MAX, SB_SET_USER, true},
    {"group=", UINT64_MAX, SB_SET_GROUP, true},
};

static bool is_allowed(const char *pair)
{
    if (!strncmp(pair, SB_UNSET "=", strlen(SB_UNSET "=")))
        return true;
    for (size_t i = 0; i < SB_LENGTH(allowed); i++) {
        size_t length = strlen(allowed[i].prefix);
        if (strncmp(pair, allowed[i].prefix, length) != 0)
            continue;
        const char *value = pair + length;
        if (allowed[i].digits_only)
            return strlen(value) < 10 && !value[strspn(value, "0123456789")];
        SB_AUTO_SETTINGS struct sb_settings settings = {0};
        struct sb_error error;
        return sb_settings_put(&settings, allowed[i].key, value, &error) == -EINVAL ||
               (settings.text[allowed[i].key] &&
                settings.number[allowed[i].key] <= allowed[i].most);
    }
    return false;
}

static bool is_harmless(const char *packet, size_t length)
{
    struct sb_control_request head = {0};
    memcpy(&head, packet, length < sizeof(head) ? length : sizeof(head));
    if (head.op == SB_OP_CANCEL) /* every job here is this process */
        return head.flags & SB_REQUEST_ONLY_ASK;
    if (head.op == SB_OP_DRAIN || head.op == SB_OP_UNDRAIN) /* they read no settings */
        return true;
    for (size_t at = sizeof(struct sb_control_request); at < length;) {
        char *pair = strndup(packet + at, length - at);
        REQUIRE(pair);
        bool harmless = is_allowed(pair);
        at += strlen(pair) + 1;
        free(pair);
        if (!harmless)
            return false;
    }
    return true;
}

/* No fuzzer could guess the numbers of a membership, so a pool_id of 1 stands for the latest. */
static void fill_in(struct sb_control_request *request, const struct sb_membership *latest)
{
    if (request->pool_id != 1)
        return;
    request->pool_id = latest->pool_id;
    request->member = latest->member;
    request->incarnation = latest->incarnation;
}

/* A copy of just this length, so that reading past it is caught. */
static struct answer serve_copy(const char *packet, size_t length,
                                const struct sb_membership *latest)
{
    void *copy = malloc(length ? length : 1);
    REQUIRE(copy);
    memcpy(copy, packet, length);
    if (length >= sizeof(struct sb_control_request))
        fill_in(copy, latest);
    struct answer answer = harness_serve(copy, length);
    free(copy);
    return answer;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    harness_begin();
    int locks[MAX_PACKETS];
    size_t members = 0;
    struct sb_membership latest = {0};
    for (size_t at = 0, packets = 0; at < size && packets < MAX_PACKETS; packets++) {
        const uint8_t *end = memmem(data + at, size - at, SEPARATOR, strlen(SEPARATOR));
        size_t length = end ? (size_t)(end - data) - at : size - at;
        const char *packet = (const char *)data + at;
        at += length + strlen(SEPARATOR);
        if (!is_harmless(packet, length))
            continue;
        struct answer answer = serve_copy(packet, length, &latest);
        if (answer.lock >= 0) {
            locks[members++] = answer.lock;
            latest = answer.reply.membership;
        }
        harness_turn();
    }
    while (members)
        close(locks[--members]);
    harness_end();
    return 0;
}

/* Each makes a pool, joins it for a job, does one more thing, and asks how it stands. */
static void seed(const char *settings, enum sb_op op, const char *change)
{
    struct packet packets[] = {harness_packet(SB_OP_JOIN, "p", settings),
                               harness_packet(op, "p", change),
                               harness_packet(SB_OP_STATUS, "", "")};
    packets[0].request.flags = SB_REQUEST_JOB;
    packets[1].request.pool_id = 1;
    if (op == SB_OP_DRAIN || op == SB_OP_UNDRAIN)
        packets[1].request.environment_length =
            (uint32_t)(packets[1].length - sizeof(packets[1].request));
    char input[sizeof(packets)];
    char *end = input;
    for (size_t i = 0; i < SB_LENGTH(packets); i++)
        end = mempcpy(mempcpy(end, &packets[i], packets[i].length), SEPARATOR, strlen(SEPARATOR));
    fuzz_seed(input, (size_t)(end - input));
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    harness_open();
    static const char *const kinds[][3] = {
        {"slots=2 fair=strict", "slots=5 patience=2ms unset=fair", "0-1 why"},
        {"slots=3 size=4K mode=660 queues=a,b", "slots=1 user=1 group=2", "2"},
        {"values=a,b,7-9 env=GPU", "values=b,c,8", "a,8 why"},
    };
    for (size_t i = 0; i < SB_LENGTH(kinds); i++)
        for (enum sb_op op = SB_OP_CREATE; op <= SB_OP_RELOAD; op++)
            seed(kinds[i][0], op,
                 op == SB_OP_CREATE || op == SB_OP_SET      ? kinds[i][1]
                 : op == SB_OP_DRAIN || op == SB_OP_UNDRAIN ? kinds[i][2]
                                                            : "");
    return 0;
}

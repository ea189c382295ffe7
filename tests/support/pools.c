#include "tests/support/pools.h"

#include <fcntl.h>
#include <glob.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "daemon/pool/ages.h"

static void close_pool(void *pool)
{
    slotbag_close(pool);
}

struct slotbag *open_pool(const char *name)
{
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open(name, NULL, &pool));
    at_test_end(close_pool, pool);
    return pool;
}

static void drop_json(void *json)
{
    json_decref(json);
}

static json_t *parsed(struct result result)
{
    json_error_t error;
    json_t *json = json_loads(succeeded(result).out, JSON_REJECT_DUPLICATES, &error);
    if (!json)
        fail_msg("%s in %.800s", error.text, result.out);
    at_test_end(drop_json, json);
    return json;
}

static uint32_t read_sweeps(const char *segment)
{
    uint32_t sweeps = 0;
    SB_AUTO_CLOSE int fd = open(segment, O_RDONLY | O_CLOEXEC);
    return pread(fd, &sweeps, sizeof(sweeps), offsetof(struct sb_segment, header.sweeps)) > 0
               ? sweeps
               : 0;
}

/* One pass sweeps every pool that has members, so any of them can count the passes. */
void let_daemon_sweep(void)
{
    glob_t segments = {0};
    glob(bag_path("pools/*.segment"), 0, NULL, &segments);
    uint32_t before[segments.gl_pathc + 1];
    for (size_t i = 0; i < segments.gl_pathc; i++)
        before[i] = read_sweeps(segments.gl_pathv[i]);
    int64_t until_ns = sb_now_ns() + 5 * SWEEP_INTERVAL_NS / 2;
    for (bool swept = false; !swept && sb_now_ns() < until_ns;) {
        usleep(10000);
        for (size_t i = 0; i < segments.gl_pathc; i++)
            swept |= read_sweeps(segments.gl_pathv[i]) - before[i] >= 2;
    }
    globfree(&segments);
}

json_t *status_json(void)
{
    return parsed(SLOTBAG("status", "--json"));
}

json_t *pool_json(const char *name)
{
    json_t *pools = json_object_get(parsed(SLOTBAG("status", name, "--json")), "pools");
    assert_int_equal(json_array_size(pools), 1);
    return json_array_get(pools, 0);
}

long long pool_number(const char *name, const char *field)
{
    json_t *number = json_object_get(pool_json(name), field);
    assert_true(json_is_integer(number));
    return json_integer_value(number);
}

pid_t daemon_pid(void)
{
    return (pid_t)json_integer_value(
        json_object_get(json_object_get(status_json(), "daemon"), "pid"));
}

bool daemon_has_probes(void)
{
    return json_is_true(json_object_get(json_object_get(status_json(), "daemon"), "bpf"));
}

void require_probes(void)
{
    if (!daemon_has_probes())
        lacking("eBPF probes");
}

char *daemon_log(void)
{
    return read_file(format("%s/daemon.log", getenv("SLOTBAG_DIR")));
}

size_t count_of(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text += strlen(part))
        count++;
    return count;
}

static void unmap_segment(void *segment)
{
    munmap(segment, sb_segment_size(SB_MAX_SLOTS));
}

struct sb_bag map_segment(const char *name)
{
    SB_AUTO_CLOSE int fd =
        open(format("%s/pools/%s.segment", getenv("SLOTBAG_DIR"), name), O_RDWR | O_CLOEXEC);
    void *segment =
        mmap(NULL, sb_segment_size(SB_MAX_SLOTS), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_ptr_not_equal(segment, MAP_FAILED);
    at_test_end(unmap_segment, segment);
    return (struct sb_bag){.segment = segment, .capacity = SB_MAX_SLOTS};
}

void assert_whole(const char *name, size_t slots)
{
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open(name, NULL, &pool));
    SB_AUTO_FREE struct slotbag_lease *leases = calloc(slots + 1, sizeof(*leases));
    SB_AUTO_FREE bool *seen = calloc(SB_MAX_SLOTS, sizeof(*seen));
    for (size_t i = 0; i < slots; i++) {
        ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &leases[i]));
        assert_false(seen[leases[i].index]);
        seen[leases[i].index] = true;
    }
    assert_int_equal(slotbag_borrow(pool, 0, &leases[slots]), -EAGAIN);
    for (size_t i = 0; i < slots; i++)
        ASSERT_OK(slotbag_return(pool, &leases[i]));
    slotbag_close(pool);
}

struct slotbag_lease borrowed(struct slotbag *pool)
{
    struct slotbag_lease lease = {0};
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &lease));
    return lease;
}

long long number_field(const json_t *object, const char *field)
{
    json_t *number = json_object_get(object, field);
    if (!json_is_integer(number))
        fail_msg("there is no number \"%s\"", field);
    return json_integer_value(number);
}

const char *text_field(const json_t *object, const char *field)
{
    const char *text = json_string_value(json_object_get(object, field));
    if (!text)
        fail_msg("there is no text \"%s\"", field);
    return text ? text : "";
}

static void lock_whole(int fd, short type)
{
    struct flock whole = {.l_type = type, .l_whence = SEEK_SET};
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &whole), 0);
}

int prolong_member_locks(const char *pool)
{
    int locks = open(bag_path(format("pools/%s.members", pool)), O_RDONLY | O_CLOEXEC);
    lock_whole(locks, F_RDLCK);
    return locks;
}

void release_member_locks(int locks)
{
    lock_whole(locks, F_UNLCK); /* children may have inherited the descriptor */
    close(locks);
}

long long reserved_bytes(const char *name)
{
    struct stat status;
    assert_int_equal(stat(bag_path(format("pools/%s.data", name)), &status), 0);
    return status.st_blocks * 512;
}

bool is_all(const struct slotbag_lease *lease, int byte)
{
    const unsigned char *data = lease->data;
    return data[0] == byte && !memcmp(data, data + 1, lease->size - 1);
}

static int by_value(const void *first, const void *second)
{
    return strcmp(((const struct slotbag_lease *)first)->value,
                  ((const struct slotbag_lease *)second)->value);
}

static char *lendable_values_after(size_t awaited)
{
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[64];
    size_t count = 0;
    while (count < awaited)
        leases[count++] = borrowed(pool);
    pool_json("p"); /* lets the daemon reclaim first */
    while (count < SB_LENGTH(leases) && slotbag_borrow(pool, 0, &leases[count]) == 0)
        count++;
    qsort(leases, count, sizeof(*leases), by_value);
    char *list = format("%s", "");
    for (size_t i = 0; i < count; i++) {
        list = format("%s%s%s", list, i ? "," : "", leases[i].value);
        ASSERT_OK(slotbag_return(pool, &leases[i]));
    }
    return list;
}

char *lendable_values(void)
{
    return lendable_values_after(0);
}

/* Polling would not do, since each look sends the slots that it finds off to be reset. */
void assert_lends(const char *values)
{
    assert_string_equal(lendable_values_after(count_of(values, ",") + 1), values);
}

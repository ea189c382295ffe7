#include "tests/support/pools.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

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

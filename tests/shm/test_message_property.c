/*
 * Random sequences of operations on messages, done to a real pool and to a reference that is a
 * plain list. The real pool may lend any free buffer; everything else must agree.
 */
#include "tests/support/biases.h"
#include "tests/support/messages.h"
#include "tests/support/random.h"

#define OPERATIONS 1500
#define MEMBERS 3
#define BUFFERS 5
#define BUFFER_SIZE 5000
#define QUEUE_COUNT 3
#define BOUND 2 /* the second queue's max_depth, and the third's keep_latest */
#define REDELIVER 1
#define MAX_REFERENCES (2 * QUEUE_COUNT)
#define OLD 16
#define BORROWED (-1)

enum place {
    NOWHERE,
    QUEUED,
    HELD,
    EXPORTED, /* its holder is the exporter, or NULL if that has gone */
};

/* A borrowed buffer, or one queue's message. */
struct item {
    enum place place;
    struct child *holder;
    struct slotbag_lease lease;
    struct slotbag_ticket ticket;
    uint32_t buffer;
    int content;
    int queue;    /* or BORROWED */
    int position; /* the lowest in a queue goes first */
    int header;   /* 0 for none */
    size_t length;
    unsigned failures;
    bool has_come_back; /* and so takes no room in a bounded queue */
    bool is_read_only;
};

static struct reference {
    struct item items[BUFFERS * MAX_REFERENCES];
    bool finished[QUEUE_COUNT];
    bool drops;
    bool wipes;
    int sends;
    struct slotbag_lease old_leases[OLD];
    struct slotbag_ticket old_tickets[OLD];
    size_t old_lease_count;
    size_t old_ticket_count;
} model;

/* A step's arguments, and what it saw. */
static struct exchange {
    struct item item;
    int queues[QUEUE_COUNT];
    size_t queue_count;
    int timeout_ms;
    bool keeps_header;
} * exchange;

static struct rng rng;
static struct child members[MEMBERS];
static struct slotbag *observer;
static const char *doing;
static int operation_number;

// NOLINTBEGIN(bugprone-macro-parentheses): `it` is a name that the macro declares
#define EACH_ITEM(it, condition)                                                                   \
    for (struct item *it = model.items; it < model.items + SB_LENGTH(model.items); it++)           \
        if (it->place != NOWHERE && (condition))
// NOLINTEND(bugprone-macro-parentheses)

static int look(struct child_state *state, int rc)
{
    struct item *seen = &exchange->item;
    struct slotbag_message message = {.size = sizeof(message)};
    if (rc < 0 || (rc = slotbag_message_of(state->pool, &seen->lease, &message)) < 0)
        return rc;
    seen->content = *(const unsigned char *)seen->lease.data;
    seen->content = is_all(&seen->lease, seen->content) ? seen->content : -1;
    seen->length = message.length;
    seen->header = 0;
    if (message.header_size == sizeof(seen->header))
        memcpy(&seen->header, message.header, sizeof(seen->header));
    return 0;
}

static int step_look(struct child_state *state, long unused)
{
    (void)unused;
    return look(state, 0);
}

static int step_lend(struct child_state *state, long fill)
{
    struct slotbag_lease *lease = &exchange->item.lease;
    int rc = look(state, slotbag_borrow(state->pool, exchange->timeout_ms, lease));
    if (rc == 0)
        memset(lease->data, (int)fill, lease->size);
    return rc;
}

static int step_recv(struct child_state *state, long queue)
{
    return look(state, slotbag_recv(state->pool, (int)queue, 0, &exchange->item.lease));
}

static int step_send_item(struct child_state *state, long header)
{
    struct item *item = &exchange->item;
    struct slotbag_message message = {sizeof(message), item->length, &(int){(int)header},
                                      header ? sizeof(int) : 0, NULL};
    return exchange->keeps_header
               ? slotbag_send(state->pool, &item->lease, exchange->queues[0], item->length)
               : slotbag_send_message(state->pool, &item->lease, exchange->queues,
                                      exchange->queue_count, &message, 0);
}

static int step_end(struct child_state *state, long discard)
{
    return (discard ? slotbag_discard : slotbag_return)(state->pool, &exchange->item.lease);
}

static int step_put_back(struct child_state *state, long flags)
{
    return slotbag_put_back(state->pool, &exchange->item.lease, (unsigned)flags);
}

static int step_export(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_export(state->pool, &exchange->item.lease, &exchange->item.ticket);
}

static int step_import(struct child_state *state, long unused)
{
    (void)unused;
    return look(state, slotbag_import(state->pool, &exchange->item.ticket, &exchange->item.lease));
}

static void expect(const struct child *member, child_step *step, long argument, int rc)
{
    struct step_result report = child_do(*member, step, argument);
    if (report.rc != rc)
        fail_msg("got %d where the reference gives %d; last error: %s", report.rc, rc,
                 report.errmsg);
}

static void expect_seen(const struct item *item)
{
    const struct item *seen = &exchange->item;
    assert_int_equal(seen->lease.index, item->buffer);
    assert_int_equal(seen->content, item->content);
    assert_int_equal(seen->header, item->header);
    assert_int_equal(seen->length, item->length);
    assert_int_equal(seen->lease.size, item->length);
    assert_int_equal(!!(seen->lease.flags & SLOTBAG_READ_ONLY), item->is_read_only);
    assert_int_equal(!!(seen->lease.flags & SLOTBAG_REDELIVERED), item->failures > 0);
}

static struct child *any_member(void)
{
    return &members[rng_below(&rng, MEMBERS)];
}

static int any_queue(void)
{
    return (int)rng_below(&rng, QUEUE_COUNT);
}

static int any_queue_or_dead_letters(void)
{
    return rng_below(&rng, 4) ? any_queue() : DEAD(any_queue());
}

/* It is put in the exchange too. */
static struct item *any_item(enum place place)
{
    struct item *chosen = NULL;
    uint32_t count = 0;
    EACH_ITEM (item, item->place == place)
        chosen = rng_below(&rng, ++count) ? chosen : item;
    if (chosen)
        exchange->item = *chosen;
    return chosen;
}

static struct item *any_lease(void)
{
    struct item *item = any_item(HELD);
    if (item) {
        expect(item->holder, step_look, 0, 0);
        expect_seen(item);
    }
    return item;
}

static int count_uses(uint32_t buffer)
{
    int count = 0;
    EACH_ITEM (item, item->buffer == buffer)
        count++;
    return count;
}

static int count_free(void)
{
    int count = 0;
    for (uint32_t buffer = 0; buffer < BUFFERS; buffer++)
        count += !count_uses(buffer);
    return count;
}

static int depth_of(int queue)
{
    int count = 0;
    EACH_ITEM (item, item->place == QUEUED && item->queue == queue)
        count++;
    return count;
}

static struct item *oldest_in(int queue)
{
    struct item *oldest = NULL;
    EACH_ITEM (item, item->place == QUEUED && item->queue == queue)
        oldest = oldest && oldest->position < item->position ? oldest : item;
    return oldest;
}

static void add(struct item item)
{
    struct item *unused = model.items;
    while (unused->place != NOWHERE)
        unused++;
    *unused = item;
}

static void end_lease(struct item *item, enum place next)
{
    model.old_leases[model.old_lease_count++ % OLD] = item->lease;
    item->place = next;
}

static void borrow(void)
{
    struct child *member = any_member();
    int fill = 1 + (int)rng_below(&rng, 255);
    exchange->timeout_ms = count_free() && model.wipes ? DEADLINE_MS : 0;
    expect(member, step_lend, fill, count_free() ? 0 : -EAGAIN);
    if (!count_free())
        return;
    struct slotbag_lease lease = exchange->item.lease;
    assert_int_equal(count_uses(lease.index), 0);
    assert_int_equal(lease.flags & (SLOTBAG_READ_ONLY | SLOTBAG_REDELIVERED), 0);
    if (model.wipes || lease.flags & SLOTBAG_FRESH)
        assert_int_equal(exchange->item.content, 0);
    add((struct item){HELD, member, lease, .buffer = lease.index, .content = fill,
                      .queue = BORROWED, .length = BUFFER_SIZE});
}

static int outcome_of_send(const struct item *item)
{
    int room = BOUND;
    EACH_ITEM (other, other->place == QUEUED && other->queue == SECOND && !other->has_come_back)
        room--;
    int rc = 0;
    for (size_t i = 0; i < exchange->queue_count; i++) {
        int queue = exchange->queues[i];
        if (item->queue == queue || item->queue == DEAD(queue))
            continue;
        if (model.finished[queue])
            return -EPIPE;
        if (queue == SECOND && room <= 0)
            rc = -EAGAIN;
    }
    int references = item->is_read_only ? count_uses(item->buffer) : 0;
    bool has_too_few =
        exchange->queue_count > 1 && references + (int)exchange->queue_count > MAX_REFERENCES;
    return !rc && has_too_few ? -EMLINK : rc;
}

static void send_item(void)
{
    struct item *item = any_lease();
    if (!item)
        return;
    exchange->queue_count = 1 + rng_below(&rng, QUEUE_COUNT);
    for (size_t i = 0, first = (size_t)any_queue(); i < exchange->queue_count; i++)
        exchange->queues[i] = (int)((first + i) % QUEUE_COUNT);
    int rc = outcome_of_send(item);
    int header = rng_below(&rng, 4) ? ++model.sends : 0;
    exchange->keeps_header = exchange->queue_count == 1 && rc != -EAGAIN && rng_below(&rng, 2);
    exchange->item.length = item->is_read_only ? item->length : BUFFER_SIZE - rng_below(&rng, 100);
    expect(item->holder, step_send_item, header, rc);
    if (rc < 0)
        return;
    struct item sent = {QUEUED,
                        .buffer = item->buffer,
                        .content = item->content,
                        .position = ++model.sends,
                        .header = exchange->keeps_header ? item->header : header,
                        .length = exchange->item.length,
                        .is_read_only = item->is_read_only || exchange->queue_count > 1};
    end_lease(item, NOWHERE);
    for (size_t i = 0; i < exchange->queue_count; i++) {
        sent.queue = exchange->queues[i];
        add(sent);
        while (sent.queue == THIRD && depth_of(THIRD) > BOUND)
            oldest_in(THIRD)->place = NOWHERE;
    }
}

/* For a member that finds nothing queued. */
static bool has_ended(int queue, const struct child *member)
{
    int live = queue % (int)SB_DEAD_LETTERS;
    bool may_come = false;
    bool holds_one = false;
    EACH_ITEM (item, item->queue == queue || item->queue == live) {
        may_come = true;
        holds_one |= item->place == HELD && item->holder == member;
    }
    return model.finished[live] && (!may_come || holds_one);
}

static void take(struct item *item, struct child *member)
{
    expect_seen(item);
    item->place = HELD;
    item->holder = member;
    item->lease = exchange->item.lease;
}

static void receive(void)
{
    struct child *member = any_member();
    int queue = any_queue_or_dead_letters();
    struct item *item = oldest_in(queue);
    expect(member, step_recv, queue, item ? 0 : has_ended(queue, member) ? -EPIPE : -EAGAIN);
    if (item)
        take(item, member);
}

static void give_back(void)
{
    struct item *item = any_lease();
    if (!item)
        return;
    expect(item->holder, step_end, rng_below(&rng, 8) == 0, 0);
    end_lease(item, NOWHERE);
}

static void come_back(struct item *item, bool failed)
{
    end_lease(item, item->queue == BORROWED ? NOWHERE : QUEUED);
    item->has_come_back = true;
    if (!failed || item->place == NOWHERE || item->queue >= DEAD(0) || item->failures++ < REDELIVER)
        return;
    item->queue = DEAD(item->queue);
    item->place = model.drops ? NOWHERE : QUEUED;
}

static void put_back(void)
{
    struct item *item = any_lease();
    bool failed = rng_below(&rng, 4);
    if (item)
        expect(item->holder, step_put_back, failed ? SLOTBAG_FAILED : 0,
               item->queue == BORROWED ? -EINVAL : 0);
    if (item && item->queue != BORROWED)
        come_back(item, failed);
}

static void export(void)
{
    struct item *item = any_lease();
    if (!item)
        return;
    expect(item->holder, step_export, 0, 0);
    item->ticket = exchange->item.ticket;
    end_lease(item, EXPORTED);
}

static void import(void)
{
    struct item *item = any_item(EXPORTED);
    struct child *member = any_member();
    if (!item)
        return;
    expect(member, step_import, 0, 0);
    model.old_tickets[model.old_ticket_count++ % OLD] = item->ticket;
    take(item, member);
}

static void use_something_old(void)
{
    static child_step *const steps[] = {step_end, step_put_back, step_export, step_look};
    if (model.old_ticket_count >= OLD) {
        exchange->item.ticket = model.old_tickets[rng_below(&rng, OLD)];
        expect(any_member(), step_import, 0, -ESTALE);
    }
    if (model.old_lease_count >= OLD) {
        exchange->item.lease = model.old_leases[rng_below(&rng, OLD)];
        expect(any_member(), steps[rng_below(&rng, SB_LENGTH(steps))], 0, -ESTALE);
    }
}

static void purge(void)
{
    int queue = any_queue_or_dead_letters();
    assert_int_equal(slotbag_purge(observer, queue), depth_of(queue));
    EACH_ITEM (item, item->place == QUEUED && item->queue == queue)
        item->place = NOWHERE;
}

static void finish_or_reopen(void)
{
    int queue = any_queue();
    model.finished[queue] = rng_below(&rng, 4) == 0;
    ASSERT_OK((model.finished[queue] ? slotbag_finish : slotbag_reopen)(observer, queue));
}

static void lose_member(const struct child *member)
{
    EACH_ITEM (item, item->holder == member) {
        if (item->place == HELD)
            come_back(item, true);
        item->holder = NULL;
    }
    EVENTUALLY(pool_number("p", "members") == MEMBERS); /* the others, and the observer */
}

static void close_and_open(void)
{
    struct child *member = any_member();
    expect(member, step_close, 0, 0);
    lose_member(member);
    expect(member, step_open, (long)"p", 0);
}

static void kill_member(void)
{
    struct child *member = any_member();
    kill_process(member->pid);
    lose_member(member);
    *member = child_start("p");
}

static void kill_daemon(void)
{
    kill_process(daemon_pid());
}

static const struct operation {
    const char *name;
    void (*run)(void);
    unsigned weight;
} operations[] = {
    {"borrow", borrow, 120},
    {"send", send_item, 200},
    {"receive", receive, 300},
    {"return", give_back, 110},
    {"put back", put_back, 90},
    {"export", export, 40},
    {"import", import, 60},
    {"use something old", use_something_old, 50},
    {"purge", purge, 15},
    {"finish or reopen", finish_or_reopen, 40},
    {"close", close_and_open, 6},
    {"kill a member", kill_member, 8},
    {"kill the daemon", kill_daemon, 1},
};

static void say_where(void *unused)
{
    (void)unused;
    if (doing)
        print_error("at operation %d (%s)\n", operation_number, doing);
    doing = NULL;
}

static void compare_with_reference(bool drops, bool wipes)
{
    rng = rng_for_test();
    model = (struct reference){.drops = drops, .wipes = wipes};
    exchange = shared_memory(sizeof(*exchange));
    at_test_end(say_where, NULL);
    CREATE("p", format("slots=%d", BUFFERS), format("size=%d", BUFFER_SIZE),
           "queues=first,second,third", format("max_depth=second:%d", BOUND),
           format("keep_latest=third:%d", BOUND), format("redeliver=%d", REDELIVER),
           "handoff_timeout=0", drops ? "dead_letters=drop" : "dead_letters=keep",
           wipes ? "wipe=yes" : NULL);
    for (size_t i = 0; i < MEMBERS; i++)
        members[i] = child_start("p");
    observer = open_pool("p");

    for (operation_number = 0; operation_number < OPERATIONS; operation_number++) {
        const struct operation *operation = RNG_PICK(&rng, operations);
        doing = operation->name;
        operation->run();
        for (int queue = 0; queue < QUEUE_COUNT; queue++) {
            assert_int_equal(slotbag_depth(observer, queue), depth_of(queue));
            assert_int_equal(slotbag_depth(observer, DEAD(queue)), depth_of(DEAD(queue)));
        }
    }

    doing = "the end";
    while (count_free() < BUFFERS) {
        import();
        receive();
        give_back();
    }
    assert_whole("p", BUFFERS);
    doing = NULL;
}

static void test_queues_agree_with_the_reference(void **state)
{
    (void)state;
    compare_with_reference(false, false);
}

static void test_they_agree_when_failures_are_dropped_and_bias_is_forced_on(void **state)
{
    (void)state;
    force_bias();
    compare_with_reference(true, false);
}

static void test_they_agree_when_buffers_are_wiped(void **state)
{
    (void)state;
    compare_with_reference(true, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_queues_agree_with_the_reference),
        TEST(test_they_agree_when_failures_are_dropped_and_bias_is_forced_on),
        TEST(test_they_agree_when_buffers_are_wiped),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}

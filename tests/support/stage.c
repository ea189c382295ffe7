#include "tests/support/stage.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "daemon/store/member_table.h"
#include "shm/scan.h"
#include "tests/support/ledger.h"
#include "tests/support/post.h"
#include "tests/support/props.h"
#include "tests/support/rest.h"

#define MAX_PLAYERS 7
#define STAGES_PER_SANDBOX 100 /* each leaves descriptors and a mapping until the sandbox ends */
#define TICK_NS (11 * SB_US)
#define DAY_NS (86400 * SB_SECOND)

struct stage stage;

static struct player players[MAX_PLAYERS];
static size_t player_count;
static struct player *idler;
static unsigned stages_in_sandbox;
static struct ledger *ledger;
static uint64_t missing_before; /* this stage opened */
static _Atomic int64_t *clock_ns;
static pid_t self; /* in a player */

bool stage_clock(struct timespec *now)
{
    /* In a pool with queues a waiter first spins on the clock, which must let it finish. */
    static int64_t ticks_ns;
    if (self && stage.stock.has_queues)
        ticks_ns += TICK_NS;
    if (self)
        *now = sb_timespec(atomic_load(clock_ns) + ticks_ns);
    return self;
}

static int play_enter(struct role *role, long join)
{
    self = getpid();
    return join ? play_join(role, 0) : 0;
}

int play_join(struct role *role, long unused)
{
    (void)unused;
    return step_open(role, (long)stage.pool);
}

int play_leave(struct role *role, long unused)
{
    for (size_t i = 0; i < role->held; i++)
        ledger_sign_off(ledger, 0, &role->leases[i], self);
    return step_close(role, unused);
}

static int signed_for(actor_step *borrow, struct role *role, long argument)
{
    size_t had = role->held;
    int rc = borrow(role, argument);
    for (size_t i = had; i < role->held; i++) {
        if (stage.stock.is_clean && !stage.stock.is_clean(&role->leases[i]))
            fail_msg("slot %u was lent as its last holder left it", role->leases[i].index);
        ledger_sign(ledger, 0, &role->leases[i], self);
    }
    return rc;
}

int play_borrow(struct role *role, long timeout_ms)
{
    return signed_for(step_borrow, role, timeout_ms);
}

int play_borrow_many(struct role *role, long count)
{
    return signed_for(step_borrow_many, role, count);
}

int play_return(struct role *role, long unused)
{
    ledger_sign_off(ledger, 0, &role->leases[role->held - 1], self);
    return step_return(role, unused);
}

int play_discard(struct role *role, long unused)
{
    (void)unused;
    ledger_sign_off(ledger, 0, &role->leases[--role->held], self);
    return slotbag_discard(role->pool, &role->leases[role->held]);
}

int play_grab(struct role *role, long unused)
{
    (void)unused;
    int rc = 0;
    while (rc == 0)
        rc = play_borrow(role, 0);
    return rc == -EAGAIN ? 0 : rc;
}

int play_send(struct role *role, long queue)
{
    return ledger_send(ledger, 0, role->pool, &role->leases[--role->held], (int)queue, self);
}

int play_post(struct role *role, long queue)
{
    int rc = play_borrow(role, 0);
    return rc < 0 ? rc : play_send(role, queue);
}

static int receive(struct role *role, int queue, int timeout_ms)
{
    int rc = slotbag_recv(role->pool, queue, timeout_ms, &role->leases[role->held]);
    if (rc == 0)
        ledger_sign_for_message(ledger, 0, &role->leases[role->held++], self);
    return rc;
}

int play_receive(struct role *role, long queue)
{
    return receive(role, (int)queue, -1);
}

int play_collect(struct role *role, long unused)
{
    int rc = 0;
    while (rc == 0 && (receive(role, FIRST, 0) == 0 || receive(role, SECOND, 0) == 0))
        rc = play_return(role, unused);
    return rc;
}

static int play_take_stock(struct role *role, long packed)
{
    if (!role->pool)
        return 0;
    int rc = play_grab(role, 0);
    uint32_t values = 0;
    for (size_t i = 0; i < role->held; i++)
        values |= role->leases[i].value ? 1U << (*role->leases[i].value - '0') : 0;
    if (role->held != (uint32_t)packed || values != packed >> 32)
        fail_msg("the pool is not whole: it lent %zu slots, with values %#x", role->held, values);
    while (rc == 0 && role->held)
        rc = play_return(role, 0);
    return rc;
}

void stage_reset(void)
{
    stages_in_sandbox = 0;
}

void stage_open(const char *const settings[], struct stock stock)
{
    if (stages_in_sandbox == STAGES_PER_SANDBOX) {
        assert_int_equal(sandbox_leave(NULL), 0);
        assert_int_equal(sandbox_enter(NULL), 0);
        stage_reset();
    }
    if (stages_in_sandbox++ == 0) {
        ledger = ledger_open();
        clock_ns = memory_for_actors(sizeof(*clock_ns));
        stage = (struct stage){.daemon = daemon_pid()};
    }
    atomic_store(clock_ns, (sb_now_ns() + DAY_NS) / SB_SECOND * SB_SECOND);
    snprintf(stage.pool, sizeof(stage.pool), "p%03u", stages_in_sandbox);
    ASSERT_OK(slotbag_create(stage.pool, settings));
    stage.bag = map_segment(stage.pool);
    stage.stock = stock;
    player_count = 0;
    missing_before = ledger_missing_messages(ledger);
    idler = stage_holder(0);
    if (stock.is_clean)
        stage_rest(); /* while the slots are made */
}

static void finish(struct player *player)
{
    struct report report = actor_finish(player->actor);
    player->busy = false;
    player->gave = report.rc;
    if (report.rc != 0 && report.rc != player->may_give)
        fail_msg("player %d got %d: %s", player->actor.pid, report.rc, report.errmsg);
}

void stage_begin(struct player *player, actor_step *step, long argument)
{
    actor_begin(player->actor, step, argument);
    player->busy = true;
}

/* For a step that cannot block. */
static void play_through(struct player *player, actor_step *step, long argument)
{
    stage_begin(player, step, argument);
    finish(player);
}

static bool is_running(const struct player *player)
{
    return !player->dead && !player->stopped;
}

static bool is_in_line(const struct player *player)
{
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&stage.bag); cell++)
        if (sb_cell_read_owner(&stage.bag, cell, &who) && who.tid == (uint32_t)player->actor.pid)
            return true;
    return false;
}

/* One that is stopped may be between the word and the ledger, or leave work half done. */
static bool is_settled(void)
{
    bool settled = !stage.daemon_stopped;
    for (struct player *player = players; player < players + player_count; player++)
        settled &= !player->stopped;
    return settled;
}

/* A daemon that is asleep may yet have a command running, or be about to start the next. */
static bool daemon_has_chores(void)
{
    if (!stage.stock.is_clean || stage.daemon_stopped)
        return false;
    if (is_settled())
        return stage_count_words(SB_PARKED);
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/task/%d/children", stage.daemon, stage.daemon);
    SB_AUTO_CLOSE int children = open(path, O_RDONLY | O_CLOEXEC);
    return read(children, path, 1) == 1;
}

static void come_to_rest(bool surely)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    for (bool rested = false; !rested;) {
        pid_t pids[MAX_PLAYERS + 1];
        size_t count = 0;
        for (struct player *player = players; player < players + player_count; player++)
            if (is_running(player) && player->busy)
                pids[count++] = player->actor.pid;
        if (!stage.daemon_stopped)
            pids[count++] = stage.daemon;
        rested = !daemon_has_chores();
        await_rest(pids, count, surely);
        rested &= !daemon_has_chores();
        for (struct player *player = players; player < players + player_count; player++) {
            if (!is_running(player) || !player->busy)
                continue;
            if (actor_is_done(player->actor))
                finish(player);
            else if (!is_in_line(player))
                rested = false;
        }
        if (!rested)
            nap(give_up_ns, "a parked slot, or a player that sleeps outside the line");
    }
}

void stage_rest(void)
{
    come_to_rest(false);
}

void stage_play(struct player *player, actor_step *step, long argument)
{
    stage_begin(player, step, argument);
    stage_rest();
}

static struct player *enlist(bool join)
{
    assert_in_range(player_count, 0, MAX_PLAYERS - 1);
    struct player *player = &players[player_count];
    *player = (struct player){.actor = actor_start(NULL)};
    player_count++;
    play_through(player, play_enter, join);
    return player;
}

struct player *stage_outsider(void)
{
    return enlist(false);
}

struct player *stage_holder(long slots)
{
    struct player *player = enlist(true);
    for (long i = 0; i < slots; i++)
        play_through(player, play_borrow, 0);
    return player;
}

struct player *stage_idler(void)
{
    struct player *player = idler ? idler : stage_holder(0);
    idler = NULL;
    return player;
}

struct player *stage_waiter(long slots)
{
    struct player *player = enlist(true);
    stage_play(player, play_borrow_many, slots);
    assert_true(player->busy);
    return player;
}

struct player *stage_receiver(long queue)
{
    struct player *player = enlist(true);
    stage_play(player, play_receive, queue);
    return player;
}

void stage_kill(struct player *player)
{
    ledger_kill(ledger, player->actor.pid);
    *player = (struct player){.actor = player->actor, .dead = true};
}

void stage_kill_daemon(void)
{
    ledger_kill(ledger, stage.daemon);
    stage.daemon_stopped = false;
    stage.daemon = daemon_pid();
}

void stage_recheck(void)
{
    atomic_fetch_add(clock_ns, SB_RECHECK_NS);
    /* To a waiter, a wake-up that has not changed its signal is the end of a bounded sleep. */
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&stage.bag); cell++)
        if (sb_cell_read_owner(&stage.bag, cell, &who))
            syscall(SYS_futex, &sb_cell_at(&stage.bag, cell)->signal, FUTEX_WAKE, 1, NULL, NULL, 0);
    stage_rest();
}

static uint32_t count_signed(const struct player *player)
{
    uint32_t count = 0;
    for (uint32_t index = 0; index < LEDGER_SLOTS; index++)
        count += ledger_holder(ledger, 0, index) == player->actor.pid;
    return count;
}

bool stage_return_one(void)
{
    for (struct player *player = players; player < players + player_count; player++) {
        if (is_running(player) && !player->busy && count_signed(player)) {
            play_through(player, play_return, 0);
            stage_rest();
            return true;
        }
    }
    return false;
}

static bool roll_lists_the_dead(int roll)
{
    struct member_entry entry;
    for (size_t i = 0; pread(roll, &entry, sizeof(entry), (off_t)(i * sizeof(entry))) > 0; i++)
        for (struct player *player = players; player < players + player_count; player++)
            if (player->dead && entry.incarnation && entry.process.pid == player->actor.pid)
                return true;
    return false;
}

void stage_await_burials(void)
{
    SB_AUTO_CLOSE int roll = open(format("%s/pools/%s.members", getenv("SLOTBAG_DIR"), stage.pool),
                                  O_RDONLY | O_CLOEXEC);
    assert_true(roll >= 0);
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS; roll_lists_the_dead(roll);)
        nap(give_up_ns, "the daemon to settle the dead");
    stage_rest();
}

static enum sb_state state_of_slot(uint32_t index)
{
    return sb_word_state(atomic_load(sb_word_at(&stage.bag, index)));
}

uint32_t stage_count_words(enum sb_state state)
{
    uint32_t count = 0;
    for (uint32_t index = 0; index < sb_slot_count(&stage.bag); index++)
        count += state_of_slot(index) == state;
    return count;
}

bool stage_anyone_waits(void)
{
    for (struct player *player = players; player < players + player_count; player++)
        if (is_running(player) && player->busy)
            return true;
    return false;
}

static const struct player *player_with(uint32_t tid)
{
    for (struct player *player = players; player < players + player_count; player++)
        if ((uint32_t)player->actor.pid == tid)
            return player;
    return NULL;
}

static bool has_message(uint32_t queue)
{
    for (uint32_t index = 0; index < sb_slot_count(&stage.bag); index++)
        if (sb_word_is(atomic_load(sb_word_at(&stage.bag, index)), SB_QUEUED, queue) &&
            (is_settled() || ledger_is_in_transit(ledger, 0, index)))
            return true;
    return false;
}

static const char *fault_in_line(void)
{
    uint32_t oldest = SB_NONE;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&stage.bag); cell++) {
        struct sb_cell_owner who;
        if (!sb_cell_read_owner(&stage.bag, cell, &who))
            continue;
        const struct player *player = player_with(who.tid);
        if (!player || (!player->busy && !stage.daemon_stopped))
            return "a cell was left behind";
        if (!is_running(player))
            continue;
        uint32_t queue = sb_cell_queue(&stage.bag, cell);
        if (queue != SB_NONE && has_message(queue))
            return "a receiver sleeps beside a message";
        if (queue == SB_NONE && (oldest == SB_NONE || sb_cell_ticket(&stage.bag, cell) <
                                                          sb_cell_ticket(&stage.bag, oldest)))
            oldest = cell;
    }
    uint32_t spare = stage_count_words(SB_FREE) + stage_count_words(SB_OFFERED);
    if (oldest != SB_NONE && spare >= atomic_load(&sb_cell_at(&stage.bag, oldest)->need))
        return "a waiter sleeps beside a slot";
    return NULL;
}

static const char *fault_in_words(void)
{
    bool settled = is_settled();
    for (uint32_t index = 0; index < sb_slot_count(&stage.bag); index++) {
        bool held = state_of_slot(index) == SB_HELD;
        if (ledger_holder(ledger, 0, index) && !held)
            return "a slot was taken from its holder";
        if (settled && held && !ledger_holder(ledger, 0, index))
            return "a slot was lost";
    }
    uint32_t held = stage_count_words(SB_HELD);
    uint32_t circulating = sb_slot_count(&stage.bag) - stage_count_words(SB_PARKED);
    if (settled && circulating != (held > stage.stock.slots ? held : stage.stock.slots))
        return "the wrong number of slots is in circulation";
    return NULL;
}

static const char *any_fault(void)
{
    const char *fault = fault_in_words();
    return fault ? fault : fault_in_line();
}

static void show_stage(void)
{
    for (uint32_t index = 0; index < sb_slot_count(&stage.bag); index++)
        print_error("slot %u: word %#llx, signed for by %d\n", index,
                    (unsigned long long)atomic_load(sb_word_at(&stage.bag, index)),
                    ledger_holder(ledger, 0, index));
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&stage.bag); cell++)
        if (sb_cell_read_owner(&stage.bag, cell, &who))
            print_error("cell %u: signal %#x, member %u, thread %u\n", cell,
                        atomic_load(&sb_cell_at(&stage.bag, cell)->signal), who.member, who.tid);
}

void stage_check(void)
{
    if (!any_fault())
        return;
    come_to_rest(true);
    const char *fault = any_fault();
    if (!fault)
        return;
    show_stage();
    fail_msg("%s", fault);
}

static struct player *any_at_leisure(void)
{
    for (struct player *player = players; player < players + player_count; player++)
        if (is_running(player) && !player->busy)
            return player;
    return stage_holder(0);
}

/* Empties the queues; or if they are empty, sends to one receiver. False if none waits. */
static bool moves_mail(void)
{
    if (stage_count_words(SB_QUEUED)) {
        stage_play(any_at_leisure(), play_collect, 0);
        assert_int_equal(stage_count_words(SB_QUEUED), 0);
        return true;
    }
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&stage.bag); cell++) {
        if (sb_cell_read_owner(&stage.bag, cell, &who) &&
            sb_cell_queue(&stage.bag, cell) != SB_NONE) {
            stage_play(any_at_leisure(), play_post, sb_cell_queue(&stage.bag, cell));
            return true;
        }
    }
    return false;
}

/* For when nobody is known to hold a slot: one that was served may not have said so yet. */
static bool serves_another(void)
{
    if (!stage_anyone_waits() && !stage_count_words(SB_QUEUED))
        return false;
    come_to_rest(true);
    stage_check();
    if (!stage_return_one() && !moves_mail())
        assert_false(stage_anyone_waits());
    return true;
}

void stage_close(void)
{
    do {
        stage_check();
    } while (stage_return_one() || serves_another());
    for (struct player *player = players; player < players + player_count; player++) {
        if (!player->dead)
            play_through(player, play_take_stock,
                         (long)stage.stock.values << 32 | stage.stock.slots);
        if (stage.stock.is_clean)
            come_to_rest(true);
    }
    assert_in_range(ledger_missing_messages(ledger) - missing_before, 0,
                    stage.stock.may_drop ? queue_number(stage.pool, FIRST, "dropped") : 0);
    for (struct player *player = players; player < players + player_count; player++)
        if (!player->dead)
            stage_kill(player);
}

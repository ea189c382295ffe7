#include "daemon/pool/make.h"

#include <string.h>
#include <sys/random.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/os/task.h"
#include "daemon/pool/deadline.h"
#include "daemon/pool/redelivery.h"
#include "daemon/pool/refresh.h"
#include "daemon/pool/rules.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"
#include "daemon/store/slot_journal.h"
#include "shm/bag_ops.h"
#include "shm/queue.h"

#define REMAKE_RETRY_NS (10 * SB_SECOND)

void pool_spec_free(struct pool_spec *spec)
{
    sb_settings_free(&spec->settings);
    environments_free(&spec->environments);
}

int pool_assign_owner(const struct sb_settings *settings, struct record *record,
                      struct sb_error *error)
{
    record->uid = settings->text[SB_SET_USER] ? (uid_t)settings->number[SB_SET_USER] : geteuid();
    record->gid = settings->text[SB_SET_GROUP] ? (gid_t)settings->number[SB_SET_GROUP] : getegid();
    if (store.run_dir.kind == SB_USER_RUN_DIR &&
        (record->uid != geteuid() || settings->number[SB_SET_MODE] & 077))
        return sb_fail(
            error, -EINVAL,
            "other users cannot reach your own daemon, so its pools cannot have another user, a "
            "group or a wider mode; root can create a shared pool in the system's daemon");
    return 0;
}

int pool_inherit(const struct pool *pool, struct sb_settings *change, struct sb_error *error)
{
    uint64_t uid = change->text[SB_SET_USER] ? change->number[SB_SET_USER] : pool->record.uid;
    uint64_t gid = change->text[SB_SET_GROUP] ? change->number[SB_SET_GROUP] : pool->record.gid;
    int rc = sb_settings_inherit(change, &pool->settings, error);
    change->number[SB_SET_USER] = uid;
    change->number[SB_SET_GROUP] = gid;
    return rc;
}

int pool_check_revocable(const struct pool *pool, const struct sb_settings *settings,
                         struct sb_error *error)
{
    if (!settings->number[SB_SET_ABANDON_AFTER] || !sb_settings_revoke_tokens(settings) ||
        sb_settings_revoke_tokens(&pool->settings) || !pool->members.count)
        return 0;
    return sb_fail(error, -EBUSY,
                   "abandon_after: can be added to a pool with a destroy command only while no "
                   "process has the pool open");
}

void pool_log_failure(void *context, int rc, const struct sb_error *error)
{
    (void)context;
    if (rc < 0)
        log_line("%s", error->text);
}

static void fail(struct completion completion, const char *name, int rc, struct sb_error *error)
{
    sb_fail(error, rc, "pool '%s': %s", name, error->text);
    completion.report(completion.context, rc, error);
}

/* Reserving memory for new slots, and what follows from it. */
struct resize {
    struct task task;
    struct pool *pool;
    struct pool_spec spec; /* it has settings and environments only for a change */
    struct record record;
    uint32_t had;
    uint32_t slots;
    int (*finish)(struct resize *resize);
    bool erase_on_failure;
    struct completion completion;
    int rc;
    struct sb_error error;
};

static void reserve(struct task *task)
{
    struct resize *resize = CONTAINER_OF(task, struct resize, task);
    if (resize->rc == 0 && resize->slots > resize->had)
        resize->rc = segment_reserve(&resize->pool->segment, resize->had, resize->slots,
                                     !resize->spec.client_reserves, &resize->error);
}

static void finish_resize(struct task *task)
{
    SB_AUTO_FREE struct resize *resize = CONTAINER_OF(task, struct resize, task);
    struct pool *pool = resize->pool;
    pool->state = pool->state == POOL_CHANGING ? POOL_OPEN : POOL_SHUT;
    pool->capacity.is_reserving = false;
    int rc = resize->rc < 0 ? resize->rc : resize->finish(resize);
    pool_spec_free(&resize->spec);
    if (rc == 0) {
        resize->completion.report(resize->completion.context, 0, &resize->error);
        return;
    }
    char name[SB_NAME_SIZE];
    memcpy(name, pool->name, sizeof(name));
    if (resize->erase_on_failure) {
        pool_erase(pool);
    } else if (pool_is_open(pool)) {
        segment_shrink(&pool->segment, pool->record.slot_count);
        capacity_update(&pool->capacity); /* gives back the buffers of withdrawn slots */
    } else {
        segment_close(&pool->segment);
        segment_remove(pool->name, &pool->record);
        pool->trouble = resize->error;
        pool->retry_ns = sb_now_ns() + REMAKE_RETRY_NS;
    }
    fail(resize->completion, name, rc, &resize->error);
}

static void start_resize(struct resize *resize)
{
    resize->pool->state = pool_is_open(resize->pool) ? POOL_CHANGING : POOL_MAKING;
    resize->pool->capacity.is_reserving = true;
    resize->task = (struct task){.work = reserve, .on_done = finish_resize};
    bool is_slow =
        resize->rc == 0 && resize->slots > resize->had &&
        !resize->pool->settings.text[SB_SET_CLUSTER] &&
        segment_bytes(&resize->pool->settings, resize->slots - resize->had) > RESERVE_IN_LOOP;
    if (!is_slow || !task_try_start(&resize->task))
        task_run_here(&resize->task);
}

static void note_reservation(const struct resize *resize)
{
    _Atomic uint32_t *reserved = &sb_header(pool_bag(resize->pool))->reserved_slots;
    if (*reserved > resize->slots || (!resize->spec.client_reserves && *reserved >= resize->had))
        *reserved = resize->slots;
}

static int finish_making(struct resize *resize)
{
    struct pool *pool = resize->pool;
    int rc = segment_map(&pool->segment, pool->record.slot_count, &resize->error);
    if (rc == 0)
        rc = pool_prepare_lifecycle(pool, &pool->record, &resize->error);
    if (rc < 0) {
        segment_close(&pool->segment);
        return rc;
    }
    capacity_fill(&pool->capacity);
    for (uint32_t queue = 0; queue < pool->segment.queue_count; queue++)
        memcpy(pool->segment.bag.queues[queue].name, queue_name_of(pool, queue).text,
               SB_QUEUE_NAME_SIZE);
    note_reservation(resize);
    sb_bag_format(pool_bag(pool), pool->record.pool_id);
    pool->retry_ns = 0;
    pool->state = POOL_OPEN;
    if (pool->capacity.lifecycle)
        lifecycle_update(pool->capacity.lifecycle, pool->record.slot_count);
    pool_update_deadline(pool);
    if (pool->capacity.lifecycle || pool->record.drains.count ||
        pool->settings.text[SB_SET_CLUSTER])
        capacity_update(&pool->capacity);
    log_line("pool %s: made, with %u slot%s (%s)", pool->name, pool_limit(pool),
             sb_plural(pool_limit(pool)), sb_kind_name(pool->settings.kind));
    return 0;
}

/* Gives the pool a new segment. The record comes first, so that no file is ever without one. */
static void make(struct pool *pool, struct resize *resize)
{
    struct record *record = &pool->record;
    /* A token that could not be destroyed keeps its slot, even beyond the limit. */
    record->slot_count = journal_slots_in_use(pool->name);
    if (record->slot_count < pool_limit(pool))
        record->slot_count = pool_limit(pool);
    record->refreshed_ns = 0;
    record->has_lifecycle = rules_of(&pool->settings).need_lifecycle;
    record->ring_size = sb_ring_size_for(record->slot_count);
    record->dev_shm_id = store.run_dir.kind == SB_USER_RUN_DIR ? store.parent_id : 0;
    memcpy(record->boot_id, store.boot_id, sizeof(record->boot_id));
    int rc = resize->rc;
    if (rc == 0 && getrandom(&record->pool_id, sizeof(record->pool_id), GRND_INSECURE) < 0)
        rc = sb_fail_errno(&resize->error, "cannot get a random number for the pool's id");
    record->pool_id |= UINT64_C(1) << 63; /* no member's key, which flips low bits, is then 0 */
    if (rc == 0)
        rc = pool_save(pool, record, &resize->error);
    if (rc == 0 && pool->members.table < 0 &&
        (pool->members.table =
             record_open_beside(pool->name, MEMBER_TABLE_SUFFIX, &resize->error)) < 0)
        rc = pool->members.table;
    if (rc == 0)
        rc =
            segment_open(&pool->segment, pool->name, record, &pool->settings, true, &resize->error);
    resize->rc = rc;
    resize->pool = pool;
    resize->slots = record->slot_count;
    resize->finish = finish_making;
    start_resize(resize);
}

static struct resize *new_resize(const char *name, struct completion completion)
{
    struct resize *resize = calloc(1, sizeof(*resize));
    struct sb_error error = {"the daemon is out of memory"};
    if (resize)
        resize->completion = completion;
    else
        fail(completion, name, -ENOMEM, &error);
    return resize;
}

static void log_seldom_failure(void *context, int rc, const struct sb_error *error)
{
    (void)context;
    if (rc < 0)
        log_seldom("%s", error->text);
}

/* A daemon that a client started leaves the buffers to their first holders. */
void pool_remake(struct pool *pool)
{
    struct resize *resize = new_resize(pool->name, (struct completion){log_seldom_failure, NULL});
    if (!resize)
        return;
    resize->spec.client_reserves = store.on_demand;
    segment_remove(pool->name, &pool->record);
    make(pool, resize);
}

void pool_make(struct pool *pool, struct pool_spec *spec, struct completion completion)
{
    struct resize *resize = new_resize(pool->name, completion);
    if (!resize) {
        pool_forget(pool);
        return;
    }
    pool->settings = spec->settings;
    pool->environments = spec->environments;
    pool->record.shared_origin = spec->shared_origin;
    resize->spec.client_reserves = spec->client_reserves;
    *spec = (struct pool_spec){0};
    pool->record.guard_id = guard_new_id();
    resize->erase_on_failure = true;
    resize->rc = pool_assign_owner(&pool->settings, &pool->record, &resize->error);
    if (resize->rc == 0)
        resize->rc = pool_check_guard(pool, &resize->error);
    make(pool, resize);
}

const char *pool_changed_variable(const struct pool *pool, const struct pool_spec *spec)
{
    const struct sb_environment *given = environments_for(&spec->environments, SB_SET_CONNECT);
    if (pool->settings.number[SB_SET_PROTOCOL] != SB_POSTGRES || !given->length)
        return NULL;
    return sb_environment_libpq_difference(environments_for(&pool->environments, SB_SET_CONNECT),
                                           given);
}

/* Whether the slots that exist were made by another command, as somebody else, or with other
 * checks. */
static bool outdates_slots(const struct pool *pool, const struct pool_spec *spec)
{
    static const enum sb_key keys[] = {
        SB_SET_USERNAME,   SB_SET_TLS_CA_FILE,    SB_SET_TLS_CERT_FILE, SB_SET_TLS_KEY_FILE,
        SB_SET_TLS_VERIFY, SB_SET_TLS_CHECK_HOST, SB_SET_CREATE};
    for (size_t i = 0; i < SB_LENGTH(keys); i++)
        if (!sb_settings_agree(&pool->settings, &spec->settings, keys[i]))
            return true;
    return pool_changed_variable(pool, spec) != NULL;
}

struct sb_error pool_describe_changes(const struct sb_settings *old, const struct sb_settings *new)
{
    struct sb_error names = {""};
    for (enum sb_key key = 0; key < SB_KEY_COUNT; key++) {
        const struct sb_setting *setting = &sb_setting_table[key];
        if (sb_settings_agree(old, new, key) || (!old->text[key] && !new->text[key]))
            continue;
        sb_fail(&names, 0, "%s%s%s", names.text, *names.text ? ", " : "", setting->name);
        if (setting->form != SB_FORM_PASSWORD && !setting->is_secret)
            sb_fail(&names, 0, "%s from %.60s to %.60s", names.text,
                    old->text[key] ? old->text[key] : "the default",
                    new->text[key] ? new->text[key] : "the default");
    }
    return names;
}

static int commit_change(struct pool *pool, struct record *record, struct pool_spec *spec,
                         struct sb_error *error)
{
    record->login_works &= logins_are_same(&pool->settings, &spec->settings);
    struct environments merged = environments_merged(&pool->environments, &spec->environments);
    bool changes_create = !sb_settings_agree(&pool->settings, &spec->settings, SB_SET_CREATE);
    int rc = changes_create ? refresh_keep_old_destroy(pool, record, error) : 0;
    if (rc == 0)
        rc = record_write(pool->name, record, &spec->settings, &merged, error);
    if (rc < 0 && changes_create)
        free(record->old_commands.bytes);
    if (rc < 0)
        return rc;
    if (pool_needs_backup(pool))
        backup_record(pool->name);
    struct sb_settings old = pool->settings;
    pool->settings = spec->settings;
    spec->settings = old;
    environments_take(&pool->environments, &spec->environments);
    record_replace(&pool->record, record);
    timer_stop(&pool->expiry); /* it is started again by the new `expire_after` */
    struct sb_error changes = pool_describe_changes(&old, &pool->settings);
    if (*changes.text)
        log_line("pool %s: changed %s", pool->name, changes.text);
    return 0;
}

static int finish_changing(struct resize *resize)
{
    struct pool *pool = resize->pool;
    struct record *record = &resize->record;
    record->paused = pool->record.paused;
    bool must_refresh = outdates_slots(pool, &resize->spec);
    if (must_refresh)
        record->refreshed_ns = sb_now_ns();
    int rc = 0;
    if (resize->slots > record->slot_count) {
        record->slot_count = resize->slots;
        rc = segment_map(&pool->segment, resize->slots, &resize->error);
    }
    record->has_lifecycle |= rules_of(&resize->spec.settings).need_lifecycle;
    if (rc == 0)
        rc = pool_prepare_lifecycle(pool, record, &resize->error);
    if (rc == 0)
        rc = commit_change(pool, record, &resize->spec, &resize->error);
    if (rc < 0 && !pool->record.has_lifecycle)
        pool_drop_lifecycle(pool);
    if (rc < 0)
        return rc;
    note_reservation(resize);
    if (pool->capacity.lifecycle)
        lifecycle_update(pool->capacity.lifecycle, record->slot_count);
    if (pool->capacity.lifecycle && must_refresh)
        policy_refresh(&pool->capacity.lifecycle->policy, record->refreshed_ns, true);
    pool_update_deadline(pool);
    capacity_update(&pool->capacity);
    return 0;
}

/* The pool gets its new segment from these settings when the time comes. */
static void change_while_shut(struct pool *pool, struct pool_spec *spec,
                              struct completion completion)
{
    struct sb_error error;
    struct record record = pool->record;
    if (record.slot_count < spec->settings.number[SB_SET_SLOTS])
        record.slot_count = (uint32_t)spec->settings.number[SB_SET_SLOTS];
    int rc = pool_assign_owner(&spec->settings, &record, &error);
    if (rc == 0)
        rc = commit_change(pool, &record, spec, &error);
    pool_spec_free(spec);
    if (rc < 0)
        fail(completion, pool->name, rc, &error);
    else
        completion.report(completion.context, 0, NULL);
}

void pool_change(struct pool *pool, struct pool_spec *spec, struct completion completion)
{
    if (!pool_is_open(pool)) {
        change_while_shut(pool, spec, completion);
        return;
    }
    struct resize *resize = new_resize(pool->name, completion);
    if (!resize)
        return;
    resize->pool = pool;
    resize->spec = *spec;
    *spec = (struct pool_spec){0};
    resize->record = pool->record;
    resize->had = pool_limit(pool);
    resize->slots = (uint32_t)resize->spec.settings.number[SB_SET_SLOTS];
    resize->finish = finish_changing;
    resize->rc = pool_assign_owner(&resize->spec.settings, &resize->record, &resize->error);
    start_resize(resize);
}

#include "daemon/api/config_check.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/other_daemon.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"

#define ANSWER_MS 10000
#define NOT_COMPARED 1

/* It takes the place of the environment, and the section's settings follow. */
struct question {
    struct config_needs needs; /* of the sections before this one */
    uint64_t device;           /* of the file */
    uint64_t inode;
};

static bool is_own_file(const struct question *question)
{
    struct stat own;
    return config_path && stat(config_path, &own) == 0 && own.st_dev == question->device &&
           own.st_ino == question->inode;
}

static struct sb_error describe_effect(const struct pool *live, const struct sb_settings *wanted)
{
    if (!live || pool_is_destroyed(live))
        return (struct sb_error){"A reload would make this pool"};
    if (config_is_as_wanted(live, wanted))
        return (struct sb_error){""};
    struct sb_error effect = pool_describe_changes(&live->settings, wanted);
    if (*effect.text)
        sb_fail(&effect, 0, "A reload would change %s", effect.text);
    return effect;
}

int serve_check(struct request *request)
{
    struct sb_error *error = &request->reply.message;
    struct question question;
    if (request->head.environment_length != sizeof(question))
        return REFUSE(request, -EPROTO, "not a slotbag request");
    memcpy(&question, request->packed, sizeof(question));
    if (is_own_file(&question) && access(config_path, R_OK) < 0)
        return REFUSE(request, -EPERM, "the daemon's user (uid %u) cannot read this file",
                      geteuid());
    struct sb_settings *wanted = &request->spec.settings;
    wanted->origin = request->head.index;
    int rc = sb_settings_unpack(wanted, request->packed + sizeof(question),
                                request->packed_length - sizeof(question), error);
    if (rc == 0)
        rc = sb_settings_finish(wanted, error);
    if (rc == 0)
        rc = config_check_section(request->head.name, wanted, false, &question.needs, error);
    const struct pool *live = pool_find(request->head.name);
    if (rc == 0 && live && live->state == POOL_AWAITING_HOLDERS)
        rc = REFUSE(request, -EBUSY, "%s", live->trouble.text);
    if (rc == 0)
        *error = describe_effect(live, wanted);
    request->reply.reservation = (struct sb_reservation){.length = question.needs.bytes,
                                                         .slots = (uint32_t)question.needs.pools};
    return rc;
}

static void on_reloaded(void *context, int rc, const struct sb_error *error)
{
    struct request *request = context;
    request->reply.message = *error;
    request_finish(request, rc);
}

int serve_reload(struct request *request)
{
    if (!config_path)
        return REFUSE(request, -EINVAL, "the daemon in %s was started without --config",
                      store.run_dir.path);
    if (config_is_reloading())
        return REFUSE(request, SB_TRY_AGAIN, "another reload is under way");
    log_line("user %s (pid %d) asks for a reload", user_text(request->peer.uid).text,
             request->peer.pid);
    config_reload((struct completion){on_reloaded, request});
    return ANSWERED;
}

static int ask(const struct config_pool *section, struct question *question, struct sb_error *error)
{
    SB_AUTO_FREE char *packed = NULL;
    int length = sb_settings_pack(&section->settings, &packed, error);
    if (length < 0)
        return length;
    struct sb_control_request head = {.protocol = SB_PROTOCOL,
                                      .op = SB_OP_CHECK,
                                      .index = section->settings.origin,
                                      .environment_length = sizeof(*question)};
    memcpy(head.name, section->name, sizeof(head.name));
    struct iovec parts[] = {
        {&head, sizeof(head)}, {question, sizeof(*question)}, {packed, (size_t)length}};
    struct sb_control_reply reply;
    int rc = other_daemon_ask(parts, SB_LENGTH(parts), ANSWER_MS, &reply, error);
    if (rc < 0)
        return rc == -ECONNREFUSED ? NOT_COMPARED : rc;
    question->needs = (struct config_needs){reply.reservation.slots, reply.reservation.length};
    return sb_fail(error, reply.status == -EACCES ? NOT_COMPARED : reply.status, "%.*s",
                   (int)sizeof(reply.message.text) - 1, reply.message.text);
}

int config_check_with_daemon(const struct config *config, struct sb_error *error)
{
    struct stat file = {0};
    stat(config->path, &file);
    struct question question = {.device = file.st_dev, .inode = file.st_ino};
    SB_AUTO_FREE struct sb_error *effects = calloc(config->count + 1, sizeof(*effects));
    if (!effects)
        return sb_fail_errno(error, "cannot check the file");
    for (uint32_t i = 0; i < config->count; i++) {
        int rc = ask(&config->pools[i], &question, error);
        if (rc != 0)
            return rc < 0 ? config_blame(config, &config->pools[i], rc, error) : rc;
        effects[i] = *error;
    }
    char shown[SB_PRINTABLE_SIZE(sizeof(error->text))];
    for (uint32_t i = 0; i < config->count; i++)
        if (*effects[i].text)
            printf("[%s] %s.\n", config->pools[i].name,
                   sb_printable(shown, sizeof(shown), effects[i].text));
    return 0;
}

#include "daemon/store/old_commands.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* The command follows, with its NUL, and then the environment. */
struct head {
    uint32_t version;
    uint32_t command_size;
    uint32_t environment_length;
};

bool old_commands_next(const struct old_commands *all, uint32_t *at, struct old_command *command)
{
    struct head head;
    if (all->length - *at < sizeof(head))
        return false;
    memcpy(&head, all->bytes + *at, sizeof(head));
    uint64_t end = (uint64_t)*at + sizeof(head) + head.command_size + head.environment_length;
    char *text = all->bytes + *at + sizeof(head);
    if (end > all->length || !head.command_size || text[head.command_size - 1] ||
        all->bytes[end - 1])
        return false;
    *command = (struct old_command){
        head.version, *text ? text : NULL, {text + head.command_size, head.environment_length}};
    *at = (uint32_t)end;
    return true;
}

int old_commands_add(struct old_commands *all, const struct old_command *command,
                     struct sb_error *error)
{
    const char *text = command->text ? command->text : "";
    struct head head = {command->version, (uint32_t)strlen(text) + 1, command->environment.length};
    size_t length = all->length + sizeof(head) + head.command_size + head.environment_length;
    if (length > OLD_COMMANDS_SIZE)
        return sb_fail(error, -EBUSY,
                       "create: values from too many earlier create commands still exist; try "
                       "again when their holders have returned them");
    char *longer = realloc(all->bytes, length);
    if (!longer)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    char *end =
        mempcpy(mempcpy(longer + all->length, &head, sizeof(head)), text, head.command_size);
    if (head.environment_length)
        memcpy(end, command->environment.bytes, head.environment_length);
    *all = (struct old_commands){longer, (uint32_t)length};
    return 0;
}

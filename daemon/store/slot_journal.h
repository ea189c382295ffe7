/* NAME.ledger: what has been made outside the segment, so that a later daemon can destroy it. */
#ifndef SB_STORE_SLOT_JOURNAL_H
#define SB_STORE_SLOT_JOURNAL_H

#include "daemon/os/connector_message.h"
#include "daemon/store/record.h"
#include "shm/layout.h"

/* One for each slot. All zeroes says that there is nothing. */
struct journal_entry {
    uint32_t made;
    uint32_t op;             /* the stage whose command was started, or 0 */
    struct identity command; /* its pid is 0 if a daemon of 0.1.0 died as it started it */
    int64_t made_ns;
    uint64_t socket_inode;
    char boot_id[BOOT_ID_SIZE];
    union {
        char value[SB_VALUE_SIZE]; /* of a token */
        struct {                   /* of a connection */
            uint32_t is_relayed;   /* `socket_inode` leads to a connector, and not to the server */
            uint32_t serial;
            struct backend_key key;
        };
    };
    uint32_t revoked;        /* its holder may still be using it */
    uint32_t made_version;   /* of the `create` that made the token: see old_commands.h */
    uint32_t making_version; /* of the one that was started last */
    char unused[140];
};

_Static_assert(sizeof(struct journal_entry) == 512, "within one page, so a kill cannot tear it");

struct journal_entry journal_read(int journal, uint32_t index);
/* One past the last slot that has an entry. */
uint32_t journal_length(int journal);
/* One past the last slot of this pool that has something made in it. */
uint32_t journal_slots_in_use(const char *name);
int journal_write(int journal, uint32_t index, const struct journal_entry *entry,
                  struct sb_error *error);

#endif

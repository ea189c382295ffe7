/* The helper, slotbag-cluster, for cluster.pml. */

#define MIRROR HELPER.mirror
#define SEEN(s) MIRROR.claims[s]

#ifdef BUG_MIRROR_OLDER_THAN_SESSION
#define IS_JOINED (!HELPER.is_dead && MIRROR.own_revision)
#else
#define IS_JOINED (HELPER.session && MIRROR.own_revision == HELPER.session)
#endif
#ifdef BUG_NO_EPOCH
#define looks_free(s) (!SEEN(s).revision || !MIRROR.epochs[SEEN(s).owner])
#else
#define looks_free(s) (!SEEN(s).revision || MIRROR.epochs[SEEN(s).owner] != SEEN(s).epoch)
#endif
#define looks_mine(s) (!looks_free(s) && SEEN(s).owner == ME)

#define claim_is_mirrored(s) (SEEN(s).revision == claims[s].revision)
#define epoch_is_mirrored(h) (MIRROR.epochs[h] == records[h].epoch)

inline update_mirror()
{
    d_step {
        !HELPER.is_dead && !(EACH_SLOT(claim_is_mirrored) && EACH_HOST(epoch_is_mirrored) &&
                             MIRROR.own_revision == records[ME].revision);
        for (i : 0 .. SLOTS - 1) {
            SEEN(i).owner = claims[i].owner;
            SEEN(i).epoch = claims[i].epoch;
            SEEN(i).revision = claims[i].revision
        }
        for (j : 0 .. HOSTS - 1) { MIRROR.epochs[j] = records[j].epoch }
        MIRROR.own_revision = records[ME].revision
    }
}

#define HAS_SESSION (HELPER.session && HELPER.session == records[ME].revision && alive[ME])
#define IS_OF_EARLIER_BOOT (records[ME].revision && records[ME].instance != HOST.instance)
#define MUST_BEGIN (!HELPER.is_dead && !HAS_SESSION && !IS_OF_EARLIER_BOOT)

inline forget_earlier_boot()
{
    d_step { !HELPER.is_dead && IS_OF_EARLIER_BOOT && !alive[ME]; delete_record(ME) }
}

inline forget_renewal()
{
    HELPER.renewal = 0; HELPER.renewal_is_young = false
}

/* A late one that commits stands for a lost answer too: the helper must begin again. */
inline keep_session()
{
    if
    :: d_step {
        MUST_BEGIN;
        write_record(ME, HOST.instance);
        lease_is_young[ME] = true;
        HELPER.session = records[ME].revision;
        forget_renewal()
    }
    :: d_step {
        MUST_BEGIN && late_left && !late.type;
        late_left--;
        late.type = BEGIN_SESSION; late.sender = ME; late.expected = records[ME].revision;
        late.instance = HOST.instance
    }
    fi
}

/* Anybody may overwrite an offer, and its receiver must do so to lend it: it is a void claim. */
#define OFFER (NOBODY + 1)
#define epoch_of(h) ((h == OFFER) * 255 + (h < HOSTS) * MIRROR.epochs[h % HOSTS])
#define owner_of(h) (h % OFFER)

/* A request that etcd would refuse is no step, so a helper that fails for ever counts as at rest. */
inline request_write(is_wanted, s, receiver, cost)
{
    if
    :: d_step {
        is_wanted && is_fenced_in(ME, HELPER.session) && claim_is_at(s, SEEN(s).revision);
        moves_left = moves_left - cost;
        HELPER.has_tried[s] = HELPER.given_up[s] != 0;
        write_claim(s, owner_of(receiver), epoch_of(receiver))
    }
    :: d_step {
        is_wanted && late_left && !late.type;
        late_left--;
        moves_left = moves_left - cost;
        HELPER.has_tried[s] = HELPER.given_up[s] != 0;
        late.type = WRITE_CLAIM; late.sender = ME; late.session = HELPER.session; late.slot = s;
        late.expected = SEEN(s).revision; late.owner = owner_of(receiver);
        late.epoch = epoch_of(receiver)
    }
    fi
}

/* A host that was forgotten claims again what it has; any host may claim what it wants. */
inline take(s)
{
    request_write((IS_JOINED && looks_free(s) && (HELPER.lent[s] || moves_left)), s, ME,
                  (!HELPER.lent[s]))
}

#define must_give(s) (IS_JOINED && looks_mine(s) && HELPER.given_up[s] == SEEN(s).revision)
#define may_give(s, h) (must_give(s) && MIRROR.epochs[h])

inline give(s)
{
    if
    :: request_write(must_give(s), s, NOBODY, 0)
    :: request_write(must_give(s), s, OFFER, 0)
    :: request_write(may_give(s, 0), s, 0, 0)
    :: request_write(may_give(s, 1), s, 1, 0)
#if HOSTS > 2
    :: request_write(may_give(s, 2), s, 2, 0)
#endif
    fi
}

inline drop_given_up(s)
{
    d_step {
        IS_JOINED && HELPER.given_up[s] && HELPER.given_up[s] != SEEN(s).revision;
        HELPER.given_up[s] = 0; HELPER.has_tried[s] = false
    }
}

#ifdef BUG_TRIED_CLAIM_STAYS
#define may_stay(s) true
#else
#define may_stay(s) (!HELPER.has_tried[s])
#endif

/* While etcd is out of reach, the daemon gets back what has not been written to anybody. */
inline claims_stay(s)
{
    d_step {
        HELPER.given_up[s] && !HELPER.lent[s] && may_stay(s) && nfull(to_daemon[ME]);
        HELPER.lent[s] = HELPER.given_up[s];
        HELPER.given_up[s] = 0; HELPER.has_tried[s] = false;
        to_daemon[ME] ! CLUSTER_GOT, s, HELPER.lent[s]
    }
}

#ifdef BUG_ADOPT_GIVEN_UP
#define may_adopt(s) true
#elif defined(BUG_ADOPT_ONLY_NEW)
#define may_adopt(s) (HELPER.given_up[s] != SEEN(s).revision && HELPER.session == 1)
#else
#define may_adopt(s) (HELPER.given_up[s] != SEEN(s).revision)
#endif

inline claims_adopt(s)
{
    d_step {
        IS_JOINED && looks_mine(s) && HELPER.lent[s] != SEEN(s).revision && may_adopt(s) &&
            nfull(to_daemon[ME]);
        HELPER.lent[s] = SEEN(s).revision;
        HELPER.given_up[s] = 0; HELPER.has_tried[s] = false;
        to_daemon[ME] ! CLUSTER_GOT, s, HELPER.lent[s]
    }
}

inline lose(s)
{
    d_step {
        IS_JOINED && HELPER.lent[s] && !looks_free(s) && !looks_mine(s) && nfull(to_daemon[ME]);
#ifndef BUG_LOSS_UNTOLD
        to_daemon[ME] ! CLUSTER_LOST, s, HELPER.lent[s];
#endif
        HELPER.lent[s] = 0
    }
}

hidden byte got_slot, got_revision;
hidden mtype got_type;

#ifdef BUG_GAVE_UP_ANY_REVISION
#define is_what_was_lent(s, revision) true
#else
#define is_what_was_lent(s, revision) (HELPER.lent[s] == revision)
#endif

/* CLUSTER_GAVE_UP may have crossed a CLUSTER_GOT of the same slot, which the daemon then lends. */
inline hear_from_daemon()
{
    d_step {
        !HELPER.is_dead && nempty(to_helper[ME]);
        to_helper[ME] ? got_type, got_slot, got_revision;
        if
        :: is_what_was_lent(got_slot, got_revision) ->
            HELPER.given_up[got_slot] = HELPER.lent[got_slot];
            HELPER.lent[got_slot] = 0
        :: else
        fi
    }
}

#define CAN_RENEW (!HELPER.is_dead && HAS_SESSION)

#ifdef BUG_DEADLINE_BEFORE_LOSS
#define is_reconciled(s) true
#else
#define is_reconciled(s) ((!HELPER.lent[s] && !HELPER.given_up[s]) || looks_mine(s))
#endif

/*
 * ANSWERED is the linearizable read that finds alive/ID after a renewal. CONFIRMED is a
 * CLUSTER_DEADLINE on its way, behind whatever the helper sent before it.
 */
inline lease_keep()
{
#ifdef HOST_TIMEOUT
    if
    :: d_step {
        CAN_RENEW && !HELPER.renewal && !HOST.deadline_is_ahead;
        HELPER.renewal = ANSWERED; HELPER.renewal_is_young = true; lease_is_young[ME] = true
    }
    :: d_step {
        CAN_RENEW && HELPER.renewal == ANSWERED && IS_JOINED && EACH_SLOT(is_reconciled);
#ifdef BUG_DEADLINE_FROM_ANSWER
        HELPER.renewal_is_young = true;
#endif
        HELPER.renewal = CONFIRMED
    }
    :: d_step {
        HELPER.renewal == CONFIRMED && !HOST.daemon_is_dead && empty(to_daemon[ME]);
        HOST.deadline_is_ahead = HELPER.renewal_is_young;
        forget_renewal();
        check_holders()
    }
    fi
#else
    d_step { CAN_RENEW && !lease_is_young[ME]; lease_is_young[ME] = true }
#endif
}

inline end_helper()
{
    HELPER.is_dead = true; HELPER.session = 0; MIRROR.own_revision = 0;
    forget_renewal();
    for (i : 0 .. SLOTS - 1) {
        HELPER.lent[i] = 0; HELPER.given_up[i] = 0; HELPER.has_tried[i] = false;
        SEEN(i).owner = 0; SEEN(i).epoch = 0; SEEN(i).revision = 0
    }
    for (j : 0 .. HOSTS - 1) { MIRROR.epochs[j] = 0 }
    skip
}

inline kill_helper()
{
    d_step { kills_left && !HELPER.is_dead; kills_left--; end_helper() }
}

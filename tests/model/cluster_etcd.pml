/* etcd and the network, for cluster.pml. */

#ifdef BUG_NO_FENCING
#define is_fenced_in(sender, session) true
#else
#define is_fenced_in(sender, session) (records[sender].revision == (session))
#endif
#ifdef BUG_BLIND_WRITE
#define claim_is_at(s, expected) (claims[s].revision == (expected) || claim_writes[s] < 4)
#else
#define claim_is_at(s, expected) (claims[s].revision == (expected))
#endif

inline write_claim(index, new_owner, new_epoch)
{
    claim_writes[index]++;
    PROMISE(claims_settle, claim_writes[index] < 16);
    claims[index].owner = (new_owner == NOBODY -> 0 : new_owner);
    claims[index].epoch = new_epoch;
    claims[index].revision = (new_owner == NOBODY -> 0 : claim_writes[index])
}

inline write_record(h, new_instance)
{
    record_writes[h]++;
    PROMISE(claims_settle, record_writes[h] < 16);
    records[h].epoch = (records[h].epoch -> records[h].epoch : record_writes[h]);
    records[h].revision = record_writes[h];
    records[h].instance = new_instance;
    alive[h] = true
}

inline delete_record(h)
{
    records[h].epoch = 0; records[h].revision = 0; records[h].instance = 0
}

inline deliver_late_request()
{
    d_step {
        late.type;
        if
        :: late.type == WRITE_CLAIM && is_fenced_in(late.sender, late.session) &&
           claim_is_at(late.slot, late.expected) -> write_claim(late.slot, late.owner, late.epoch)
        :: late.type == BEGIN_SESSION && records[late.sender].revision == late.expected ->
            write_record(late.sender, late.instance)
        :: else
        fi;
        late.type = 0; late.sender = 0; late.session = 0; late.slot = 0; late.expected = 0;
        late.owner = 0; late.epoch = 0; late.instance = 0
    }
}

/* A host's time passes, for it and for those who watch it alike. */
inline let_time_pass()
{
    lease_is_young[ME] = false;
    HELPER.renewal_is_young = false;
#ifdef BUG_ONLY_DAEMON_ENDS_LEASES
    HOST.deadline_is_ahead = HOST.deadline_is_ahead && HOST.daemon_is_dead
#elif defined(HOST_TIMEOUT)
    HOST.deadline_is_ahead = false
#endif
}

inline fall_silent()
{
    d_step { silences_left; silences_left--; let_time_pass() }
}

inline end_lease()
{
    if
    :: d_step { alive[ME] && !lease_is_young[ME]; alive[ME] = false }
    :: d_step {
        alive[ME] && lease_is_young[ME] && early_ends_left;
        early_ends_left--;
        alive[ME] = false
    }
    fi
}

#ifdef BUG_FORGET_THE_LIVING
#define MAY_FORGET (records[ME].revision == 1)
#else
#define MAY_FORGET (records[ME].revision && !alive[ME])
#endif
#if defined(BUG_FORGET_AT_ONCE) || defined(BUG_FORGET_THE_LIVING) || defined(BUG_CLAIMS_EXPIRE)
#define IS_TAKEN_FOR_DEAD true
#elif defined(HOST_TIMEOUT)
#define IS_TAKEN_FOR_DEAD (!lease_is_young[ME])
#else
#define IS_TAKEN_FOR_DEAD HOST.is_down
#endif

/* By another host or an operator. The condition is all that counts, so it may be of any age. */
inline forget_host()
{
    if
    :: d_step { MAY_FORGET && IS_TAKEN_FOR_DEAD; delete_record(ME) }
    :: d_step {
        MAY_FORGET && wrong_forgets_left;
        wrong_forgets_left--;
        HOST.was_wrongly_forgotten = true;
        delete_record(ME)
    }
    fi
}

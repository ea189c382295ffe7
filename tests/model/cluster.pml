/*
 * The claims of a pool that spans hosts (daemon/cluster/), for Spin: etcd, and on each host a
 * daemon, its claims file and its helper. It stands apart from model.pml: here a slot that
 * circulates on a host counts as held there. Any host may give any slot to anybody, which covers
 * every rule about shares and tickets.
 *
 * The helper acts on its mirror, which is etcd as it was at some earlier moment. It takes no notice
 * of the answer to a write, so a lost answer changes nothing and a lost request is a step not taken.
 *
 *   HOSTS, SLOTS      all hosts have joined, and host 0 has slot 0
 *   MOVES             how often a slot is given up, or a free one is taken
 *   LATE              requests that stay in the network, and arrive at any later time or never
 *   KILLS             of helpers; and DAEMON_KILLS
 *   REBOOTS           a host is down for any length of time, and `forget-host` may be run meanwhile
 *   SILENCES          a host's whole time passes without a renewal
 *   HOST_TIMEOUT      hosts obey a deadline, and forget one whose lease has ended and time has passed
 *   EARLY_ENDS        a lease ends while its host has time left, as a deposed leader may decide
 *   WRONG_FORGETS     `forget-host` of a host that is only cut off, which must then sort itself out
 *   ONLY_HOLDERS      a fault must lead to two holders, and not just to a wrong state at rest
 */
#define NOBODY HOSTS
#define ME _pid
#define HOST host[ME]
#define HELPER helper[ME]

#define PROMISE(name, holds) name = (holds); assert(name)
hidden byte one_holder, slot_comes_back, host_rejoins, hosts_agree, claims_settle;
hidden byte i, j, count;

/* Revisions are only compared within one key, so each key counts its own. 0 is a missing key. */
typedef Claim { byte owner, epoch, revision }
typedef Record { byte epoch, revision, instance }
typedef Mirror { Claim claims[SLOTS]; byte epochs[HOSTS], own_revision }

Claim claims[SLOTS];
Record records[HOSTS];
bool alive[HOSTS];
bool lease_is_young[HOSTS]; /* the host's time has not passed since it was last known alive */
byte claim_writes[SLOTS], record_writes[HOSTS];

mtype = { WRITE_CLAIM, BEGIN_SESSION, CLUSTER_GOT, CLUSTER_LOST, CLUSTER_GAVE_UP };
mtype = { ANSWERED, CONFIRMED };

typedef Request { mtype type; byte sender, session, slot, expected, owner, epoch, instance }
Request late;

typedef Host {
    bool is_down, daemon_is_dead;
    bool deadline_is_ahead;
    bool was_wrongly_forgotten;
    byte instance;
    byte file[SLOTS];   /* the claim's revision */
    byte untold[SLOTS]; /* the same, once it is out of the file and until the helper is told */
    bool circulates[SLOTS], is_leaving[SLOTS]
}
Host host[HOSTS];

typedef Helper {
    bool is_dead;
    byte session;          /* the revision at which it rewrote its host's record */
    byte lent[SLOTS];      /* the revision that the daemon has, as far as the helper knows */
    byte given_up[SLOTS];  /* the revision that it has tried, or will try, to give away */
    bool has_tried[SLOTS];
    mtype renewal;
    bool renewal_is_young; /* the deadline that it would give is still ahead */
    Mirror mirror
}
Helper helper[HOSTS];

chan to_daemon[HOSTS] = [2 * SLOTS + 1] of { mtype, byte, byte };
chan to_helper[HOSTS] = [2 * SLOTS] of { mtype, byte, byte };

byte moves_left = MOVES, late_left = LATE, kills_left = KILLS, daemon_kills_left = DAEMON_KILLS;
byte reboots_left = REBOOTS, silences_left = SILENCES, early_ends_left = EARLY_ENDS;
byte wrong_forgets_left = WRONG_FORGETS;

#if SLOTS == 1
#define EACH_SLOT(holds) holds(0)
#else
#define EACH_SLOT(holds) (holds(0) && holds(1))
#endif
#if HOSTS == 2
#define EACH_HOST(holds) (holds(0) && holds(1))
#else
#define EACH_HOST(holds) (holds(0) && holds(1) && holds(2))
#endif

#ifdef HOST_TIMEOUT
#define may_be_held(h, s) (host[h].circulates[s] && host[h].deadline_is_ahead)
#else
#define may_be_held(h, s) host[h].circulates[s]
#endif

inline check_holders()
{
    for (i : 0 .. SLOTS - 1) {
        count = 0;
        for (j : 0 .. HOSTS - 1) {
            count = count + (may_be_held(j, i) && !host[j].was_wrongly_forgotten)
        }
        PROMISE(one_holder, count <= 1)
    }
    skip /* a loop may not end a d_step */
}

/* When nothing is left to do, each slot can be taken by anybody or circulates where etcd says. */
inline check_at_rest()
{
    for (j : 0 .. HOSTS - 1) {
        PROMISE(host_rejoins, alive[j] && helper[j].session == records[j].revision)
    }
    for (i : 0 .. SLOTS - 1) {
        for (j : 0 .. HOSTS - 1) {
            count = claims[i].revision && claims[i].owner == j &&
                claims[i].epoch == records[j].epoch;
            PROMISE(slot_comes_back, !count || may_be_held(j, i));
            PROMISE(hosts_agree, count || !may_be_held(j, i))
        }
    }
}

#include "cluster_etcd.pml"
#include "cluster_helper.pml"
#include "cluster_daemon.pml"

inline begin_joined()
{
    for (j : 0 .. HOSTS - 1) {
        records[j].epoch = 1; records[j].revision = 1; record_writes[j] = 1;
        alive[j] = true; lease_is_young[j] = true;
        helper[j].session = 1; host[j].deadline_is_ahead = true
    }
    claims[0].epoch = 1; claims[0].revision = 1; claim_writes[0] = 1;
    host[0].file[0] = 1; host[0].circulates[0] = true; helper[0].lent[0] = 1
}

#define SLOT_STEPS(s) \
    :: take(s) :: claims_adopt(s) :: claims_stay(s) :: lose(s) :: give(s) :: drop_given_up(s) \
    :: unpark(s) :: park(s) :: remove_from_file(s) :: tell_helper(s)

active [HOSTS] proctype Steps()
{
    atomic { claim_writes[0] || ME == 0; if :: !claim_writes[0] -> d_step { begin_joined() } :: else fi }
end:
    do
    SLOT_STEPS(0)
#if SLOTS > 1
    SLOT_STEPS(1)
#endif
    :: update_mirror() :: keep_session() :: forget_earlier_boot() :: hear_from_daemon()
    :: hear_from_helper() :: start_helper() :: start_daemon()
    :: kill_helper() :: kill_daemon() :: power_off() :: power_on()
    :: fall_silent() :: end_lease() :: lease_keep() :: forget_host()
    od
}

active proctype World()
{
    claim_writes[0];
    do
    :: deliver_late_request()
    :: d_step { /* Nothing more goes wrong, and nobody wants another slot. */
        moves_left || late_left || kills_left || daemon_kills_left || reboots_left ||
            silences_left || early_ends_left || wrong_forgets_left;
        moves_left = 0; late_left = 0; kills_left = 0; daemon_kills_left = 0; reboots_left = 0;
        silences_left = 0; early_ends_left = 0; wrong_forgets_left = 0
    }
    :: timeout -> break
    od;
#ifndef ONLY_HOLDERS
    atomic { skip; d_step { check_at_rest(); skip } }
#endif
}

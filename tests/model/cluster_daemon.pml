/* The daemon and its machine, for cluster.pml. Each write to the file or the segment is a step. */

#define IS_RUNNING (!HOST.daemon_is_dead)

inline hear_from_helper()
{
    d_step {
        IS_RUNNING && nempty(to_daemon[ME]);
        to_daemon[ME] ? got_type, got_slot, got_revision;
        HOST.file[got_slot] = (got_type == CLUSTER_GOT -> got_revision : 0);
        HOST.circulates[got_slot] = HOST.circulates[got_slot] && got_type == CLUSTER_GOT;
        HOST.is_leaving[got_slot] = false
    }
}

inline unpark(s)
{
    d_step {
        IS_RUNNING && HOST.file[s] && !HOST.circulates[s] && !HOST.is_leaving[s];
        HOST.circulates[s] = true;
        check_holders()
    }
}

/* For a CLUSTER_YIELD, once the slot's holder has returned it. */
inline park(s)
{
    d_step {
        IS_RUNNING && moves_left && HOST.circulates[s] && HOST.file[s] && !HOST.is_leaving[s] &&
            !HOST.untold[s];
        moves_left--;
#ifndef BUG_GIVE_UP_BEFORE_PARKING
        HOST.circulates[s] = false;
#endif
#ifdef BUG_GIVE_UP_BEFORE_FILE
        HOST.untold[s] = HOST.file[s];
#endif
        HOST.is_leaving[s] = true
    }
}

inline remove_from_file(s)
{
    d_step {
        IS_RUNNING && HOST.is_leaving[s];
#ifndef BUG_GIVE_UP_BEFORE_FILE
        HOST.untold[s] = HOST.file[s];
#endif
        HOST.file[s] = 0;
        HOST.is_leaving[s] = false
    }
}

inline tell_helper(s)
{
    d_step {
        IS_RUNNING && HOST.untold[s] && nfull(to_helper[ME]);
        to_helper[ME] ! CLUSTER_GAVE_UP, s, HOST.untold[s];
        HOST.untold[s] = 0
    }
}

inline close_socket()
{
    do
    :: nempty(to_daemon[ME]) -> to_daemon[ME] ? _, _, _
    :: nempty(to_helper[ME]) -> to_helper[ME] ? _, _, _
    :: empty(to_daemon[ME]) && empty(to_helper[ME]) -> break
    od
}

/* CLUSTER_START lists the file. The new helper adopts the rest, so it is not told that it went. */
inline start_helper()
{
    d_step {
        IS_RUNNING && HELPER.is_dead;
        close_socket();
        HELPER.is_dead = false;
        for (i : 0 .. SLOTS - 1) {
#ifndef BUG_GAVE_UP_TO_SUCCESSOR
            HOST.untold[i] = 0;
#endif
            HELPER.lent[i] = HOST.file[i]
        }
        skip
    }
}

inline end_daemon()
{
    HOST.daemon_is_dead = true;
    for (i : 0 .. SLOTS - 1) { HOST.untold[i] = 0; HOST.is_leaving[i] = false }
    skip
}

/* Its slots go on circulating, and its helper may take some more steps. */
inline kill_daemon()
{
    d_step { daemon_kills_left && IS_RUNNING; daemon_kills_left--; end_daemon() }
}

inline start_daemon()
{
    d_step {
        HOST.daemon_is_dead && !HOST.is_down;
        end_helper();
        close_socket();
        HOST.daemon_is_dead = false
    }
}

inline power_off()
{
    d_step {
        reboots_left && !HOST.is_down;
        reboots_left--;
        HOST.is_down = true;
        end_daemon();
        end_helper();
        close_socket();
        let_time_pass();
        HOST.instance++;
        for (i : 0 .. SLOTS - 1) {
#ifndef BUG_FILE_OUTLIVES_BOOT
            HOST.file[i] = 0;
#endif
            HOST.circulates[i] = false
        }
        skip
    }
}

inline power_on()
{
    d_step { HOST.is_down; HOST.is_down = false }
}

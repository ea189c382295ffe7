# Prometheus alert rules for slotbag. The thresholds suit pools that serve requests. Where jobs
# queue for hours, as for GPUs, raise them or add a matcher such as {pool!="gpus"}.
groups:
  - name: slotbag
    rules:
      - alert: SlotbagPoolStuck
        expr: slotbag_oldest_wait_seconds > 60 and rate(slotbag_borrows_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} has waiters and lends nothing; run slotbag doctor"

      - alert: SlotbagBorrowsTimeOut
        expr: >-
          rate(slotbag_timeouts_total[5m])
          > 0.01 * (rate(slotbag_borrows_total[5m]) + rate(slotbag_timeouts_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the borrows from pool {{ $labels.pool }} time out"

      - alert: SlotbagSlowWaits
        expr: histogram_quantile(0.99, rate(slotbag_wait_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the waits for pool {{ $labels.pool }} last more than a second"

      - alert: SlotbagLongLeases
        # The limit of a pool in a cluster is for all its hosts, so their leases are added up.
        expr: >-
          (slotbag_overdue_leases >= slotbag_slots_limit / 2 unless slotbag_cluster_share)
          or
          sum by (job, pool) (slotbag_overdue_leases and slotbag_cluster_share)
          >= max by (job, pool) (slotbag_slots_limit and slotbag_cluster_share) / 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Half of pool {{ $labels.pool }} is held past leak_after; run slotbag doctor"

      - alert: SlotbagHoldersDie
        expr: >-
          sum without (cause, detector)
          (increase(slotbag_reclaims_total{cause!~"interrupt|cancel"}[10m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Holders of pool {{ $labels.pool }} keep dying; slotbag top shows how"

      - alert: SlotbagDeadLetters
        expr: slotbag_queue_dead_letters > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Queue {{ $labels.queue }} of pool {{ $labels.pool }} has dead letters;
            run slotbag doctor

      - alert: SlotbagPoolBroken
        expr: slotbag_pool_condition{condition=~"shut|failing"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $labels.condition }}; slotbag status says why"

      # Every other host reports a silent one. The command has its id, since a name may be any text.
      - alert: SlotbagHostSilent
        expr: >-
          max by (job, pool, host, host_id)
          (slotbag_host_silent_seconds > 60 and slotbag_host_share > 0)
        labels: {severity: warning}
        annotations:
          summary: >-
            Host {{ $labels.host }} is silent and has slots of pool {{ $labels.pool }};
            if it is dead, run slotbag forget-host {{ $labels.pool }} {{ $labels.host_id }}

      # By "joined", so that a host which goes back and forth between other states still counts.
      - alert: SlotbagEtcdUnreachable
        expr: >-
          max without (state) (slotbag_cluster_state{state="joined"}) == 0
          unless ignoring (state) slotbag_cluster_state{state=~"refused|no_program"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is out of touch with etcd; slotbag status says why"

      - alert: SlotbagEtcdRefuses
        expr: slotbag_cluster_state{state="refused"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is refused by its cluster; slotbag status says why"

      - alert: SlotbagClusterProgramMissing
        expr: slotbag_cluster_state{state="no_program"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} needs slotbag-cluster, which is not installed"

      - alert: SlotbagPastHostTimeout
        expr: slotbag_cluster_past_timeout == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is past host_timeout, and lends nothing on this host"

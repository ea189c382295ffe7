# For `promtool test rules`. Each rule fires for one pool, and not for a like one that is well.
rule_files: [../../daemon/alerts.yml]
tests:
  - interval: 15s
    input_series:
      - {series: 'slotbag_oldest_wait_seconds{pool="stuck"}', values: 0+15x80}
      - {series: 'slotbag_borrows_total{pool="stuck"}', values: 7x80}
      - {series: 'slotbag_oldest_wait_seconds{pool="busy"}', values: 90x80}
      - {series: 'slotbag_borrows_total{pool="busy"}', values: 0+1000x80}
      - {series: 'slotbag_oldest_wait_seconds{pool="idle"}', values: 0x80}
      - {series: 'slotbag_borrows_total{pool="idle"}', values: 7x80}

      - {series: 'slotbag_timeouts_total{pool="busy"}', values: 0+1x80}
      - {series: 'slotbag_timeouts_total{pool="idle"}', values: 3x80}
      - {series: 'slotbag_timeouts_total{pool="stuck"}', values: 0+1x80}

      - {series: 'slotbag_wait_seconds_bucket{pool="slow",le="0.5"}', values: 0+90x80}
      - {series: 'slotbag_wait_seconds_bucket{pool="slow",le="2"}', values: 0+100x80}
      - {series: 'slotbag_wait_seconds_bucket{pool="slow",le="+Inf"}', values: 0+100x80}
      - {series: 'slotbag_wait_seconds_bucket{pool="busy",le="0.5"}', values: 0+100x80}
      - {series: 'slotbag_wait_seconds_bucket{pool="busy",le="2"}', values: 0+100x80}
      - {series: 'slotbag_wait_seconds_bucket{pool="busy",le="+Inf"}', values: 0+100x80}

      - series: 'slotbag_reclaims_total{pool="deadly",cause="signal",detector="ebpf"}'
        values: 0x60 4x20
      - series: 'slotbag_reclaims_total{pool="deadly",cause="exit",detector="pidfd"}'
        values: 0x60 4x20
      - series: 'slotbag_reclaims_total{pool="busy",cause="signal",detector="ebpf"}'
        values: 50x60 51x20
      - series: 'slotbag_reclaims_total{pool="jobs",cause="signal",detector="keeper"}'
        values: 0x60 8x20
      - series: 'slotbag_reclaims_total{pool="busy",cause="interrupt",detector="keeper"}'
        values: 0x60 50x20
      - series: 'slotbag_reclaims_total{pool="busy",cause="cancel",detector="keeper"}'
        values: 0x60 50x20

      - {series: 'slotbag_queue_dead_letters{pool="frames",queue="show"}', values: 1x80}
      - {series: 'slotbag_queue_dead_letters{pool="frames",queue="record"}', values: 0x80}

      - {series: 'slotbag_pool_condition{pool="down",condition="failing"}', values: 1x80}
      - {series: 'slotbag_pool_condition{pool="idle",condition="paused"}', values: 1x80}

      - {series: 'slotbag_overdue_leases{pool="subscribed"}', values: 2x80}
      - {series: 'slotbag_slots_limit{pool="subscribed"}', values: 4x80}
      - {series: 'slotbag_overdue_leases{pool="busy"}', values: 1x80}
      - {series: 'slotbag_slots_limit{pool="busy"}', values: 4x80}
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotbagLongLeases
        exp_alerts:
          - exp_labels: {pool: subscribed, severity: warning}
            exp_annotations:
              summary: Half of pool subscribed is held past leak_after; run slotbag doctor
      - {eval_time: 1m, alertname: SlotbagPoolStuck, exp_alerts: []}
      - eval_time: 20m
        alertname: SlotbagPoolStuck
        exp_alerts:
          - exp_labels: {pool: stuck, severity: critical}
            exp_annotations: {summary: Pool stuck has waiters and lends nothing; run slotbag doctor}
      - eval_time: 20m
        alertname: SlotbagBorrowsTimeOut
        exp_alerts:
          - exp_labels: {pool: stuck, severity: warning}
            exp_annotations: {summary: Over 1% of the borrows from pool stuck time out}
      - eval_time: 20m
        alertname: SlotbagSlowWaits
        exp_alerts:
          - exp_labels: {pool: slow, severity: warning}
            exp_annotations: {summary: Over 1% of the waits for pool slow last more than a second}
      - eval_time: 20m
        alertname: SlotbagHoldersDie
        exp_alerts:
          - exp_labels: {pool: deadly, severity: warning}
            exp_annotations: {summary: Holders of pool deadly keep dying; slotbag top shows how}
          - exp_labels: {pool: jobs, severity: warning}
            exp_annotations: {summary: Holders of pool jobs keep dying; slotbag top shows how}
      - eval_time: 20m
        alertname: SlotbagDeadLetters
        exp_alerts:
          - exp_labels: {pool: frames, queue: show, severity: warning}
            exp_annotations:
              summary: Queue show of pool frames has dead letters; run slotbag doctor
      - eval_time: 20m
        alertname: SlotbagPoolBroken
        exp_alerts:
          - exp_labels: {pool: down, condition: failing, severity: critical}
            exp_annotations: {summary: Pool down is failing; slotbag status says why}

  - interval: 15s
    input_series:
      - {series: 'slotbag_cluster_share{pool="db",instance="a"}', values: 4x80}
      - {series: 'slotbag_cluster_share{pool="db",instance="b"}', values: 4x80}
      - {series: 'slotbag_slots_limit{pool="db",instance="a"}', values: 8x80}
      - {series: 'slotbag_slots_limit{pool="db",instance="b"}', values: 8x80}
      - {series: 'slotbag_overdue_leases{pool="db",instance="a"}', values: 1x40 4x40}
      - {series: 'slotbag_overdue_leases{pool="db",instance="b"}', values: 3x80}
      - {series: 'slotbag_slots_limit{pool="local",instance="a"}', values: 8x80}
      - {series: 'slotbag_slots_limit{pool="local",instance="b"}', values: 8x80}
      - {series: 'slotbag_overdue_leases{pool="local",instance="a"}', values: 3x80}
      - {series: 'slotbag_overdue_leases{pool="local",instance="b"}', values: 3x80}

      - series: 'slotbag_host_silent_seconds{pool="db",instance="a",host="c",host_id="0c"}'
        values: 0+15x80
      - series: 'slotbag_host_silent_seconds{pool="db",instance="b",host="c",host_id="0c"}'
        values: 0+15x80
      - series: 'slotbag_host_silent_seconds{pool="db",instance="a",host="d",host_id="0d"}'
        values: 0+15x80
      - series: 'slotbag_host_silent_seconds{pool="db",instance="a",host="b",host_id="0b"}'
        values: 0x80
      - {series: 'slotbag_host_share{pool="db",instance="a",host="c",host_id="0c"}', values: 1x80}
      - {series: 'slotbag_host_share{pool="db",instance="b",host="c",host_id="0c"}', values: 1x80}
      - {series: 'slotbag_host_share{pool="db",instance="a",host="d",host_id="0d"}', values: 0x80}
      - {series: 'slotbag_host_share{pool="db",instance="a",host="b",host_id="0b"}', values: 4x80}

      - {series: 'slotbag_cluster_state{pool="db",state="joined"}', values: 1x80}
      - {series: 'slotbag_cluster_state{pool="db",state="refused"}', values: 0x80}
      - {series: 'slotbag_cluster_state{pool="db",state="no_program"}', values: 0x80}
      - {series: 'slotbag_cluster_state{pool="far",state="joined"}', values: 0x80}
      - {series: 'slotbag_cluster_state{pool="far",state="refused"}', values: 0x80}
      - {series: 'slotbag_cluster_state{pool="wrong",state="joined"}', values: 0x80}
      - {series: 'slotbag_cluster_state{pool="wrong",state="refused"}', values: 1x80}
      - {series: 'slotbag_cluster_state{pool="bare",state="joined"}', values: 0x80}
      - {series: 'slotbag_cluster_state{pool="bare",state="no_program"}', values: 1x80}
      - {series: 'slotbag_cluster_past_timeout{pool="far"}', values: 1x80}
      - {series: 'slotbag_cluster_past_timeout{pool="db"}', values: 0x80}
    alert_rule_test:
      - eval_time: 8m
        alertname: SlotbagLongLeases
        exp_alerts: &long_leases_of_db
          - exp_labels: {pool: db, severity: warning}
            exp_annotations: {summary: Half of pool db is held past leak_after; run slotbag doctor}
      - {eval_time: 20m, alertname: SlotbagLongLeases, exp_alerts: *long_leases_of_db}
      - {eval_time: 1m, alertname: SlotbagHostSilent, exp_alerts: []}
      - eval_time: 20m
        alertname: SlotbagHostSilent
        exp_alerts:
          - exp_labels: {pool: db, host: c, host_id: 0c, severity: warning}
            exp_annotations:
              summary: >-
                Host c is silent and has slots of pool db;
                if it is dead, run slotbag forget-host db 0c
      - eval_time: 20m
        alertname: SlotbagEtcdUnreachable
        exp_alerts:
          - exp_labels: {pool: far, severity: warning}
            exp_annotations: {summary: Pool far is out of touch with etcd; slotbag status says why}
      - eval_time: 20m
        alertname: SlotbagEtcdRefuses
        exp_alerts:
          - exp_labels: {pool: wrong, state: refused, severity: critical}
            exp_annotations:
              summary: Pool wrong is refused by its cluster; slotbag status says why
      - eval_time: 20m
        alertname: SlotbagClusterProgramMissing
        exp_alerts:
          - exp_labels: {pool: bare, state: no_program, severity: critical}
            exp_annotations: {summary: "Pool bare needs slotbag-cluster, which is not installed"}
      - eval_time: 20m
        alertname: SlotbagPastHostTimeout
        exp_alerts:
          - exp_labels: {pool: far, severity: critical}
            exp_annotations: {summary: "Pool far is past host_timeout, and lends nothing on this host"}

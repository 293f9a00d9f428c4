# promtool test rules deploy/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy cluster, beside a target that is not kvferry, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="k", instance="a"}', values: 1x30}
      - {series: 'up{job="other", instance="b"}', values: 0x30}
      - {series: 'kvferry_remote_prefill_ratio{job="k", instance="a"}', values: 0x30}
      - {series: 'kvferry_worker_alive{job="k", instance="a", worker="decode-0", role="decode"}', values: 1x30}
      - {series: 'kvferry_worker_alive{job="k", instance="c", worker="decode-0", role="decode"}', values: 0x30}
      - {series: 'kvferry_requests_total{job="k", outcome="completed"}', values: 0+100x30}
      - {series: 'kvferry_requests_total{job="k", outcome="failed"}', values: 0+1x30}
      - {series: 'kvferry_requests_total{job="k", outcome="aborted"}', values: 0+50x30}
      - {series: 'kvferry_good_requests_total{job="k"}', values: 0+95x30}
      - {series: 'kvferry_prefill_fallbacks_total{job="k"}', values: 0+1x30}
      - {series: 'kvferry_queue_seconds_bucket{job="k", le="10.0"}', values: 0+99x30}
      - {series: 'kvferry_queue_seconds_bucket{job="k", le="+Inf"}', values: 0+100x30}
      - {series: 'kvferry_kv_transfers_total{job="k", status="ok"}', values: 0+100x30}
      - {series: 'kvferry_kv_transfers_total{job="k", status="bad_checksum"}', values: 3x30}
      - {series: 'kvferry_ledger_lost_records_total{job="k"}', values: 0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}

  - name: a sick cluster raises the alerts on requests
    interval: 1m
    input_series:
      - {series: 'kvferry_requests_total{job="k", outcome="completed"}', values: 0+90x30}
      - {series: 'kvferry_requests_total{job="k", outcome="failed"}', values: 0+10x30}
      - {series: 'kvferry_good_requests_total{job="k"}', values: 0+45x30}
      - {series: 'kvferry_prefill_fallbacks_total{job="k"}', values: 0+30x30}
      - {series: 'kvferry_queue_seconds_bucket{job="k", le="10.0"}', values: 0+50x30}
      - {series: 'kvferry_queue_seconds_bucket{job="k", le="25.0"}', values: 0+100x30}
      - {series: 'kvferry_queue_seconds_bucket{job="k", le="+Inf"}', values: 0+100x30}
      - {series: 'kvferry_kv_transfers_total{job="k", status="bad_checksum"}', values: 0x20 1x10}
      - {series: 'kvferry_ledger_lost_records_total{job="k"}', values: 0x22 4x8}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="KvferryRequestsFailing"}', value: 1}
          - {labels: '{alertname="KvferryLatencyGoalMissed"}', value: 1}
          - {labels: '{alertname="KvferryQueueBacklog"}', value: 1}
          - {labels: '{alertname="KvferryPrefillFallbacks"}', value: 1}
          - {labels: '{alertname="KvferryCorruptTransfers"}', value: 1}
          - {labels: '{alertname="KvferryLedgerLosingRecords"}', value: 1}

  - name: processes that stay down raise alerts, but not at once
    interval: 1m
    input_series:
      - {series: 'up{job="k", instance="a"}', values: 1x9 0x20}
      - {series: 'kvferry_remote_prefill_ratio{job="k", instance="a"}', values: 0x9 stale}
      - {series: 'kvferry_worker_alive{job="k", instance="c", worker="decode-0", role="decode"}', values: 1x9 0x20}
      - {series: 'kvferry_worker_alive{job="k", instance="c", worker="prefill-0", role="prefill"}', values: 1x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 10m, exp_samples: []}
      - expr: count by (alertname, worker) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryGatewayDown"}', value: 1}
          - {labels: '{alertname="KvferryNoDecodeWorker"}', value: 1}
          - {labels: '{alertname="KvferryWorkerDown", worker="decode-0"}', value: 1}

  - name: only large, slow transfers to or from a GPU are a fallback
    interval: 1m
    input_series:
      # 200 GB/s until minute 15, then 0.6
      - {series: 'kvferry_kv_transfer_bytes_total{job="k", instance="a", transport="UCX", source_tier="gpu", destination_tier="gpu"}', values: 0+6000000000x40}
      - {series: 'kvferry_kv_link_seconds_total{job="k", instance="a", transport="UCX", source_tier="gpu", destination_tier="gpu"}', values: 0+0.03x15 10.45+10x24}
      - {series: 'kvferry_kv_link_transfers_total{job="k", instance="a", transport="UCX", source_tier="gpu", destination_tier="gpu"}', values: 0+100x40}
      # slow, in transfers of 100 kB
      - {series: 'kvferry_kv_transfer_bytes_total{job="k", instance="a", transport="UCX", source_tier="host", destination_tier="gpu"}', values: 0+10000000x40}
      - {series: 'kvferry_kv_link_seconds_total{job="k", instance="a", transport="UCX", source_tier="host", destination_tier="gpu"}', values: 0+0.1x40}
      - {series: 'kvferry_kv_link_transfers_total{job="k", instance="a", transport="UCX", source_tier="host", destination_tier="gpu"}', values: 0+100x40}
      # a disk
      - {series: 'kvferry_kv_transfer_bytes_total{job="k", instance="a", transport="POSIX", source_tier="disk", destination_tier="host"}', values: 0+6000000000x40}
      - {series: 'kvferry_kv_link_seconds_total{job="k", instance="a", transport="POSIX", source_tier="disk", destination_tier="host"}', values: 0+10x40}
      - {series: 'kvferry_kv_link_transfers_total{job="k", instance="a", transport="POSIX", source_tier="disk", destination_tier="host"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: KvferrySlowTransport, eval_time: 15m, exp_alerts: []}
      - alertname: KvferrySlowTransport
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, transport: UCX, source_tier: gpu, destination_tier: gpu}
            exp_annotations:
              summary: UCX moves KV from gpu to gpu at 600MB/s, so it has fallen back to a slow path. Run kvferry doctor.

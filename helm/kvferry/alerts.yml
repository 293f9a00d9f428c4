# No rule names a job, so each cluster that Prometheus scrapes gets alerts of its own.
# Every gateway repeats the workers' series: take the maximum over gateways before any sum.
groups:
  - name: kvferry
    rules:
      - alert: KvferryGatewayDown
        expr: up == 0 and on (job, instance) last_over_time(kvferry_remote_prefill_ratio[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: KvferryNoDecodeWorker
        expr: max by (job) (kvferry_worker_alive{role="decode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No decode worker is running, so every request is refused.

      - alert: KvferryWorkerDown
        expr: max by (job, worker) (kvferry_worker_alive) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has not come back. The server's log says why."

      - alert: KvferryRequestsFailing
        expr: |
          sum by (job) (rate(kvferry_requests_total{outcome="failed"}[5m]))
            / sum by (job) (rate(kvferry_requests_total{outcome=~"failed|completed"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: KvferryLatencyGoalMissed
        expr: |
          sum by (job) (rate(kvferry_good_requests_total[10m]))
            / sum by (job) (rate(kvferry_requests_total{outcome="completed"}[10m])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of requests meet the latency goals."

      - alert: KvferryQueueBacklog
        expr: histogram_quantile(0.9, sum by (job, le) (rate(kvferry_queue_seconds_bucket[5m]))) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A tenth of sequences queue for over 10 s. Add workers or KV memory.

      # UCX's slow paths to and from a GPU move 0.3 to 1 GB/s, and its fast ones over 4.
      # Small transfers are bound by latency on any path, so only links that average 4 MiB each count.
      - alert: KvferrySlowTransport
        expr: |
          (
            sum without (instance, pod) (rate(kvferry_kv_transfer_bytes_total[10m]))
              / sum without (instance, pod) (rate(kvferry_kv_link_seconds_total[10m])) < 2e9
          ) and (
            sum without (instance, pod) (rate(kvferry_kv_transfer_bytes_total[10m]))
              / sum without (instance, pod) (
                rate(kvferry_kv_link_transfers_total{source_tier="gpu"}[10m])
                  or rate(kvferry_kv_link_transfers_total{destination_tier="gpu"}[10m])
              ) >= 4 * 2^20
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.transport }} moves KV from {{ $labels.source_tier }} to {{ $labels.destination_tier }}
            at {{ $value | humanize }}B/s, so it has fallen back to a slow path. Run kvferry doctor.

      - alert: KvferryCorruptTransfers
        expr: sum by (job, status) (increase(kvferry_kv_transfers_total{status=~"bad_checksum|wrong_identity"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "KV failed its check ({{ $labels.status }}) and was computed again. Suspect memory, disk or network."

      - alert: KvferryPrefillFallbacks
        expr: |
          sum by (job) (rate(kvferry_prefill_fallbacks_total[10m]))
            / sum by (job) (rate(kvferry_requests_total{outcome="completed"}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Remote prefills are being given up. The receipts' fallbacks say why.

      - alert: KvferryLedgerLosingRecords
        expr: sum by (job) (increase(kvferry_ledger_lost_records_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The ledger cannot be written, so bills will be incomplete. Check the disk of --data-dir.

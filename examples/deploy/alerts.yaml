# Prometheus alert rules. Name this file under `rule_files`.
groups:
  - name: kvtier
    rules:
      - alert: KvtierDiskSetAside
        # Between tries the state is briefly "opening", or "ready" until the next error.
        expr: avg_over_time(vllm:kvtier_disk_state{state="aside"}[10m]) > 0.5
        labels: {severity: warning}
        annotations:
          summary: The disk tier of {{ $labels.instance }} keeps failing, and serves nothing.
          description: The engine's log gives the error after "the disk tier is set aside".
      - alert: KvtierRemoteSetAside
        expr: avg_over_time(vllm:kvtier_remote_state{state="aside"}[10m]) > 0.5
        labels: {severity: warning}
        annotations:
          summary: The remote tier of {{ $labels.instance }} keeps failing, and serves nothing.
          description: The engine's log gives the error after "the remote tier is set aside".
      - alert: KvtierErasureOverdue
        expr: vllm:kvtier_erasure_overdue_seconds > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} may keep blocks that are purged, or past max_age_s."
          description: It keeps trying. Its log names the place that cannot be erased, and why.
      - alert: KvtierBoardUnreachable
        expr: increase(vllm:kvtier_faults_total{kind="board"}[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} may not hear of purges."
          description: It cannot read or write the board of its folder, bucket or pool.
      - alert: KvtierDiskFull
        expr: increase(vllm:kvtier_faults_total{kind="disk_full"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The disk tier of {{ $labels.instance }} cannot grow to its disk_size.
          description: Free some space, or lower disk_size.
      - alert: KvtierDamagedRecords
        expr: increase(vllm:kvtier_faults_total{kind="checksum"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Records on the disk of {{ $labels.instance }} failed their checksums.
          description: They were recomputed. Run `kvtier store verify`, and look at the drive.
      - alert: KvtierEngineFault
        expr: increase(vllm:kvtier_faults_total{kind=~"internal|device_copy|host_memory"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} had a fault of kind {{ $labels.kind }}."
          description: The engine still serves, with fewer hits. Its log has the cause.
      - alert: KvtierPlainCopies
        expr: vllm:kvtier_copy_paths{path="plain"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} moves blocks with slow plain torch copies."
          description: Unless copy_path asks for them, the log gives the cause at start-up.
      - alert: KvtierRayFlusherFailing
        expr: increase(vllm:kvtier_faults_total{kind="flusher"}[10m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Threads flush for {{ $labels.instance }}, since its Ray actors do not stay up.
          description: The engine's log gives the reason after "flushes in a thread".
      - alert: KvtierBlocksNotFlushed
        expr: rate(vllm:kvtier_dropped_blocks_total{reason="not_flushed"}[10m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Blocks leave {{ $labels.instance }} before they reach its disk.
          description: The drive is too slow for this traffic, or disk_write_limit is used up.
      - alert: KvtierUploadsPaused
        expr: avg_over_time(vllm:kvtier_remote_paused[10m]) > 0.5
        labels: {severity: warning}
        annotations:
          summary: Uploads from {{ $labels.instance }} wait for room in the bucket.
          description: Its collector is failing, or is listing a large bucket for the first time.
      - alert: KvtierHostRefusesBlocks
        expr: >-
          rate(vllm:kvtier_dropped_blocks_total{reason="host_refused"}[10m])
          > ignoring (reason, tier) rate(vllm:kvtier_stored_blocks_total{tier="cpu"}[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The host tier of {{ $labels.instance }} refuses most new blocks.
          description: What it holds outranks them. See priority_share and tenant_share.
      - alert: KvtierDiskRefusesBlocks
        expr: >-
          rate(vllm:kvtier_dropped_blocks_total{reason="disk_refused"}[10m])
          > ignoring (reason, tier) rate(vllm:kvtier_stored_blocks_total{tier="disk"}[10m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk tier of {{ $labels.instance }} refuses most new blocks.
          description: What it holds outranks them, or the drive is full. See priority_share.
      - alert: KvtierPoolFailing
        expr: increase(vllm:kvtier_faults_total{kind=~"pool|peer"}[10m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its pool or its peers."
          description: It computes what they could have lent. Its log has the cause.

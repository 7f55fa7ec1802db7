# The interface of release 0.1.0, captured from it. Later releases may add to it and change nothing.
# Never regenerate this file, and never change or remove a line. What a release adds is appended.
# A fact that starts with "requires" is a demand on the user: it may go, but no new one may come.

# Functions of the package.
python:
  capture_expired_timers:
  - expired_timers at position 1
  - expired_timers by keyword
  - requires expired_timers
  - requires run_id
  - run_id at position 0
  - run_id by keyword
  collector: []
  phase:
  - name at position 0
  - name by keyword
  - requires name
  - timeout at position 1
  - timeout by keyword
  - timeout defaults to None
  register_source:
  - function at position 1
  - function by keyword
  - name at position 0
  - name by keyword
  - requires function
  - requires name
  start:
  - entry_reads by keyword
  - entry_reads defaults to None
  - incident_bytes by keyword
  - incident_bytes defaults to None
  - incident_dir by keyword
  - incident_dir defaults to None
  - incident_every by keyword
  - incident_every defaults to None
  - incident_keep by keyword
  - incident_keep defaults to None
  - linger by keyword
  - linger defaults to None
  - listen by keyword
  - listen defaults to None
  - nccl_entries by keyword
  - nccl_entries defaults to None
  - run by keyword
  - run defaults to None
  - runtime_dir by keyword
  - runtime_dir defaults to None
  - spawn_agent by keyword
  - spawn_agent defaults to None
  - stuck_after by keyword
  - stuck_after defaults to None
  - targets_dir by keyword
  - targets_dir defaults to None
  - tls_ca_file by keyword
  - tls_ca_file defaults to None
  - tls_cert_file by keyword
  - tls_cert_file defaults to None
  - tls_key_file by keyword
  - tls_key_file defaults to None
  - token_file by keyword
  - token_file defaults to None
  step: []

# Commands, with their arguments and flags.
commands:
  rankwatch:
  - --version
  rankwatch run:
  - --entry-reads VALUE
  - --incident-bytes VALUE
  - --incident-dir VALUE
  - --incident-every VALUE
  - --incident-keep VALUE
  - --linger VALUE
  - --listen VALUE
  - --nccl-entries VALUE
  - --no-spawn-agent
  - --run VALUE
  - --runtime-dir VALUE
  - --spawn-agent
  - --stuck-after VALUE
  - --targets-dir VALUE
  - --tls-ca-file VALUE
  - --tls-cert-file VALUE
  - --tls-key-file VALUE
  - --token-file VALUE
  - argument 0
  - argument 0 may be repeated
  - requires argument 0
  rankwatch agent:
  - --entry-reads VALUE
  - --incident-bytes VALUE
  - --incident-dir VALUE
  - --incident-every VALUE
  - --incident-keep VALUE
  - --linger VALUE
  - --listen VALUE
  - --nccl-entries VALUE
  - --run VALUE
  - --runtime-dir VALUE
  - --stuck-after VALUE
  - --targets-dir VALUE
  - --tls-ca-file VALUE
  - --tls-cert-file VALUE
  - --tls-key-file VALUE
  - --token-file VALUE
  rankwatch diagnose:
  - --json
  - --run VALUE
  - --tables
  - --tls-ca-file VALUE
  - --token-file VALUE
  - argument 0
  - argument 0 may be repeated
  - requires argument 0
  rankwatch stacks:
  - --json
  - --native
  - --rank VALUE
  - --run VALUE
  - --subprocesses
  - --tls-ca-file VALUE
  - --token-file VALUE
  - argument 0
  - requires argument 0
  rankwatch timeline:
  - --out VALUE
  - --run VALUE
  - --tls-ca-file VALUE
  - --token-file VALUE
  - argument 0
  - argument 0 may be repeated
  - requires --out
  - requires argument 0
  rankwatch doctor:
  - --incident-dir VALUE
  - --json
  - --listen VALUE
  - --run VALUE
  - --runtime-dir VALUE
  - --targets-dir VALUE
  - --tls-ca-file VALUE
  - --token-file VALUE
  - argument 0
  rankwatch generate:
  - --agent-base VALUE
  - --dashboard-base VALUE
  - --label VALUE
  - --label may be repeated
  - --out VALUE
  - --runbook-base VALUE
  - --selector VALUE
  - --selector may be repeated
  - --severity VALUE
  - --severity may be repeated
  - requires --out
  rankwatch demo:
  - --fault VALUE
  - --hold VALUE

# Each is a flag, a RANKWATCH_* variable and a keyword of start(). `written` is what the journal then
# says, and DIR stands for a folder of the test.
options:
  run: {given: llm, written: llm}
  stuck_after: {given: 1m30s, written: 90.0}
  linger: {given: '0', written: 0.0}
  token_file: {given: DIR/token, written: DIR/token}
  incident_dir: {given: DIR/saved, written: DIR/saved}
  incident_every: {given: 2h, written: 7200.0}
  incident_keep: {given: '7', written: 7}
  incident_bytes: {given: 500MB, written: 524288000}
  targets_dir: {given: DIR/targets, written: DIR/targets}
  nccl_entries: {given: 'off', written: 'off'}
  entry_reads: {given: 'on', written: 'on'}

# The JSON that commands print.
output:
  rankwatch diagnose --json --tables:
  - cannot_heal is boolean
  - cause is string
  - culprits is array
  - culprits[] is object
  - culprits[].cause is string
  - culprits[].evidence is string
  - culprits[].group is string
  - culprits[].host
  - culprits[].op is string
  - culprits[].phase
  - culprits[].rank is number
  - culprits[].seq is number
  - culprits[].shapes is string
  - culprits[].site is string
  - culprits[].tie is boolean
  - culprits[].waiters is string
  - format is number
  - no_data is array
  - notes is array
  - status is string
  - stragglers is array
  - summary is string
  - suspects is array
  - tables is object
  - tables.calls is array
  - tables.calls[] is object
  - tables.calls[].group is string
  - tables.calls[].op is string
  - tables.calls[].ranks is string
  - tables.calls[].seq is number
  - tables.calls[].shapes is string
  - tables.calls[].site is string
  - tables.calls[].state is string
  - tables.collectives is array
  - tables.collectives[] is object
  - tables.collectives[].absent is string
  - tables.collectives[].finished is string
  - tables.collectives[].group is string
  - tables.collectives[].op is string
  - tables.collectives[].pending is string
  - tables.collectives[].seq is number
  - tables.groups is array
  - tables.groups[] is object
  - tables.groups[].backend is string
  - tables.groups[].desc is string
  - tables.groups[].group is string
  - tables.groups[].members is string
  - tables.groups[].size is number
  - tables.memberships is array
  - tables.memberships[] is object
  - tables.memberships[].group is string
  - tables.memberships[].ranks is string
  - the whole is object
  - victims is array
  - victims[] is number
  - waits is array
  - waits[] is object
  - waits[].awaited is string
  - waits[].group is string
  - waits[].op is string
  - waits[].seq is number
  - waits[].text is string
  - waits[].waiters is string
  - warnings is array
  - will_restart is boolean

# The same, for commands that ask an agent.
live output:
  rankwatch doctor --json URL:
  - '[] is object'
  - '[].detail is string'
  - '[].fix'
  - '[].name is string'
  - '[].result is string'
  - the whole is array
  rankwatch stacks --json URL:
  - errors is object
  - merged is array
  - merged[] is object
  - merged[].frames is array
  - merged[].frames[] is object
  - merged[].frames[].filename is string
  - merged[].frames[].line is number
  - merged[].frames[].name is string
  - merged[].holds_gil is array
  - merged[].is_main is boolean
  - merged[].ranks is array
  - merged[].ranks[] is number
  - merged[].thread is string
  - no_data is array
  - ranks is object
  - ranks.* is object
  - ranks.*.note
  - ranks.*.source is string
  - ranks.*.threads is array
  - ranks.*.threads[] is object
  - ranks.*.threads[].frames is array
  - ranks.*.threads[].frames[] is object
  - ranks.*.threads[].frames[].filename is string
  - ranks.*.threads[].frames[].line is number
  - ranks.*.threads[].frames[].name is string
  - ranks.*.threads[].owns_gil
  - ranks.*.threads[].pid
  - ranks.*.threads[].thread_id is number
  - ranks.*.threads[].thread_name is string
  - run is string
  - the whole is object

# Values in the verdict. verdict.json has all its fields.
verdict:
  status: [healthy, stuck, failed, unknown]
  cause: [absent, gil, frozen, dead, unreachable, mismatch, deadlock, device, init, network, idle]

# HTTP routes and their methods.
routes:
  /: [GET, HEAD]
  /metrics: [GET, HEAD]
  /-/healthy: [GET, HEAD]
  /health: [GET, HEAD]
  /diagnosis: [GET, HEAD]
  /runbooks/ALERT: [GET, HEAD]
  /trace: [GET, HEAD]
  /stacks: [GET, HEAD]
  /wait-counters: [GET, HEAD]
  /profile: [GET, HEAD]
  /store: [GET, HEAD]
  /sources: [GET, HEAD]
  /sources/NAME: [GET, HEAD]
  /incidents: [GET, HEAD, POST]
  /incidents/ID: [GET, HEAD]
  /incidents/ID/FILE: [GET, HEAD]
  /doctor: [GET, HEAD]
  /peer/VERB: [POST]

# Queries that each route accepts.
queries:
  /: [run=llm, login=1]
  /metrics: [run=llm, rank=3, 'rank=0-7,16']
  /health: [run=llm, rank=3, 'rank=0-7,16']
  /diagnosis: [run=llm, rank=3, 'rank=0-7,16']
  /trace: [run=llm, rank=3, 'rank=0-7,16', format=json, format=pickle, format=tar, format=perfetto]
  /stacks: [run=llm, rank=3, 'rank=0-7,16', format=text, format=json, native=1, subprocesses=1]
  /wait-counters: [run=llm, rank=3, 'rank=0-7,16', format=json]
  /profile: [run=llm, rank=3, 'rank=0-7,16', format=perfetto, seconds=0.5]
  /store: [run=llm, format=json, prefix=rankwatch, offset=1, limit=10]
  /sources: [run=llm, rank=3, 'rank=0-7,16', format=json]
  /sources/NAME: [run=llm, rank=3, 'rank=0-7,16', format=json]
  /incidents: [run=llm]
  /incidents/ID: [run=llm]
  /incidents/ID/FILE: [run=llm]
  /doctor: [run=llm]

# Replies about a hung job. `*` stands for a rank or another name that is data.
replies:
  GET /:
  - status 200
  - type text/html
  GET /metrics:
  - status 200
  - type text/plain
  GET /-/healthy:
  - status 200
  - type text/plain
  GET /health:
  - errors is object
  - healthy is boolean
  - no_data is array
  - status 200
  - the whole is object
  - type application/json
  - workers is array
  - workers[] is object
  - workers[].detail is string
  - workers[].healthy is boolean
  - workers[].host is string
  - workers[].rank is number
  - workers[].reason
  - workers[].run is string
  - workers[].state is string
  GET /diagnosis:
  - cannot_heal is boolean
  - cause is string
  - culprits is array
  - culprits[] is object
  - culprits[].cause is string
  - culprits[].evidence is string
  - culprits[].group is string
  - culprits[].host is string
  - culprits[].op is string
  - culprits[].phase
  - culprits[].rank is number
  - culprits[].seq is number
  - culprits[].shapes is string
  - culprits[].site is string
  - culprits[].tie is boolean
  - culprits[].waiters is string
  - format is number
  - no_data is array
  - notes is array
  - status 200
  - status is string
  - stragglers is array
  - summary is string
  - suspects is array
  - the whole is object
  - type application/json
  - victims is array
  - victims[] is number
  - waits is array
  - waits[] is object
  - waits[].awaited is string
  - waits[].group is string
  - waits[].op is string
  - waits[].seq is number
  - waits[].text is string
  - waits[].waiters is string
  - will_restart is boolean
  GET /runbooks/TorchRankCulprit:
  - status 200
  - type text/plain
  GET /trace:
  - errors is object
  - no_data is array
  - ranks is object
  - ranks.* is object
  - ranks.*.entries is array
  - ranks.*.entries[] is object
  - ranks.*.entries[].frames is array
  - ranks.*.entries[].frames[] is object
  - ranks.*.entries[].frames[].filename is string
  - ranks.*.entries[].frames[].line is number
  - ranks.*.entries[].frames[].name is string
  - ranks.*.pg_config is object
  - ranks.*.pg_config.* is object
  - ranks.*.pg_config.*.desc is string
  - ranks.*.pg_config.*.name is string
  - ranks.*.pg_config.*.ranks is string
  - ranks.*.pg_status is object
  - ranks.*.rankwatch is object
  - ranks.*.rankwatch.backends is array
  - ranks.*.rankwatch.backends[] is string
  - ranks.*.rankwatch.complete is boolean
  - ranks.*.rankwatch.frames is boolean
  - ranks.*.rankwatch.missing is object
  - ranks.*.rankwatch.rank is number
  - ranks.*.rankwatch.run is string
  - ranks.*.version is string
  - run is string
  - status 200
  - the whole is object
  - type application/json
  GET /trace?rank=0:
  - entries is array
  - entries[] is object
  - entries[].frames is array
  - entries[].frames[] is object
  - entries[].frames[].filename is string
  - entries[].frames[].line is number
  - entries[].frames[].name is string
  - pg_config is object
  - pg_config.* is object
  - pg_config.*.desc is string
  - pg_config.*.name is string
  - pg_config.*.ranks is string
  - pg_status is object
  - rankwatch is object
  - rankwatch.backends is array
  - rankwatch.backends[] is string
  - rankwatch.complete is boolean
  - rankwatch.frames is boolean
  - rankwatch.missing is object
  - rankwatch.rank is number
  - rankwatch.run is string
  - status 200
  - the whole is object
  - type application/json
  - version is string
  GET /trace?rank=1&format=pickle:
  - status 200
  - type application/octet-stream
  GET /trace?format=tar:
  - status 200
  - type application/octet-stream
  GET /trace?format=perfetto:
  - baseTimeNanoseconds is number
  - displayTimeUnit is string
  - status 200
  - the whole is object
  - traceEvents is array
  - traceEvents[] is object
  - traceEvents[].args is object
  - traceEvents[].args.name is string
  - traceEvents[].args.seq is number
  - traceEvents[].args.shapes is string
  - traceEvents[].args.site is string
  - traceEvents[].args.sort_index is number
  - traceEvents[].cat is string
  - traceEvents[].dur is number
  - traceEvents[].name is string
  - traceEvents[].ph is string
  - traceEvents[].pid is number
  - traceEvents[].tid is number
  - traceEvents[].ts is number
  - type application/octet-stream
  GET /stacks:
  - status 200
  - type text/plain
  GET /stacks?format=json:
  - errors is object
  - merged is array
  - merged[] is object
  - merged[].frames is array
  - merged[].frames[] is object
  - merged[].frames[].filename is string
  - merged[].frames[].line is number
  - merged[].frames[].name is string
  - merged[].holds_gil is array
  - merged[].is_main is boolean
  - merged[].ranks is array
  - merged[].ranks[] is number
  - merged[].thread is string
  - no_data is array
  - ranks is object
  - ranks.* is object
  - ranks.*.note
  - ranks.*.source is string
  - ranks.*.threads is array
  - ranks.*.threads[] is object
  - ranks.*.threads[].frames is array
  - ranks.*.threads[].frames[] is object
  - ranks.*.threads[].frames[].filename is string
  - ranks.*.threads[].frames[].line is number
  - ranks.*.threads[].frames[].name is string
  - ranks.*.threads[].owns_gil
  - ranks.*.threads[].pid
  - ranks.*.threads[].thread_id is number
  - ranks.*.threads[].thread_name is string
  - run is string
  - status 200
  - the whole is object
  - type application/json
  GET /wait-counters:
  - errors is object
  - no_data is array
  - ranks is object
  - ranks.* is object
  - ranks.*.* is object
  - ranks.*.*.active_count is number
  - ranks.*.*.max_time_us is number
  - ranks.*.*.total_calls is number
  - ranks.*.*.total_time_us is number
  - run is string
  - status 200
  - the whole is object
  - type application/json
  GET /store?limit=1:
  - keys is array
  - keys[] is object
  - keys[].key is string
  - keys[].size is number
  - keys[].value is string
  - next_offset is number
  - run is string
  - status 200
  - the whole is object
  - total is number
  - type application/json
  GET /sources:
  - run is string
  - sources is array
  - sources[] is string
  - status 200
  - the whole is object
  - type application/json
  GET /sources/loader:
  - errors is object
  - no_data is array
  - ranks is object
  - ranks.* is object
  - ranks.*.shard is number
  - run is string
  - status 200
  - the whole is object
  - type application/json
  GET /incidents:
  - incidents is array
  - incidents[] is object
  - incidents[].bytes is number
  - incidents[].complete is boolean
  - incidents[].created is string
  - incidents[].files is array
  - incidents[].files[] is string
  - incidents[].id is string
  - incidents[].path is string
  - incidents[].run is string
  - incidents[].summary is string
  - incidents[].trigger is string
  - incidents[].url is string
  - status 200
  - the whole is object
  - type application/json
  GET /incidents/ID:
  - status 200
  - type application/octet-stream
  GET /incidents/ID/incident.json:
  - complete is boolean
  - created is string
  - expired is object
  - format is number
  - host is string
  - id is string
  - missing is object
  - rankwatch is string
  - run is string
  - status 200
  - summary is string
  - the whole is object
  - trigger is string
  - type application/octet-stream
  GET /doctor:
  - '[] is object'
  - '[].detail is string'
  - '[].fix'
  - '[].name is string'
  - '[].result is string'
  - status 200
  - the whole is array
  - type application/json
  POST /incidents:
  - bytes is number
  - complete is boolean
  - created is string
  - files is array
  - files[] is string
  - id is string
  - path is string
  - run is string
  - status 201
  - summary is string
  - the whole is object
  - trigger is string
  - type application/json
  - url is string

# Types and labels.
metrics:
  torch_worker_info: [gauge, label attempt, label gpu_uuid, label host, label local_rank, label rank, label run, label torch_version]
  torch_worker_healthy: [gauge, label rank, label run]
  torch_worker_state: [gauge, label rank, label run, label state]
  torch_worker_current_state: [gauge, label rank, label run, label state]
  torch_worker_unhealthy_seconds: [gauge, label rank, label reason, label run]
  torch_worker_last_progress_seconds: [gauge, label rank, label run]
  torch_worker_rendezvous_seconds: [gauge, label rank, label run]
  torch_worker_steps_total: [counter, label rank, label run]
  torch_worker_step_seconds: [gauge, label rank, label run]
  torch_worker_steps_per_second: [gauge, label rank, label run]
  torch_worker_straggler_score: [gauge, label rank, label run]
  torch_worker_phase: [gauge, label phase, label rank, label run, label source]
  torch_worker_phase_remaining_seconds: [gauge, label phase, label rank, label run, label source]
  torch_worker_paused: [gauge, label rank, label run]
  torch_worker_deadlines_expired_total: [counter, label rank, label run, label scope, label source]
  torch_wait_active: [gauge, label counter, label rank, label run]
  torch_wait_calls_total: [counter, label counter, label rank, label run]
  torch_wait_seconds_total: [counter, label counter, label rank, label run]
  torch_wait_max_seconds: [gauge, label counter, label rank, label run]
  torch_collectives_in_flight: [gauge, label group, label rank, label run]
  torch_collectives_completed_total: [counter, label group, label rank, label run]
  torch_collective_oldest_in_flight_seconds: [gauge, label group, label rank, label run]
  torch_collective_timeout_seconds: [gauge, label group, label rank, label run]
  torch_host_collective_oldest_seconds: [gauge, label group, label run]
  torch_host_collective_stalled_seconds: [gauge, label group, label run]
  torch_host_collective_time_left_seconds: [gauge, label backend, label group, label run]
  torch_host_collectives_in_flight: [gauge, label group, label run]
  torch_collective_wait_seconds_total: [counter, label group, label rank, label run]
  torch_collective_ops_total: [counter, label op, label rank, label run]
  torch_collective_bytes_total: [counter, label op, label rank, label run]
  torch_collective_ops_missed_total: [counter, label rank, label run]
  torch_collective_duration_seconds: [histogram, label op, label run]
  torch_process_group_info: [gauge, label backend, label desc, label group, label rank, label run, label size]
  torch_job_culprit_info: [gauge, label cause, label group, label host, label op, label rank, label run, label site]
  torch_job_suspect_info: [gauge, label cause, label group, label host, label op, label rank, label run, label site]
  torch_job_verdict_info: [gauge, label cause, label run, label status, label summary]
  rankwatch_collector_supported: [gauge, label collector, label rank, label run]
  rankwatch_collector_success: [gauge, label collector, label rank, label run]
  rankwatch_collector_duration_seconds: [gauge, label collector, label rank, label run]
  rankwatch_collector_dropped: [gauge, label collector, label rank, label run]
  rankwatch_stuck_after_seconds: [gauge, label run]
  rankwatch_group_stuck_after_seconds: [gauge, label group, label run]
  rankwatch_incidents_total: [counter, label run, label trigger]
  rankwatch_run_live_workers: [gauge, label run]
  rankwatch_live_workers: [gauge]
  rankwatch_build_info: [gauge, label version]

# Values of the labels `state` and `reason`.
label values:
  states: [exited, failed, frozen, gil, idle, initializing, running, stuck]
  reasons: [aborted, backend, dead, frozen, gil, overdue, restarting, vanished]

# Those metrics that any hung job shows, and that are therefore also checked on a real scrape.
scrape:
  metrics of a hung job:
  - rankwatch_build_info
  - rankwatch_collector_duration_seconds
  - rankwatch_collector_success
  - rankwatch_collector_supported
  - rankwatch_incidents_total
  - rankwatch_live_workers
  - rankwatch_run_live_workers
  - rankwatch_stuck_after_seconds
  - torch_collective_oldest_in_flight_seconds
  - torch_collective_timeout_seconds
  - torch_collectives_completed_total
  - torch_collectives_in_flight
  - torch_host_collective_oldest_seconds
  - torch_host_collective_stalled_seconds
  - torch_host_collective_time_left_seconds
  - torch_host_collectives_in_flight
  - torch_job_culprit_info
  - torch_job_verdict_info
  - torch_process_group_info
  - torch_wait_active
  - torch_wait_calls_total
  - torch_wait_max_seconds
  - torch_worker_current_state
  - torch_worker_healthy
  - torch_worker_info
  - torch_worker_last_progress_seconds
  - torch_worker_state
  - torch_worker_steps_total

# Alerts, with their severities and annotations.
alerts:
  TorchRankCulprit: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity critical]
  TorchCollectiveStuck: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity critical]
  TorchCollectiveNearTimeout: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity critical]
  TorchInitStuck: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity critical]
  TorchWorkerUnhealthy: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity critical, severity warning]
  TorchJobPaused: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity warning]
  TorchJobIdle: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity warning]
  TorchStraggler: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity warning]
  RankwatchAgentDown: [annotation description, annotation runbook_url, annotation summary, is an alert, severity warning]
  RankwatchBlind: [annotation description, annotation runbook_url, annotation stacks, annotation status_url, annotation summary, annotation trace, is an alert, severity warning]

# What else `rankwatch generate` writes.
generated:
  files:
  - alerts/alertmanager.example.yml
  - alerts/rankwatch.rules.yml
  - alerts/rankwatch.tests.yml
  - alerts/runbooks/RankwatchAgentDown.md
  - alerts/runbooks/RankwatchBlind.md
  - alerts/runbooks/TorchCollectiveNearTimeout.md
  - alerts/runbooks/TorchCollectiveStuck.md
  - alerts/runbooks/TorchInitStuck.md
  - alerts/runbooks/TorchJobIdle.md
  - alerts/runbooks/TorchJobPaused.md
  - alerts/runbooks/TorchRankCulprit.md
  - alerts/runbooks/TorchStraggler.md
  - alerts/runbooks/TorchWorkerUnhealthy.md
  - dashboards/provisioning.yml
  - dashboards/rankwatch-fleet.json
  - dashboards/rankwatch-job.json
  - dashboards/rankwatch-rank.json
  dashboard uids:
  - rankwatch-fleet
  - rankwatch-job
  - rankwatch-rank
  recorded series:
  - group:torch_collective_oldest_in_flight_seconds:max
  - group:torch_collective_wait_seconds:avg_irate
  - group:torch_collectives_completed:avg_irate
  - group:torch_collectives_in_flight:sum
  - group:torch_process_group_info:max
  - host_role:torch_job_blame_start:timestamp
  - instance:torch_collective_stuck_seconds:max
  - instance:torch_worker_rendezvous_stuck_seconds:max
  - instance_group:torch_collective_stalled_seconds:max
  - instance_group:torch_collective_time_left_seconds:min
  - instance_group:torch_collective_waiting_seconds:max
  - rank:torch_worker_paused:max
  - rank:torch_worker_straggler_score:nonzero
  - rank:torch_worker_straggler_score:topk
  - rank_cause:torch_job_blame:timestamp
  - rank_cause:torch_job_culprit:max
  - rank_cause:torch_job_culprit_unexcused:max
  - rank_group:torch_collective_waiting_seconds:max
  - rank_host:torch_worker_straggler_rank_hours:ratio
  - rank_reason:torch_worker_failed_seconds:last5m
  - rank_reason:torch_worker_unhealthy_too_long_seconds:max
  - rank_state:torch_worker_concern:topk
  - run:rankwatch_stuck_after_seconds:min
  - run:torch_collective_bytes:rate5m
  - run:torch_collective_near_timeout_seconds:min
  - run:torch_collective_time_left_seconds:min
  - run:torch_job_paused:max
  - run:torch_job_status:code
  - run:torch_job_verdict:max
  - run:torch_worker_info:count
  - run:torch_worker_steps_per_second:avg
  - run:torch_worker_straggler_score:max
  - run_state:torch_worker_state:count
  - run_summary:torch_job_status:timestamp

# The Helm chart's values.
chart:
  the whole: [accepts object, requires known keys]
  global: [accepts object]
  enabled: [accepts boolean]
  commonLabels: [accepts object, 'defaults to {"release": "kube-prometheus-stack"}']
  commonLabels.*: [accepts boolean, accepts integer, accepts null, accepts string, requires maxLength 63, 'requires pattern "^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?$"']
  namespaces: [accepts array, 'defaults to []', requires uniqueItems true]
  namespaces[]: [accepts string, requires maxLength 63, 'requires pattern "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"']
  podSelector: [accepts object, 'defaults to {}', requires known keys]
  podSelector.matchLabels: [accepts object, requires minProperties 1]
  podSelector.matchLabels.*: [accepts boolean, accepts integer, accepts null, accepts string, requires maxLength 63, 'requires pattern "^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?$"']
  podSelector.matchExpressions: [accepts array, requires minItems 1]
  podSelector.matchExpressions[]: [accepts object, requires key key, requires key operator, requires known keys]
  podSelector.matchExpressions[].key: [accepts string, requires minLength 1]
  podSelector.matchExpressions[].operator: [accepts "DoesNotExist", accepts "Exists", accepts "In", accepts "NotIn", requires one of a list]
  podSelector.matchExpressions[].values: [accepts array]
  podSelector.matchExpressions[].values[]: [accepts string]
  port: [accepts integer, defaults to 29310, requires maximum 65535, requires minimum 1]
  podMonitor: [accepts object, requires known keys]
  podMonitor.enabled: [accepts boolean, defaults to true]
  podMonitor.interval: [accepts string, defaults to "15s", 'requires pattern "^(([1-9]|[1-5][0-9]|60)s|1m)$"']
  podMonitor.cluster: [accepts string, defaults to ""]
  podMonitor.scheme: [accepts "http", accepts "https", defaults to "http", requires one of a list]
  podMonitor.tlsConfig: [accepts object, 'defaults to {}']
  podMonitor.relabelings: [accepts array, 'defaults to []']
  podMonitor.relabelings[]: [accepts object]
  podMonitor.metricRelabelings: [accepts array, 'defaults to []']
  podMonitor.metricRelabelings[]: [accepts object]
  rules: [accepts object, requires known keys]
  rules.enabled: [accepts boolean, defaults to true]
  rules.interval: [accepts string, defaults to "", 'requires pattern "^(([1-9]|[1-5][0-9]|60)s|1m)?$"']
  dashboards: [accepts object, requires known keys]
  dashboards.enabled: [accepts boolean, defaults to true]
  dashboards.namespace: [accepts string, defaults to "", requires maxLength 63, 'requires pattern "^([a-z0-9]([a-z0-9-]*[a-z0-9])?)?$"']
  dashboards.labels: [accepts object, 'defaults to {"grafana_dashboard": "1"}']
  dashboards.labels.*: [accepts boolean, accepts integer, accepts null, accepts string, requires maxLength 63, 'requires pattern "^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?$"']
  dashboards.annotations: [accepts object, 'defaults to {}']
  dashboards.annotations.*: [accepts boolean, accepts integer, accepts null, accepts string]
  selector: [accepts string, defaults to ""]
  labels: [accepts object, 'defaults to {}', 'requires propertyNames {"pattern": "^_?[A-Za-z][A-Za-z0-9_]*$"}']
  labels.*: [accepts string, requires minLength 1]
  severities: [accepts object, 'defaults to {}']
  severities.*: [accepts string, 'requires pattern "^[A-Za-z0-9_.-]+$"']
  runbookBase: [accepts string, defaults to "", 'requires pattern "^(https?://[^\\s/?#`{}][^\\s?#`{}]*)?$"']
  dashboardBase: [accepts string, defaults to "", 'requires pattern "^(https?://[^\\s/?#`{}][^\\s?#`{}]*)?$"']
  agentBase: [accepts string, 'defaults to "http://{instance}"', 'requires pattern "^https?://([^\\s/?#`{}]|\\{instance\\})([^\\s?#`{}]|\\{instance\\})*$"']
  alertmanagerConfig: [accepts object, requires known keys]
  alertmanagerConfig.enabled: [accepts boolean, defaults to false]
  alertmanagerConfig.perNamespace: [accepts boolean, defaults to true]
  alertmanagerConfig.pages: [accepts object, 'defaults to {}', requires known keys]
  alertmanagerConfig.pages./^[a-z0-9]+Configs$/: [accepts array]
  alertmanagerConfig.pages./^[a-z0-9]+Configs$/[]: [accepts object]
  alertmanagerConfig.warnings: [accepts object, 'defaults to {}', requires known keys]
  alertmanagerConfig.warnings./^[a-z0-9]+Configs$/: [accepts array]
  alertmanagerConfig.warnings./^[a-z0-9]+Configs$/[]: [accepts object]
  token: [accepts object, requires known keys]
  token.enabled: [accepts boolean, defaults to false]
  token.value: [accepts string, defaults to "", 'requires pattern "^([!-~]([ -~]*[!-~])?\\n?)?$"']
  networkPolicy: [accepts object, requires known keys]
  networkPolicy.enabled: [accepts boolean, defaults to false]
  networkPolicy.from: [accepts array, 'defaults to [{"namespaceSelector": {}, "podSelector": {"matchExpressions": [{"key": "app.kubernetes.io/name", "operator": "In", "values": ["prometheus", "prometheus-agent"]}]}}]']
  networkPolicy.from[]: [accepts object, requires known keys, requires minProperties 1]
  networkPolicy.from[].namespaceSelector: [accepts object, requires known keys]
  networkPolicy.from[].namespaceSelector.matchLabels: [accepts object, requires minProperties 1]
  networkPolicy.from[].namespaceSelector.matchLabels.*: [accepts boolean, accepts integer, accepts null, accepts string, requires maxLength 63, 'requires pattern "^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?$"']
  networkPolicy.from[].namespaceSelector.matchExpressions: [accepts array, requires minItems 1]
  networkPolicy.from[].namespaceSelector.matchExpressions[]: [accepts object, requires key key, requires key operator, requires known keys]
  networkPolicy.from[].namespaceSelector.matchExpressions[].key: [accepts string, requires minLength 1]
  networkPolicy.from[].namespaceSelector.matchExpressions[].operator: [accepts "DoesNotExist", accepts "Exists", accepts "In", accepts "NotIn", requires one of a list]
  networkPolicy.from[].namespaceSelector.matchExpressions[].values: [accepts array]
  networkPolicy.from[].namespaceSelector.matchExpressions[].values[]: [accepts string]
  networkPolicy.from[].podSelector: [accepts object, requires known keys]
  networkPolicy.from[].podSelector.matchLabels: [accepts object, requires minProperties 1]
  networkPolicy.from[].podSelector.matchLabels.*: [accepts boolean, accepts integer, accepts null, accepts string, requires maxLength 63, 'requires pattern "^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?$"']
  networkPolicy.from[].podSelector.matchExpressions: [accepts array, requires minItems 1]
  networkPolicy.from[].podSelector.matchExpressions[]: [accepts object, requires key key, requires key operator, requires known keys]
  networkPolicy.from[].podSelector.matchExpressions[].key: [accepts string, requires minLength 1]
  networkPolicy.from[].podSelector.matchExpressions[].operator: [accepts "DoesNotExist", accepts "Exists", accepts "In", accepts "NotIn", requires one of a list]
  networkPolicy.from[].podSelector.matchExpressions[].values: [accepts array]
  networkPolicy.from[].podSelector.matchExpressions[].values[]: [accepts string]
  networkPolicy.from[].ipBlock: [accepts object, requires key cidr]
  networkPolicy.openOtherPorts: [accepts boolean, defaults to true]
  fullnameOverride: [accepts string, defaults to "", requires maxLength 63, 'requires pattern "^([a-z0-9]([a-z0-9-]*[a-z0-9])?)?$"']

# Replies to POST /peer/VERB.
peer verbs:
  ask:
  - errors is object
  - found is object
  - found.* is object
  - found.*.detail is string
  - found.*.healthy is boolean
  - found.*.host is string
  - found.*.rank is number
  - found.*.reason
  - found.*.run is string
  - found.*.state is string
  - the whole is object
  lead:
  - has_incident is boolean
  - is_cancelled is boolean
  - is_saving is boolean
  - the whole is object
  - verdict is object
  - verdict.cannot_heal is boolean
  - verdict.cause is string
  - verdict.culprits is array
  - verdict.culprits[] is object
  - verdict.culprits[].cause is string
  - verdict.culprits[].evidence is string
  - verdict.culprits[].group is string
  - verdict.culprits[].host is string
  - verdict.culprits[].op is string
  - verdict.culprits[].phase
  - verdict.culprits[].rank is number
  - verdict.culprits[].seq is number
  - verdict.culprits[].shapes is string
  - verdict.culprits[].site is string
  - verdict.culprits[].tie is boolean
  - verdict.culprits[].waiters is string
  - verdict.format is number
  - verdict.no_data is array
  - verdict.notes is array
  - verdict.status is string
  - verdict.stragglers is array
  - verdict.summary is string
  - verdict.suspects is array
  - verdict.victims is array
  - verdict.victims[] is number
  - verdict.waits is array
  - verdict.waits[] is object
  - verdict.waits[].awaited is string
  - verdict.waits[].group is string
  - verdict.waits[].op is string
  - verdict.waits[].seq is number
  - verdict.waits[].text is string
  - verdict.waits[].waiters is string
  - verdict.will_restart is boolean
  ended:
  - the whole is boolean
  pace:
  - slowest is object
  - the whole is object
  - typical is array
  - typical[] is object
  - typical[].ranks is number
  - typical[].variance is array
  - typical[].variance[] is number
  - typical[].waited is array
  - typical[].waited[] is number
  roster:
  - '[] is object'
  - '[].host is string'
  - '[].hostname is string'
  - '[].id is string'
  - '[].index is number'
  - '[].port is number'
  - '[].spans is array'
  - '[].spans[] is array'
  - '[].spans[][] is number'
  - the whole is array

# Replies to POST /peer/ask, by question.
peer questions:
  health:
  - errors is object
  - found is object
  - found.* is object
  - found.*.detail is string
  - found.*.healthy is boolean
  - found.*.host is string
  - found.*.rank is number
  - found.*.reason
  - found.*.run is string
  - found.*.state is string
  - the whole is object
  details:
  - errors is object
  - found is object
  - found.* is object
  - found.*.attempt is number
  - found.*.end
  - found.*.exception
  - found.*.history is array
  - found.*.history[] is object
  - found.*.history[].at is number
  - found.*.history[].groups is object
  - found.*.history[].groups.* is array
  - found.*.history[].groups.*[] is number
  - found.*.history[].phase
  - found.*.history[].state is string
  - found.*.history[].steps is number
  - found.*.host is string
  - found.*.pid is number
  - found.*.python is string
  - found.*.rankwatch is string
  - found.*.state is string
  - found.*.torch is string
  - the whole is object
  wait-counters:
  - errors is object
  - found is object
  - found.* is object
  - found.*.* is object
  - found.*.*.active_count is number
  - found.*.*.max_time_us is number
  - found.*.*.total_calls is number
  - found.*.*.total_time_us is number
  - the whole is object
  time-spent:
  - errors is object
  - found is object
  - found.* is array
  - found.*[] is array
  - found.*[][] is number
  - found.*[][] is object
  - found.*[][].file is string
  - found.*[][].function is string
  - found.*[][].inside
  - found.*[][].line is number
  - the whole is object
  glance: &glance
  - errors is object
  - found is object
  - found.* is object
  - found.*.blocked is boolean
  - found.*.has_incident is boolean
  - found.*.host is string
  - found.*.last_call is object
  - found.*.last_call.call is object
  - found.*.last_call.call.dtypes is array
  - found.*.last_call.call.dtypes[] is string
  - found.*.last_call.call.inputs is array
  - found.*.last_call.call.inputs[] is array
  - found.*.last_call.call.inputs[][] is number
  - found.*.last_call.call.op is string
  - found.*.last_call.call.outputs is array
  - found.*.last_call.call.outputs[] is array
  - found.*.last_call.call.outputs[][] is number
  - found.*.last_call.call.site is object
  - found.*.last_call.call.site.file is string
  - found.*.last_call.call.site.function is string
  - found.*.last_call.call.site.inside is string
  - found.*.last_call.call.site.line is number
  - found.*.last_call.group is string
  - found.*.last_call.seq is number
  - found.*.rank is number
  - found.*.site is object
  - found.*.site.file is string
  - found.*.site.function is string
  - found.*.site.inside is string
  - found.*.site.line is number
  - found.*.state is string
  - found.*.tracks is object
  - found.*.tracks.* is object
  - found.*.tracks.*.backend is string
  - found.*.tracks.*.calls is array
  - found.*.tracks.*.calls[] is object
  - found.*.tracks.*.calls[].dtypes is array
  - found.*.tracks.*.calls[].dtypes[] is string
  - found.*.tracks.*.calls[].inputs is array
  - found.*.tracks.*.calls[].inputs[] is array
  - found.*.tracks.*.calls[].inputs[][] is number
  - found.*.tracks.*.calls[].op is string
  - found.*.tracks.*.calls[].outputs is array
  - found.*.tracks.*.calls[].outputs[] is array
  - found.*.tracks.*.calls[].outputs[][] is number
  - found.*.tracks.*.calls[].site is object
  - found.*.tracks.*.calls[].site.file is string
  - found.*.tracks.*.calls[].site.function is string
  - found.*.tracks.*.calls[].site.inside is string
  - found.*.tracks.*.calls[].site.line is number
  - found.*.tracks.*.desc is string
  - found.*.tracks.*.entered is number
  - found.*.tracks.*.finished is array
  - found.*.tracks.*.finished[] is number
  - found.*.tracks.*.finished_calls is array
  - found.*.tracks.*.finished_calls[] is number
  - found.*.tracks.*.pending is array
  - found.*.tracks.*.pending[] is object
  - found.*.tracks.*.pending[].call is object
  - found.*.tracks.*.pending[].call.dtypes is array
  - found.*.tracks.*.pending[].call.dtypes[] is string
  - found.*.tracks.*.pending[].call.inputs is array
  - found.*.tracks.*.pending[].call.inputs[] is array
  - found.*.tracks.*.pending[].call.inputs[][] is number
  - found.*.tracks.*.pending[].call.op is string
  - found.*.tracks.*.pending[].call.outputs is array
  - found.*.tracks.*.pending[].call.outputs[] is array
  - found.*.tracks.*.pending[].call.outputs[][] is number
  - found.*.tracks.*.pending[].call.site is object
  - found.*.tracks.*.pending[].call.site.file is string
  - found.*.tracks.*.pending[].call.site.function is string
  - found.*.tracks.*.pending[].call.site.inside is string
  - found.*.tracks.*.pending[].call.site.line is number
  - found.*.tracks.*.pending[].ends
  - found.*.tracks.*.pending[].is_p2p is boolean
  - found.*.tracks.*.pending[].order is number
  - found.*.tracks.*.pending[].overtaken is boolean
  - found.*.tracks.*.pending[].seq is number
  - found.*.tracks.*.spans is array
  - found.*.tracks.*.spans[] is array
  - found.*.tracks.*.spans[][] is number
  - found.*.waited is number
  - found.*.waited_seconds is number
  - found.*.world_size is number
  - the whole is object
  snapshot: *glance
  thorough-snapshot: *glance
  trace-best: &trace-best
  - errors is object
  - found is object
  - found.* is bytes
  - the whole is object
  trace-plain: *trace-best
  trace-frames: *trace-best
  trace-plain-unasked: *trace-best
  trace-frames-unasked: *trace-best
  stacks: &stacks
  - errors is object
  - found is object
  - found.* is object
  - found.*.note
  - found.*.source is string
  - found.*.threads is array
  - found.*.threads[] is object
  - found.*.threads[].frames is array
  - found.*.threads[].frames[] is object
  - found.*.threads[].frames[].filename is string
  - found.*.threads[].frames[].line is number
  - found.*.threads[].frames[].name is string
  - found.*.threads[].owns_gil
  - found.*.threads[].pid
  - found.*.threads[].thread_id is number
  - found.*.threads[].thread_name is string
  - the whole is object
  stacks-native: *stacks
  stacks-subprocesses: *stacks
  stacks-native-subprocesses: *stacks
  stacks-native-unasked: *stacks
  source loader:
  - errors is object
  - found is object
  - found.* is object
  - found.*.shard is number
  - the whole is object
  profile 10: # A hung worker may decline to be profiled, so only the question's name is held.
  - errors is object
  - found is object

# What agents write into the job's TCPStore.
store:
  rankwatch/agents:
  - '[] is object'
  - '[].host is string'
  - '[].hostname is string'
  - '[].id is string'
  - '[].index is number'
  - '[].port is number'
  - '[].spans is array'
  - '[].spans[] is array'
  - '[].spans[][] is number'
  - the whole is array
  rankwatch/seeds:
  - '[] is object'
  - '[].host is string'
  - '[].hostname is string'
  - '[].id is string'
  - '[].index is number'
  - '[].port is number'
  - '[].spans is array'
  - '[].spans[] is array'
  - '[].spans[][] is number'
  - the whole is array

# Replies to the requests that an agent sends to a worker's probe.sock, in the order of asking.
probe requests:
  ping:
  - no error
  - no parts
  - parts is object
  - the whole is object
  status:
  - gloo is object
  - gloo.pg_status is object
  - gloo_counts is object
  - gloo_counts.* is number
  - held_up is number
  - no error
  - parts is object
  - parts.gloo is number
  - sources is array
  - sources[] is string
  - status_sizes is object
  - status_sizes.gloo is number
  - stepped_at is number
  - steps is number
  - the whole is object
  - unchanged_for is number
  status closely costly:
  - gloo is object
  - gloo.pg_status is object
  - gloo_counts is object
  - gloo_counts.* is number
  - held_up is number
  - no error
  - parts is object
  - parts.gloo is number
  - sources is array
  - sources[] is string
  - status_sizes is object
  - status_sizes.gloo is number
  - stepped_at is number
  - steps is number
  - the whole is object
  - unchanged_for is number
  status without:gloo:
  - gloo_counts is object
  - held_up is number
  - no error
  - no parts
  - parts is object
  - sources is array
  - sources[] is string
  - status_sizes is object
  - stepped_at is number
  - steps is number
  - the whole is object
  - unchanged_for is number
  entries gloo:
  - gloo is a pickle
  - gloo is object
  - gloo.entries is array
  - gloo.pg_config is object
  - gloo.pg_status is object
  - no error
  - parts is object
  - parts.gloo is number
  - the whole is object
  frames gloo:
  - gloo is a pickle
  - gloo is object
  - gloo.entries is array
  - gloo.entries[].frames is array
  - gloo.pg_config is object
  - gloo.pg_status is object
  - no error
  - parts is object
  - parts.gloo is number
  - the whole is object
  source loader:
  - no error
  - parts is object
  - parts.value is number
  - the whole is object
  - value is object
  - value.shard is number
  source-again loader:
  - no error
  - parts is object
  - parts.value is number
  - the whole is object
  - value is object
  - value.shard is number
  source unknown:
  - error is string
  - no parts
  - parts is object
  - the whole is object
  stacks:
  - no error
  - parts is object
  - parts.stacks is number
  - stacks is array
  - stacks[] is object
  - stacks[].frames is array
  - stacks[].frames[] is object
  - stacks[].frames[].filename is string
  - stacks[].frames[].line is number
  - stacks[].frames[].name is string
  - stacks[].thread_id is number
  - stacks[].thread_name is string
  - the whole is object
  profile 0.1:
  - no error
  - no parts
  - parts is object
  - the whole is object
  profile-outcome:
  - done
  - no error
  - parts is object
  - parts.done is number
  - the whole is object

# Replies about a job that trains.
profiles:
  /profile?seconds=1&rank=0:
  - baseTimeNanoseconds is number
  - displayTimeUnit is string
  - otherData is object
  - status 200
  - the whole is object
  - traceEvents is array
  - traceEvents[] is object
  - traceEvents[].args is object
  - traceEvents[].args.name is string
  - traceEvents[].args.sort_index is number
  - traceEvents[].cat is string
  - traceEvents[].dur is number
  - traceEvents[].name is string
  - traceEvents[].ph is string
  - traceEvents[].pid is number
  - traceEvents[].tid is number
  - traceEvents[].ts is number
  - type application/octet-stream

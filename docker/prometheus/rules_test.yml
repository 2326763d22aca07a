# Run these tests with: promtool test rules rules_test.yml
#
# Samples are 10 s apart, so `0+20x40` is a rate of 2. Each check lists all alerts that fire, and so also shows that
# the others do not.
rule_files: [rules.yml]
evaluation_interval: 10s
group_eval_order: [feedline.records, feedline.alerts]

tests:
  - name: all is well, with the few bad samples that the data has always had
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+0.2x40}
      - {series: 'feedline_highest_trainer_wait_ratio{namespace="x", instance="a", pipeline="train"}', values: 0.01x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="decode"}', values: 0+0.2x40}
      - {series: 'feedline_stage_seconds_total{namespace="x", instance="a", pipeline="train", stage="queue"}', values: 0+1x40}
      - {series: 'feedline_queue_depth{namespace="x", instance="a", pipeline="train", queue="pending"}', values: 2x40}
      - {series: 'feedline_samples_total{namespace="x", instance="a", pipeline="train"}', values: 0+6400x40}
      - {series: 'feedline_processed_samples_total{namespace="x", instance="a", pipeline="train"}', values: 0+6400x40}
      - {series: 'feedline_bad_samples_total{namespace="x", instance="a", pipeline="train", reason="corrupt"}', values: 0+20x40}
      - {series: 'feedline_last_reload_successful{namespace="x", instance="a", pipeline="train"}', values: 1x40}
      - {series: 'feedline_access_files_valid{namespace="x", instance="a", pipeline="train"}', values: 1x40}
      - {series: 'up{job="other", namespace="x", instance="z"}', values: 0x40}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 390s
        exp_samples: []
      - expr: count by (cause) (pipeline_cause:feedline_trainer_wait:highest1m)
        eval_time: 6m
        exp_samples: [{labels: '{cause="nothing"}', value: 1}]
      - expr: &wanted sum(namespace:feedline_servers:wanted)
        eval_time: 6m
        exp_samples: [{labels: '{}', value: 1}]

  - name: four trainers wait for the decoding of two servers, and each has half of their reports
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+8x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="decode"}', values: 0+6x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="storage"}', values: 0+2x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="b", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="b", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="b", pipeline="train"}', values: 0+8x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="b", pipeline="train", cause="decode"}', values: 0+6x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="b", pipeline="train", cause="storage"}', values: 0+2x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 390s
        exp_samples: [{labels: '{alertname="FeedlineTrainersStarved"}', value: 1}]
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 4}]}
    alert_rule_test:
      - alertname: FeedlineTrainersStarved
        eval_time: 390s
        exp_alerts:
          - exp_labels: {namespace: x, pipeline: train, severity: warning}
            exp_annotations:
              summary: Trainers of train wait up to 40% of the time.
              description: Decode is the limit. Add servers or cores, and run `feedline warm` if you have not.

  - name: trainers wait for storage
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+24x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="decode"}', values: 0+4x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="storage"}', values: 0+20x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 390s
        exp_samples: [{labels: '{alertname="FeedlineTrainersStarved"}', value: 1}]
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 1}]}
    alert_rule_test:
      - alertname: FeedlineTrainersStarved
        eval_time: 390s
        exp_alerts:
          - exp_labels: {namespace: x, pipeline: train, severity: warning}
            exp_annotations:
              summary: Trainers of train wait up to 60% of the time.
              description: >-
                Storage is the limit, and more servers will not help. Move the data to a local disk, or add a `cache`
                step.

  - name: trainers wait for the network
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+24x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="decode"}', values: 0+4x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="network"}', values: 0+20x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 390s
        exp_samples: [{labels: '{alertname="FeedlineTrainersStarved"}', value: 1}]
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 1}]}
    alert_rule_test:
      - alertname: FeedlineTrainersStarved
        eval_time: 390s
        exp_alerts:
          - exp_labels: {namespace: x, pipeline: train, severity: warning}
            exp_annotations:
              summary: Trainers of train wait up to 60% of the time.
              description: The network is the limit. Give the trainers a faster link, or send smaller samples.

  - name: trainers wait, and do not say for what
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+24x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 390s
        exp_samples: [{labels: '{alertname="FeedlineTrainersStarved"}', value: 1}]
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 2}]}
    alert_rule_test:
      - alertname: FeedlineTrainersStarved
        eval_time: 390s
        exp_alerts:
          - exp_labels: {namespace: x, pipeline: train, severity: warning}
            exp_annotations:
              summary: Trainers of train wait up to 60% of the time.
              description: >-
                Their client does not say why. Upgrade it, or see which stage of feedline_stage_seconds_total grows.

  - name: one of 64 ranks waits half of the time, and the fleet neither shrinks nor grows
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 64x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+5x40}
      - {series: 'feedline_highest_trainer_wait_ratio{namespace="x", instance="a", pipeline="train"}', values: 0.5x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="decode"}', values: 0+5x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x40}
      - {series: 'feedline_batches_total{namespace="x", instance="b", pipeline="train"}', values: 0+100x40}
    promql_expr_test:
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 2}]}
    alert_rule_test:
      - alertname: FeedlineTrainersStarved
        eval_time: 390s
        exp_alerts:
          - exp_labels: {namespace: x, pipeline: train, severity: warning}
            exp_annotations:
              summary: Trainers of train wait up to 50% of the time.
              description: Decode is the limit. Add servers or cores, and run `feedline warm` if you have not.

  - name: the fleet at most doubles, and a server that is still starting does not double it again
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+38x40}
      - {series: 'feedline_wait_cause_seconds_total{namespace="x", instance="a", pipeline="train", cause="decode"}', values: 0+38x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x40}
    promql_expr_test:
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 2}]}

  - name: a fleet whose threads are nearly full keeps its size
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+0x40}
      - {series: 'feedline_stage_seconds_total{namespace="x", instance="a", pipeline="train", stage="queue"}', values: 0+6x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 390s, exp_samples: []}
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 2}]}

  - name: a fleet with time to spare shrinks
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'feedline_active_trainers{namespace="x", instance="a", pipeline="train"}', values: 4x40}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x40}
      - {series: 'feedline_trainer_wait_seconds_total{namespace="x", instance="a", pipeline="train"}', values: 0+0x40}
      - {series: 'feedline_stage_seconds_total{namespace="x", instance="a", pipeline="train", stage="queue"}', values: 0+1x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x40}
      - {series: 'up{job="feedline", namespace="x", instance="c"}', values: 1x40}
    promql_expr_test:
      - {expr: *wanted, eval_time: 6m, exp_samples: [{labels: '{}', value: 2}]}

  - name: a pipeline stalls, and its trainer gives up after a minute
    interval: 10s
    input_series:
      - {series: 'feedline_queue_depth{namespace="x", instance="a", pipeline="train", queue="pending"}', values: 2x18 0x60}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0+100x12 1200x66}
      - {series: 'feedline_processed_samples_total{namespace="x", instance="a", pipeline="train"}', values: 0+6400x12 76800x66}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 170s
        exp_samples: [{labels: '{alertname="FeedlinePipelineStalled"}', value: 1}]
      - expr: *firing
        eval_time: 7m
        exp_samples: [{labels: '{alertname="FeedlinePipelineStalled"}', value: 1}]
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a server that has just started gets its 40 s for the first batch
    interval: 10s
    input_series:
      - {series: 'feedline_queue_depth{namespace="x", instance="a", pipeline="train", queue="pending"}', values: _x6 2x12}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: _x6 0x12}
      - {series: 'feedline_processed_samples_total{namespace="x", instance="a", pipeline="train"}', values: _x6 0x12}
    promql_expr_test:
      - {expr: *firing, eval_time: 90s, exp_samples: []}
      - expr: *firing
        eval_time: 110s
        exp_samples: [{labels: '{alertname="FeedlinePipelineStalled"}', value: 1}]

  - name: waiting for a cache that is filling is no stall, and nor is having no requests
    interval: 10s
    input_series:
      - {series: 'feedline_queue_depth{namespace="x", instance="a", pipeline="train", queue="pending"}', values: 2x12 0x28}
      - {series: 'feedline_batches_total{namespace="x", instance="a", pipeline="train"}', values: 0x40}
      - {series: 'feedline_processed_samples_total{namespace="x", instance="a", pipeline="train"}', values: 0x40}
      - {series: 'feedline_warm_samples{namespace="x", instance="a", pipeline="train"}', values: 0+5x12 60x28}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 6m, exp_samples: []}

  - name: two percent of the samples are bad
    interval: 10s
    input_series:
      - {series: 'feedline_samples_total{namespace="x", instance="a", pipeline="train"}', values: 0+6400x40}
      - {series: 'feedline_bad_samples_total{namespace="x", instance="a", pipeline="train", reason="truncated"}', values: 0+128x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="FeedlineBadSamplesRising"}', value: 1}]

  - name: bad samples rise from 0.11 to 0.8 percent
    interval: 10s
    input_series:
      - {series: 'feedline_samples_total{namespace="x", instance="a", pipeline="train"}', values: 0+6400x240}
      - {series: 'feedline_bad_samples_total{namespace="x", instance="a", pipeline="train", reason="corrupt"}', values: 0+7x180 1311+51x59}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - expr: *firing
        eval_time: 37m
        exp_samples: [{labels: '{alertname="FeedlineBadSamplesRising"}', value: 1}]

  - name: one of two servers stops answering, and comes back
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x40}
      - {series: 'up{job="feedline", namespace="x", instance="b"}', values: 1x6 0x20 1x14}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="FeedlineServerDown"}', value: 1}]
      - {expr: *firing, eval_time: 6m, exp_samples: []}

  - name: the last server leaves service discovery
    interval: 10s
    input_series:
      - {series: 'up{job="feedline", namespace="x", instance="a"}', values: 1x6 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples: [{labels: '{alertname="FeedlineNoServers"}', value: 1}]
      - {expr: *firing, eval_time: 65m, exp_samples: []}

  - name: a reload fails
    interval: 10s
    input_series:
      - {series: 'feedline_last_reload_successful{namespace="x", instance="a", pipeline="train"}', values: 0x40}
      - {series: 'feedline_access_files_valid{namespace="x", instance="a", pipeline="train"}', values: 1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="FeedlineChangeRejected"}', value: 1}]

  - name: a token file is invalid
    interval: 10s
    input_series:
      - {series: 'feedline_last_reload_successful{namespace="x", instance="a", pipeline="train"}', values: 1x40}
      - {series: 'feedline_access_files_valid{namespace="x", instance="a", pipeline="train"}', values: 0x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="FeedlineChangeRejected"}', value: 1}]

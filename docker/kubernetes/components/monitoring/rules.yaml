# Generated from docker/prometheus/rules.yml by scripts/generate-kubernetes-rules.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: feedline
spec:
  # The servers of one `namespace` are one fleet, and their `job` is `feedline`.
  groups:
    - name: feedline.records
      rules:
        - record: namespace:feedline_servers:up
          expr: sum by (namespace) (up{job="feedline"})

        # A trainer is active on every server that it uses, but reports each wait to only one of them.
        - record: pipeline:feedline_trainer_wait:ratio1m
          expr: |
            clamp_max(
              sum by (namespace, pipeline) (rate(feedline_trainer_wait_seconds_total[1m]))
                / (max by (namespace, pipeline) (avg_over_time(feedline_active_trainers[1m])) > 0),
              1
            )

        # One rank that waits holds up all the others, so this rule takes the highest share of time spent waiting. A
        # client that reports no pace shows only in the mean.
        - record: pipeline:feedline_trainer_wait:highest1m
          expr: |
            max by (namespace, pipeline) (
              avg_over_time(feedline_highest_trainer_wait_ratio[1m]) > 0 or pipeline:feedline_trainer_wait:ratio1m
            )

        - record: pipeline_cause:feedline_wait_cause_seconds:rate1m
          expr: sum by (namespace, pipeline, cause) (rate(feedline_wait_cause_seconds_total[1m]))

        # This rule labels the highest wait with its main cause. As on the status page, a wait of up to 5% has none.
        - record: pipeline_cause:feedline_trainer_wait:highest1m
          expr: |
            label_replace(pipeline:feedline_trainer_wait:highest1m <= 0.05, "cause", "nothing", "", "")
            or on (namespace, pipeline) (
              pipeline:feedline_trainer_wait:highest1m * on (namespace, pipeline) group_left (cause)
                sgn(topk by (namespace, pipeline) (1, pipeline_cause:feedline_wait_cause_seconds:rate1m > 0))
            )
            or on (namespace, pipeline) label_replace(pipeline:feedline_trainer_wait:highest1m, "cause", "unknown", "", "")

        # This rule counts the servers that are working, which leaves out those that are still starting.
        - record: namespace:feedline_servers:working
          expr: count by (namespace) (sum by (namespace, instance) (rate(feedline_batches_total[1m])) > 0)

        # This rule gives an autoscaler the number of servers to run. The first case that holds decides:
        #  1. If trainers wait for decoding, it asks for enough servers to end their mean wait, up to twice as many.
        #  2. If they wait for something else, or a little, or only a few wait, or work queues for the threads, it asks
        #     for no change.
        #  3. Otherwise it asks for 15% fewer servers.
        # Kubernetes ignores a change within 10%, so a fleet of ten or more grows only once trainers wait about 10% of
        # their time, and not at 5%, unless the autoscaler has a lower `tolerance`.
        # `up` has to count the servers that are starting, so a rollout must add no pods: see the autoscaling component.
        - record: namespace:feedline_servers:wanted
          expr: |
            ceil(
              namespace:feedline_servers:working / (1 - clamp_max(
                max by (namespace) (
                  pipeline:feedline_trainer_wait:ratio1m > 0.05
                  and ignoring (cause) pipeline_cause:feedline_trainer_wait:highest1m{cause="decode"}
                ),
                0.5
              ))
            ) > namespace:feedline_servers:up
            or namespace:feedline_servers:up and (
              max by (namespace) (pipeline:feedline_trainer_wait:ratio1m) > 0.02
              or max by (namespace) (pipeline:feedline_trainer_wait:highest1m) > 0.05
              or sum by (namespace) (rate(feedline_stage_seconds_total{stage="queue"}[1m]))
                > 0.25 * namespace:feedline_servers:working
            )
            or clamp_min(floor(namespace:feedline_servers:up * 0.85), 1)

        - record: pipeline:feedline_bad_samples:ratio5m
          expr: |
            sum by (namespace, pipeline) (rate(feedline_bad_samples_total[5m]))
              / (sum by (namespace, pipeline) (rate(feedline_samples_total[5m])) > 0)

    - name: feedline.alerts
      rules:
        # The cause is not a label, since a change of cause would start the five minutes anew.
        - alert: FeedlineTrainersStarved
          expr: pipeline:feedline_trainer_wait:highest1m > 0.1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Trainers of {{ $labels.pipeline }} wait up to {{ $value | humanizePercentage }} of the time.
            description: >-
              {{ $series := "pipeline_cause:feedline_trainer_wait:highest1m{namespace=%q, pipeline=%q}" -}}
              {{ range printf $series $labels.namespace $labels.pipeline | query -}}
              {{ if eq .Labels.cause "decode" -}}
              Decode is the limit. Add servers or cores, and run `feedline warm` if you have not.
              {{- else if eq .Labels.cause "storage" -}}
              Storage is the limit, and more servers will not help. Move the data to a local disk, or add a `cache` step.
              {{- else if eq .Labels.cause "network" -}}
              The network is the limit. Give the trainers a faster link, or send smaller samples.
              {{- else -}}
              Their client does not say why. Upgrade it, or see which stage of feedline_stage_seconds_total grows.
              {{- end }}{{ end }}

        # A trainer gives up after 60 s by default, which empties the queue. So the alert fires sooner, and lingers.
        # The offset is for a server that has just started, whose windows hold less than their 40 s.
        - alert: FeedlinePipelineStalled
          expr: |
            min_over_time(feedline_queue_depth{queue="pending"}[40s]) > 0
            and feedline_queue_depth{queue="pending"} offset 40s
            and ignoring (queue) increase(feedline_batches_total[40s]) + increase(feedline_processed_samples_total[40s]) == 0
            unless ignoring (queue) changes(feedline_warm_samples[40s]) > 0
          keep_firing_for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} has requests for {{ $labels.pipeline }}, and has made nothing for 40 s."
            description: >-
              The trainers' StalledError names the stage and the file. If it is `read`, check the mount or the bucket.
              Otherwise look for a hang in the pipeline's own code, and restart the server.

        # A data set may always have had a few bad samples, so a low share counts only if it has tripled.
        - alert: FeedlineBadSamplesRising
          expr: |
            (
              pipeline:feedline_bad_samples:ratio5m > 0.01
              or pipeline:feedline_bad_samples:ratio5m
                > 0.001 + 3 * avg_over_time(pipeline:feedline_bad_samples:ratio5m[1h] offset 15m)
            )
            and sum by (namespace, pipeline) (increase(feedline_bad_samples_total[5m])) > 10
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the samples of {{ $labels.pipeline }} are bad."
            description: >-
              Run `feedline check` on the data to list them with their causes, and repair or remove them. By default a
              stream fails once 5% of its epoch is bad.

        - alert: FeedlineServerDown
          expr: up{job="feedline"} == 0
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: The server {{ $labels.instance }} does not answer.
            description: >-
              Trainers go on with any others, more slowly. Read its log and start it again. If it ran out of memory,
              lower its --memory.

        # A container that stops also leaves service discovery, so its `up` series vanishes instead of being 0.
        - alert: FeedlineNoServers
          expr: max_over_time(namespace:feedline_servers:up[1h]) > 0 unless namespace:feedline_servers:up > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No server is left in {{ $labels.namespace }}.
            description: >-
              Trainers fail when their timeout has passed. Read the servers' logs and start them again, then resume the
              trainers from their saved states.

        - alert: FeedlineChangeRejected
          expr: |
            min by (namespace, instance) (feedline_last_reload_successful * feedline_access_files_valid) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} could not take up a change to its pipelines, tokens or certificates."
            description: >-
              It keeps its old pipelines and certificate, refuses the callers that a faulty file leaves in doubt, and
              would not start again. Its log names the file and the fault. Mend that, and send SIGHUP if it is the
              pipeline file.

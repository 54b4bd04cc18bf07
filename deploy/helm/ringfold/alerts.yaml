# The alerts of templates/prometheusrule.yaml. There $scope becomes the release's label matchers,
# and $threshold, the wait and the severity come from the values.

RingfoldUnavailable:
  expr: absent(ringfold_group_ready{$scope} == 1)
  summary: No Ringfold group can serve
  description: No group is both ready and scraped, so calls are likely to fail.

RingfoldGroupNotReady:
  expr: ringfold_group_ready{$scope} == 0 or up{$scope} == 0
  summary: A Ringfold group is not ready
  description: "{{ $labels.instance }} takes no calls, or cannot be scraped."

RingfoldRestartLoop:
  # A coordinator cannot count its own restarts, but they reset its count of calls.
  expr: |-
    increase(ringfold_group_restarts_total{$scope}[15m])
      + ignoring (phase) resets(ringfold_phase_duration_seconds_count{$scope, phase="plan"}[15m])
      >= $threshold
  summary: A Ringfold group keeps restarting
  description: '{{ $labels.instance }} restarted {{ $value | printf "%.0f" }} times in 15 minutes.'

RingfoldErrors:
  expr: |-
    sum(rate(ringfold_requests_total{$scope,
      code=~"DATA_LOSS|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|UNAVAILABLE|UNKNOWN"}[5m]))
      / sum(rate(ringfold_requests_total{$scope}[5m])) > $threshold
  summary: Ringfold is failing calls
  description: "{{ $value | humanizePercentage }} of calls fail on the server's side."

RingfoldQueueGrowing:
  # A full queue cannot grow, so this holds until the queue shrinks.
  expr: |-
    avg_over_time(ringfold_requests_waiting{$scope}[5m]) > $threshold
      unless avg_over_time(ringfold_requests_waiting{$scope}[5m])
        < 0.9 * avg_over_time(ringfold_requests_waiting{$scope}[5m] offset 5m)
  summary: A Ringfold group is falling behind
  description: '{{ $value | printf "%.0f" }} calls wait on {{ $labels.instance }}, and the queue is not shrinking.'

RingfoldStraggler:
  # A rank that computes for under a quarter of the time holds nobody up for long.
  expr: |-
    (rate(ringfold_rank_compute_seconds_total{$scope}[10m]) > 0.25)
      / ignoring (rank) group_left ()
        quantile without (rank) (0.5, rate(ringfold_rank_compute_seconds_total{$scope}[10m]))
      > $threshold
  summary: One Ringfold rank holds up its group
  description: 'Rank {{ $labels.rank }} of {{ $labels.instance }} computes {{ $value | printf "%.1f" }} times as long as the median.'

RingfoldContextsLost:
  expr: increase(ringfold_contexts_ended_total{$scope, reason="lost"}[15m]) > 0
  summary: Ringfold has lost contexts
  description: '{{ $labels.instance }} lost {{ $value | printf "%.0f" }} contexts in 15 minutes.'

RingfoldVendorKernelDisabled:
  expr: ringfold_rank_vendor_kernel_disabled{$scope} == 1
  summary: cuDNN failed Ringfold's self-test
  description: Rank {{ $labels.rank }} of {{ $labels.instance }} runs without some or all of cuDNN.

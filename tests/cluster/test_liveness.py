from kvferry.cluster.liveness import LivenessMonitor, RestartBackoff


def find_first_failure(heartbeats):
    vitals = LivenessMonitor(timeout_s=10)
    return next(
        ((n, why) for n, pulse in enumerate(heartbeats) if (why := vitals.record_heartbeat(pulse))), None
    )


def test_missing_heartbeats_and_a_stalled_loop_are_detected_after_the_timeout():
    assert find_first_failure([(0, 0.0)] + [None] * 20) == (10, "has not answered for 10 s")
    stalled = [(7, 5 + n * 1e-3) for n in range(20)]  # Its event loop still sends heartbeats.
    assert find_first_failure(stalled) == (10, "has neither finished a step nor computed for 10 s")


def test_idle_periods_pauses_and_long_steps_are_not_failures():
    assert find_first_failure([(n, 0.0) for n in range(1000)]) is None
    assert find_first_failure([(n, 0.0) if n % 10 == 0 else None for n in range(1000)]) is None
    assert find_first_failure([(n // 190, n * 0.02) for n in range(1000)]) is None


def test_an_endless_busy_step_is_detected():
    assert find_first_failure([(7, float(n)) for n in range(1000)]) == (200, "has been in one step for 200 s")


def test_a_crash_loop_backs_off_and_a_stable_run_resets_the_delay():
    now = 0
    backoff, delays = RestartBackoff(lambda: now), []
    for uptime in [1] * 9 + [60, 1, 1]:
        backoff.record_start()
        now += uptime
        delays.append(backoff.record_failure())
    assert delays == [0, 0, 1, 2, 4, 8, 16, 30, 30, 0, 0, 1]

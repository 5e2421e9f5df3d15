from k3train.backoff import Backoff


def test_delays_double_up_to_the_longest_and_start_again_after_a_success():
    backoff = Backoff(1.5, 10)
    assert [backoff.fail() for _ in range(5)] == [1.5, 3, 6, 10, 10]
    assert backoff.failures == 5
    backoff.reset()
    assert backoff.fail() == 1.5


def test_a_long_outage_does_not_overflow():
    assert Backoff(1.0, 60.0).delay(100_000) == 60

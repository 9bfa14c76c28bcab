"""The rounds, on a clock that only the contenders move."""

import pytest

from wootz.bench.results import Timing
from wootz.bench.timing import Contender, Timer


class Track:
    def __init__(self):
        self.now, self.events = 0.0, []

    def timer(self, **options):
        return Timer(clock=lambda: self.now, pause=lambda: self.events.append("pause"), **options)

    def contender(self, name, *seconds, **options):
        """Its calls take these times, and then the last again and again."""
        times = list(seconds)

        def call():
            self.events.append(name)
            self.now += times.pop(0) if len(times) > 1 else times[0]

        return Contender(call, **options)

    def race_of_peers(self, **times):
        contenders = {name: self.contender(name, *own, optional=True) for name, own in times.items()}
        return self.timer().race(contenders, list(contenders))


@pytest.fixture
def track():
    return Track()


def test_contenders_take_turns_after_a_pause_and_each_round_starts_with_another(track):
    track.timer(rounds=3).race({name: track.contender(name, 1) for name in "abc"})
    assert track.events[::2] == ["pause"] * 9
    assert "".join(track.events[1::2]) == "abc" + "bca" + "cab"


def test_there_are_seven_rounds_and_a_stall_does_not_move_the_median(track):
    timing = track.timer().race({"a": track.contender("a", 1, 2, 3, 400, 5, 6, 7)})["a"]
    assert timing.seconds == [1, 2, 3, 400, 5, 6, 7]
    assert timing.median == 5


def test_spread_is_half_the_quartiles_distance():
    assert Timing([8, 9, 10, 11, 500]).spread == pytest.approx(0.1)
    assert Timing([8]).spread is None


def test_short_calls_fill_a_turn_and_the_first_is_not_counted(track):
    assert track.timer().turn(track.contender("a", 5e-3, 1e-5).call) == pytest.approx(1e-5)
    assert 1000 <= track.events.count("a") <= 1003


def test_scale_turns_a_calls_time_into_that_of_the_work(track):
    assert track.timer(rounds=1).race({"a": track.contender("a", 2, scale=0.25)})["a"].seconds == [0.5]


def test_a_far_slower_peer_keeps_its_one_figure_and_is_marked(track):
    timings = track.race_of_peers(best=[1], slow=[4])
    assert (len(timings["best"].seconds), timings["best"].note) == (7, "")
    assert timings["slow"].seconds == [4]
    assert "after round 1" in timings["slow"].note


def test_one_stall_does_not_stop_a_peer_with_short_calls(track):
    assert len(track.race_of_peers(best=[0.03], stalled=[0.2, 0.04])["stalled"].seconds) == 7


def test_a_peer_with_long_calls_stops_only_if_it_loses_three_rounds_running(track):
    timings = track.race_of_peers(best=[1], loser=[1.1], close=[1.1, 0.9, 1.1])
    assert [len(timing.seconds) for timing in timings.values()] == [7, 3, 7]


def test_a_peer_stops_once_its_best_turn_is_well_behind_the_best_peers_worst(track):
    timings = track.race_of_peers(best=[0.03, 0.04], behind=[0.07], near=[0.055])
    assert [len(timing.seconds) for timing in timings.values()] == [7, 2, 7]
    timings = track.race_of_peers(best=[5], behind=[5.6], near=[5.4, 4.9])
    assert [len(timing.seconds) for timing in timings.values()] == [7, 1, 7]


@pytest.mark.parametrize(("patience", "rounds"), [(0, 3), (7, 5), (11, 7)])
def test_a_long_race_ends_early_for_all_alike(track, patience, rounds):
    timings = track.timer(patience=patience).race({name: track.contender(name, 1) for name in "ab"})
    assert [(len(timing.seconds), timing.note) for timing in timings.values()] == [(rounds, "")] * 2


def test_only_other_peers_can_stop_a_peer_and_only_an_optional_one(track):
    contenders = {
        "ours": track.contender("ours", 0.1),
        "peer": track.contender("peer", 10, optional=True),
        "needed": track.contender("needed", 100),
    }
    timings = track.timer().race(contenders, ["peer", "needed"])
    assert [len(timing.seconds) for timing in timings.values()] == [7, 7, 7]

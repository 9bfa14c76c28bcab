"""Verdicts, tables, JSON and the plot, from made-up times; and the command."""

import json
import sys

import pytest

from wootz.bench import machine, peers, suite, tables, targets
from wootz.bench.models import loading, passes, startup
from wootz.bench.ops import linear
from wootz.bench.results import ABSENT, LEFT_OUT, OURS, PARTS, Measurement, Run, Timing
from wootz.cli import main

EACH_OP, MEAN = "Each op", "Geometric mean of norms"


def timed(times):
    return {name: Timing([seconds] * 3) for name, seconds in times.items()}


def norm(ours, rows=512, name="rms_norm", **rivals):
    return Measurement("norms", name, "4096", rows, "float32", times=timed({OURS: ours, **rivals}))


def model(name, type, ours, on, off):
    times = timed({OURS: ours, "llama.cpp flash on": on, "llama.cpp flash off": off})
    return Measurement("model", name, "SmolLM2-135M", 0, type, 16, "tokens", times)


def run_of(*measurements, **fields):
    whole = {"peers": {"torch": "2"}, "finished": True, "measurements": list(measurements)}
    return Run({"processor": "Abacus", "threads": "2"}, **whole | fields)


def verdict(text, run):
    [found] = [verdict for verdict in targets.verdicts(run) if text in verdict.target.text]
    return found


def test_an_op_is_judged_by_its_worst_case_against_the_fastest_peer():
    found = verdict(EACH_OP, run_of(norm(1, torch=9, numpy=0.9), norm(1, rows=16, torch=2)))
    assert found[1:] == ("missed", 0.9, 2, [("rms_norm, 4096, 512 rows, float32", 0.9)])
    assert verdict(EACH_OP, run_of(norm(1, torch=0.95))).outcome == "met"


def test_a_family_is_judged_by_its_geometric_mean_at_512_rows():
    found = verdict(MEAN, run_of(norm(1, torch=1), norm(1, torch=4), norm(1, rows=1, torch=0.1)))
    assert (found.outcome, found.figure) == ("met", pytest.approx(2))


def test_a_model_meets_the_better_of_flash_attention_on_and_off():
    run = run_of(model("decode", "Q4_0", 1, on=2, off=1.15), model("decode", "Q8_0", 1, on=1.15, off=2))
    assert verdict("Decode of Q4_0", run).outcome == "missed"
    assert verdict("Decode of BF16", run).outcome == "met"


def large(group, name, times, **fields):
    return Measurement(group, name, "SmolLM2-1.7B", **{"type": "Q4_K_M"} | fields, times=timed(times))


def test_each_peer_of_a_model_has_a_target_of_its_own():
    times = {OURS: 1, "llama.cpp flash on": 2.9, "openvino": 1.2}
    run = run_of(large("model", "prefill of 512", times, limits=timed({"int8 peak": 0.75})))
    assert verdict("1.7B Q4_K_M, against llama.cpp", run)[1:3] == ("met", 2.9)
    assert verdict("1.7B Q4_K_M, against OpenVINO", run)[1:3] == ("missed", 1.2)
    assert verdict("share of the int8 peak", run)[1:3] == ("met", 0.75)


@pytest.mark.parametrize(("one_row", "peak", "outcome"), [(0.9, 0.1, "met"), (0.8, 0.6, "missed"), (0.5, 0.7, "met")])
def test_a_pass_is_nearly_as_quick_as_one_row_or_else_near_the_peak(one_row, peak, outcome):
    case = large(passes.GROUP, "pass", {OURS: 1, passes.ONE_ROW: one_row}, rows=4, limits=timed({"int8 peak": peak}))
    assert verdict("pass of 4 rows", run_of(case))[1:3] == (outcome, 1 / one_row)


def test_the_further_files_are_judged_by_the_slower():
    leads = {"IQ4_XS": 1.9, "Q3_K_M": 2.2, "Q4_K_M": 1}
    run = run_of(*(large("model", "prefill of 512", {OURS: 1, "llama.cpp": x}, type=t) for t, x in leads.items()))
    assert verdict("Prefill of 512, 1.7B IQ4_XS and Q3_K_M", run)[1:4] == ("missed", 1.9, 2)


def test_a_further_format_is_held_to_q4_k_which_is_no_peer():
    times = timed({OURS: 2, linear.Q4_K: 1, "onnxruntime": 4})
    run = run_of(Measurement("linear", "linear", "4096×4096", 512, "fp8", times=times))
    assert verdict("Q4_K's, 4096×4096 at 512 rows", run)[1:3] == ("missed", 2)
    assert verdict("Q4_K's, 4096×4096 at one row", run).outcome == "not measured"
    assert verdict(EACH_OP, run)[1:3] == ("met", 2)


def test_a_patched_model_is_held_to_the_runner_which_is_no_peer():
    case = Measurement("patched models", "decode", times=timed({"wootz": 5, "wootz.llm": 3, "unpatched": 20}))
    found = verdict("Decode of a patched model", run_of(case))
    assert (found.outcome, found.figure, case.lead) == ("missed", pytest.approx(0.6), 4)


def test_loading_is_held_to_llama_cpp_and_quantizing_to_a_rate():
    load = large(loading.GROUP, loading.LOADING, {OURS: 2, "llama.cpp": 1})
    run = run_of(load, large(loading.GROUP, loading.QUANTIZING, {OURS: 2}, type="BF16 to q4_0", work=3, unit="GB"))
    assert verdict("Loading 1.7B", run)[1:3] == ("missed", 0.5)
    assert verdict("`quantize=`", run)[1:3] == ("met", 1.5)


def test_parts_merge_into_a_whole_run_in_which_later_figures_count():
    parts = [run_of(norm(1, rows=rows, torch=0.5), filters=f"--part {part}") for rows, part in enumerate(PARTS, 1)]
    again = run_of(norm(1, rows=1, torch=2), filters="--op rms_norm")
    merged = Run.merged([*parts, again])
    assert merged.is_whole
    assert [m.lead for m in merged.measurements] == [2] + [0.5] * (len(PARTS) - 1)
    assert not Run.merged([*parts[1:], again]).is_whole
    for gap in ({"finished": False}, {"peers": {"torch": ABSENT}}, {"peers": {"torch": LEFT_OUT}}):
        assert not Run.merged([*parts, run_of(**gap)]).is_whole
    assert not Run.merged([*parts, run_of(filters="--rounds 1")]).is_whole


def test_the_command_merges_only_runs_of_one_machine(tmp_path, capsys):
    runs = run_of(norm(1)), run_of(norm(1, rows=1)), Run({"processor": "Abacus", "threads": "8"}, {})
    loads = []
    for number, run in enumerate(runs):
        (tmp_path / f"{number}.json").write_text(run.as_json())
        loads += ["--load", str(tmp_path / f"{number}.json")]
    assert main(["bench", *loads[:4], "--json"]) == 0
    assert [m["rows"] for m in json.loads(capsys.readouterr().out)["measurements"]] == [512, 1]
    assert main(["bench", *loads]) == 1
    assert "need the same threads, got 2 and 8" in capsys.readouterr().err


def test_a_share_is_of_the_strongest_limit():
    copies = timed({"slow copy": 2, "fast copy": 0.7})
    case = Measurement("traffic", "add_rms_norm", rows=512, times=timed({OURS: 1}), limits=copies)
    assert verdict("a copy's speed", run_of(case))[1:3] == ("missed", 0.7)


@pytest.mark.parametrize(("seconds", "outcome"), [(2.9, "met"), (3.1, "missed")])
def test_a_cost_is_an_upper_bound(seconds, outcome):
    start = Measurement("startup", startup.WARM, "SmolLM2-135M", times=timed({OURS: seconds}))
    assert verdict("warm", run_of(start)).outcome == outcome


@pytest.mark.parametrize("gap", [{"filters": "--rows 512"}, {"finished": False}, {"peers": {"torch": ABSENT}}])
def test_a_run_with_gaps_cannot_meet_a_target(gap):
    assert verdict(EACH_OP, run_of(norm(1, numpy=2), **gap)).outcome == "met so far"


def test_a_wrong_result_misses_and_no_result_is_not_measured():
    wrong = Measurement("norms", "rms_norm", rows=512, fault="off by one")
    assert verdict(MEAN, run_of(norm(1, torch=9), wrong)).outcome == "missed"
    assert verdict(MEAN, run_of(norm(1))).outcome == "not measured"


@pytest.fixture
def saved(tmp_path):
    op = norm(0.001, torch=0.002)
    op.times["numpy"], op.missing["onnxruntime"] = Timing([0.5], "stopped"), ABSENT
    models = (model(name, "Q8_0", 0.1, 0.2, 0.4) for name in ("prefill of 512", "decode"))
    run, path = run_of(op, *models), tmp_path / "run.json"
    path.write_text(run.as_json())
    return run, path


def test_json_round_trips(saved):
    run, path = saved
    assert Run.load(path) == run


def test_tables_show_figures_marks_and_absent_peers(saved, capsys):
    run, path = saved
    assert main(["bench", "--load", str(path), "--markdown"]) == 0
    text = capsys.readouterr().out
    assert "| rms_norm, 4096, 512 rows, float32 | 1.00 ms ±0% | 500 ms* | 2.00 ms ±0% | 2.00× |" in text
    assert "| 160 tokens/s ±0% | 40.0 tokens/s ±0% | 80.0 tokens/s ±0% | 2.00× |" in text
    assert "| onnxruntime | rms_norm | not installed |" in text
    assert "onnxruntime: not installed" in tables.line(run.measurements[0])


@pytest.mark.slow
def test_the_plot_is_drawn_from_a_saved_run(saved, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--load", str(saved[1]), "--plot", str(tmp_path / "plot.svg")]) == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert all(text in picture for text in ("llama.cpp", "SmolLM2-135M Q8_0", "160  (2.00×)"))


@pytest.mark.slow
def test_the_plot_shows_the_largest_model_beside_both_peers(saved, tmp_path):
    pytest.importorskip("matplotlib")
    run, path = saved
    times = {OURS: 1, "llama.cpp flash on": 4, "openvino": 2}
    run.measurements += [large("model", name, times, work=50) for name in ("prefill of 512", "decode")]
    path.write_text(run.as_json())
    assert main(["bench", "--load", str(path), "--plot", str(tmp_path / "plot.svg")]) == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert all(text in picture for text in ("llama.cpp", "OpenVINO", "1.7B Q4_K_M", "50.0  (2.00×)", "12.5", "Abacus"))
    assert "135M" not in picture


def test_a_saved_wrong_result_gives_status_1(tmp_path, capsys):
    (path := tmp_path / "run.json").write_text(run_of(Measurement("norms", "op", fault="off")).as_json())
    assert main(["bench", "--load", str(path)]) == 1
    assert "op: WRONG, and not timed: off" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/stat")
def test_a_measurement_beside_other_processes_is_marked(monkeypatch):
    monkeypatch.setattr(machine, "_seconds_of_others", iter([0, 0, 1e6]).__next__)
    quiet, busy = map(tables.line, machine.watched([norm(1), norm(1)]))
    assert "busy machine" in busy
    assert "busy machine" not in quiet


def test_filters_choose_the_tasks():
    def titles(**filters):
        return [task.title for task in suite.tasks(suite.Selection(**filters))[1:]]

    assert titles(shape=["4096x4096"], rows=[1], type=["Q6_K"]) == ["linear 4096×4096 × 1 q6_k"]
    assert titles(model=["360m"], type=["q4_0"]) == ["SmolLM2-360M Q4_0"]
    assert titles(work=["patch"], model=["360m"]) == ["SmolLM2-360M beside the runner"]
    assert titles(work=["startup"]) == ["starting SmolLM2-135M"]
    assert {"SmolLM2-135M safetensors", "SmolLM2-360M BF16", *titles(op=["all"])} < set(titles())
    types = "BF16", "Q8_0", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M"
    assert titles(part=["1.7B"]) == [f"SmolLM2-1.7B {type}" for type in types]
    assert titles(type=["q3_k_m"]) == ["SmolLM2-1.7B Q3_K_M"]
    assert sorted(title for part in PARTS for title in titles(part=[part])) == sorted(titles())


@pytest.mark.slow
def test_the_command_measures_one_op(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(peers, "keep_freed_memory", lambda: None)  # it would outlast this test
    filters = "--op rms_norm --rows 1 --shape 960 --type float32 --peer torch --rounds 8"
    assert main(["bench", *filters.split(), "--json", "--save", str(tmp_path / "run.json")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads((tmp_path / "run.json").read_text())
    read, fma, int8, op = Run.load(tmp_path / "run.json").measurements
    assert (read.name, fma.name, int8.name) == ("read bandwidth", "FMA peak", "int8 peak")
    assert op.title == "rms_norm, 960, 1 row, float32"
    assert {name: len(timing.seconds) for name, timing in op.times.items()} == {OURS: 8, "torch": 8}
    assert "met" not in {verdict["outcome"] for verdict in printed["verdicts"]}


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--op norm", 2, "--op needs to be all, rms_norm"),
        ("--type q3", 2, "--type needs to be float32"),
        ("--op rope --type q4_0", 2, "nothing is measured with all of --op rope --type q4_0"),
        ("--model absent.gguf", 2, "to be on disk"),
        ("--plot plot.txt", 2, "ends in .svg"),
        ("--save absent/run.json", 2, "a folder that exists"),
        ("--json --markdown", 2, "takes no --markdown"),
        ("--load other.json --op rope", 2, "takes no filter"),
        ("--load other.json", 1, "is not a saved benchmark run"),
    ],
)
def test_a_mistake_gets_one_line(arguments, status, text, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[1]")
    assert main(["bench", *arguments.split()]) == status
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert text in error

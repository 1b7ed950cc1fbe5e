import csv
import io
import json
import re

import numpy as np
import pytest
import scipy.stats

from fullmatch_jax import cli, sweeping
from fullmatch_jax.errors import InputError
from fullmatch_jax.reporting import charts
from fullmatch_jax.sweeping import Cell, Sweep
from tests import helpers


def finish(run, *scores):
    run.folder.mkdir(parents=True)
    (run.folder / "result.json").write_text("{}")
    lines = [
        json.dumps({"step": 60 * i, "top1": x, "k": i, "steps_per_second": 0.5})
        for i, x in enumerate(scores, 1)
    ]
    (run.folder / "metrics.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("table1", 336),
        ("table2", 6),
        ("table3", 21),
        ("table4", 27),
        ("methods", 105),
        ("terms", 15),
        ("long_tails", 24),
    ],
)
def test_a_dry_run_lists_a_shipped_sweep_and_writes_nothing(
    name, count, tmp_path, capsys
):
    cli.main(["sweep", name, "--dry_run", f"--workdir={tmp_path}"])
    _, *lines = capsys.readouterr().out.splitlines()
    assert len({line.split()[-1] for line in lines}) == len(lines) == count
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "num_labels", "paper"),
    [
        ({}, 400, 59.32),
        ({"eval_every": 7, "data_dir": "elsewhere"}, 400, 59.32),
        ({"num_steps": 100}, 400, None),
        ({"num_labels": 2500}, 2500, None),
        ({"dataset": "tfds:mnist"}, 400, None),
        ({"config": "digits"}, 40, None),
    ],
)
def test_the_papers_figure_stands_only_by_its_setting(changes, num_labels, paper):
    cell, runs = sweeping.load_sweep("table3").plan("runs", **changes)[-1]
    assert (cell.paper, runs[0].config.num_labels) == (paper, num_labels)


def test_a_change_that_would_flatten_a_sweep_is_refused():
    for changes in ({"method": "uda"}, {"seed": 1}, {"config": "digits"}):
        with pytest.raises(InputError, match="The sweep"):
            sweeping.load_sweep("table1").plan("runs", **changes)


@pytest.mark.parametrize(
    "arguments",
    [
        "--grid=eval_every=1,2",
        "--grid=anl=1 --grid=anl=0",
        "--grid=anl=1 --config.anl=0",
    ],
)
def test_a_grid_that_would_mislabel_its_cells_is_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["sweep", "--dry_run", *arguments.split()])


def table(plan, format):
    """Returns the table without its padding."""
    return re.sub(r"([ -])\1+", r"\1", sweeping.tabulate(plan, format))


def test_the_table_in_each_format(tmp_path):
    cells = [
        Cell("=a_b|", "", "digits", {}, 99),
        Cell("other", "", "digits", {"anl": False}),
    ]
    plan = Sweep(cells, seeds=(0, 1, 2)).plan(tmp_path)
    for run, scores in zip(plan[0][1], [(95, 90), (50, 92), (93, 94)], strict=True):
        finish(run, *scores)
    finish(plan[1][1][0], 70)

    assert table(plan, "markdown").splitlines() == [
        "| | Last step | Best on test | The paper's | Against =a_b\\| |",
        "|-|-|-|-|-|",
        r"| =a_b\| | 92.00 ± 2.00 | 93.67 ± 1.53 | 99.00 | |",
        "| other | 70.00 (1 of 3 seeds) | 70.00 (1 of 3 seeds) | | "
        "-20.00 (1 of 3 seeds) |",
    ]
    assert r"=a\_b$|$ & 92.00 $\pm$ 2.00 & 93.67" in table(plan, "latex")
    first, _ = csv.DictReader(io.StringIO(sweeping.tabulate(plan, "csv")))
    assert (first["row"], first["last_deviation"], first["paper"]) == (
        "'=a_b|",
        "2.0",
        "99",
    )


def test_a_fraction_gets_four_decimals(tmp_path):
    sweep = sweeping.grid("digits", {"method": ["uda", "fixmatch"]})
    plan = sweep._replace(seeds=[0]).plan(tmp_path)
    for (_, (run,)), score in zip(plan, (0.9957, 0.9968), strict=True):
        finish(run, score)
    table = sweeping.tabulate(plan)
    assert "0.9957" in table and "+0.0011" in table


def test_differences_pair_the_same_seed_in_the_same_column(tmp_path, capsys):
    axes = {"method": ["uda", "fixmatch"], "num_labels": [20, 40]}
    plan = sweeping.grid("digits", axes)._replace(seeds=range(4)).plan(tmp_path)
    scores = np.random.default_rng(0).uniform(80, 90, (4, 4))
    for (i, seed), score in np.ndenumerate(scores):
        if (i, seed) != (3, 1):  # One of the baseline's runs is unfinished.
            finish(plan[i][1][seed], 99, score)

    command = "sweep --grid method=uda,fixmatch --grid num_labels=20,40 --seeds 0 1 2 3"
    command = [*command.split(), f"--workdir={tmp_path}", "--table_only"]
    cli.main([*command, "--baseline=method=fixmatch", "--format=csv"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    for i, seeds in enumerate(([0, 1, 2, 3], [0, 2, 3])):
        test = scipy.stats.ttest_rel(scores[i, seeds], scores[i + 2, seeds])
        found = [float(rows[i][f"difference{end}"]) for end in ("_low", "_high", "")]
        ends = test.confidence_interval()
        assert found == pytest.approx([*ends, np.mean(ends)], abs=1e-4)
        assert (rows[i]["pairs"], rows[i + 2]["difference"]) == (str(len(seeds)), "")

    cli.main([*command, "--score=k", f"--figures={tmp_path}/figures"])
    printed = capsys.readouterr().out
    assert "2.00 ± 0.00" in printed and "Best" not in printed
    cli.main([*command, "--score=k", "--format=csv"])
    row = next(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert (row["last_mean"], row["best_on_test_mean"]) == ("2", "")
    assert (tmp_path / "figures/num_labels=20-k_by_time.pdf").read_bytes()[
        :4
    ] == b"%PDF"
    for wrong, message in (
        ("--baseline=uda", "none of the rows"),
        ("--score=K", "top1"),
    ):
        with pytest.raises(SystemExit):
            cli.main([*command, wrong])
        assert message in capsys.readouterr().err


def test_a_figure_has_the_mean_and_a_band_by_steps_and_by_time(tmp_path):
    ((_, runs),) = Sweep([Cell("", "", "digits", {})]).plan(tmp_path)
    for run, scores in zip(runs, [(10, 40), (20, 50), (30, 60)], strict=True):
        finish(run, *scores)
    figures = dict(charts.draw_bands({"a": [x.history() for x in runs]}, "top1"))
    for name, xs in {"top1": [60, 120], "top1_by_time": [2, 4]}.items():
        (axes,) = figures[name].axes
        np.testing.assert_allclose(axes.lines[0].get_data(), [xs, [20, 50]])
        assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {
            10,
            30,
            40,
            60,
        }


def test_a_figure_makes_up_no_score_for_a_run_that_was_scored_once():
    often = [{"step": 1, "top1": 10}, {"step": 2, "top1": 50}]
    figures = charts.draw_bands({"a": [often, [{"step": 2, "top1": 70}]]}, "top1")
    assert dict(figures)["top1"].axes[0].lines[0].get_xydata().tolist() == [[2, 60]]


def test_a_name_stays_text_in_markdown(tmp_path):
    plan = Sweep([Cell("$a$ ~~b~~\n<c>", "", "digits", {})]).plan(tmp_path)
    row = table(plan, "markdown").splitlines()[2]
    assert row.startswith(r"| \$a\$ \~\~b\~\~ \<c> |")


def test_a_sweep_survives_a_failure_and_skips_what_is_finished(tiny, tmp_path, capfd):
    config = tmp_path / "config.py"
    data = helpers.write_npz(tmp_path / "stripes.npz")
    settings = tiny | {"dataset": f"npz:{data}"}
    config.write_text(f"def get_config():\n    return {settings!r}\n")
    # 13 labels cannot be shared by the three classes.
    command = ["sweep", f"--config={config}", "--grid=num_labels=13,12", "--seeds=0"]
    command += [f"--workdir={tmp_path}/runs"]
    with pytest.raises(SystemExit, match="failed: stripes-fullflex-13-0"):
        cli.main(command)
    printed = capfd.readouterr()
    (result,) = tmp_path.glob("runs/*/result.json")
    assert "not a multiple" in printed.err
    row = printed.out.splitlines()[2].split()
    assert row[:2] == ["num_labels=12", f"{json.loads(result.read_text())['top1']:.2f}"]

    cli.main([*command, "--task=1"])
    assert capfd.readouterr() == ("", "")

    helpers.write_npz(data, test_labels=np.zeros(23, int))
    with pytest.raises(SystemExit):
        cli.main(command)
    assert "the test split has fingerprint" in capfd.readouterr().err


def test_a_changed_default_reuses_no_result_of_the_old_one(tmp_path):
    def name(**settings):
        sweep = sweeping.Sweep([sweeping.Cell("", "", "cifar10", settings)], [0])
        return sweeping.runs_of(sweep.plan(tmp_path))[0].folder.name

    assert (
        name(statistics="running") == "cifar10-fullmatch-40-0-e05a4c17"
    )  # As 0.2.0 named it.
    assert name() == name(statistics="measured") != name(statistics="running")


@pytest.mark.parametrize("names", [("minutes", "num_steps"), ("num_steps", "minutes")])
def test_one_length_cannot_be_set_where_the_other_varies(names, tmp_path):
    with pytest.raises(InputError, match=f"varies {names[0]}"):
        sweeping.grid("digits", {names[0]: [1, 2]}).plan(tmp_path, **{names[1]: 3})

"""The subcommands: each one's arguments, and its thin call into the library."""

import argparse
import json
import sys
import textwrap
from typing import Any, Literal, get_args, get_origin

import fullmatch_jax
from fullmatch_jax import config

Options = argparse.Namespace
Overrides = dict[str, Any]


def add_commands(commands: Any) -> None:
    """Adds each subcommand to an argparse group.

    Its `run` takes the options, and the `--config.KEY` overrides if `takes_settings`.
    """
    for add in (
        _add_fit,
        _add_predict,
        _add_export,
        _add_report,
        _add_train,
        _add_evaluate,
        _add_sweep,
    ):
        add(commands)


def _add_fit(commands: Any) -> None:
    def run(options: Options, overrides: Overrides) -> None:
        from fullmatch_jax.fitting import settings

        overrides = {"seed": options.seed} | overrides
        chosen = settings.for_mode(options.mode, options.backbone)
        fullmatch_jax.tune_process(config.as_config(chosen, **overrides))
        names = ["val", "test", "workdir", "mode", "backbone", "folds"]
        names += ["encoding", "path_column", "label_column", "image_folder"]
        arguments = {name: getattr(options, name) for name in names}
        fullmatch_jax.fit(options.labeled, options.unlabeled, **arguments, **overrides)

    parser = commands.add_parser(
        "fit",
        help="learn from your own photos",
        description="Trains with and without the unlabeled images, and keeps the "
        "better model. Running the same command again resumes.",
        epilog="It picks its settings and prints them. --config.KEY=VALUE overrides "
        "one, and `fullmatch train --help` lists them.",
    )
    parser.set_defaults(run=run, takes_settings=True)
    add = parser.add_argument
    add(
        "labeled",
        metavar="LABELED",
        help="a folder for each class, or a CSV file with the columns path and label. "
        "Images with a blank label, in a folder called unlabeled, or loose beside the "
        "class folders are unlabeled",
    )
    add(
        "--unlabeled",
        "--unlabelled",
        metavar="DIR",
        action="append",
        help="more unlabeled images",
    )
    add(
        "--val",
        metavar="DIR",
        help="like LABELED; judges and calibrates in place of cross-validation",
    )
    add("--test", metavar="DIR", help="like LABELED; only scored")
    add(
        "--workdir",
        metavar="RUN",
        help="the run folder (default: runs/NAME-fit-LABELS-SEED)",
    )
    add("--seed", metavar="N", default=0, help="(default: %(default)s)")
    add(
        "--mode",
        choices=("head", "finetune", "scratch"),
        default="head",
        help="train a head on the backbone's features, fine-tune all of it, or train a "
        "small network from scratch (default: %(default)s)",
    )
    add(
        "--backbone",
        metavar="NAME",
        help="a DINOv2, a ViT or a ResNet of timm, from the Hugging Face hub or a "
        "folder (default: facebook/dinov2-small)",
    )
    add(
        "--folds",
        metavar="N",
        type=int,
        help="of cross-validation; 0 for none (default: 5 for a head, or else 2)",
    )
    add = parser.add_argument_group("CSV files").add_argument
    add("--encoding", metavar="NAME", help="such as windows-1252 (default: UTF-8)")
    add("--path_column", metavar="TITLE", help="the images' column, if it is not clear")
    add("--label_column", metavar="TITLE", help="the labels' column, likewise")
    add("--image_folder", metavar="DIR", help="(default: the CSV file's folder)")


def _add_predict(commands: Any) -> None:
    def run(options: Options) -> None:
        from fullmatch_jax import files
        from fullmatch_jax.inference import listing

        if options.every_class and not options.output:
            parser.error("--every_class needs --output")
        fullmatch_jax.tune_process()
        stream = fullmatch_jax.Predictor(options.workdir).stream(options.images)
        if options.output:
            listing.write_csv(
                stream, files.local_path(options.output), options.every_class
            )
        else:
            listing.print_table(stream)

    parser = commands.add_parser(
        "predict",
        help="classify images",
        description="Prints each image's class and confidence. Unreadable images are "
        "skipped and listed.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("workdir", metavar="RUN", help="the run folder")
    add("images", metavar="IMAGES", nargs="+", help="files, or folders to search")
    add("--output", metavar="FILE.csv", help="write path, label and confidence there")
    add(
        "--every_class",
        action="store_true",
        help="add a column for each class's probability",
    )


def _add_export(commands: Any) -> None:
    def run(options: Options) -> None:
        description = fullmatch_jax.export(
            options.workdir, options.output, options.format
        )
        print(f"Wrote {options.output} and {description}")

    parser = commands.add_parser(
        "export",
        help="save a model that runs without this package",
        description="Exports a function from uint8 images to probabilities, for any "
        "batch size and device. PATH.json gets the class names and the resize recipe.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("workdir", metavar="RUN", help="the run folder")
    add(
        "--format",
        choices=("jax", "savedmodel"),
        help="a file of jax.export, or TensorFlow's folder (default: savedmodel for "
        "that ending, or else jax)",
    )
    add("--output", metavar="PATH", required=True, help="the file or folder to write")


def _add_report(commands: Any) -> None:
    def run(options: Options) -> None:
        fullmatch_jax.tune_process()
        page = fullmatch_jax.report(options.workdirs, options.output, options.figures)
        print(f"Wrote {page}")

    parser = commands.add_parser(
        "report",
        help="make an HTML page of one run or several",
        description="Writes one HTML page with curves, mistakes and sample images, and "
        "beside it a CSV file of the photos most worth labeling next.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("workdirs", metavar="RUN", nargs="+", help="run folders, to set side by side")
    add(
        "--output",
        metavar="FILE.html",
        help="(default: report.html, in RUN if there is just one)",
    )
    add("--figures", metavar="DIR", help="also save each chart there, as a PDF file")


def _add_train(commands: Any) -> None:
    def run(options: Options, overrides: Overrides) -> None:
        settings = config.load_config(options.config, **overrides)
        fullmatch_jax.tune_process(settings)
        fullmatch_jax.train(settings, options.workdir)

    parser = commands.add_parser(
        "train",
        help="train by a config, such as the paper's",
        description="Trains a classifier. Running the same command again resumes.",
        epilog=_describe_settings(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run, takes_settings=True)
    parser.add_argument(
        "--config",
        default="digits",
        help="a Python file, a run's run.json, or one of: "
        f"{', '.join(config.shipped_configs())} (default: %(default)s)",
    )
    parser.add_argument(
        "--workdir",
        metavar="RUN",
        help="the run folder (default: runs/DATASET-METHOD-LABELS-SEED)",
    )
    _add_hosts(parser)


def _add_evaluate(commands: Any) -> None:
    def run(options: Options, overrides: Overrides) -> None:
        from fullmatch_jax.training import hosts, run_folder

        # With the run's own devices, the scores repeat to the last digit.
        fullmatch_jax.tune_process(run_folder.read_record(options.workdir).config)
        scores = fullmatch_jax.evaluate(options.workdir, **overrides)
        if hosts.is_first():
            print(json.dumps(scores, indent=2))

    parser = commands.add_parser(
        "evaluate",
        help="score a run's latest checkpoint",
        description="Scores a run's latest checkpoint on its test set and prints JSON. "
        "If the data has moved, pass --config.dataset or --config.data_dir.",
    )
    parser.set_defaults(run=run, takes_settings=True)
    parser.add_argument("workdir", metavar="RUN", help="the run folder")
    _add_hosts(parser)


def _add_sweep(commands: Any) -> None:
    def run(options: Options, overrides: Overrides) -> None:
        from fullmatch_jax import sweeping

        axes = {
            name: x.split(",")
            for name, _, x in (y.partition("=") for y in options.grid)
        }
        if bool(options.sweep) == bool(axes):
            parser.error("give either SWEEP or --grid")
        if len(axes) < len(options.grid) or axes.keys() & overrides:
            parser.error("give each of the grid's settings once")
        if axes:
            sweep = sweeping.grid(options.config or "digits", axes)
        else:
            sweep = sweeping.load_sweep(options.sweep)
        sweep = sweep._replace(seeds=options.seeds or sweep.seeds)
        plan = sweep.plan(options.workdir, options.config, **overrides)
        runs = sweeping.runs_of(plan)
        if options.dry_run:
            print(sweeping.list_runs(plan), end="")
            return
        if options.task is not None:
            if not 0 <= options.task < len(runs):
                parser.error(f"--task must be from 0 to {len(runs) - 1}")
            runs = [runs[options.task]]
        failed = [] if options.table_only else sweeping.run_all(runs)
        if options.task is None:
            print(sweeping.tabulate(plan, options.format), end="")
        if failed:
            sys.exit(
                f"error: These runs failed: {', '.join(x.folder.name for x in failed)}"
            )

    parser = commands.add_parser(
        "sweep",
        help="run a grid of settings and seeds, and print its table",
        description="Trains each run that is not finished, and prints the mean and the "
        "deviation over seeds. Running the same command again resumes.",
        epilog="--config.KEY=VALUE changes a setting in every run, and `fullmatch "
        "train --help` lists them.",
    )
    parser.set_defaults(run=run, takes_settings=True)
    add, shipped = parser.add_argument, ", ".join(config.shipped_configs("sweeps"))
    add(
        "sweep", metavar="SWEEP", nargs="?", help=f"a Python file, or one of: {shipped}"
    )
    add(
        "--grid",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="in place of SWEEP, a setting's values; repeat it for more settings",
    )
    add("--config", help="the config to run on (default: the sweep's, or digits)")
    add(
        "--seeds",
        metavar="N",
        type=int,
        nargs="+",
        help="(default: the sweep's, or 0 1 2)",
    )
    add(
        "--workdir",
        metavar="DIR",
        default="runs/sweeps",
        help="for the run folders (default: %(default)s)",
    )
    add(
        "--format",
        choices=("text", "markdown", "csv", "latex"),
        default="text",
        help="of the table (default: %(default)s)",
    )
    only = parser.add_mutually_exclusive_group().add_argument
    only("--dry_run", action="store_true", help="list the runs with their numbers")
    only("--task", metavar="I", type=int, help="train just that run, for a job array")
    only("--table_only", action="store_true", help="train nothing")


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group(
        "several hosts", "A Slurm, MPI or TPU pod job is joined without these."
    )
    job.add_argument("--coordinator", metavar="HOST:PORT", help="of process 0")
    job.add_argument("--num_processes", metavar="N", type=int, help="in the job")
    job.add_argument("--process_id", metavar="I", type=int, help="from 0 to N - 1")


def _describe_settings() -> str:
    lines = ["settings, as --config.KEY=VALUE (shown: the value if a config has none):"]
    for name, field in config.SETTINGS.items():
        meaning = field.metadata["meaning"]
        for kind in (field.type, *get_args(field.type)):
            if get_origin(kind) is Literal:
                choices = [x for x in get_args(kind) if x != config.CUSTOM]
                meaning += f" [{', '.join(choices)}]"
        meaning = textwrap.indent(textwrap.fill(meaning, 74), " " * 6)
        lines.append(f"  {name}={field.default}\n{meaning}")
    return "\n".join(lines)

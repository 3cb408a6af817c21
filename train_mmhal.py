"""Train F by line 7 and a vision-language model by line 14, then test it on MMHal-Bench."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from hsclrl_lab import hardware
from hsclrl_lab.files import UserError
from hsclrl_lab.mmhal import bench, evaluation, inference, report
from hsclrl_lab.mmhal.data import CACHE_ROOT, Data, read_data
from hsclrl_lab.mmhal.settings import QUICK, Settings
from hsclrl_lab.mmhal.training import train_answerer
from hsclrl_lab.mmhal.vlm import import_transformers
from hsclrl_lab.runs import checkpoints, cli, directory
from hsclrl_lab.runs.compare import compare_runs
from hsclrl_lab.runs.directory import Results

# The settings that --ask may change, and those that --evaluate may.
ASK_OPTIONS = "adapter_scale threshold model tiles tile_grid dtype".split()
EVALUATE_OPTIONS = [*ASK_OPTIONS, "photos", "split", "descriptions", "bench_questions"]


def run_experiment(
    run_directory: Path,
    settings: Settings,
    data: Data,
    device: torch.device,
    source_directory: Path | None,
) -> Results:
    """`source_directory` is the run whose weights are evaluated or trained further."""
    checkpoint = checkpoints.read_source_checkpoint(source_directory, run_directory, settings)
    if (run_directory / "checkpoint.pt").exists():
        checkpoint = checkpoints.read_checkpoint(run_directory)
    seen = data.list_training_photos().union(checkpoint["task"]["seen"] if checkpoint else [])
    data.exclude_photos(seen)
    torch.manual_seed(settings.seed)
    answerer = inference.build_answerer(settings, checkpoint, device, CACHE_ROOT)
    results = {}
    if not settings.evaluated_digest:
        results = train_answerer(run_directory, answerer, data, seen)

    examples = data.eval_set
    answers = evaluation.answer_held_out(answerer, examples)
    report.save_held_out(run_directory / "held_out.json", examples, answers)
    results |= evaluation.evaluate_held_out(data, answers, answerer)
    if data.benchmark:
        examples = list(data.benchmark.values())
        answers = evaluation.answer_held_out(answerer, examples)
        report.save_responses(
            run_directory, data.records, dict(zip(data.benchmark, answers, strict=True))
        )
        records = {index: data.records[index] for index in data.benchmark}
        evaluation.evaluate_benchmark(answers, records, answerer, results)
    report.draw_answers(run_directory / "answers.png", examples, answers)
    return results | {
        "asked": list(data.benchmark),
        "seen_count": sum(example.kind == "seen" for example in data.eval_set),
        "hardware": hardware.describe_device(device),
    }


def answer_question(args: Namespace, options: dict) -> str:
    if not args.out:
        raise UserError("--ask needs a run directory: add --out RUN")
    if options.keys() - ASK_OPTIONS:
        raise UserError(
            f"--ask takes no setting but {', '.join(map(cli.format_flag, ASK_OPTIONS))}"
        )
    inference.read_questions([args.ask])  # report bad input before loading a model
    answerer = inference.load_answerer(args.out, args.device, **options)
    return report.format_answer(*answerer.answer_questions([args.ask]))


@cli.report_errors()
def main(argv: Sequence[str] | None = None) -> None:
    settings_type = cli.find_settings_type(argv, Settings)
    parser = cli.Parser(__doc__, settings_type)
    parser.add_argument("--quick", action="store_true", help="a short run of every stage")
    parser.add_path("--mmhal", "DIR", "MMHal-Bench (default: download it)")
    parser.add_path("--coco", "DIR", "COCO val2017 (default: download it)")
    parser.add_path("--vqa", "DIR", "VQA v1's validation questions (default: download them)")
    parser.add_path("--chair", "FILE", "CHAIR's synonyms.txt (default: download it)")
    parser.add_path("--triples", "FILE", "your own data, in JSON Lines; --evaluate answers it all")
    parser.add_path("--ratings", "FILE", "print the metrics of the official judge's ratings")
    parser.add_argument(
        "--ask", nargs=2, metavar=("IMAGE", "QUESTION"), help="ask the run in --out"
    )
    args = parser.parse_args(argv)
    if args.ratings:
        return print(bench.format_official_report(args.ratings, args.out))
    if args.compare:
        return print(compare_runs(args.compare, Settings, report.compute_summary, args.out))
    options, source_directory, base = parser.read_request(args, *EVALUATE_OPTIONS)
    if hasattr(settings_type, "open_run"):  # a stored run of formats 1 to 3
        return print(settings_type.open_run(args, options))
    if args.ask:
        return print(answer_question(args, options))

    device = hardware.prepare_device(args.device)
    options = (QUICK if args.quick else {}) | options
    if args.evaluate and args.triples and not args.mmhal:
        options.setdefault("bench_questions", 0)
    run_directory, settings = directory.resolve_run(settings_type, options, args.out, base)
    is_finished = directory.is_finished(run_directory)
    if not is_finished and not settings.evaluated_digest:
        settings.check_training()
    if base and settings.verifier != base.verifier:
        raise UserError(f"{source_directory} was trained with --verifier {base.verifier}")
    experiment: Callable[[], Results] = dict
    if not is_finished or args.triples or args.coco or args.vqa or args.mmhal:
        import_transformers()
        data = read_data(args, settings)
        options["data"] = data.compute_digest()
        run_directory, settings = directory.resolve_run(settings_type, options, args.out, base)
        experiment = partial(
            run_experiment, run_directory, settings, data, device, source_directory
        )
    directory.execute_run(run_directory, settings, experiment)
    print(directory.format_report(run_directory, settings, report.format_tables))


if __name__ == "__main__":
    main()

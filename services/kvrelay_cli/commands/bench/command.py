"""`kvrelay bench`: checks what it can, warms the server up, and runs each workload in turn."""

from datetime import UTC, datetime
from pathlib import Path

from tqdm import tqdm

from kvrelay import __version__
from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.load import Load
from kvrelay_cli.commands.bench.options import Limits, OutputOptions, RequestOptions, Shape
from kvrelay_cli.commands.bench.prompts import common_fields
from kvrelay_cli.commands.bench.report import describe
from kvrelay_cli.commands.bench.results import Run, summarize, write_run
from kvrelay_cli.commands.bench.workloads import check_fits, make_plans, random_plan
from kvrelay_cli.launcher.process import allow_many_connections
from kvrelay_cli.remote import Remote, RemoteOptions
from kvrelay_cli.terminal import one_line


async def bench(
    workloads: list[str],
    server: RemoteOptions,
    shape: Shape,
    options: RequestOptions,
    limits: Limits,
    output: OutputOptions,
) -> Run:
    """If it is cancelled, as by Ctrl-C, it still prints and saves what had finished."""
    if output.label and not output.json_file:
        raise StartupError("--label needs --json")
    if options.vocab_size != RequestOptions().vocab_size and options.prompt_format != "ids":
        raise StartupError("--vocab-size needs --prompt-format ids")
    plans = make_plans(workloads, shape, options.seed)
    allow_many_connections()
    async with Remote(server) as remote:
        model = await remote.find_model()
        fields = common_fields(model.id, options)
        if model.max_model_len:
            for plan in plans:
                check_fits(plan, model.max_model_len)
        if count := options.warmup_requests:
            short = Shape(requests=count, concurrency=count, input_tokens=32, output_tokens=8)
            await _warm_up(Load(remote, random_plan("warm-up", short, 0), options, fields))

        run = Run(
            label=output.label,
            kvrelay_version=__version__,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            url=remote.url,
            model=model.id,
            options=options,
            limits=limits,
        )
        _save(run, output)  # a path that cannot be written shows now, and not after the run
        print(f"{one_line(model.id)} at {remote.url}", flush=True)
        for plan in plans:
            load, is_interrupted = Load(remote, plan, options, fields), True
            try:
                await _run_with_progress(load)
                is_interrupted = False
            finally:
                run.results.append(summarize(load, limits, is_interrupted=is_interrupted))
                _save(run, output)
                print(f"\n{describe(run.results[-1])}", flush=True)
    return run


async def _warm_up(load: Load) -> None:
    await load.run()
    if (error := load.records[0].error) and all(record.error for record in load.records):
        hint = "\n--prompt-format, --vocab-size and --extra-body change what is sent"
        raise StartupError(f"{error}{hint * (error.status in (400, 404, 422))}")


async def _run_with_progress(load: Load) -> None:
    total = sum(turn.output_tokens for turns in load.plan.conversations for turn in turns)
    # With `disable=None` there is a bar only on a terminal.
    with tqdm(desc=load.plan.name, total=total, unit="tok", leave=False, disable=None) as bar:
        load.on_progress = bar.update
        await load.run()


def _save(run: Run, output: OutputOptions) -> None:
    if output.json_file:
        write_run(run, Path(output.json_file))

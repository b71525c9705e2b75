import contextlib
import dataclasses
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tilefuse.cli.errors import UsageError, as_usage_error, require_extra
from tilefuse.cli.terminal import SOURCE_HELP, console, one_or_several, option, print_table
from tilefuse.cli.train_settings import LENGTHS, chosen_settings, from_file, read_config, written
from tilefuse.utils.printing import printable

# Written out, so that --help imports no method.
_METHODS = (
    "simclr, moco, mae, dino, dinov2, distill, video-color, context, jigsaw, rotation, colorization, "
    "split-brain or inpainting."
)


def train(
    context: typer.Context,
    method: Annotated[str, typer.Argument(help=_METHODS)],
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="A folder of images, a .txt list of them, tar or parquet shards, or arrays; "
            "for video-color, clips. Repeat it for more.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or extend it.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
    config: Annotated[
        Path | None,
        typer.Option(
            help="A TOML file of options and settings, such as a run's config.toml.",
            callback=read_config,
            is_eager=True,
        ),
    ] = None,
    epochs: Annotated[int | None, option("Length", "Passes over the data. Default: the preset's.")] = None,
    steps: Annotated[int | None, option("Length", "Batches.")] = None,
    minutes: Annotated[float | None, option("Length", "Training time; the schedules follow it.")] = None,
    preset: Annotated[str | None, option("Settings", "tiny (the default), base or paper.")] = None,
    init: Annotated[
        str | None, option("Settings", f"Weights to start from. {SOURCE_HELP}", metavar="SOURCE")
    ] = None,
    teacher: Annotated[
        str | None, option("Settings", "For distill and dinov2: the encoder to learn from.", metavar="SOURCE")
    ] = None,
    seed: Annotated[
        int | None, option("Settings", "Seeds the weights, batches and views. Default: 0.")
    ] = None,
    encoder: Annotated[str | None, option("Settings", "A timm architecture, such as resnet18.")] = None,
    batch_size: Annotated[int | None, option("Settings", "Images in a step, over all ranks.")] = None,
    image_size: Annotated[int | None, option("Settings", "The views' side, in pixels.")] = None,
    assignments: Annotated[
        list[str] | None,
        option("Settings", "Any setting. Repeat it for more.", "--set", metavar="NAME=VALUE"),
    ] = None,
    list_settings: Annotated[
        bool, option("Settings", "Print the settings with their values, and stop.", "--list-settings")
    ] = False,
    device: Annotated[str, option("Machine", "auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, option("Machine", "auto, fp32, bf16 or fp16.")] = "auto",
    workers: Annotated[int | None, option("Machine", "Processes that decode image files.")] = None,
    cache: Annotated[
        Path | None,
        option("Speed and memory", "A folder that keeps decoded pixels for later epochs and runs."),
    ] = None,
    compile: Annotated[
        bool | None,
        option(
            "Speed and memory",
            "Compile the encoder's blocks. Default: in long runs on a GPU.",
            "--compile/--no-compile",
        ),
    ] = None,
    cuda_graphs: Annotated[
        bool,
        option(
            "Speed and memory", "Replay the forward and backward passes as a CUDA graph.", "--cuda-graphs"
        ),
    ] = False,
    micro_batch: Annotated[
        int | None, option("Speed and memory", "The most images that a device runs at once.")
    ] = None,
    activation_checkpointing: Annotated[
        bool,
        option(
            "Speed and memory", "Recompute each block in the backward pass.", "--activation-checkpointing"
        ),
    ] = False,
    fsdp: Annotated[
        bool, option("Speed and memory", "Shard the model over torchrun's ranks.", "--fsdp")
    ] = False,
    checkpoint_seconds: Annotated[
        float | None, option("Machine", "Between checkpoints. Default: 30, or more if they are slow.")
    ] = None,
    knn_every: Annotated[
        int, option("Logging", "Steps between kNN scores, if the images have labels. 0 for none.", min=0)
    ] = 200,
    log_with: Annotated[
        list[str] | None, option("Logging", "wandb or mlflow, besides TensorBoard. Repeat it for both.")
    ] = None,
) -> None:
    """Train an encoder on unlabelled images or video."""
    if not list_settings and (not data or out is None):
        raise UsageError(f"Missing option '{'--out' if data else '--data'}'.")
    require_extra("accelerate", "matplotlib", "PIL", "safetensors", "tensorboard", "timm")
    import torch.distributed as dist

    from tilefuse.cli.heap import freed_memory_kept
    from tilefuse.methods.presets import settings_for
    from tilefuse.training import Trainer
    from tilefuse.training.signals import Interrupted
    from tilefuse.utils.devices import find_device

    named = {"encoder": encoder, "batch_size": batch_size, "image_size": image_size, "epochs": epochs}
    named |= {"init": init, "teacher": teacher}
    with as_usage_error(), contextlib.ExitStack() as stack:
        defaults = settings_for(method, preset or "tiny")
        settings = chosen_settings(context, named, assignments or [], dataclasses.asdict(defaults))
        if typed := [x for x in LENGTHS if context.params[x] is not None and not from_file(context, x)]:
            # A length on the command line replaces the file's, whatever its unit.
            steps, minutes = (context.params[x] if x in typed else None for x in ("steps", "minutes"))
            if "epochs" not in typed and (
                from_file(context, "epochs") or "epochs" in context.meta.get("settings", {})
            ):
                del settings["epochs"]
        if list_settings or out is None or not data:
            values = dataclasses.asdict(settings_for(method, preset or "tiny", **settings))
            print_table(["setting", "value"], [(name, written(x)) for name, x in values.items()])
            return
        if find_device(device).type == "cpu":
            stack.enter_context(freed_memory_kept())
        try:
            trainer = Trainer(
                method,
                preset=preset,
                settings=settings,
                steps=steps,
                minutes=minutes,
                seed=seed,
                device=device,
                precision=precision,
                workers=workers,
                cache=cache,
                compile=compile,
                cuda_graphs=cuda_graphs,
                micro_batch=micro_batch,
                activation_checkpointing=activation_checkpointing,
                fsdp=fsdp,
                checkpoint_seconds=checkpoint_seconds,
                knn_every=knn_every,
                log_with=log_with or None,
            )
            run = trainer.fit(one_or_several(data), out, resume=resume, overwrite=overwrite)
        except (FloatingPointError, Interrupted) as stop:
            console(stderr=True).print(f"tilefuse: {stop}", soft_wrap=True)
            raise typer.Exit(128 + stop.number if isinstance(stop, Interrupted) else 1) from stop
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    if os.environ.get("RANK", "0") == "0":
        print(printable(_next_step(out, data if run.classes else None, defaults.for_tracking)))


def _next_step(out: Path, labelled: list[str] | None, for_tracking: bool) -> str:
    run = shlex.quote(str(out))
    if for_tracking:
        return f"Next: tilefuse track --encoder {run} --frames CLIP --mask FIRST.png --out DIR"
    if labelled is None:
        return f"Next, on images with a subfolder a class: tilefuse eval {run} --data DIR --protocol knn"
    return (
        f"Next: tilefuse eval {run} {' '.join(f'--data {shlex.quote(x)}' for x in labelled)} --protocol knn"
    )

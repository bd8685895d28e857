"""The benchmarks. The candidate always runs through the calls that the notebooks use."""

import locale
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from monai.transforms import LoadImage
from sklearn.metrics import roc_auc_score

from lungbook.benchmarks import baselines
from lungbook.benchmarks.baselines import BaselineTrainer
from lungbook.benchmarks.detection import benchmark_detection
from lungbook.benchmarks.timing import (
    Result,
    add_peak_fraction,
    compare_throughput,
    measure_seconds,
)
from lungbook.ct.scan import read_ct
from lungbook.data.patch_set import PatchSet
from lungbook.datasets.cohorts import load_volumes
from lungbook.datasets.registry import load_masked_nodules, load_nodules
from lungbook.label_noise.inconsistency import TRUSTED_PER_CLASS, count_inconsistencies
from lungbook.models.convlstm import ConvLSTMNet
from lungbook.models.memory import MemoryNetwork
from lungbook.models.resnet import ResNet50
from lungbook.models.unet import NoduleUNet
from lungbook.training import episodes, presets, segmentation
from lungbook.training.batch_loader import BatchLoader
from lungbook.training.classifier import Classifier
from lungbook.training.fitting import fit
from lungbook.training.recipe import Recipe
from lungbook.utils.hardware import Hardware

FEATURE_COUNT = 512
TIMEOUT_FACTOR = 15
"""The baseline is stopped at this multiple of the candidate's time; the ratio is then a bound."""


@dataclass(frozen=True)
class Context:
    """The inputs of a benchmark.

    Attributes:
        hardware: The device and the precision.
        directory: A directory for temporary files.
        nodules: The patches for `time_to_auc`, or None for phantoms.
        scan: A DICOM series for `read_ct` and `scan`, or None for a synthetic one.
    """

    hardware: Hardware
    directory: Path
    nodules: PatchSet | None = None
    scan: Path | None = None


def _compare_training(
    baseline: BaselineTrainer,
    fit_candidate: Callable[..., Any],
    batch_size: int,
    unit: str,
    cpu_steps: int,
    gpu_steps: tuple[int, int] = (30, 300),
) -> Result:
    """Compare training throughput. `fit_candidate(steps=, seed=)` returns a trained model.

    `gpu_steps` has the baseline's and the candidate's steps per round, a second or two for each.
    """
    on_gpu = baseline.hardware.device == "cuda"
    baseline_steps, steps = gpu_steps if on_gpu else (cpu_steps, cpu_steps)
    return compare_throughput(
        lambda _: baseline_steps * batch_size / baseline.time_steps(baseline_steps),
        lambda seed: steps * batch_size / fit_candidate(steps=steps, seed=seed).history.seconds,
        unit,
    )


def _fit_recipe(
    recipe: Recipe, train: Any, hardware: Hardware, steps: int, seed: int = 0
) -> Classifier:
    recipe = replace(recipe, schedule=replace(recipe.schedule, steps=steps))
    return fit(recipe, train, seed=seed, hardware=hardware)


def _benchmark_resnet3d(context: Context) -> Result:
    patches, hardware = load_nodules(profile="smoke"), context.hardware
    recipe = presets.recipe("resnet_3d", patches, "paper")
    batch_size = recipe.schedule.batch_size
    batches = baselines.iterate_patch_batches(patches, recipe.frame, batch_size, hardware.device)
    baseline = BaselineTrainer(ResNet50(3), batches, hardware)
    fit_candidate = partial(_fit_recipe, recipe, patches, hardware)
    result = _compare_training(baseline, fit_candidate, batch_size, "patches", cpu_steps=20)
    batch = torch.empty(batch_size, 1, 32, 32, 32)
    return add_peak_fraction(result, baseline.model, batch, hardware)


def _benchmark_unet(context: Context) -> Result:
    cubes, hardware = load_masked_nodules("phantoms", "smoke"), context.hardware
    batch_size = segmentation.BATCH_SIZE
    batches = baselines.iterate_cube_batches(cubes, segmentation.SIDE, batch_size, hardware.device)
    network = NoduleUNet(segmentation.WIDTHS, segmentation.STRIDES)
    baseline = BaselineTrainer(network, batches, hardware, baselines.compute_segmentation_loss)
    fit_candidate = partial(segmentation.fit_outliner, cubes, hardware=hardware)
    return _compare_training(baseline, fit_candidate, batch_size, "cubes", cpu_steps=20)


def _benchmark_convlstm(context: Context) -> Result:
    train, hardware = load_volumes(profile="smoke").split()[0][:2], context.hardware
    recipe = presets.recipe("conv_lstm", train, "paper")
    recipe = replace(recipe, schedule=replace(recipe.schedule, batch_size=len(train)))
    images = torch.cat(list(BatchLoader.from_recipe(recipe, train)))
    baseline = BaselineTrainer(ConvLSTMNet(), repeat((images, torch.tensor(train.label))), hardware)
    fit_candidate = partial(_fit_recipe, recipe, train, hardware)
    result = _compare_training(
        baseline, fit_candidate, len(train), "volumes", cpu_steps=2, gpu_steps=(4, 100)
    )
    return add_peak_fraction(result, baseline.model, images, hardware)


def _make_features(count: int = 2000) -> tuple[np.ndarray, np.ndarray]:
    labels = np.arange(count) % 2
    noise = np.random.default_rng(0).standard_normal((count, FEATURE_COUNT), "f4")
    return noise + labels[:, None].astype("f4") / 4, labels


def _benchmark_memory_network(context: Context) -> Result:
    features, labels = _make_features()
    hardware = replace(context.hardware, bfloat16=False)  # `fit_memory_network` uses float32.
    rng, batch_size = np.random.default_rng(0), episodes.BATCH_SIZE
    samples = (episodes.sample_episodes(labels, batch_size, rng) for _ in repeat(None))
    batches = (
        (torch.tensor(features[sample.cases]), torch.tensor(sample.shuffled)) for sample in samples
    )
    network = MemoryNetwork(FEATURE_COUNT)
    baseline = BaselineTrainer(network, batches, hardware, baselines.compute_episode_loss)
    fit_candidate = partial(episodes.fit_memory_network, features, labels)
    return _compare_training(baseline, fit_candidate, batch_size, "episodes", cpu_steps=60)


def _benchmark_inconsistencies(context: Context) -> Result:
    """Compare one call of `count_inconsistencies` for all cases with one call for each."""
    features, labels = _make_features()
    trusted = features[: 2 * TRUSTED_PER_CLASS], labels[: 2 * TRUSTED_PER_CLASS]
    model = episodes.fit_memory_network(features, labels, steps=3)

    def score_batches(batch_size: int) -> None:
        for start in range(0, len(labels), batch_size):
            rows = slice(start, start + batch_size)
            count_inconsistencies(model, features[rows], labels[rows], *trusted)

    return compare_throughput(
        lambda _: len(labels) / measure_seconds(lambda: score_batches(1)),
        lambda _: len(labels) / measure_seconds(lambda: score_batches(len(labels))),
        "seeds",
    )


def _benchmark_time_to_auc(context: Context) -> Result:
    """Compare the training time to a target validation AUC, excluding the validation itself."""
    patches, hardware = (context.nodules or load_nodules()).plane("sagittal"), context.hardware
    target_auc = 0.75 if patches.origin.synthetic else 0.97
    train, val, _ = patches.split()
    hardware.set_seed(0)
    # Both use this recipe's network, input grid and batch size.
    recipe = replace(presets.make_compact_recipe(train), views=1)
    batch_size = recipe.schedule.batch_size
    batches = baselines.iterate_patch_batches(train, recipe.frame, batch_size, hardware.device)
    baseline = BaselineTrainer(recipe.network(), batches, hardware)
    baseline.time_steps(1)  # Warm-up.
    images = baselines.resample_patches(val, recipe.frame).to(hardware.device)

    candidate_seconds = 0.0
    for attempt in range(5):  # A schedule has a fixed length, so each attempt restarts, and counts.
        model = _fit_recipe(recipe, train, hardware, steps=250 * 2**attempt)
        candidate_seconds += model.history.seconds
        if roc_auc_score(val.label, model.logits(val)) >= target_auc:
            break
    else:
        print(f"time_to_auc: lungbook did not reach an AUC of {target_auc}.", file=sys.stderr)
        candidate_seconds = np.inf

    baseline_seconds = 0.0
    for _ in range(200):
        baseline_seconds += baseline.time_steps(100)
        with torch.no_grad():
            logits = torch.cat([baseline.model.eval()(batch) for batch in images.split(256)])
        auc = roc_auc_score(val.label, logits.cpu().numpy())
        if auc >= target_auc or baseline_seconds > TIMEOUT_FACTOR * candidate_seconds:
            break
    if auc < target_auc:
        print(f"time_to_auc: the baseline did not reach an AUC of {target_auc}.", file=sys.stderr)
    unit = f"s to AUC {target_auc} on {patches.origin.name}"
    return Result(baseline_seconds, candidate_seconds, unit, baseline_seconds / candidate_seconds)


def _benchmark_read_ct(context: Context) -> Result:
    directory = context.scan or _write_series(context.directory / "series")
    with warnings.catch_warnings(action="ignore"):  # MONAI warns about readers that are unused.
        load_image = LoadImage(ensure_channel_first=True)
    return compare_throughput(
        lambda _: 1 / measure_seconds(lambda: load_image(directory)),
        lambda _: 1 / measure_seconds(lambda: read_ct(directory)),
        "scans",
        round_count=7,
    )


def _write_series(directory: Path) -> Path:
    """Write a DICOM series of 250 synthetic slices of 512 x 512."""
    directory.mkdir()
    previous_locale, writer = locale.setlocale(locale.LC_ALL), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    hu = np.random.default_rng(0).choice(np.array([-1000, -850, 40], np.int16), (512, 512))
    for index in range(250):
        image = sitk.GetImageFromArray(hu[None])
        tags = {"0008|0060": "CT", "0020|000e": "2.25.1", "0008|0018": f"2.25.1.{index + 1}"}
        tags |= {"0020|0032": f"0\\0\\{index}", "0020|0037": "1\\0\\0\\0\\1\\0"}
        for tag, value in (tags | {"0020|0013": str(index)}).items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(directory / f"{index:03}.dcm"))
        writer.Execute(image)
    locale.setlocale(locale.LC_ALL, previous_locale)  # The DICOM writer sets the C locale.
    return directory


BENCHMARKS: dict[str, Callable[[Context], Result]] = {
    "resnet3d": _benchmark_resnet3d,
    "unet": _benchmark_unet,
    "convlstm": _benchmark_convlstm,
    "mann": _benchmark_memory_network,
    "idf": _benchmark_inconsistencies,
    "time_to_auc": _benchmark_time_to_auc,
    "read_ct": _benchmark_read_ct,
    "scan": lambda context: benchmark_detection(context.hardware, context.directory, context.scan),
}

"""The training loop, with validation and a checkpoint to resume from."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dmsr_ros.inference.networks.base import Network, SurfaceHypotheses, Trunk
from dmsr_ros.inference.networks.guided import GuidedNetwork
from dmsr_ros.inference.networks.idfe import IdfeCascade
from dmsr_ros.inference.networks.storage import ARCHITECTURES, export_network, load_network
from dmsr_ros.models import model_files
from dmsr_ros.simulation.assets import load_assets
from dmsr_ros.simulation.sensors import SceneRenderer
from dmsr_ros.training import losses
from dmsr_ros.training.checkpoints import TrainingRun
from dmsr_ros.training.data import Batch, BatchGenerator, Domain
from dmsr_ros.training.frames import FrameSet, load_split
from dmsr_ros.training.optimizer import Optimizer, get_rate_fraction
from dmsr_ros.training.pool import CropPool
from dmsr_ros.training.quantization import calibrate_ranges, simulate_quantization
from dmsr_ros.training.recipes import Recipe
from dmsr_ros.training.step import STEPS_PER_SYNC, TrainingStep, open_training_step
from dmsr_ros.training.validation import validate_network
from dmsr_ros.utils.filesystem import replace_atomically
from dmsr_ros.weights import Weights, read_weights

CHECKPOINT_INTERVAL_S = 20
VALIDATION_POINTS = (0.25, 0.5, 0.75)  # of the run, and at its end
VALIDATION_SEEDS = range(1 << 30, (1 << 30) + 32)  # one for each batch
TEXTURE_COUNT = 64  # frames that also serve as textures


def train_network(
    directories: Sequence[Path],
    output: Path,
    recipe: Recipe,
    start: Sequence[Weights],
    command: str,
) -> None:
    """Train from the weights `start`, or from scratch, and write the weights file `output`.

    Resumes from `output` + ".checkpoint" if that exists. Raises `ValueError` for unusable data,
    a checkpoint of another run, or divergence.
    """
    torch.manual_seed(recipe.seed)
    torch.set_flush_denormal(True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = _move_to_device(_build_network(recipe, start), device)
    training, held_out = load_split(directories, recipe)
    photographs = [f.rgb for f in training.sample_frames(np.random.default_rng(0), TEXTURE_COUNT)]
    assets = load_assets(Path(recipe.assets) if recipe.assets else None, photographs)
    renderer, teacher = SceneRenderer(assets, device), _load_teacher(recipe, network, device)
    names = tuple(dict.fromkeys(network.inputs + (teacher.inputs if teacher else ())))
    validator, count = BatchGenerator(held_out, renderer, recipe, names), 2 + 2 * (device == "cuda")
    validation = [validator.generate_batch(count, [seed]) for seed in VALIDATION_SEEDS]
    ranges = start[0].description.get("ranges", {}) if start else {}
    if recipe.eight_bits:
        inputs = [torch.cat([batch[name] for batch in validation]) for name in network.inputs]
        ranges = calibrate_ranges(network, inputs)
    data_id = [_hash_frames(training), *(directory.resolve().name for directory in directories)]
    sources = {"training data": data_id, "--init": [each.digest for each in start]}
    run = TrainingRun(recipe, sources, network, Optimizer(network, recipe.learning_rate))
    checkpoint = output.with_name(output.name + ".checkpoint")
    if checkpoint.exists():
        run.load_checkpoint(checkpoint)
        print(f"resuming from the checkpoint {checkpoint} at step {run.step}")

    generator = BatchGenerator(training, renderer, recipe, names)
    pool = CropPool(generator, recipe.batch, recipe.seed, run.step)
    compute_loss = _make_loss_function(network, recipe, teacher)
    with (
        simulate_quantization(network, ranges),
        open_training_step(compute_loss, run.optimizer, pool) as step,
    ):
        _run_steps(run, step, checkpoint, validation)
    provenance = recipe.get_provenance(command, directories) | {
        "ranges": ranges,
        "steps_taken": run.step,
        "validation": _report_validation(run, validation),
        "started_from": [
            {key: value for key, value in weights.description.items() if key != "ranges"}
            for weights in start
        ],
    }
    with replace_atomically(output) as temporary_path:
        temporary_path.write_bytes(export_network(network, provenance))
    checkpoint.unlink(missing_ok=True)


def _run_steps(
    run: TrainingRun, step: TrainingStep, checkpoint: Path, validation: Sequence[Batch]
) -> None:
    started, saved_s = time.monotonic() - run.elapsed_s, run.elapsed_s
    with tqdm(desc="training", total=100, initial=int(100 * run.progress), unit="%") as bar:
        while (previous := run.progress) < 1:
            warm_up_steps = min(300, run.recipe.steps / 10)
            loss = step(run.step, get_rate_fraction(run.step, warm_up_steps, previous))
            run.step, run.elapsed_s = run.step + 1, time.monotonic() - started
            is_due = run.elapsed_s >= saved_s + CHECKPOINT_INTERVAL_S or run.progress >= 1
            if (is_due or run.step % STEPS_PER_SYNC == 0) and not loss.isfinite():
                raise ValueError(f"training diverged at step {run.step}: lower --learning-rate")
            bar.update(min(int(100 * run.progress), 100) - bar.n)
            if is_due:
                bar.set_postfix(step=run.step, loss=loss.item())
                run.save_checkpoint(checkpoint)
                saved_s = run.elapsed_s
            if any(previous < point <= run.progress < 1 for point in VALIDATION_POINTS):
                _report_validation(run, validation)


def _make_loss_function(
    network: Network, recipe: Recipe, teacher: Network | None
) -> Callable[[Batch], Tensor]:
    def compute_loss(batch: Batch) -> Tensor:
        prediction = network.predict_log_depth(*(batch[name] for name in network.inputs))
        if recipe.protocol == "bicubic" and isinstance(prediction, Tensor):
            return losses.compute_l1_loss(prediction, batch)
        loss = losses.compute_depth_loss(prediction, batch, recipe.ghost_weight)
        if teacher and isinstance(prediction, SurfaceHypotheses):
            target = teacher.predict_log_depth(*(batch[name] for name in teacher.inputs))
            assert isinstance(target, SurfaceHypotheses)
            weight = batch["weight"] * (batch["domain"] <= Domain.PLAIN)
            loss = loss + losses.compute_distillation_loss(prediction, target, weight)
        return loss

    return torch.compile(compute_loss, dynamic=False) if recipe.compiled else compute_loss


def _report_validation(run: TrainingRun, batches: Sequence[Batch]) -> dict[str, dict[str, float]]:
    scores = validate_network(run.network, batches)
    for domain, score in scores.items():
        tqdm.write(f"step {run.step}, held out, {domain}: {score}")
    return scores


def _hash_frames(frames: FrameSet) -> str:
    digest = hashlib.sha256()
    for frame in frames.frames:
        digest.update(frame.depth[::4].tobytes() + frame.rgb[::4].tobytes())
    return digest.hexdigest()


def _move_to_device(network: Network, device: str) -> Network:
    if device == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # it would round absolute depth to a thousandth
        has_bfloat16 = torch.cuda.is_bf16_supported(False)
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    for module in network.modules():
        if isinstance(module, Trunk):
            module.trains_in_bfloat16 = has_bfloat16
    return network.to(device).train()


def _load_teacher(recipe: Recipe, student: Network, device: str) -> Network | None:
    if not recipe.teacher:
        return None
    teacher = load_network(read_weights(model_files(recipe.teacher)[0]))
    if not (isinstance(teacher, GuidedNetwork) and isinstance(student, GuidedNetwork)):
        raise ValueError("--teacher applies to realtime and accurate only")
    return teacher.requires_grad_(False).to(device)


def _build_network(recipe: Recipe, start: Sequence[Weights]) -> Network:
    networks = [load_network(weights) for weights in start]
    if not networks:
        return ARCHITECTURES[recipe.architecture](**recipe.options)
    if len(networks) == 1:
        if isinstance(networks[0], GuidedNetwork) and recipe.architecture == "guided":
            networks[0].add_inputs(wide=True, amplitude=True)
        return networks[0]
    if [weights.description["architecture"] for weights in start] != ["idfe", "idfe"]:
        raise ValueError("only a cascade starts from several files: two idfe, coarse then fine")
    cascade = IdfeCascade(**networks[0].options)
    cascade.coarse.load_state_dict(networks[0].state_dict())
    cascade.fine.load_state_dict(networks[1].state_dict())
    return cascade
